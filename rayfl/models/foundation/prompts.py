"""From instructions to tokens.

A sample is two rows of token numbers, each padded with −1: the prompt, and the answer with its end token.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayfl.core.errors import InputError
from rayfl.models.foundation.chat import chat_prompt, end_of_turn

PADDING = -1
TEMPLATE = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"


def checked_template(template: str) -> str:
    try:
        fields = {name for _, name, _, _ in Formatter().parse(template) if name is not None}
    except ValueError as error:
        raise InputError(f"{error}. Write a brace itself as {{{{ or }}}}.") from error
    if not {"instruction"} <= fields <= {"instruction", "input"}:
        raise InputError("a template has {instruction}, and perhaps {input}, and no other field")
    return template


@dataclass(frozen=True)
class Prompter:
    tokenizer: Any
    template: str
    most_tokens: int  # of a prompt
    is_chat: bool = False  # whether the filled template is a user's turn, in the tokenizer's chat format

    @property
    def end(self) -> int:
        """The token that follows an answer."""
        return end_of_turn(self.tokenizer) if self.is_chat else self.tokenizer.eos_token_id

    def prompt(self, instruction: str, input: str) -> str:
        """The filled template. An empty `input` drops its paragraph.

        If the template has no {input}, the input follows the instruction.
        """
        if "{input}" not in self.template:
            instruction = "\n\n".join(filter(None, (instruction, input)))
        paragraphs = self.template.split("\n\n")
        kept = [part for part in paragraphs if input or "{input}" not in part or "{instruction}" in part]
        filled = "\n\n".join(kept).format(instruction=instruction, input=input)
        return chat_prompt(self.tokenizer, filled) if self.is_chat else filled

    def encode(self, records: Iterable[Sequence[str]]) -> tuple[NDArray[np.int32], int]:
        """The samples for (instruction, input, answer) records, and how many prompts were cut.

        A long prompt loses its middle, so that its opening and the cue to answer both stay.
        """
        instructions, inputs, outputs = zip(*records, strict=True)
        texts = list(map(self.prompt, instructions, inputs))
        whole = self.tokenizer(texts, add_special_tokens=not self.is_chat, verbose=False)["input_ids"]
        most, half = self.most_tokens, self.most_tokens // 2
        prompts = [ids if len(ids) <= most else ids[:half] + ids[half - most :] for ids in whole]
        answers = self.tokenizer(list(outputs), add_special_tokens=False, verbose=False)["input_ids"]
        end = self.end
        answers = [[*ids, end] for ids in answers]
        x = np.full((len(prompts), 2, max(map(len, (*prompts, *answers)))), PADDING, np.int32)
        for sample, rows in zip(x, zip(prompts, answers, strict=True), strict=True):
            for row, ids in zip(sample, rows, strict=True):
                row[: len(ids)] = ids
        return x, sum(len(ids) > most for ids in whole)
