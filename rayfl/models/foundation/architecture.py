"""The model `hf`: a frozen Hugging Face backbone, of which only low-rank adapters train (Hu et al., 2022).

A text encoder may train whole instead.
"""

from typing import Annotated, Any, Literal, Self

from numpy.typing import NDArray
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt
from torch import nn

from rayfl.core.errors import InputError, suggest
from rayfl.core.model import Shape
from rayfl.core.options import one_or_many
from rayfl.models.architecture import Architecture
from rayfl.models.foundation.adapted import Representation
from rayfl.models.foundation.chat import end_of_turn
from rayfl.models.foundation.encoder import AdaptedEncoder, WholeEncoder
from rayfl.models.foundation.encoder_tokens import TextTokenizer, most_tokens
from rayfl.models.foundation.language import LanguageModel
from rayfl.models.foundation.layers import AdaptedLinear, LowRank, Mix, Mixed
from rayfl.models.foundation.loading import (
    Origin,
    load_backbone,
    load_config,
    load_encoder,
    load_preprocessing,
    load_tokenizer,
    load_writing_tokenizer,
)
from rayfl.models.foundation.prompts import PADDING, TEMPLATE, Prompter, checked_template
from rayfl.models.foundation.vision import VisionModel
from rayfl.models.inputs import Inputs
from rayfl.models.pixels import Images, Pixels, find_range
from rayfl.models.size_limit import require_memory

_QKV = "c_attn"  # GPT-2's queries, keys and values, side by side
_ATTENTION = ("q", "v", "q_proj", "v_proj", "query", "value", _QKV, "qkv_proj", "query_key_value")
_ENCODER_ATTENTION = (*_ATTENTION, "q_lin", "v_lin", "query_proj", "value_proj", "Wqkv")


