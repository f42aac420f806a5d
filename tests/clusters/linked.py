"""Two nodes with addresses of their own: network namespaces, joined by a veth pair, with no route out."""

import json
import os
import secrets
import shutil
import subprocess

import pytest

from tests.clusters.support import Cluster

ADDRESSES = {"head": "10.213.0.1", "worker": "10.213.0.2"}
# A node that does not answer is given up after about 15 s.
_PATIENCE = {"RAY_health_check_timeout_ms": "3000"}


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class LinkedCluster(Cluster):
    """The worker cannot see the folder `private`, in which the head has its cache."""

    def __init__(self, private, cpus):
        self._spaces = {role: f"rayfl-{secrets.token_hex(4)}-{role}" for role in ADDRESSES}
        self._made, self._private = [], private
        try:
            self._link()
        except subprocess.CalledProcessError as error:
            self._unlink()
            pytest.skip(f"cannot make network namespaces: {error.stderr}")
        super().__init__(cpus=cpus, head_cpus=cpus)

    def prefix(self, name):
        if name == "head":
            cache = f"XDG_CACHE_HOME={self._private}/cache"
            patience = [f"{key}={value}" for key, value in _PATIENCE.items()]
            return [*self._inside("head"), cache, *patience]
        hiding = 'mount -t tmpfs none "$0" && exec "$@"'  # `ip netns exec` gives it mounts of its own
        return [*self._inside("worker"), "sh", "-c", hiding, self._private]

    def host(self, name):
        return ADDRESSES[name.partition("-")[0]]

    def set_link(self, state):
        ip("-n", self._spaces["worker"], "link", "set", "wire", state)

    def bytes_crossed(self):
        """To the worker, and from it."""
        [link] = json.loads(ip("-n", self._spaces["worker"], "-s", "-j", "link", "show", "wire"))
        return link["stats64"]["rx"]["bytes"], link["stats64"]["tx"]["bytes"]

    def close(self):
        super().close()
        self._unlink()

    def _inside(self, role):
        return ["ip", "netns", "exec", self._spaces[role], "env", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1"]

    def _link(self):
        head, worker = self._spaces.values()
        for space in (head, worker):
            ip("netns", "add", space)
            self._made.append(space)
        ip("-n", head, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", worker)
        for role, space in self._spaces.items():
            ip("-n", space, "address", "add", f"{ADDRESSES[role]}/30", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", space, "link", "set", device, "up")

    def _unlink(self):
        while self._made:
            ip("netns", "delete", self._made.pop())


needs_namespaces = pytest.mark.skipif(
    not (shutil.which("ip") and os.geteuid() == 0), reason="needs root, and ip from iproute2"
)
