"""docs/data.md names every key, component and option, with its true default."""

import re
from typing import get_args

import pytest
import yaml
from pydantic_core import to_jsonable_python

from rayfl.data import limits
from rayfl.data.augmentations import AUGMENTATIONS
from rayfl.data.corruptions import CORRUPTIONS
from rayfl.data.partitions import PARTITIONS
from rayfl.data.settings import DataSettings
from rayfl.data.shifts import SHIFTS, Style
from rayfl.data.sources import SOURCES
from rayfl.data.sources.files import FileSource
from rayfl.data.sources.hugging_face import HuggingFace
from rayfl.data.sources.joined import Member
from rayfl.data.sources.small_images import MedMnist
from rayfl.data.subsampling import Subsample
from tests.doc_pages import quoted, read_page, section, tables_in

PAGE, OWN = read_page("docs/data.md"), read_page("docs/own-data.md")


def table(heading):
    """The cells of each row of the section's first table, by the name in its first cell."""
    return {name.strip("`"): cells for name, *cells in tables_in(section(PAGE, heading))[0]}


def default(options, name):
    return to_jsonable_python(options.model_fields[name].default)


@pytest.mark.parametrize("kind", [SOURCES, PARTITIONS, SHIFTS, AUGMENTATIONS], ids=lambda kind: kind.kind)
def test_every_component_has_a_row_and_so_has_each_of_its_options(kind):
    heading = f"{kind.kind.title()}s"
    assert list(table(heading)) == list(kind.entries)
    _, options = tables_in(section(PAGE, heading))
    for name, component in kind.entries.items():
        shown = {
            option.strip("`"): value.strip("`")
            for owners, option, value, _ in options
            if owners.startswith("All") != (name in quoted(owners))  # "All but" names the exceptions
        }
        if name == "file":
            assert shown == {"path": "required"}
            continue
        if name == "text":
            assert shown == {"path": "required"} | {
                key: str(default(component, key)) for key in component.model_fields.keys() - {"name", "path"}
            }
            continue
        assert shown.keys() == component.model_fields.keys() - {"name"}, name
        for option in shown.keys() - {"members", "types"}:
            expected = kind.parse(name).to_dict()[option] if name != "join" else default(component, option)
            assert yaml.safe_load(shown[option]) == expected, (name, option)


@pytest.mark.parametrize(
    ("heading", "options", "required"),
    [
        ("Keys", DataSettings, {}),
        ("Subsample", Subsample, {}),
        ("Joining sources", Member, {"source": "digits"}),
    ],
)
def test_every_key_has_a_row_with_its_default(heading, options, required):
    rows = table(heading)
    assert list(rows) == list(options.model_fields)
    shown = {key: yaml.safe_load(cells[0].strip("`")) for key, cells in rows.items() if cells[0][0] == "`"}
    assert options.model_validate(required | shown) == options.model_validate(required)


def test_the_options_and_limits_of_own_data_are_named():
    for option in FileSource.model_fields.keys() ^ HuggingFace.model_fields.keys():
        assert f"`{option}`" in OWN
    for limit in (limits.COLUMNS, limits.CATEGORIES, limits.CLASSES, limits.NAME_CHARACTERS):
        assert f"| {limit:,} " in OWN


def test_every_choice_is_named():
    shifts = section(PAGE, "Shifts")
    listed = shifts.partition("in this order:")[2].partition(".")[0]
    assert re.findall(r"\w+", listed) == list(CORRUPTIONS)
    assert set(get_args(Style)) <= set(re.findall(r"\w+", shifts))
    assert set(get_args(MedMnist.model_fields["set"].annotation)) <= quoted(section(PAGE, "Sources"))
