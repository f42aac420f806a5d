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
    conversion = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        with _quietly():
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


@contextmanager
def _quietly() -> Iterator[None]:
    from transformers import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def save_pretrained(folder: Path, backbone: Any, tokenizer: Any) -> None:
    """Writes a folder that `model.backbone` can name."""
    with _quietly():
        backbone.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


@lru_cache(maxsize=1)
def load_config(origin: Origin) -> Any:
    with _transformers(origin) as library:
        return library.AutoConfig.from_pretrained(origin.name, trust_remote_code=origin.trusts_code)


@lru_cache(maxsize=1)
def load_tokenizer(origin: Origin) -> Any:
    with _transformers(origin) as library:
        return library.AutoTokenizer.from_pretrained(origin.name, trust_remote_code=origin.trusts_code)


def load_writing_tokenizer(origin: Origin) -> Any:
    tokenizer = load_tokenizer(origin)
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
        backbone = _pretrained(loader, origin, dtype)
        if is_text:  # drop the backbone's own settings for sampling and penalties
            tokens = _special_tokens(backbone, load_writing_tokenizer(origin))
            backbone.generation_config = library.GenerationConfig(**tokens)
        if problem := _unsupported_reason(backbone.eval(), is_text):
            raise InputError(f"model.backbone: {origin.name} {problem}")
    freeze(backbone)
    return backbone


def _pretrained(loader: Any, origin: Origin, dtype: str) -> Any:
    backbone, report = loader.from_pretrained(
        origin.name,
        dtype=getattr(torch, dtype),
        trust_remote_code=origin.trusts_code,
        use_safetensors=True,  # never a pickle
        output_loading_info=True,
    )
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise InputError(f"model.backbone: {origin.name} has no weights for {missing[0]}")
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


def load_encoder(origin: Origin, dtype: str, is_frozen: bool) -> Any:
    """A copy of a text encoder, whose layers may be replaced."""
    return copy.deepcopy(_encoder(origin, dtype, is_frozen))


@lru_cache(maxsize=1)
def _encoder(origin: Origin, dtype: str, is_frozen: bool) -> Any:
    with _transformers(origin) as library, seeded_torch(0, "backbone"):
        is_seq2seq = load_config(origin).is_encoder_decoder
        encoder = None if is_seq2seq else _pretrained(library.AutoModel, origin, dtype).eval()
        if problem := _unfit_encoder_reason(encoder, load_tokenizer(origin)):
            raise InputError(f"model.backbone: {origin.name} {problem}")
    assert encoder is not None
    for name, parameter in encoder.named_parameters():
        parameter.requires_grad_(not name.startswith("pooler"))  # the head does not use it
    if is_frozen:
        freeze(encoder)
    return encoder


@torch.no_grad()
def _unfit_encoder_reason(encoder: Any, tokenizer: Any) -> str | None:
    """Why it could not classify text, or would give misleading scores. None if neither holds."""
    no_encoder = "is no encoder. To classify text, name one, such as sentence-transformers/all-MiniLM-L6-v2."
    if encoder is None:
        return no_encoder
    words = sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
    if len(words) < 2:
        return "has no tokenizer. Write one to its folder with save_pretrained."
    if len(tokenizer) > encoder.config.vocab_size:
        return f"has {encoder.config.vocab_size} embeddings, but its tokenizer has {len(tokenizer)} tokens"

    def states(ids: list[int], padding: int = 0) -> torch.Tensor:
        padded = torch.tensor([ids + [tokenizer.pad_token_id or 0] * padding])
        mask = torch.tensor([[1] * len(ids) + [0] * padding])
        return encoder(input_ids=padded, attention_mask=mask).last_hidden_state[0, : len(ids)].float()

    text = [words[0], words[-1]] * 3
    plain = states(text)
    if torch.allclose(plain[0], states([*text[:-1], words[0]])[0], rtol=1e-6, atol=1e-7):
        return no_encoder  # its first position does not see the last
    rounding = 1e-3 if encoder.dtype == torch.float32 else 5e-2
    if (states(text, padding=6) - plain).norm() > rounding * plain.norm():
        return "lets padding change its states, so a text's score would depend on the rest of its batch"
    return None
