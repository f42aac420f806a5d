"""Whether an experiment's first rounds would be different in a longer run. If so, it cannot be extended."""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType

from rayfl.config.build_record import own_components
from rayfl.config.schema import Experiment
from rayfl.core.user_modules import own_functions, source_of

_AFTER_THE_ROUNDS = ("conclude", "conclude_server", "localize", "deployed")


def dependence_on_length(experiment: Experiment, fewer_rounds: int) -> str | None:
    """What makes its first `fewer_rounds` rounds differ from those of a run of that length."""
    schedule, rounds = experiment.train.schedule, experiment.rounds
    if schedule and (
        schedule.depends_on_rounds
        or any(
            schedule.factor(r, fewer_rounds) != schedule.factor(r, rounds) for r in range(1, fewer_rounds + 1)
        )
    ):
        return "train.schedule depends on it"
    if experiment.privacy and experiment.privacy.epsilon is not None:
        return "the noise was chosen to spend privacy.epsilon in the earlier number of rounds"
    if experiment.algorithm.warmup(fewer_rounds) != experiment.algorithm.warmup(rounds):
        return "the warmup depends on it"
    if fewer_rounds:
        for component in own_components(experiment.algorithm):
            if function := _reader_of_rounds(type(component)):
                return f"{function.__qualname__} reads it, so a longer run may differ from its first round on"
    return None


def _reader_of_rounds(kind: type) -> FunctionType | None:
    """One of the user's functions that may read `client.rounds` or `server.rounds` during the rounds."""
    functions = [function for function in own_functions(kind) if _affects_rounds(function)]
    for function in functions:  # the list grows
        for code in _nested(function.__code__):
            if _reads_rounds(code):
                return function
            functions += [other for other in _called(function, code) if other not in functions]
    return None


def _affects_rounds(function: FunctionType) -> bool:
    if function.__name__ == "check":  # it may keep `setup.rounds` for later, or only refuse with it
        return any(step.opname == "STORE_ATTR" for step in dis.get_instructions(function))
    return function.__name__ not in _AFTER_THE_ROUNDS


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _reads_rounds(code: CodeType) -> bool:
    """`self.rounds` does not count: it is one of the method's own options."""
    for owner, step in pairwise(dis.get_instructions(code)):
        name = owner.argval[-1] if isinstance(owner.argval, tuple) and owner.argval else owner.argval
        if step.opname == "LOAD_ATTR" and step.argval == "rounds" and name != "self":
            return True
    return False


def _called(function: FunctionType, code: CodeType) -> Iterator[FunctionType]:
    """The user's functions and methods that the code names, directly or as part of a module."""
    spaces = [function.__globals__]
    for space in spaces:  # the list grows
        for value in (space[name] for name in code.co_names if name in space):
            if isinstance(value, ModuleType):
                if source_of(value) and not any(vars(value) is seen for seen in spaces):
                    spaces.append(vars(value))
            else:
                yield from filter(_affects_rounds, own_functions(value))
