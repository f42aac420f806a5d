"""From texts, or pairs of texts, to what an encoder takes.

A sample is two rows, each padded with −1: the token numbers, and each token's type. The type says which
text of a pair the token belongs to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.models.foundation.prompts import PADDING

_ROWS_AT_ONCE = 4096
_MOST_UNKNOWN = 0.2  # a share of the tokens


@dataclass(frozen=True)
class TextTokenizer:
    tokenizer: Any
    most_tokens: int  # of a sample, with the special tokens

    def encode(self, texts: Sequence[Sequence[str]]) -> tuple[NDArray[np.int32], list[str]]:
        """The samples for rows of one or two texts, and notices. Of a pair, the longer text is cut first."""
        count = len(texts[0])
        least = self.tokenizer.num_special_tokens_to_add(pair=count == 2) + count
        if self.most_tokens < least:
            raise InputError(
                f"data.tokens.length: {self.most_tokens} leaves no room for text beside the tokenizer's "
                f"special tokens. Set at least {least}."
            )
        rows: list[NDArray[np.int32]] = []
        cut = 0
        for start in range(0, len(texts), _ROWS_AT_ONCE):
            columns = [list(column) for column in zip(*texts[start : start + _ROWS_AT_ONCE], strict=True)]
            tokens = self.tokenizer(*columns, verbose=False)
            if too_long := sum(len(ids) > self.most_tokens for ids in tokens["input_ids"]):
                tokens = self.tokenizer(*columns, truncation=True, max_length=self.most_tokens)
                cut += too_long
            types = tokens.get("token_type_ids") or [[0] * len(ids) for ids in tokens["input_ids"]]
            rows += [np.array(pair, np.int32) for pair in zip(tokens["input_ids"], types, strict=True)]
        x = np.full((len(rows), 2, max(1, *(row.shape[1] for row in rows))), PADDING, np.int32)
        x[:, 0, 0], x[:, 1, 0] = self._padding, 0  # an empty text must leave a position to attend to
        for sample, row in zip(x, rows, strict=True):
            sample[:, : row.shape[1]] = row
        return x, self._notices(x, cut)

    def _notices(self, x: NDArray[np.int32], cut: int) -> list[str]:
        notices = []
        if cut:
            notices.append(f"{cut:,} of {len(x):,} samples lose their end, to fit {self.most_tokens} tokens.")
        ids = x[:, 0]
        unknown = np.count_nonzero(ids == self.tokenizer.unk_token_id)
        known = np.count_nonzero(~np.isin(ids, [PADDING, *self.tokenizer.all_special_ids]))
        if unknown > _MOST_UNKNOWN * (known + unknown):
            notices.append(
                Caution(
                    f"{unknown / (known + unknown):.0%} of the tokens are unknown to the backbone's "
                    "tokenizer. Was the backbone trained on this language?"
                )
            )
        return notices

    def inputs(self, x: Tensor) -> dict[str, Tensor]:
        """The encoder's arguments for a batch, which is cut to its longest text."""
        if not torch.compiler.is_exporting():  # an exported program's shapes cannot depend on its data
            x = x[..., : int((x[:, 0] != PADDING).sum(1).max())]
        ids, types = x.long().unbind(1)
        is_real = ids != PADDING
        inputs = {"input_ids": ids.where(is_real, self._padding), "attention_mask": is_real.long()}
        if "token_type_ids" in self.tokenizer.model_input_names:
            inputs["token_type_ids"] = types.where(is_real, 0)
        return inputs

    @property
    def _padding(self) -> int:
        return self.tokenizer.pad_token_id or 0


def most_tokens(encoder: Any, tokenizer: Any) -> int:
    """Of one sample. RoBERTa numbers its positions from its padding token on, and so has fewer."""
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    skipped = getattr(table, "padding_idx", None)
    positions = getattr(encoder.config, "max_position_embeddings", None) or tokenizer.model_max_length
    return min(tokenizer.model_max_length, positions - (0 if skipped is None else skipped + 1))
