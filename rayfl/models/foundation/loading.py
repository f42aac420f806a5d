"""Loads backbones and tokenizers with `transformers`. The last of each is kept, for a sweep's trials."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rayfl.core.errors import InputError
from rayfl.core.randomness import seeded_torch
from rayfl.models.foundation.frozen import freeze


class Origin(NamedTuple):
    name: str  # on the hub, or a folder
    trusts_code: bool
    stamps: tuple[tuple[str, int], ...]  # of a folder's files, so that a changed one is read again

    @classmethod
    def of(cls, name: str, trusts_code: bool) -> "Origin":
        folder = Path(name)
        if folder.is_absolute() and not (folder / "config.json").is_file():
            raise InputError(f"model.backbone: {name} is not a folder with a config.json")
        files = folder.iterdir() if folder.is_absolute() else ()
        return cls(name, trusts_code, tuple(sorted((file.name, file.stat().st_mtime_ns) for file in files)))


# Unless this is set, transformers asks a service on the hub to convert a repository that has only pickles.
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


@contextmanager
def _transformers(origin: Origin) -> Iterator[Any]:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            "model: hf needs the transformers library. In rayfl's folder: pip install '.[llm]'"
        ) from error
    logging = transformers.logging
    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    conversion = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.backbone: {origin.name} runs Python code of its own. If you have read and trust it, "
                "set model.trust_remote_code: true."
            ) from error
        if "file named model.safetensors" in str(error):
            raise InputError(
                f"model.backbone: {origin.name} has no model.safetensors, and rayfl loads no pickles, such "
                "as pytorch_model.bin. If you trust it, load it with transformers. Write it and its "
                "tokenizer or image processor to a folder with save_pretrained, and name that folder."
            ) from error
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"model.backbone: {origin.name} cannot be loaded: {cause}") from error
    finally:
        if conversion is None:
            del os.environ[_NO_CONVERSION]
        else:
            os.environ[_NO_CONVERSION] = conversion
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


@lru_cache(maxsize=1)
def load_config(origin: Origin) -> Any:
    with _transformers(origin) as library:
        return library.AutoConfig.from_pretrained(origin.name, trust_remote_code=origin.trusts_code)


@lru_cache(maxsize=1)
def load_tokenizer(origin: Origin) -> Any:
    with _transformers(origin) as library:
        tokenizer = library.AutoTokenizer.from_pretrained(origin.name, trust_remote_code=origin.trusts_code)
    if tokenizer.eos_token_id is None:
        raise InputError(f"model.backbone: {origin.name} cannot write text: it has no end-of-sequence token")
    return tokenizer


class Preprocessing(NamedTuple):
    size: int
    mean: Any  # of pixels from 0 to 1: a number, or one for each channel
    std: Any


@lru_cache(maxsize=1)
def load_preprocessing(origin: Origin) -> Preprocessing:
    with _transformers(origin) as library:
        try:
            stored, _ = library.ImageProcessingMixin.get_image_processor_dict(origin.name)
        except OSError:
            stored = {}
    size = stored.get("crop_size") or stored.get("size") or load_config(origin).image_size
    side = min(size.values()) if isinstance(size, dict) else size
    return Preprocessing(side, stored.get("image_mean", 0.5), stored.get("image_std", 0.5))


def load_backbone(origin: Origin, dtype: str, is_text: bool) -> Any:
    """A frozen copy, whose layers may be replaced."""
    return copy.deepcopy(_backbone(origin, dtype, is_text))


@lru_cache(maxsize=1)
def _backbone(origin: Origin, dtype: str, is_text: bool) -> Any:
    config = load_config(origin)
    with _transformers(origin) as library, seeded_torch(0, "backbone"):
        if not is_text:
            loader = library.AutoModel
        elif config.is_encoder_decoder:
            loader = library.AutoModelForSeq2SeqLM
        else:
            loader = library.AutoModelForCausalLM
        backbone, report = loader.from_pretrained(
            origin.name,
            dtype=getattr(torch, dtype),
            trust_remote_code=origin.trusts_code,
            use_safetensors=True,  # never a pickle
            output_loading_info=True,
        )
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise InputError(f"model.backbone: {origin.name} has no weights for {missing[0]}")
        if is_text:  # drop the backbone's own settings for sampling and penalties
            tokens = _special_tokens(backbone, load_tokenizer(origin))
            backbone.generation_config = library.GenerationConfig(**tokens)
        if problem := _unsupported_reason(backbone.eval(), is_text):
            raise InputError(f"model.backbone: {origin.name} {problem}")
    freeze(backbone)
    return backbone


def _special_tokens(backbone: Any, tokenizer: Any) -> dict[str, Any]:
    own, end = backbone.generation_config, tokenizer.eos_token_id
    stops = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
    pad = end if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    start = None
    if backbone.config.is_encoder_decoder:
        # transformers' own `generate` falls back on the beginning token, and T5 starts with padding.
        named = getattr(backbone.config, "decoder_start_token_id", None)
        start = next(t for t in (own.decoder_start_token_id, named, own.bos_token_id, pad) if t is not None)
    return {
        "eos_token_id": [end, *(token for token in stops if token not in (end, None))],
        "pad_token_id": pad,
        "decoder_start_token_id": start,
    }


@torch.no_grad()
def _unsupported_reason(backbone: Any, is_text: bool) -> str | None:
    """Why the backbone would give meaningless scores, though it loads and runs. None if it would not."""
    if not is_text:
        has_token = any("cls_token" in name for name, _ in backbone.named_parameters())
        is_masked = getattr(backbone.config, "mask_ratio", 0)
        if is_masked or not has_token:
            return "must have a class token and see every patch, as ViT does"
        return None
    if backbone.config.is_encoder_decoder:
        return None
    # In a causal model, the first position's logits do not depend on the last token.
    first, second = (backbone(input_ids=torch.tensor([[3, 4, last]])).logits[0, 0].float() for last in (5, 6))
    if (first - second).norm() > 1e-3 * first.norm():
        return "is an encoder, which sees the tokens that it should predict"
    return None
