"""The chat format that an instruction-tuned model was trained with."""

from datetime import date
from typing import Any

# Some templates print today's date, which would change the prompts from one day to the next.
_DATE = date(2024, 7, 26)
_ANSWER = "answer"


def chat_prompt(tokenizer: Any, request: str) -> str:
    """One turn of the user's, and the cue to answer it. The text has its special tokens already."""
    return _rendered(tokenizer, [{"role": "user", "content": request}], add_generation_prompt=True)


def end_of_turn(tokenizer: Any) -> int:
    """The token that closes an answer. In many models it is not the end-of-sequence token."""
    turns = [{"role": "user", "content": "question"}, {"role": "assistant", "content": _ANSWER}]
    closing = _rendered(tokenizer, turns, add_generation_prompt=False).rpartition(_ANSWER)[2]
    added = {number for text, number in tokenizer.get_added_vocab().items() if text.strip()}
    tokens = tokenizer(closing, add_special_tokens=False)["input_ids"]
    return next((token for token in tokens if token in added), tokenizer.eos_token_id)


def _rendered(tokenizer: Any, turns: list[dict[str, str]], add_generation_prompt: bool) -> str:
    return tokenizer.apply_chat_template(
        turns,
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        strftime_now=_DATE.strftime,
        enable_thinking=False,  # the data's answers have no reasoning before them
    )
