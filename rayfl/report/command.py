"""`rayfl report`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rayfl.core.errors import InputError
from rayfl.report.contents import contents_of
from rayfl.report.figures import check_size
from rayfl.report.loading import RunOrSweep, open_folder
from rayfl.report.page import MARK, write_page
from rayfl.report.table_files import TABLE_FILES, write_study_tables
from rayfl.storage.files import DiskFullError
from rayfl.storage.folder import RunFolder


def report(
    paths: Sequence[Path], out: Path | None, new_folder: Callable[[str], Path], size: str = "page"
) -> Path:
    """Rebuild one folder's page, or compare several, and give the page's path."""
    check_size(size)
    unique = {path.expanduser().resolve(): path.expanduser() for path in paths}
    folders = [open_folder(path) for path in unique.values()]
    contents = contents_of(folders)  # first, so that bad input leaves no new folder
    if out is None:
        out = folders[0].path if len(folders) == 1 else new_folder("comparison")
    out = out.expanduser()
    try:
        _check_destination(folders, out, contents.study is not None)
        if contents.study:
            write_study_tables(contents.study, out)
        return write_page(contents, out, size=size)
    except DiskFullError:
        raise
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from error


def _check_destination(folders: Sequence[RunOrSweep], out: Path, has_table: bool) -> None:
    """Only the folder's own page may be replaced, or one that this command wrote to an --out."""
    there = RunFolder(out)
    if len(folders) == 1 and out.resolve() == folders[0].path.resolve():
        return
    if there.summary.exists():
        raise InputError(f"{out} holds a run or a sweep, whose report would be lost. Choose another --out.")
    if there.report.exists() and MARK.encode() not in there.report.read_bytes():
        raise InputError(f"{there.report} is not a page of rayfl's, and would be lost. Choose another --out.")
    for path in (out / name for name in TABLE_FILES if has_table and not there.report.exists()):
        if path.exists():
            raise InputError(f"{path} exists, and would be lost. Choose another --out.")
