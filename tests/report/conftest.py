import pytest

import rayfl
from tests.report.support import BASE, METHODS, plots_of


@pytest.fixture(scope="package")
def study(tmp_path_factory):
    """Awkward labels, a shared stage, a search with trials that diverge, and a method that never finishes."""
    path = tmp_path_factory.mktemp("study")
    with pytest.raises(rayfl.RunError, match="doomed"):
        rayfl.study({"experiment": BASE, "methods": METHODS, "seeds": [1, 2]}, path, quiet=True)
    return rayfl.load_sweep(path)


@pytest.fixture(scope="package")
def study_plots(study):
    """All the figures of the study's page, by name."""
    return plots_of(study)


@pytest.fixture(scope="package")
def diagnosed(tmp_path_factory):
    """A run with every diagnostic, private heads and new clients."""
    diagnostics = ["distortion", "epochs", "gradient_divergence", {"name": "mismatch", "epochs": 2}]
    diagnostics += [{"name": "tsne", "samples": 4}, {"name": "cosine", "curve": True}]
    changes = {
        "algorithm": "fedper",
        "clients_per_round": 2,
        "new_clients": 1,
        "eval.diagnostics": [*diagnostics, {"name": "activations", "curve": True}],
        "personalize": {"name": "ft", "epochs": 2, "lr": 0.1},
    }
    return rayfl.run(BASE, tmp_path_factory.mktemp("run"), overrides=changes, quiet=True)
