"""From messages to the text that the model reads, with nothing lost on the way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxslide.text.fields import meaningful_fields, unused_fields
from jaxslide.text.guard import guard
from jaxslide.text.messages import parts_of
from jaxslide.text.templates import ChatTemplate, Conversation, Ending
from jaxslide.text.tool_schemas import with_whole_tools
from jaxslide.text.tools import Tools, read_tools
from jaxslide.text.tracing import Trace, trace
from jaxslide.text.values import check_json, to_plain
from jaxslide.text.vocabulary import Rendered, Vocabulary, check_text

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
