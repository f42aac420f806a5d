"""Reads the column that `data.split.order` names: numbers, dates or times."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from rayfl.core.errors import InputError
from rayfl.data.dataset import Array
from rayfl.data.wording import short_repr

_YEARS = ("%Y", "%y")
_DATES = (
    *("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", ""),
    *(f"%d.%m.{year}" for year in _YEARS),
    *(mark.join((*pair, year)) for pair in (("%d", "%m"), ("%m", "%d")) for mark in "/-" for year in _YEARS),
    *(mark.join(("%d", month, year)) for month in ("%b", "%B") for mark in "- " for year in _YEARS),
    *(f"{month} %d, %Y" for month in ("%b", "%B")),
)
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
_DATE_AND_TIME = re.compile(r"(.*?)[ T]*(\d\d?:\d\d.*)?", re.DOTALL)


def order_ranks(values: Array, name: str) -> Array:
    """For each row, a number that grows with its value. Equal values get equal numbers."""
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) < 2:
        raise InputError(f"data.split.order: every row has the same {name!r}, so none is later than another")
    if distinct.dtype.kind != "U":
        return codes
    with suppress(ValueError):
        numbers = distinct.astype(np.float64)
        if np.isfinite(numbers).all():
            return np.unique(numbers, return_inverse=True)[1][codes]
    return _date_ranks(distinct.tolist(), name)[codes]


def _date_ranks(words: list[str], name: str) -> Array:
    """One form must fit all the dates that are not in ISO form, or all that fit must give one order."""
    iso = {}
    for word in words:
        with suppress(ValueError):
            moment = datetime.fromisoformat(word)
            iso[word] = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    others = [word for word in words if word not in iso]
    readings = []
    unread = []
    for form in _DATES if others else _DATES[:1]:
        moments = dict(iso)
        for word in others:
            if (parsed := _parse(word, form)) is None:
                unread.append((len(moments), word))
                break
            moments[word] = parsed
        else:
            times = np.array([moments[word] for word in words], "datetime64[us]")
            readings.append(np.unique(times, return_inverse=True)[1])
    advice = "Write them as 2024-01-31, or as numbers."
    if not readings:
        raise InputError(
            f"data.split.order: the column {name!r} has {short_repr(max(unread)[1])}, which is not a number "
            f"or a date of one form with the others. {advice}"
        )
    if any((ranks != readings[0]).any() for ranks in readings):
        raise InputError(
            f"data.split.order: the column {name!r} has dates such as {short_repr(others[-1])}, whose order "
            f"depends on whether the day or the month comes first. {advice}"
        )
    return readings[0]


def _parse(word: str, date_form: str) -> datetime | None:
    match = _DATE_AND_TIME.fullmatch(word)
    assert match
    date, time = match.groups("")
    for time_form in _TIMES if time else ("",):
        with suppress(ValueError):
            return datetime.strptime(f"{date}|{time}", f"{date_form}|{time_form}")
    return None
