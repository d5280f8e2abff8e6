"""Text and conversations to ids. What a user wrote stays text, whatever it spells."""

import re
from collections.abc import Sequence

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.text.control_tokens import ESCAPE, control_tokens
from jaxslide.text.messages import Message, TextPrompt
from jaxslide.text.templates import apply_template, render


def encode(tokenizer: Tokenizer, prompt: TextPrompt) -> list[int]:
    """The ids of a prompt, with exactly one BOS.

    A list of messages goes through the chat template, ready for the model's reply. A string is
    plain text, unless it begins with the BOS token: then it counts as already rendered by a
    template, and the control tokens in it are real.
    """
    return encode_rendered(tokenizer, render(tokenizer, prompt))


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
    return encode_rendered(tokenizer, apply_template(tokenizer, messages, add_generation_prompt))


def encode_rendered(tokenizer: Tokenizer, text: str) -> list[int]:
    controls = control_tokens(tokenizer)
    longest_first = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
    ids = []
    for piece in filter(None, re.split(f"({longest_first or '$^'})", text)):
        if piece in controls:
            ids.append(controls[piece])
        else:
            ids += encode_plain(tokenizer, piece.replace(ESCAPE, ""))
    return _with_one_bos(tokenizer, ids)


def _with_one_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    if (bos := tokenizer.bos_token_id) is None:
        return ids
    leading = next((i for i, token in enumerate(ids) if token != bos), len(ids))
    return [bos, *ids[leading:]]