class HuggingFaceModel(Architecture):
    """A language model for instructions; or a text encoder or a vision transformer, with a new head."""

    needs_loop = "its backbone is large, and is nearly all of the work"
    examples = 2
    scoring_options = ("eval_batch_size",)

    backbone: str = "distilbert/distilgpt2"  # a name on the hub, or a folder
    rank: PositiveInt = 8
    alpha: PositiveFloat = 16.0  # an adapter's output is scaled by alpha / rank
    dropout: float = Field(0.05, ge=0, lt=1)
    layers: Annotated[tuple[str, ...], one_or_many] = ()  # ends of names; default: queries and values
    template: Annotated[str, AfterValidator(checked_template)] = TEMPLATE
    chat: bool = (
        True  # whether to use the backbone's stop tokens, and its chat format unless `template` is set
    )
    prompt_tokens: int = Field(512, ge=2)
    size: PositiveInt | None = None  # of an image's side; default: the backbone's own
    pixels: Pixels = "auto"
    eval_batch_size: PositiveInt = 32
    dtype: Literal["float32", "bfloat16"] = "float32"  # of the backbone; adapters are float32
    trust_remote_code: bool = False
    train: Literal["adapters", "whole"] = "adapters"  # of a text encoder
    pooling: Representation = "mean"  # what a text encoder's head takes: all tokens' mean, or the first token

    _classifies_text: bool = False
    _most_tokens: int | None = None

    @property
    def pass_size(self) -> int:
        return self.eval_batch_size

    def head_name(self) -> str | None:
        return "head" if self._classifies_text or self._takes_images() else None

    def for_inputs(self, inputs: Inputs, per_position: bool) -> Self:
        if per_position:
            raise InputError("model: hf gives one output for each sample, not for each position. Try lstm.")
        settled = self.model_copy()
        settled._classifies_text, settled._most_tokens = inputs.is_text, inputs.most_tokens
        return settled

    def for_data(self, images: Images) -> tuple[Self, list[str]]:
        if self.pixels != "auto" or images.x.ndim != 4 or not self._takes_images():
            return self, []
        pixels, notices = find_range(images)
        return self.model_copy(update={"pixels": pixels}), notices

    def tokenized(self, texts: NDArray[Any], new_tokens: int) -> tuple[NDArray[Any], list[str]]:
        self._require_text()
        prompter = self._prompter()
        x, cut = prompter.encode(texts.tolist())
        config = load_config(self._origin())
        prompts, answers = (x != PADDING).sum(2).T  # their lengths
        longest = answers.clip(min=new_tokens) + (0 if config.is_encoder_decoder else prompts.max())
        need = max(longest.max(), prompts.max())
        room = getattr(config, "max_position_embeddings", None)
        if room and need > room:
            raise InputError(
                f"model: {self.backbone} takes {room} tokens, but a prompt has up to {prompts.max()} and an "
                f"answer up to {answers.clip(min=new_tokens).max()}. Lower model.prompt_tokens or "
                "task.max_new_tokens: an answer in the data is never cut."
            )
        notices = []
        if prompter.is_chat:
            notices.append("Prompts are in the backbone's chat format. model.chat=false turns that off.")
        if cut:
            notices.append(
                f"{cut} of {len(x)} prompts lose their middle, to fit {self.prompt_tokens} tokens."
            )
        return x, notices

    def tokenized_text(self, texts: NDArray[Any], length: int | None) -> tuple[NDArray[Any], list[str]]:
        self._require_text()
        tokenizer = load_tokenizer(self._origin())
        room = most_tokens(self._encoder(), tokenizer)
        if length and length > room:
            raise InputError(f"data.tokens.length: {self.backbone} takes at most {room} tokens, not {length}")
        return TextTokenizer(tokenizer, length or room).encode(texts.tolist())

    def build(self, shape: Shape, classes: int) -> nn.Module:
        if self._classifies_text:
            return self._text_classifier(classes)
        is_text = not self._takes_images()
        if len(shape) != (2 if is_text else 3):
            wanted = "instructions" if is_text else "images"
            hint = ". To classify a column of text, name it in data.text." if is_text else ""
            raise InputError(
                f"model.backbone: {self.backbone} takes {wanted}, but a sample has shape {shape}{hint}"
            )
        self._refuse(("size",) if is_text else ("template", "prompt_tokens"), self.backbone)
        self._refuse(("train", "pooling"), f"{self.backbone}, only to an encoder of data.text")
        if self.size:
            require_memory("model.size", f"{self.examples} images", 4 * self.examples * 3 * self.size**2)
        backbone = load_backbone(self._origin(), self.dtype, is_text)
        mix = Mix()
        self._add_adapters(backbone, mix, _ATTENTION)
        if is_text:
            stops = backbone.generation_config.eos_token_id
            prompter = self._prompter()
            backbone.generation_config.eos_token_id = (
                sorted({prompter.end, *stops}) if self.chat else [prompter.end]
            )
            return LanguageModel(backbone, mix, prompter, self.eval_batch_size)
        expected = load_preprocessing(self._origin())
        pixels = (-1.0, 1.0) if self.pixels == "auto" else self.pixels
        return VisionModel(backbone, mix, expected._replace(size=self.size or expected.size), classes, pixels)

    def _text_classifier(self, classes: int) -> nn.Module:
        self._refuse(("size", "template"), "a text encoder")
        self._refuse(("prompt_tokens",), "a text encoder. Set data.tokens.length.")
        backbone, tokenizer = self._encoder(), load_tokenizer(self._origin())
        tokens = TextTokenizer(tokenizer, self._most_tokens or most_tokens(backbone, tokenizer))
        if self.train == "whole":
            return WholeEncoder(backbone, tokens, self.pooling, classes)
        mix = Mix()
        self._add_adapters(backbone, mix, _ENCODER_ATTENTION)
        return AdaptedEncoder(backbone, mix, tokens, self.pooling, classes)

    def _encoder(self) -> Any:
        if self.train == "whole":
            self._refuse(("rank", "alpha", "dropout", "layers"), "train: whole, which has no adapters")
            self._refuse(("dtype",), "train: whole. For bfloat16, set engine.precision.")
        return load_encoder(self._origin(), self.dtype, is_frozen=self.train == "adapters")

    def _require_text(self) -> None:
        if self._takes_images():
            raise InputError(f"model.backbone: {self.backbone} takes images, but the data is text")

    def _refuse(self, options: tuple[str, ...], target: str) -> None:
        for option in options:
            if getattr(self, option) != type(self).model_fields[option].default:
                raise InputError(f"model.{option} does not apply to {target}")

    def _add_adapters(self, backbone: Any, mix: Mix, usual: tuple[str, ...]) -> None:
        to_logits = backbone.get_output_embeddings()
        maps = {n: m for n, m in backbone.named_modules() if _sizes(m) and m is not to_logits}

        def ending_in(*ends: str) -> list[str]:
            return [name for name in maps if f".{name}".endswith(tuple(f".{end}" for end in ends))]

        known = {name.rpartition(".")[2] for name in maps}
        for end in self.layers:
            if not ending_in(end):
                raise InputError(f"model.layers: {self.backbone} has no layer {end!r}. {suggest(end, known)}")
        chosen = ending_in(*(self.layers or usual))
        if not chosen:
            raise InputError(f"model.layers: say which of {self.backbone}'s to adapt. {suggest('', known)}")
        size = 4 * self.rank * sum(sum(_sizes(maps[name])) for name in chosen)
        require_memory("model.rank", "the adapters", size)
        for name in chosen:
            inputs, outputs = _sizes(maps[name])
            branch = LowRank(inputs, outputs, self.rank, qkv=name.endswith(_QKV) and outputs == 3 * inputs)
            adapter = Mixed(branch, mix, self.dropout)
            backbone.set_submodule(name, AdaptedLinear(maps[name], adapter, self.alpha / self.rank))

    def _origin(self) -> Origin:
        return Origin.of(self.backbone, self.trust_remote_code)

    def _takes_images(self) -> bool:
        return hasattr(load_config(self._origin()), "num_channels")

    def _prompter(self) -> Prompter:
        tokenizer = load_writing_tokenizer(self._origin())
        has_format = bool(tokenizer.chat_template) and not load_config(self._origin()).is_encoder_decoder
        if not (self.chat and has_format and self.template == TEMPLATE):
            return Prompter(tokenizer, self.template, self.prompt_tokens)
        try:
            end_of_turn(tokenizer)
        except Exception as error:
            raise InputError(
                f"model.backbone: {self.backbone}'s chat template fails ({error}). Set model.chat: false."
            ) from error
        return Prompter(tokenizer, "{instruction}", self.prompt_tokens, is_chat=True)


def _sizes(layer: nn.Module) -> tuple[int, ...]:
    """The inputs and outputs of a linear map. GPT-2's `Conv1D` is one, with its weight transposed."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return tuple(layer.get_parameter("weight").shape) if type(layer).__name__ == "Conv1D" else ()
