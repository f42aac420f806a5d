"""A causal or an encoder-decoder language model. Its output is each answer's mean loss per token."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from rayfl.core.heartbeat import beat
from rayfl.models.foundation.adapted import Adapted, Representation
from rayfl.models.foundation.layers import Mix
from rayfl.models.foundation.prompts import PADDING, Prompter


class LanguageModel(Adapted):
    def __init__(self, backbone: Any, mix: Mix, prompter: Prompter, batch_size: int) -> None:
        super().__init__(backbone, mix)
        self.prompter = prompter
        self.batch_size = batch_size
        self.decoding = {"beams": 1, "max_new_tokens": 80}  # what `generate` takes unless told otherwise
        self._is_causal = not backbone.config.is_encoder_decoder

    @property
    def representation(self) -> Representation:
        return "token" if self._is_causal else "mean"

    def forward(self, x: Tensor) -> Tensor:
        self.mix.share = self.shares(x)
        prompts, answers = _rows(x[:, 0]), _rows(x[:, 1])
        if self._is_causal:
            inputs = self._padded([torch.cat([p, a[:-1]]) for p, a in zip(prompts, answers, strict=True)])
            # Position t predicts token t + 1, so the first to count is the prompt's last.
            firsts = x.new_tensor([len(prompt) - 1 for prompt in prompts])[:, None]
            counted = inputs["attention_mask"].bool() & (inputs["attention_mask"].cumsum(1) > firsts)
        else:
            start = answers[0].new_tensor([self.backbone.generation_config.decoder_start_token_id])
            decoded = self._padded([torch.cat([start, answer[:-1]]) for answer in answers])
            inputs = self._padded(prompts) | {"decoder_input_ids": decoded["input_ids"]}
            counted = decoded["attention_mask"].bool()
        # The vocabulary's logits are most of a small model's work, so only the answer's positions get them.
        to_logits = self.backbone.get_output_embeddings()
        with to_logits.register_forward_pre_hook(lambda _, states: states[0][counted][None]):
            [logits] = self.backbone(**inputs, use_cache=False).logits
        losses = functional.cross_entropy(logits.float(), torch.cat(answers), reduction="none")
        return torch.stack([part.mean() for part in losses.split([len(answer) for answer in answers])])

    def hidden(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self._padded(_rows(x[:, 0]))
        if self._is_causal:
            output = self.backbone.base_model(**inputs, use_cache=False)
        else:
            output = self.backbone.get_encoder()(**inputs)
        return output.last_hidden_state, inputs["attention_mask"].bool(), inputs["attention_mask"].sum(1) - 1

    def identities(self, x: Tensor) -> list[bytes]:
        return [row.numpy().tobytes() for row in _rows(x[:, 0].cpu())]

    def generate(
        self,
        instructions: str | Sequence[str],
        inputs: str | Sequence[str] = "",
        *,
        beams: int | None = None,
        max_new_tokens: int | None = None,
    ) -> list[str]:
        """An answer to each instruction, by default with the run's own settings."""
        instructions = [instructions] if isinstance(instructions, str) else instructions
        inputs = [inputs] * len(instructions) if isinstance(inputs, str) else inputs
        if not instructions:
            return []
        x, _ = self.prompter.encode(zip(instructions, inputs, [""] * len(inputs), strict=True))
        samples = torch.from_numpy(x).to(self.backbone.device)
        default = self.decoding
        return self.answer(samples, beams or default["beams"], max_new_tokens or default["max_new_tokens"])

    @torch.no_grad()
    def answer(self, x: Tensor, beams: int, max_new_tokens: int) -> list[str]:
        """Prompts of like length are batched together. The samples' own answers are not looked at."""
        tokenizer, stops = self.prompter.tokenizer, self.backbone.generation_config.eos_token_id
        answers = [""] * len(x)
        for batch in (x[:, 0] != PADDING).sum(1).argsort(stable=True).split(self.batch_size):
            beat()
            self.mix.share = self.shares(x[batch])
            inputs = self._padded(_rows(x[batch, 0]), "left" if self._is_causal else "right")
            tokens = self.backbone.generate(**inputs, num_beams=beams, max_new_tokens=max_new_tokens)
            new = tokens[:, inputs["input_ids"].shape[1] if self._is_causal else 1 :]
            # A stop token need not be a special one, which decoding would skip.
            rows = [list(takewhile(lambda token: token not in stops, row)) for row in new.tolist()]
            texts = tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for position, text in zip(batch.tolist(), texts, strict=True):
                answers[position] = text.strip()
        return answers

    def _padded(self, rows: list[Tensor], side: str = "right") -> dict[str, Tensor]:
        tokens = pad_sequence(rows, batch_first=True, padding_value=PADDING, padding_side=side)
        is_real = tokens != PADDING
        pad = self.backbone.generation_config.pad_token_id
        return {"input_ids": tokens.where(is_real, pad), "attention_mask": is_real.long()}


def _rows(tokens: Tensor) -> list[Tensor]:
    lengths = (tokens != PADDING).sum(1).tolist()
    return [row[:length] for row, length in zip(tokens.long(), lengths, strict=True)]
