from contextlib import closing

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rayfl.storage.tensorboard_log import TensorBoardLog


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def test_tensorboard_reads_each_round_while_the_log_is_open(tmp_path):
    with closing(TensorBoardLog(tmp_path)) as log:
        log.add(1, {"round": 1, "loss": 0.5, "val/local": None})
        log.add(2, {"round": 2, "loss": 0.25, "val/local": 0.75})
        assert curves(tmp_path) == {"loss": [(1, 0.5), (2, 0.25)], "val/local": [(2, 0.75)]}


def test_a_new_log_replaces_rayfls_earlier_one_and_nothing_else(tmp_path):
    with closing(TensorBoardLog(tmp_path)) as log:
        log.add(1, {"loss": 0.5})
    [earlier] = tmp_path.iterdir()
    earlier.rename(tmp_path / "events.out.tfevents.1.rayfl")
    other = tmp_path / "events.out.tfevents.1.other"
    other.touch()
    with closing(TensorBoardLog(tmp_path)) as log:
        log.add(1, {"loss": 0.25})
    assert curves(tmp_path) == {"loss": [(1, 0.25)]}
    assert other.exists()
