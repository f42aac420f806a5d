import sys
from types import ModuleType

import pytest

import rayfl
from tests.support import MLP, small

NOTING = """
import json
from pathlib import Path
import rayfl

class Noting(rayfl.Callback):
    def on_start(self, config, folder):
        self.file, self.rounds = Path(__file__).with_name(folder.name + ".json"), []

    def on_round(self, row):
        self.rounds.append(row["round"])

    def on_end(self, result):
        self.file.write_text(json.dumps([result.status, self.rounds]))
"""


class Keeping(rayfl.Callback):
    def __init__(self):
        self.rows, self.ends = [], []

    def on_round(self, row):
        self.rows.append(row)

    def on_end(self, result):
        self.ends.append(result.status)


class Broken(Keeping):
    def on_round(self, row):
        raise ConnectionError("the tracker is down")


def test_a_callback_sees_each_round_once_and_a_broken_one_costs_nothing(tmp_path):
    kept, broken, experiment = Keeping(), Broken(), small(MLP, {"eval.every": 2})
    with pytest.warns(UserWarning, match=r"Broken.on_round raised ConnectionError.*goes on without it"):
        rayfl.run(experiment, tmp_path, quiet=True, callbacks=[broken, kept], overrides={"rounds": 2})
    result = rayfl.run(experiment, tmp_path, quiet=True, callbacks=[kept])
    assert kept.rows == [{k: v for k, v in row.items() if v is not None} for row in result.rounds.to_pylist()]
    assert (kept.ends, broken.ends) == (["finished"] * 2, [])

    with pytest.raises(rayfl.DivergenceError):
        rayfl.run(small(MLP, {"train.lr": 1e30}), tmp_path / "bad", quiet=True, callbacks=[kept])
    assert kept.ends[-1] == "diverged"


@pytest.mark.slow
def test_a_named_callback_follows_a_run_on_actors_and_each_trial_of_a_sweep(run, two_actors, tmp_path):
    (tmp_path / "noting.py").write_text(NOTING)
    experiment = small(MLP, {"runtime.callbacks": f"{tmp_path}/noting.py:Noting"})
    run(experiment, on=two_actors)
    sweep = {"experiment": experiment.to_dict(), "space": {"train.lr": {"grid": [0.01, 0.1]}}}
    rayfl.sweep(sweep, tmp_path / "sweep", quiet=True)
    assert [path.read_text() for path in tmp_path.glob("*.json")] == ['["finished", [1, 2, 3]]'] * 3
    with pytest.raises(rayfl.InputError, match=r"must be a subclass of rayfl\.Callback"):
        run(small({"runtime.callbacks": f"{tmp_path}/noting.py:Path"}))


CELL = """
import rayfl

class Mine(rayfl.FedAvg):
    share: float = 1.0

    def train(self, client):
        client.fit(lr={lr} * self.share)
"""


def test_a_notebooks_class_runs_on_actors_and_in_a_sweep_and_an_edit_is_noticed(
    run, two_actors, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))

    def experiment(lr, cell):
        exec(compile("\n" * cell + CELL.format(lr=lr), f"<cell {cell}>", "exec"), vars(notebook))
        return small(MLP, algorithm=notebook.Mine())

    first = run(experiment(0.05, 1), on=two_actors)
    assert run(experiment(0.05, 2), out=first.path).fingerprint == run(small(MLP)).fingerprint
    with pytest.raises(rayfl.InputError, match="__main__:Mine: its contents have changed"):
        run(experiment(0.1, 3), out=first.path)
    sweep = {"experiment": experiment(0.1, 4), "space": {"algorithm.share": {"grid": [0.5, 1]}}}
    assert (
        first.fingerprint in rayfl.sweep(sweep, tmp_path / "s", quiet=True).trials["fingerprint"].to_pylist()
    )
