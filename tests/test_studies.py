"""The scripts that turn a study's folder into a page's table."""

import runpy

import pytest

import rayfl
from tests.doc_pages import ROOT

pytestmark = pytest.mark.slow


def test_feddpas_tables_keep_the_unseen_task_apart(backbones, tmp_path, monkeypatch, capsys):
    experiment = {
        "data": {"source": {"name": "word_games", "samples": 20}, "split": {"val": 0, "test": 0.3}},
        "new_clients": 1,
        "task": {"name": "generation", "max_new_tokens": 3},
        "model": {"name": "hf", "backbone": str(backbones("gpt2")), "rank": 2},
        "rounds": 1,
        "train": {"optimizer": "adamw", "lr": 0.05, "epochs": 3},
        "runtime": {"backend": "local"},
        "report": False,
    }
    methods = {
        "FedLoRA": {"set": {"algorithm": "feddpa_f", "personalize": {"name": "mix", "weight": 1}}},
        "FedDPA-T": {"set": {"algorithm": "feddpa_t"}},
        "FedIT": {"set": {"algorithm": "fedit"}},
    }
    study = rayfl.study({"experiment": experiment, "methods": methods, "seeds": [1, 2]}, tmp_path, quiet=True)
    monkeypatch.setattr("sys.argv", ["feddpa_table.py", str(tmp_path)])
    script = runpy.run_path(str(ROOT / "studies/feddpa_table.py"), run_name="__main__")

    assert capsys.readouterr().out.count("\n| FedIT |") == 2
    rows = study.results.to_pylist()
    assert any(0 < row["test/local"] != row["test/global"] for row in rows)
    for row in rows:
        own, other, all_seen, unseen = script["scores_of"](
            study.run(row["method"], seed=row["seed"])
        ).values()
        assert own == pytest.approx(100 * row["test/local"])
        assert (2 * other + unseen) / 3 == pytest.approx(100 * row["test/global"])
        assert (3 * all_seen + unseen) / 4 == pytest.approx(100 * row["test/overall"])
