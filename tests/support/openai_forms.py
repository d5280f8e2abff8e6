"""Checks of a response against the `openai` package's types, and against OpenAI's published spec.

The types give each nullable field a default. The spec requires those in `_REQUIRED` all the same.
"""

import json

import pydantic

_REQUIRED = {
    "Choice": {"logprobs", "finish_reason"},
    "ChatCompletionMessage": {"content", "refusal"},
    "ChoiceLogprobs": {"content", "refusal"},
    "ChatCompletionTokenLogprob": {"bytes"},
    "TopLogprob": {"bytes"},
    "CompletionChoice": {"logprobs"},
    "ErrorObject": {"param", "code"},
}
_OUR_OWN = {"reasoning_content"}


def validated(body):
    """A response, a chunk of a chat or an error, as its type. It may have no unknown field."""
    from openai.types import Completion, ErrorObject
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    kinds = {"chat.completion": ChatCompletion, "chat.completion.chunk": ChatCompletionChunk}
    kinds |= {"text_completion": Completion, None: ErrorObject}
    text = json.dumps(body.get("error", body), allow_nan=False)
    typed = kinds[body.get("object")].model_validate_json(text, strict=True)
    _check_fields(typed)
    return typed


def chunks_in(stream):
    *events, last, end = stream.split("\n\n")
    assert (last, end) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def _check_fields(value):
    if isinstance(value, list):
        for item in value:
            _check_fields(item)
    elif isinstance(value, pydantic.BaseModel):
        assert value.model_extra.keys() <= _OUR_OWN, value
        assert value.model_fields_set >= _REQUIRED.get(type(value).__name__, set()), value
        _check_fields([field for _, field in value])
