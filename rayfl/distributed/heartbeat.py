"""Carries a task's heartbeat to the driver, through Ray's key-value store. A short task sends none."""

import time

import ray
from ray.experimental import internal_kv

_NAMESPACE = b"rayfl"


class HeartbeatSender:
    """In a client actor, for one task."""

    def __init__(self, timeout: float) -> None:
        self._interval = timeout / 4
        self._sent_at = time.monotonic()

    def __call__(self) -> None:
        if time.monotonic() - self._sent_at > self._interval:
            self._sent_at, context = time.monotonic(), ray.get_runtime_context()
            heartbeat = f"{context.get_task_id()} {self._sent_at}"
            internal_kv._internal_kv_put(str(context.get_actor_id()), heartbeat, namespace=_NAMESPACE)


class HangDetector:
    """In the driver, for one task."""

    def __init__(self, actor_id: str, result: "ray.ObjectRef[object]", timeout: float) -> None:
        self._actor_id, self._result, self._timeout = actor_id, result, timeout
        self._checked_at = time.monotonic()
        self._heartbeat: bytes | None = None

    def is_hung(self) -> bool:
        if time.monotonic() - self._checked_at < self._timeout or ray.wait([self._result], timeout=0)[0]:
            return False
        heartbeat = internal_kv._internal_kv_get(self._actor_id, namespace=_NAMESPACE) or b""
        is_fresh = heartbeat != self._heartbeat and heartbeat.startswith(
            self._result.task_id().hex().encode()
        )
        self._checked_at, self._heartbeat = time.monotonic(), heartbeat
        return not is_fresh
