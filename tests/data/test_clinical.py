import numpy as np
import pyarrow as pa
import pytest

from rayfl.config.reading import read_experiment
from rayfl.core.errors import InputError
from rayfl.data.assignment import choose_new_clients
from rayfl.data.building import build_federation
from rayfl.data.settings import DataSettings
from rayfl.runner.description import describe_model
from rayfl.runner.preparation import prepare

SITE = np.arange(120) % 4
AGE = np.random.default_rng(0).normal(size=120) * (1 + SITE) + 10 * SITE


def settings(age=AGE, **keys):
    table = pa.table({"site": SITE, "age": age, "label": np.arange(120) // 4 % 3})
    return DataSettings.model_validate({"source": table, "client": "site"} | keys)


def test_new_clients_have_no_part_in_the_scaling():
    federation = build_federation(settings(), new_clients=1)
    is_new = choose_new_clients(federation.train, 1, 0)[SITE]
    older = np.where(is_new, AGE + 1000, AGE)
    np.testing.assert_array_equal(
        build_federation(settings(older), new_clients=1).x[~is_new], federation.x[~is_new]
    )
    as_in_release_1 = build_federation(settings(scaling="all_clients"), new_clients=1)
    assert as_in_release_1.digest() == build_federation(settings()).digest() != federation.digest()


def test_each_client_can_scale_by_its_own_training_rows():
    age = np.where(np.arange(120) % 7 == 0, np.nan, AGE)
    prepared = prepare(read_experiment({"data": settings(age, scaling="client"), "model": "linear"}))
    federation = prepared.job.federation
    for client in range(4):
        trained = age[federation.train.of(client)]
        fill = np.nanmedian(trained)
        filled = np.nan_to_num(trained, nan=fill)
        expected = (np.nan_to_num(age[client == SITE], nan=fill) - filled.mean()) / filled.std()
        np.testing.assert_allclose(federation.x[client == SITE, 0], expected, rtol=1e-5, atol=1e-6)
        [feature] = describe_model(prepared, "fedavg", str(client))["features"]
        assert [feature[key] for key in ("fill", "mean", "std")] == pytest.approx(
            [fill, filled.mean(), filled.std()]
        )


def test_rows_with_empty_cells_can_be_dropped():
    federation = build_federation(settings(np.where(np.arange(120) < 8, np.nan, AGE), missing="drop"))
    assert len(federation.x) == 112
    assert "8 of 120 rows are left out for their empty cells: 'age' (8)." in federation.notes


def test_labels_can_be_merged_into_classes(run):
    data = settings(classes={"well": 0, "ill": [1, 2]})
    federation = build_federation(data)
    assert federation.classes == ("well", "ill")
    np.testing.assert_array_equal(federation.y, np.arange(120) // 4 % 3 > 0)
    result = run(read_experiment({"data": data, "rounds": 1, "report": False}))
    assert list(result.config["data"]["classes"]) == ["well", "ill"]
    with pytest.raises(InputError, match="must list every label, but lacks '2'"):
        build_federation(settings(classes={"well": 0, "ill": 1}))


@pytest.mark.parametrize("words", [("0", "1"), ("False", "True"), ("FALSE", "TRUE"), ("0.0", "1.0")])
def test_several_columns_are_several_labels(words, tmp_path):
    rows = [f"{n % 17},{words[n % 2]},{words[n % 3 == 0]}" for n in range(60)]
    (tmp_path / "a.csv").write_text("\n".join(["age,fever,cough", *rows]))
    data = DataSettings.model_validate({"source": str(tmp_path / "a.csv"), "label": ["fever", "cough"]})
    federation = build_federation(data, True)
    assert federation.y.tolist() == [[n % 2, n % 3 == 0] for n in range(60)]
    assert (federation.label_names, federation.x.shape) == (("fever", "cough"), (60, 1))
    with pytest.raises(InputError, match="needs task: multilabel or task: regression"):
        build_federation(data)
