"""Turns the bytes of a user's data file into text."""

import json

from rayfl.core.notices import Caution


def decode_text(content: bytes, origin: object) -> tuple[str, list[str]]:
    """The text without its byte-order mark, and a notice about `origin` if its encoding was a guess.

    UTF-8, UTF-16 and UTF-32 are read with or without a byte-order mark. Windows-1252 is tried next.
    """
    from bs4.dammit import UnicodeDammit  # a slow import, which actors never need

    if not content:  # UnicodeDammit would log a failure to decode
        return "", []
    # UTF-16 or UTF-32 without a byte-order mark can pass for UTF-8, so JSON's test for them comes first.
    decoded = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "utf-8", "windows-1252"])
    encoding = str(decoded.original_encoding)
    notices = []
    if not encoding.startswith("utf") or decoded.contains_replacement_characters:
        notice = f"{origin} is read as {encoding}. If its text looks wrong, save it as UTF-8."
        is_usual = encoding == "windows-1252" and not decoded.contains_replacement_characters
        notices.append(notice if is_usual else Caution(notice))
    return decoded.unicode_markup or "", notices
