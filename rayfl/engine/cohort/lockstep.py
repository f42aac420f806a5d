"""Runs ordinary functions side by side, pausing each at its requests so they can be served together."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet

Request = TypeVar("Request")
Result = TypeVar("Result")


def lockstep(
    functions: Sequence[Callable[[Callable[[Request], Any]], Result]],
    serve: Callable[[dict[int, Request]], dict[int, Any]],
    around: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> list[Result]:
    """Call each function with an `ask` function, and return their results.

    Only one runs at a time, in order, until it asks or returns. Then `serve` gets the open requests by
    position, and answers any of them, at least one. Exceptions come out of this call.

    Each turn of the function at a position runs inside `around(position)`.
    """
    caller = getcurrent()
    grad_mode = torch.is_grad_enabled()

    def ask(request: Request) -> Any:
        # Grad mode belongs to the thread, which all the greenlets share.
        own_mode = torch.is_grad_enabled()
        answer = caller.switch(request)
        torch.set_grad_enabled(own_mode)
        return answer

    coroutines = [greenlet(function) for function in functions]
    results: dict[int, Result] = {}
    waiting: dict[int, Request] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(coroutines)), ask)
    try:
        while answers:
            for position, answer in sorted(answers.items()):
                waiting.pop(position, None)
                with around(position):
                    outcome = coroutines[position].switch(answer)
                torch.set_grad_enabled(grad_mode)
                if coroutines[position].dead:
                    results[position] = outcome
                else:
                    waiting[position] = outcome
            answers = serve(dict(sorted(waiting.items()))) if waiting else {}
    finally:
        for coroutine in coroutines:
            if coroutine:  # a greenlet is true while it is paused, which here means after an exception
                coroutine.throw()
        torch.set_grad_enabled(grad_mode)
    return [results[position] for position in range(len(coroutines))]
