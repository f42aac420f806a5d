"""FedAvg in Flower's simulation engine, on two Ray actors of one CPU.

    .venv-flower/bin/python benchmarks/peers/flower_fedavg.py benchmarks/workloads/w1.yaml

It prints JSON: the `ends` of the rounds as Unix times, the final test `accuracy`, and Flower's `version`.

The work is the plain loop's; flower_apps.py holds it. Flower chooses the participants, without a seed, and
gives each to whichever actor is free, so the accuracy varies from run to run.
"""

import json
import os
import secrets
import site
import sys
import tempfile
from pathlib import Path


def keep_private(home: Path) -> None:
    """Has Flower and Ray contact nothing and listen only on loopback. They read these at import."""
    # Without this file a starting Ray queries cloud metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),  # holds the data
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(home),
        FLWR_TELEMETRY_ENABLED="0",
        FLWR_DISABLE_UPDATE_CHECK="1",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="off",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this means loopback only
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )


def main(path: str) -> None:
    os.environ.update(OMP_NUM_THREADS="1", FLWR_LOG_LEVEL="ERROR", RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0")
    sys.path.append(str(Path(__file__).resolve().parents[1]))  # for plain_parts; Flower passes it to actors
    with tempfile.TemporaryDirectory(prefix="flower-") as home:
        keep_private(Path(home))
        from flower_apps import simulate

        result = simulate(str(Path(path).absolute()))
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
