"""Text and conversations to ids. What a user wrote stays text, whatever it spells."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from jaxslide.checkpoints.tokenizer import Tokenizer

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]
"""Text to continue, or a conversation to reply to."""

END_OF_TURN = "<end_of_turn>"
# Put inside anything in a user's text that could be a control token, until it is encoded.
_BREAK = f"\ue000{secrets.token_hex(8)}\ue001"


def encode(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """The ids of a prompt, with exactly one BOS.

    A list of messages goes through the chat template, ready for the model's reply. A string is
    plain text, unless it begins with the BOS token: then it counts as already rendered by a
    template, and the control tokens in it are real.
    """
    return encode_rendered(tokenizer, render(tokenizer, prompt))


def render(tokenizer: Tokenizer, prompt: Prompt) -> str:
    """The prompt as a text in which whatever spells a control token is one."""
    if not isinstance(prompt, str):
        return _apply_template(tokenizer, prompt, add_generation_prompt=True)
    return prompt if is_rendered(tokenizer, prompt) else _broken(tokenizer, prompt)


def is_rendered(tokenizer: Tokenizer, text: str) -> bool:
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def encode_plain(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"The text is not valid Unicode at character {error.start}. Give it as UTF-8."
        ) from None
    return tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=True, verbose=False
    )


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], *, add_generation_prompt: bool
) -> list[int]:
    return encode_rendered(tokenizer, _apply_template(tokenizer, messages, add_generation_prompt))


def check_messages(messages: Sequence[Message]) -> None:
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
        raise ValueError(
            "A prompt is a string or a list of messages like {'role': 'user', 'content': 'Hi'}."
        )


def _apply_template(
    tokenizer: Tokenizer, messages: Sequence[Message], add_generation_prompt: bool
) -> str:
    check_messages(messages)
    if not tokenizer.chat_template:
        raise ValueError(
            "This tokenizer has no chat template, as is usual for a base model. Give it plain "
            "text (--raw), or use an instruction-tuned checkpoint."
        )
    try:
        return tokenizer.apply_chat_template(
            _broken(tokenizer, list(messages)),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
        )
    except TemplateError as error:
        raise ValueError(f"The chat template refuses these messages: {error}") from None


def _broken(tokenizer: Tokenizer, prompt: Prompt) -> Any:
    openers = {token[0] for token in control_tokens(tokenizer)}
    breaks = str.maketrans({opener: opener + _BREAK for opener in openers})

    def broken(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: broken(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [broken(item) for item in value]
        return value.translate(breaks) if isinstance(value, str) else value

    return broken(prompt)


def control_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    return _control_tokens(tokenizer, tuple(tokenizer.all_special_tokens))


@functools.lru_cache(maxsize=4)  # Gemma has 6,000 added tokens to go through
def _control_tokens(tokenizer: Tokenizer, named: tuple[str, ...]) -> dict[str, int]:
    """`named` only renews the cache when special tokens are added."""
    added = tokenizer.added_tokens_decoder
    return {token.content: index for index, token in added.items() if token.special}


def turn_stop_tokens(tokenizer: Tokenizer, stop_tokens: Sequence[int]) -> tuple[int, ...]:
    """`stop_tokens` and the end-of-turn marker, which some checkpoints forget to list."""
    marker = control_tokens(tokenizer).get(END_OF_TURN)
    return (*stop_tokens, *([] if marker is None or marker in stop_tokens else [marker]))


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("role"), str)


def encode_rendered(tokenizer: Tokenizer, text: str) -> list[int]:
    controls = control_tokens(tokenizer)
    longest_first = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
    ids = []
    for piece in filter(None, re.split(f"({longest_first or '$^'})", text)):
        if piece in controls:
            ids.append(controls[piece])
        else:
            ids += encode_plain(tokenizer, piece.replace(_BREAK, ""))
    return _with_one_bos(tokenizer, ids)


def _with_one_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    if (bos := tokenizer.bos_token_id) is None:
        return ids
    leading = next((i for i, token in enumerate(ids) if token != bos), len(ids))
    return [bos, *ids[leading:]]
