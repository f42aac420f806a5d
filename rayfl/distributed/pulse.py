"""Carries a task's heartbeat to the driver, through Ray's key-value store. A short task sends none."""

import time

import ray
from ray.experimental import internal_kv

_NAMESPACE = b"rayfl"


class PulseSender:
    """In a client actor, for one task."""

    def __init__(self, timeout: float) -> None:
        self._interval = timeout / 4
        self._sent_at = time.monotonic()

    def __call__(self) -> None:
        if time.monotonic() - self._sent_at > self._interval:
            self._sent_at, context = time.monotonic(), ray.get_runtime_context()
            pulse = f"{context.get_task_id()} {self._sent_at}"
            internal_kv._internal_kv_put(str(context.get_actor_id()), pulse, namespace=_NAMESPACE)


class Watch:
    """In the driver, for one task."""

    def __init__(self, actor_id: str, result: "ray.ObjectRef[object]", timeout: float) -> None:
        self._actor_id, self._result, self._timeout = actor_id, result, timeout
        self._checked_at = time.monotonic()
        self._pulse: bytes | None = None

    def is_hung(self) -> bool:
        if time.monotonic() - self._checked_at < self._timeout or ray.wait([self._result], timeout=0)[0]:
            return False
        pulse = internal_kv._internal_kv_get(self._actor_id, namespace=_NAMESPACE) or b""
        is_fresh = pulse != self._pulse and pulse.startswith(self._result.task_id().hex().encode())
        self._checked_at, self._pulse = time.monotonic(), pulse
        return not is_fresh
