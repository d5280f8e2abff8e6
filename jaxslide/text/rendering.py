"""From messages to the text that the model reads, with nothing lost on the way."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxslide.text.messages import LEARNING_FLAGS, parts_of
from jaxslide.text.sentinels import Trace, trace
from jaxslide.text.templates import ChatTemplate, Conversation, Ending
from jaxslide.text.tool_schemas import with_whole_tools
from jaxslide.text.tools import Tools, read_tools
from jaxslide.text.values import check_json, meaningful_fields, to_plain
from jaxslide.text.vocabulary import (
    Rendered,
    Vocabulary,
    any_of,
    check_text,
    disguised,
    is_disguise_of,
)

# Arguments of `apply_chat_template` that jaxslide sets itself.
_RESERVED = (
    "messages",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)


class Rendering(NamedTuple):
    """A conversation, its text, where its messages are in it, and the fields that play no part."""

    conversation: Conversation
    rendered: Rendered
    trace: Trace
    unused_fields: set[str]


def render_messages(
    vocabulary: Vocabulary,
    messages: list[dict[str, Any]],
    ending: Ending,
    tools: Tools | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> Rendering:
    """Apply the chat template to what `read_messages` gave."""
    template = vocabulary.template
    if not template.exists:
        raise ValueError(
            "This tokenizer has no chat template, as is usual for a base model and for Ollama's "
            "files. Give a base model plain text (--raw). Otherwise name a template, with "
            'load_tokenizer(..., chat_template="gemma3") or --chat-template gemma3, or another '
            "model's tokenizer, with --tokenizer."
        )
    conversation = Conversation(
        [_for_template(template, message) for message in messages],
        read_tools(tools),
        read_template_arguments(arguments),
    )
    unused = unused_fields(template, conversation)
    conversation = with_whole_tools(template, conversation, ending)
    try:
        text = check_text(template.render(conversation, ending))
    except ValueError as error:
        raise ValueError(f"{error}{_hint_about_roles(template, messages)}") from None
    where = trace(template, conversation, ending, text)
    return Rendering(conversation, guard(vocabulary, conversation, ending, text), where, unused)


def read_template_arguments(arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(arguments, Mapping | None):
        raise ValueError(f"chat_template_kwargs is a dict, not {arguments!r:.40}.")
    given = {name: to_plain(value) for name, value in (arguments or {}).items()}
    if reserved := [name for name in given if name in _RESERVED]:
        raise ValueError(
            f"chat_template_kwargs cannot set `{reserved[0]}`. Tools go in tools=, and a final "
            "assistant message is continued."
        )
    return check_json(given, "chat_template_kwargs")


def _for_template(template: ChatTemplate, message: dict[str, Any]) -> dict[str, Any]:
    """The message without its pictures, and with its parts joined if the template needs that."""
    parts = [{k: v for k, v in part.items() if k != "image"} for part in parts_of(message)]
    if not parts:
        return message
    is_only_text = all(part["type"] == "text" and not _extras(part) for part in parts)
    if is_only_text and not template.takes_parts(message["role"]):
        return message | {"content": "\n".join(part["text"] for part in parts)}
    return message | {"content": parts}


def _extras(part: dict[str, Any]) -> list[str]:
    return list(meaningful_fields(part, ("type", "text")))


def _hint_about_roles(template: ChatTemplate, messages: list[dict[str, Any]]) -> str:
    for number, message in enumerate(messages, 1):
        role = message["role"]
        if role not in ("user", "assistant") and role not in template.words:
            instead = "system" if role == "developer" else "user"
            return (
                f" (It has no use for the role {role!r}, which message {number} has. Make that a "
                f"{instead} message, or use a model whose template takes it.)"
            )
    return ""


# These are known to hold content. Any other unknown field of a message may be a mere note on it.
_CONTENT = re.compile(
    r"tool_\w+|function_\w+|reasoning\w*|thinking|refusal|text|value|parts|context|documents|tools"
    r"|(image|audio|video|file|attachment)(s|_url|_ids?)?|\w+_lang_code"
)


def unused_fields(template: ChatTemplate, conversation: Conversation) -> set[str]:
    """The unknown fields of messages that the template never names. Raises for known content."""
    for name in [*map(str, conversation.arguments), *(["tools"] if conversation.tools else [])]:
        if name not in template.words:
            raise _no_use_for(f"`{name:.60}`")

    def not_named(fields: Mapping[str, Any], read: Collection[str]) -> list[str]:
        return [name for name in meaningful_fields(fields, read) if name not in template.words]

    unused = set()
    for number, message in enumerate(conversation.messages, 1):
        for name in not_named(message, ("role", "content", *LEARNING_FLAGS)):
            if _CONTENT.fullmatch(name):
                raise _no_use_for(f"`{name:.60}`, which message {number} has")
            if (message["role"], name) != ("tool", "name"):
                unused.add(name)
        for part in parts_of(message):
            if part["type"] == "image" and not any("image" in word for word in template.words):
                raise _no_use_for(f"the image in message {number}")
            if names := not_named(part, ("type", "text")):
                raise _no_use_for(f"`{names[0]:.60}`, which a part of message {number} has")
    return unused


def _no_use_for(what: str) -> ValueError:
    return ValueError(
        f"The chat template has no use for {what}, so the model would never see it. Leave it out, "
        "put it in a message's text, or use a model whose template takes it."
    )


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
