"""Words a failure in a rehearsal: as a slip in the user's code, or as a combination that cannot run."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rayfl.core.errors import DivergenceError, InputError, RunError
from rayfl.core.user_modules import is_own_file


class StageError(Exception):
    def __init__(self, stage: str, error: Exception, is_in_rounds: bool) -> None:
        self.stage, self.error, self.is_in_rounds = stage, error, is_in_rounds


@contextmanager
def rehearsed_stage(name: str, is_in_rounds: bool = False) -> Iterator[None]:
    try:
        yield
    except DivergenceError:
        raise
    except Exception as error:
        raise StageError(name, error, is_in_rounds) from error


def as_error(failure: StageError) -> Exception:
    """A slip in the user's method gets its traceback. Anything else is a combination that cannot run."""
    error = failure.error
    if isinstance(error, InputError | RunError):
        return type(error)(str(error))
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.nn.modules"):
            break  # from here on it is the model's code
        if module == "__main__" or is_own_file(frame.f_code.co_filename):
            told = "".join(traceback.format_exception(error)).rstrip()
            return RunError(f"{failure.stage} failed in a rehearsal, so nothing was trained.\n{told}")
    return InputError(
        f"{failure.stage} cannot run with this model and data. In a rehearsal on a few samples it raised "
        f"{describe_failure(failure)}\nChange the model, or run without it."
    )


def describe_failure(failure: StageError) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    error = failure.error
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_own_file(frame.filename)]
    place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {error}"
