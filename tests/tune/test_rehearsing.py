from pathlib import Path

import pytest

import rayfl
from tests.tune.support import grid, plan, rows

PARTS = """
import rayfl


class Picky(rayfl.Personalizer):
    works: bool = False

    def personalize(self, client):
        if not self.works:
            raise rayfl.InputError("it needs more")


class Buggy(rayfl.Personalizer):
    def personalize(self, client):
        raise KeyError("a slip")
"""


@pytest.fixture(autouse=True)
def _parts(_in_a_scratch_folder):
    Path("parts.py").write_text(PARTS)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("Picky", rayfl.InputError, "it needs more"),
        ("Buggy", rayfl.RunError, r"(?s:.*)parts.py(?s:.*)a slip"),
    ],
)
def test_a_method_that_cannot_work_is_refused_before_any_trial(study, name, kind, message):
    last = {"set": {"personalize": f"./parts.py:{name}"}, "space": {"train.lr": grid(0.1, 0.2)}}
    with pytest.raises(kind, match=f"method last: {message}"):
        study(plan({"rounds": 1}, methods={"first": {}, "last": last}), "out")
    assert not Path("out").exists()


def test_a_method_whose_later_trial_works_runs(tune):
    given = plan(
        {"rounds": 1, "personalize": "./parts.py:Picky"}, space={"personalize.works": grid(False, True)}
    )
    assert rows(tune(given).trials, "status") == ["failed", "finished"]


def test_a_study_rehearses_the_diagnostics_that_its_search_leaves_out(tune, study, monkeypatch):
    def blind(self, subject):
        raise rayfl.InputError("it sees nothing")

    monkeypatch.setattr("rayfl.evaluation.diagnostics.activations.Activations.measure", blind)
    given = plan({"rounds": 1, "eval": {"diagnostics": "activations"}}, space={"train.lr": grid(0.1)})
    assert tune(given, "out").status == "finished"
    with pytest.raises(rayfl.InputError, match="method fedavg: it sees nothing"):
        study(given, "out")
    assert not Path("out/runs").exists()
