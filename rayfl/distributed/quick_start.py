"""Leaves out of a private Ray what one machine has no use for, and what would only delay its start."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray import _raylet
from ray._private import node, services, utils

# Each process would go on collecting these for the dashboard.
NO_REPORTS = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_AGENT_PORTS = ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME")
# A raylet insists on a process for the agent, and ends if that does. This one only waits for the raylet.
_IDLE_AGENT = "import os, time\nparent = os.getppid()\nwhile parent == os.getppid() != 1: time.sleep(0.5)"
_UNUSED = -1  # as a port
_POLL_SECONDS, _MOST_POLLS = 0.02, 250
_native: Any = _raylet


@contextmanager
def starting_quickly(python: list[str]) -> Iterator[None]:
    """For `ray.init`: no dashboard, no dashboard's agent and no autoscaler. `python` starts the workers."""
    start_raylet, get_node = node.Node.start_raylet, services.get_node
    # The raylet splits its commands by the shell's rules, but Ray joins them by those of Windows.
    join = shlex.join if os.name == "posix" else subprocess.list2cmdline

    def command_line(command: list[str]) -> str:
        scripts = {Path(word).parts[-2:] for word in command[:3]}
        if ("dashboard", "agent.py") in scripts and os.name == "posix":
            return join([sys.executable, "-c", _IDLE_AGENT])
        return join([*python, *command[1:]] if ("workers", "setup_worker.py") in scripts else command)

    def start_raylet_without_agent(self: Any, *arguments: Any, **options: Any) -> None:
        for port in _AGENT_PORTS:  # or the raylet would wait for the agent to report them
            _native.persist_port(self.get_session_dir_path(), self.node_id, getattr(_native, port), _UNUSED)
        start_raylet(self, *arguments, **options)

    def get_node_once_up(gcs_address: str, node_id: str) -> Any:
        """Ray itself would look only once in a second."""
        client = _native.GcsClient(address=gcs_address)
        for _ in range(_MOST_POLLS):
            if client.get_all_node_info():
                break
            time.sleep(_POLL_SECONDS)
        return get_node(gcs_address, node_id)

    unused: Any = dict.fromkeys(("start_api_server", "start_monitor"), lambda *_, **__: None)
    with (
        patch.multiple(node.Node, create=True, start_raylet=start_raylet_without_agent, **unused),
        patch.object(subprocess, "list2cmdline", command_line),
        patch.object(utils, "get_dashboard_dependency_error", ImportError),  # which imports all of them
        patch.object(services, "get_node", get_node_once_up),
    ):
        yield
