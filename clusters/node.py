"""`ray start`, with the changes that it has no options for. start.sh runs this: node.py SCRATCH OPTION..."""

import argparse
import os
import shlex
import site
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

LOOPBACK = "127.0.0.1"


def asks_for_loopback(options: list[str]) -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--address", default="")
    parser.add_argument("--node-ip-address")
    given, _ = parser.parse_known_args(options)
    return not {given.node_ip_address, given.address.rpartition(":")[0]}.isdisjoint({LOOPBACK, "localhost"})


def keep_to_loopback() -> None:
    """Ray replaces 127.0.0.1 with the outside address. Its switch against that also rules out workers."""
    from ray._private import ray_constants, services

    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # for the processes that this one starts
    patch.object(ray_constants, "ENABLE_RAY_CLUSTER", True).start()
    patch.object(services, "get_node_ip_address", lambda address=None: LOOPBACK).start()


def avoid_metadata_lookups(scratch: Path) -> None:
    """A head queries cloud metadata addresses unless ~/ray_bootstrap_config.yaml exists.

    So Ray's services get a home that holds that file. The raylet, and with it all workers, keep the real one.
    """
    from ray._private import services

    real_home, start_raylet = str(Path.home()), services.start_raylet

    def start_at_home(*arguments: Any, **keywords: Any) -> Any:
        with patch.dict(os.environ, HOME=real_home):
            return start_raylet(*arguments, **keywords)

    (scratch / "ray_bootstrap_config.yaml").write_bytes(b"{}")
    os.environ.update(HOME=str(scratch), PYTHONUSERBASE=site.getuserbase())
    patch.object(services, "start_raylet", start_at_home).start()


def main(scratch: str, *options: str) -> None:
    avoid_metadata_lookups(Path(scratch))
    if asks_for_loopback(list(options)):
        keep_to_loopback()
    from ray.scripts import scripts

    # Otherwise every head serves ray:// clients, on port 10001. Now it takes --ray-client-server-port.
    patch.object(scripts, "get_ray_client_dependency_error", ImportError).start()
    # The raylet splits its commands by the shell's rules, but Ray joins them by those of Windows.
    patch.object(subprocess, "list2cmdline", shlex.join).start()
    scripts.cli(["start", *options], prog_name="ray")


if __name__ == "__main__":
    main(*sys.argv[1:])
