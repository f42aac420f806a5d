"""Images inside zip archives, which Hugging Face names as `zip://cat/1.png::/path/images.zip`."""

from collections import defaultdict
from typing import Any
from zipfile import ZipFile

from rayfl.core.errors import reading
from rayfl.data.limits import require_memory


def is_zipped(path: str) -> bool:
    return path.startswith("zip://") and "::" in path


def read_zipped(contents: list[Any], origin: str) -> list[Any]:
    """The contents, with the image's bytes in place of each such name. Only local archives are opened."""
    members: dict[str, dict[int, str]] = defaultdict(dict)
    for row, content in enumerate(contents):
        if isinstance(content, str):
            member, _, archive = content.removeprefix("zip://").partition("::")
            members[archive.removeprefix("file://")][row] = member
    result = list(contents)
    size = 0
    for archive, names in members.items():
        with reading(f"{origin}: {archive}", "a zip archive of images"), ZipFile(archive) as file:
            size += sum(file.getinfo(name).file_size for name in names.values())
            require_memory(size, f"The images of {origin}")
            for row, name in names.items():
                result[row] = file.read(name)
    return result
