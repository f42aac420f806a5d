"""docs/data.md names every key, component and option, with its true default."""

import re
from pathlib import Path
from typing import get_args

import pytest
import yaml
from pydantic_core import to_jsonable_python

from rayfl.config.reading import read_experiment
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

DOCS = Path(__file__).parents[2] / "docs"
PAGE, OWN = ((DOCS / name).read_text("utf-8") for name in ("data.md", "own-data.md"))


def section(heading):
    return re.search(rf"(?ms)^## {heading}$(.*?)(?=^#|\Z)", PAGE)[1]


def table(heading):
    """The cells of each row, by the name in its first."""
    lines = re.findall(r"(?m)^\| `(\w+)` \|(.*)\|$", section(heading))
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in lines}


def default(options, name):
    return to_jsonable_python(options.model_fields[name].default)


@pytest.mark.parametrize("kind", [SOURCES, PARTITIONS, SHIFTS, AUGMENTATIONS], ids=lambda kind: kind.kind)
def test_every_component_has_a_row_with_its_options(kind):
    rows = table(f"{kind.kind.title()}s")
    assert list(rows) == list(kind.entries)
    for name, component in kind.entries.items():
        shown = dict(re.findall(r"`(\w+)(?:: ([^`]+))?`", rows[name][-1]))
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
    listed = section("Shifts").partition("in this order:")[2].partition(".")[0]
    assert re.findall(r"\w+", listed) == list(CORRUPTIONS)
    assert set(get_args(Style)) <= set(re.findall(r"\w+", "".join(table("Shifts")["domains"])))
    assert set(get_args(MedMnist.model_fields["set"].annotation)) <= set(
        re.findall(r"\w+", section("Sources"))
    )


@pytest.mark.parametrize("example", re.findall(r"(?s)```yaml\n(.*?)```", PAGE + OWN), ids=lambda text: "")
def test_the_examples_are_valid(example):
    experiment = read_experiment(yaml.safe_load(example))
    assert experiment.data != DataSettings()
    assert read_experiment(experiment.to_dict()) == experiment
