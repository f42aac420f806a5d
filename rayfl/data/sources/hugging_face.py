"""Hugging Face datasets: `hf:NAME`, or a folder that `save_to_disk` wrote."""

from pathlib import Path

from rayfl.core.errors import InputError, reading
from rayfl.data.dataset import Dataset
from rayfl.data.sources.objects import read_object
from rayfl.data.sources.source import Columns, Source

PREFIX = "hf:"


def is_saved_dataset(folder: Path) -> bool:
    layouts = (("dataset_dict.json",), ("dataset_info.json", "state.json"))
    return any(all((folder / name).is_file() for name in names) for names in layouts)


def read_hugging_face(name: str, columns: Columns, subset: str | None = None) -> Dataset:
    try:
        import datasets  # optional, and a slow import
    except ImportError as error:
        raise InputError(
            f"data.source: {name} needs the package datasets: pip install 'rayfl[hf]'"
        ) from error
    home = name.removeprefix(PREFIX)
    is_saved = is_saved_dataset(Path(home))
    if is_saved and subset:
        raise InputError(f"data.source.subset: {home} is a saved dataset, which has no subsets")
    # This runs no code from the dataset: the versions of `datasets` that rayfl[hf] allows run no scripts.
    with reading(name, "a Hugging Face dataset"):
        content = datasets.load_from_disk(home) if is_saved else datasets.load_dataset(home, subset)
    if isinstance(content, dict) and len(content) == 1:
        [content] = content.values()  # whatever its one split is called, it is all there is
    elif isinstance(content, dict) and "train" not in content:
        raise InputError(f"data.source: {name} has the splits {', '.join(content)}, but none called train")
    return read_object(content, columns, name)


class HuggingFace(Source):
    """A dataset on the hub, or a local folder in the hub's layout."""

    has_columns = True

    subset: str | None = None

    def load(self, columns: Columns, seed: int) -> Dataset:
        return read_hugging_face(self.name, columns, self.subset)
