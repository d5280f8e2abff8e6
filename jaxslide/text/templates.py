"""A tokenizer's chat template, and what trial conversations show about it."""

import functools
import os
import re
from typing import Any, Literal, NamedTuple

import jinja2

from jaxslide.checkpoints.tokenizer import Tokenizer

Ending = Literal["prompted", "continued", "closed"]
"""After the last message: the start of a reply, nothing at all, or only that message's end."""

_FIRST, _SECOND, _THIRD, _UNREAD = (f"739104826{n}" for n in range(4))  # the texts of the trials
_CALL = {"id": "123456789", "function": {"name": "f", "arguments": {}}}
_BEFORE_A_RESULT: list[dict[str, Any]] = [
    {"role": "user", "content": _FIRST},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
]


class Conversation(NamedTuple):
    """All that a template is given."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    arguments: dict[str, Any]


class ChatTemplate:
    """Renders conversations with transformers.

    Attributes:
        words: Every name and every string in its source.
        tags: Its strings that are more than a word, such as "</think>". It may look for these.
        text: All the text in its source that it could write.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        sources = tokenizer.chat_template or ""
        source = "".join(sources.values()) if isinstance(sources, dict) else sources
        self.exists = bool(source)
        try:
            tokens = list(jinja2.Environment().lexer.tokenize(source))
        except jinja2.TemplateError:
            tokens = []  # `render` reports it, so that plain text still works
        strings = {token.value for token in tokens if token.type == "string"}
        self.words = strings | {token.value for token in tokens if token.type == "name"}
        self.tags = {s for s in strings if len(s.strip()) > 1 and re.search(r"[^\w\s]", s)}
        self.text = " ".join(token.value for token in tokens if token.type in ("string", "data"))
        self.takes_parts = functools.cache(self._takes_parts)

    def render(self, conversation: Conversation, ending: Ending) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                conversation.messages,
                tools=conversation.tools or None,
                tokenize=False,
                add_generation_prompt=ending == "prompted",
                continue_final_message=ending == "continued",
                **conversation.arguments,
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"The chat template refuses these messages: {error}") from None

    def try_render(self, conversation: Conversation, ending: Ending) -> str | None:
        try:
            return self.render(conversation, ending)
        except ValueError:
            return None

    @functools.cached_property
    def between_turns(self) -> str:
        """What it writes between the text of a reply and the text of the next message."""
        rendered = self._trial(user=_FIRST, assistant=_SECOND, last=_THIRD)
        return rendered.partition(_SECOND)[2].rpartition(_THIRD)[0]

    @functools.cached_property
    def after_last_reply(self) -> str:
        return self._trial(user=_FIRST, assistant=_SECOND).partition(_SECOND)[2]

    @functools.cached_property
    def start_of_reply(self) -> str:
        """What it adds to a conversation to prompt for a reply."""
        question = Conversation([{"role": "user", "content": _FIRST}], [], {})
        prompted, closed = self.try_render(question, "prompted") or "", self._trial(user=_FIRST)
        return prompted.removeprefix(closed) if closed and prompted.startswith(closed) else ""

    @functools.cached_property
    def end_of_reply(self) -> str:
        """The marker that follows every reply, which may be plain text. "" if there is none."""
        return shared_start(self.after_last_reply, self.between_turns).strip().partition("\n")[0]

    @functools.cached_property
    def sample(self) -> str:
        """A conversation with every ordinary kind of turn, and so with all of their markers."""
        turns = {"user": _FIRST, "assistant": _SECOND, "last": _THIRD}
        return self._trial(system=_FIRST, **turns) or self._trial(**turns)

    @functools.cached_property
    def skips_empty(self) -> bool:
        """Whether it writes nothing at all for a tool's result that is empty."""
        result = {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": _SECOND}
        texts = [
            self.try_render(Conversation([*_BEFORE_A_RESULT, result, *more], [], {}), "closed")
            for more in ([], [result | {"content": ""}], [result | {"content": {}}])
        ]
        return texts[0] is not None and texts[0] in texts[1:]

    def _takes_parts(self, role: str) -> bool:
        """Whether it writes out every part of a message with this role, and not as a list."""
        parts = [{"type": "text", "text": text, "id": _UNREAD} for text in (_SECOND, _THIRD)]
        user = {"role": "user", "content": _FIRST}
        message = {"role": role, "content": parts}
        trials: dict[str, list[Any]] = {
            "user": [message],
            "assistant": [user, message],
            "tool": [*_BEFORE_A_RESULT, message | {"name": "f", "tool_call_id": _CALL["id"]}],
        }
        messages = trials.get(role, [message, user])
        rendered = self.try_render(Conversation(messages, [], {}), "closed") or ""
        return _SECOND in rendered and _THIRD in rendered and _UNREAD not in rendered

    def _trial(self, last: str | None = None, **texts: str) -> str:
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        messages += [{"role": "user", "content": last}] if last else []
        return self.try_render(Conversation(messages, [], {}), "closed") or ""


def shared_start(first: str, second: str) -> str:
    """How both texts begin, without half of a tag or a word in which they then differ."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071  these are no paths
    if shared in (first, second):
        return shared
    return shared[: max(map(shared.rfind, " \n>]")) + 1]
