"""The errors that rayfl raises, and help with wording them."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """The experiment, or a file that it names, cannot be used. The command exits with 2."""


class RunError(RuntimeError):
    """A run that started could not finish. The command exits with 1."""


class DivergenceError(RunError):
    """Training produced a NaN or an infinity."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or else all of them."""
    names = sorted(choices)
    if close := difflib.get_close_matches(str(word).lower().replace("-", "_"), names, n=1):
        return f"Did you mean {close[0]!r}?"
    if not names:
        return "There are none."
    return f"The choices are: {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}."


def indented(lines: Iterable[str]) -> str:
    """A list for the end of a message, with each item on a line of its own."""
    return "".join(f"\n  {line}" for line in lines)


@contextmanager
def failures_as_run_errors() -> Iterator[None]:
    """Turn a foreign exception into a `RunError` whose text holds the traceback.

    Text survives the trip from an actor, where the exception's own class may not.
    """
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise RunError("".join(traceback.format_exception(error)).rstrip()) from error


@contextmanager
def reading(path: Path | str, form: str) -> Iterator[None]:
    """Report any failure of a file parser as bad input that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise InputError(f"{path} cannot be read as {form}: {error}{cause}") from error
