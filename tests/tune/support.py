"""Small sweeps."""

from pathlib import Path

PROBES = Path(__file__).with_name("probes.py")
ROOT = Path(__file__).parents[2]

EXPERIMENT = {
    "data": {
        "source": {"name": "synthetic", "samples": 400, "features": 8, "classes": 4},
        "partition": {"name": "dirichlet", "clients": 4, "alpha": 1.0},
        "split": {"val": 0.3, "test": 0.2},
    },
    "model": {"name": "mlp", "hidden": [12]},
    "rounds": 3,
    "clients_per_round": 3,
    "train": {"batch_size": 16, "lr": 0.05},
    "eval": {"every": 1},
    "engine": "loop",
    "runtime": {"backend": "local", "gpus_per_actor": 0},
    "report": False,
}
RATES = {"train.lr": {"grid": [0.001, 0.3]}}
DIVERGING = 1e30
LABELS = ["<script>", "a_b & 5%", "=1+1", "a/b", "[x]"]


def plan(experiment=None, **keys):
    """A sweep of `EXPERIMENT`, with some of its sections replaced."""
    return {"experiment": EXPERIMENT | (experiment or {})} | keys


def grid(*values):
    return {"grid": list(values)}


def rows(table, *columns):
    """A list of one column's values, or of tuples of several's."""
    values = [table[column].to_pylist() for column in columns]
    return list(zip(*values, strict=True)) if len(columns) > 1 else values[0]


def outcomes(result):
    """All that a search found."""
    return result.best, result.trials.drop_columns("folder").to_pylist()


class Notes:
    """Names the methods of probes.py, and reads what they noted."""

    def __init__(self, path):
        self.path = path
        path.mkdir()

    def method(self, name="Probe", **options):
        return {"name": f"{PROBES}:{name}", "notes": str(self.path), **options}

    def take(self, name):
        """The lines noted since the last call."""
        file = self.path / name
        lines = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        return lines

    def mend(self, fault):
        (self.path / f"no {fault}").touch()
