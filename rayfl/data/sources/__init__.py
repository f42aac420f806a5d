"""Where samples come from."""

from pathlib import Path
from typing import Any

from rayfl.core.options import Registry
from rayfl.core.user_code import is_reference
from rayfl.data.sources.annotated import CelebA, CheXpert
from rayfl.data.sources.files import FileSource
from rayfl.data.sources.hugging_face import PREFIX, HuggingFace
from rayfl.data.sources.instructions import InstructionFiles, holds_instructions
from rayfl.data.sources.joined import Join
from rayfl.data.sources.plain_text import PlainText
from rayfl.data.sources.published import Cifar10, Cifar100, FashionMnist, Mnist
from rayfl.data.sources.python import OBJECT_NAME, FunctionSource, ObjectSource, as_source
from rayfl.data.sources.small_images import MedMnist, Svhn, TinyImageNet, Usps
from rayfl.data.sources.source import Source
from rayfl.data.sources.toys import Digits, FedPewsClusters, Synthetic
from rayfl.data.sources.word_games import WordGames


def _source_class(name: str) -> type[Source] | None:
    """The class for a name that is not built in: a Hugging Face dataset, Python code, or a path."""
    if name.startswith(PREFIX):  # before references, since `hf:mnist` looks like one
        return HuggingFace
    if OBJECT_NAME.fullmatch(name):
        return ObjectSource
    if is_reference(name):
        return FunctionSource
    path = Path(name)
    if not (path.is_absolute() or path.suffix or "/" in name):
        return None
    return InstructionFiles if holds_instructions(path) else FileSource


SOURCES = Registry(
    "source",
    Source,
    {
        "digits": Digits,
        "synthetic": Synthetic,
        "fedpews_clusters": FedPewsClusters,
        "word_games": WordGames,
        "mnist": Mnist,
        "fashion_mnist": FashionMnist,
        "cifar10": Cifar10,
        "cifar100": Cifar100,
        "svhn": Svhn,
        "usps": Usps,
        "tiny_imagenet": TinyImageNet,
        "medmnist": MedMnist,
        "celeba": CelebA,
        "chexpert": CheXpert,
        "text": PlainText,
        "join": Join,
    },
    other=_source_class,
)


def parse_source(given: Any) -> Source:
    return SOURCES.parse(as_source(given))
