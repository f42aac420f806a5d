from rayfl.algorithms import ALGORITHMS
from rayfl.personalize import PERSONALIZERS
from tests.support import ON_ADAPTERS, SETTINGS

ON_GPU = {"runtime.gpus_per_actor": None}


def _personalizing(name):
    method = {"name": name} | ({"epochs": 2} if PERSONALIZERS.entries[name].trains else {})
    method |= {"lp_ft": {"lp_epochs": 1}, "etf_ft": {"alternations": 1}}.get(name, {})
    return {"algorithm": {"etf_ft": "fedetf", "adapt": "fedper"}.get(name, "fedavg"), "personalize": method}


# The overrides for each built-in method, apart from those of foundation models.
ALGORITHM_CHANGES = {
    name: {"algorithm": name} | SETTINGS.get(name, {})
    for name in ALGORITHMS.entries
    if name not in ON_ADAPTERS
}
PERSONALIZER_CHANGES = {name: _personalizing(name) for name in PERSONALIZERS.entries if name != "mix"}
