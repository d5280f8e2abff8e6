"""Telling a template's control tokens from those that the messages only spell.

The template has to see the real text, since some read tags in it. So it renders the conversation a
second time, with a stand-in for each character at which a control token could begin. The control
tokens that are still there are the template's own.
"""

import re
from collections.abc import Collection
from typing import Any

from jaxslide.text.templates import Conversation, Ending
from jaxslide.text.vocabulary import Rendered, Vocabulary, any_of, disguised, is_disguise_of

_WRITTEN_BY_THE_MODEL = ("content", "reasoning_content", "reasoning", "thinking")


def guard(
    vocabulary: Vocabulary, conversation: Conversation, ending: Ending, text: str
) -> Rendered:
    """`text`, which is what the template gives for `conversation`, with its guarded form."""
    found = vocabulary.pattern.findall(text)
    harmless = _Disguiser(vocabulary, set(found)).conversation(conversation)
    if not found or harmless == conversation:
        return Rendered(text, text)

    guarded = vocabulary.template.try_render(harmless, ending) or ""
    if is_disguise_of(guarded, text):
        return Rendered(text, guarded)
    if vocabulary.pattern.findall(guarded) == found:  # the messages have added none
        return Rendered(text, text)
    spelled = sorted(set(vocabulary.pattern.findall(str(conversation)))) or ["a control token"]
    raise ValueError(
        f"The messages spell {', '.join(spelled)}, and the chat template treats that in a way "
        "that cannot be kept apart from its own markers. Take it out of the text."
    )


class _Disguiser:
    """Changes text as little as is safe, so that the template treats it as it does the real text.

    Whole tokens are not enough to look for. A template joins parts and cuts pieces out of them, so
    any "<" may come to begin a token, and it may put "<" and ">" around a name.
    """

    def __init__(self, vocabulary: Vocabulary, tokens: set[str]) -> None:
        self._vocabulary, self._tokens = vocabulary, tokens
        self._longest = max(map(len, tokens), default=0)
        self._openers = any_of({token[0] for token in tokens})
        self._names = {token.strip("<|/>[]") for token in tokens} - vocabulary.template.words

    def conversation(self, conversation: Conversation) -> Conversation:
        return Conversation(
            [self._message(message) for message in conversation.messages],
            self._value(conversation.tools),
            {name: self._value(value) for name, value in conversation.arguments.items()},
        )

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        changed = {}
        for field, value in message.items():
            is_reply = message["role"] == "assistant" and field in _WRITTEN_BY_THE_MODEL
            allowed = self._vocabulary.reply_tokens if is_reply else ()
            changed[field] = value if field == "role" else self._value(value, allowed)
        return changed

    def _value(self, value: Any, allowed: Collection[str] = ()) -> Any:
        if isinstance(value, dict):
            return {self._value(key): self._value(item, allowed) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, allowed) for item in value]
        return self._text(value, allowed) if isinstance(value, str) else value

    def _text(self, text: str, allowed: Collection[str]) -> str:
        if (name := text.strip()) and name in self._names:
            return text.replace(name, name[:-1] + disguised(name[-1]))
        if not self._openers.search(text):
            return text
        tags = any_of(self._vocabulary.template.tags).finditer(text)
        in_a_tag = {position for tag in tags for position in range(*tag.span())}
        end = len(text.rstrip())

        def disguise(opener: re.Match[str]) -> str:
            start = opener.start()
            rest = text[start : min(start + self._longest, end)]
            if whole := [token for token in self._tokens if rest.startswith(token)]:
                is_safe = all(token in allowed for token in whole)
            else:
                is_safe = start in in_a_tag and not any(t.startswith(rest) for t in self._tokens)
            return opener[0] if is_safe else disguised(opener[0])

        return self._openers.sub(disguise, text)
