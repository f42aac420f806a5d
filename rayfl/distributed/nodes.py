"""What the other nodes of a cluster have: the same software, and perhaps the same files."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayfl.core.errors import InputError
from rayfl.core.machine import USABLE_MEMORY, usable_memory

R = TypeVar("R")
Software = dict[str, str]
_ANSWER_SECONDS = 60


def _software_reader() -> Callable[[], Software]:
    # A nested function travels whole, so it runs on a node that has no rayfl, or another one.
    def software() -> Software:
        import hashlib
        from importlib import metadata, util
        from pathlib import Path

        found = {}
        for name in ("rayfl", "torch", "numpy", "pydantic"):
            try:
                found[name] = metadata.version(name).partition("+")[0]  # a CPU build may lead GPU builds
            except metadata.PackageNotFoundError:
                found[name] = "missing"
        if (spec := util.find_spec("rayfl")) and spec.origin:  # two checkouts can have one version
            files = sorted(Path(spec.origin).parent.rglob("*.py"))
            code = b"".join(path.read_bytes().replace(b"\r", b"") for path in files)
            found["rayfl"] += f" (code {hashlib.sha256(code).hexdigest()[:8]})"
        return found

    return software


software = _software_reader()


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def node_supplies() -> list[dict[str, float]]:
    """The resources of each node, and the memory that it may really use. Call `check_nodes` first."""
    answers = {node["NodeID"]: memory for node, memory in _ask_other_nodes(usable_memory)}
    answers[this_node()] = usable_memory()
    nodes = (node for node in ray.nodes() if node["Alive"])
    return [node["Resources"] | {USABLE_MEMORY: answers.get(node["NodeID"], math.inf)} for node in nodes]


def require_same_software(theirs: Software, node: str) -> None:
    if differences := [
        f"{name} is {theirs.get(name)} there and {ours} here"
        for name, ours in software().items()
        if theirs.get(name) != ours
    ]:
        raise InputError(
            f"the node {node} has other software: {'; '.join(differences)}. Install the same on every node."
        )


def check_nodes() -> None:
    for node, theirs in _ask_other_nodes(software):
        require_same_software(theirs, node["NodeManagerAddress"])


def every_node_sees(file: Path) -> bool:
    """Nodes may each have a file of that name, so its contents are compared."""
    contents = file.read_bytes()

    def sees() -> bool:
        try:
            return file.read_bytes() == contents
        except OSError:
            return False

    return all(seen for _, seen in _ask_other_nodes(sees))


def _ask_other_nodes(question: Callable[[], R]) -> list[tuple[dict[str, Any], R]]:
    """A node that does not answer is left out: it may have just died."""
    remote: Any = ray.remote(question)
    asked = [
        (node, NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != this_node()
    ]
    pending = [(node, remote.options(num_cpus=0, scheduling_strategy=on).remote()) for node, on in asked]
    answers = []
    for node, answer in pending:
        with suppress(RayError):
            answers.append((node, ray.get(answer, timeout=_ANSWER_SECONDS)))
    return answers
