"""Where the replies are in a conversation's text, under any template.

A reply begins where the prompt for it would end, and ends where generation would stop. Rendering
the prompt for every reply would take time quadratic in the conversation. But each message has an
anchor in the text, and what the template writes after one depends only on the messages near it.
"""

from collections.abc import Iterator

from jaxslide.text.rendering import Rendering
from jaxslide.text.templates import Ending, shared_start
from jaxslide.text.tracing import without_labels
from jaxslide.text.vocabulary import Vocabulary, any_of


def reply_spans(
    vocabulary: Vocabulary, rendering: Rendering, replies: list[int]
) -> Iterator[tuple[int, int]]:
    """The characters of each of the messages `replies`, with its end marker."""
    template, (text, guarded) = vocabulary.template, rendering.rendered
    conversation, anchors = rendering.trace
    contexts = _contexts([message["role"] for message in conversation.messages])
    plain_marker = {template.end_of_reply} & set(vocabulary.stop_strings)
    end_marker = any_of([*vocabulary.stop_tokens.values(), *plain_marker])

    def end_of_rendering(last: int, ending: Ending) -> int:
        """How much of the text is also there when the conversation ends at the message `last`."""
        if last in anchors:
            label, anchor = anchors[last]
            near = conversation._replace(
                messages=[conversation.messages[i] for i in contexts[last]]
            )
            _, found, tail = (template.try_render(near, ending) or "").partition(label)
            if found:
                tail = without_labels(tail)
                return anchor + len(shared_start(tail, text[anchor : anchor + len(tail) + 1]))
        start = rendering.conversation._replace(
            messages=rendering.conversation.messages[: last + 1]
        )
        return len(shared_start(template.render(start, ending), text))

    previous_end = 0
    for index in replies:
        if index == 0:
            raise ValueError(
                "Message 1 is a reply to nothing. Remove it, or give it a weight of 0."
            )
        start = end_of_rendering(index - 1, "prompted")
        _, written = anchors.get(index, ("", start))
        _, following = anchors.get(index + 1, ("", len(text)))
        marker = end_marker.search(guarded, written, following)
        end = marker.end() if marker else end_of_rendering(index, "closed")
        if not previous_end <= start < end:
            raise ValueError(
                f"The chat template's text does not show where message {index + 1} is."
            )
        yield start, end
        previous_end = end


def _contexts(roles: list[str]) -> list[list[int]]:
    """For each message, a short conversation that ends in it and that templates accept.

    That is the system prompt, the latest question, and all from the latest reply to that question.
    """
    system = [0] if roles[0] in ("system", "developer") else []
    contexts, question, since = [], 0, 0
    for index, role in enumerate(roles):
        if role == "user":
            question = since = index
        contexts.append(sorted({*system, question, *range(since, index + 1)}))
        if role == "assistant":
            since = index
    return contexts
