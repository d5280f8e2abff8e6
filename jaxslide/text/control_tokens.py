"""Control tokens, such as the markers of a turn, and how users' text is kept from spelling one."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.text.messages import TextPrompt

END_OF_TURN = "<end_of_turn>"
# Put inside anything in a user's text that could be a control token, until it is encoded.
ESCAPE = f"\ue000{secrets.token_hex(8)}\ue001"


def control_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    return _control_tokens(tokenizer, tuple(tokenizer.all_special_tokens))


@functools.lru_cache(maxsize=4)  # Gemma has 6,000 added tokens to go through
def _control_tokens(tokenizer: Tokenizer, named: tuple[str, ...]) -> dict[str, int]:
    """`named` only renews the cache when special tokens are added."""
    added = tokenizer.added_tokens_decoder
    return {token.content: index for index, token in added.items() if token.special}


def with_end_of_turn(tokenizer: Tokenizer, stop_tokens: Sequence[int]) -> list[int]:
    """`stop_tokens` and the end-of-turn marker, which some checkpoints forget to list."""
    marker = control_tokens(tokenizer).get(END_OF_TURN)
    if marker is None or marker in stop_tokens:
        return list(stop_tokens)
    return [*stop_tokens, marker]


def escaped(tokenizer: Tokenizer, prompt: TextPrompt) -> Any:
    """The prompt with `ESCAPE` after every character that could begin a control token."""
    openers = {token[0] for token in control_tokens(tokenizer)}
    table = str.maketrans({opener: opener + ESCAPE for opener in openers})

    def escape(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [escape(item) for item in value]
        return value.translate(table) if isinstance(value, str) else value

    return escape(prompt)
