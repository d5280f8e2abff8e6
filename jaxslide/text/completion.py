"""`complete` and `stream`: text around the same loop that `generate` runs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, Unpack, overload

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.checks import check_count
from jaxslide.core.errors import CacheError
from jaxslide.core.limits import MAX_ROWS, when_out_of_memory
from jaxslide.decoding.start import start
from jaxslide.model.gemma import Gemma, make_prompt
from jaxslide.model.vision.encoder import encode_images
from jaxslide.text.messages import TextPrompt
from jaxslide.text.multimodal import Pictures, as_list, encode_with_images
from jaxslide.text.replies import Reply, ReplyStream
from jaxslide.text.settings import Options, TextSettings
from jaxslide.text.vocabulary import vocabulary_of


@overload
def complete(
    model: Gemma,
    tokenizer: Tokenizer,
    prompts: Sequence[TextPrompt],
    *,
    images: Sequence[Pictures] | None = None,
    details: Literal[False] = False,
    **options: Unpack[Options],
) -> list[str]: ...


@overload
def complete(
    model: Gemma,
    tokenizer: Tokenizer,
    prompts: Sequence[TextPrompt],
    *,
    images: Sequence[Pictures] | None = None,
    details: Literal[True],
    **options: Unpack[Options],
) -> list[Reply]: ...


@when_out_of_memory("Give fewer or shorter prompts, lower max_new_tokens, or quantize the cache.")
def complete(
    model: Gemma,
    tokenizer: Tokenizer,
    prompts: Sequence[TextPrompt],
    *,
    images: Sequence[Pictures] | None = None,
    details: bool = False,
    **options: Unpack[Options],
) -> list[str] | list[Reply]:
    """The new text for each prompt, generated in one batch.

    Args:
        model: The model.
        tokenizer: Its tokenizer.
        prompts: A list. Each is text to continue, or a list of messages, as for `encode`.
        images: For each prompt, its files or PIL images, placed as by `encode_with_images`.
        details: Return a `Reply` for each prompt, which also has its tokens and why it ended.
            A row that fails is then `INVALID`. Otherwise it raises.
        **options: `stop`, for strings that end any row and are left out of its text;
            `grammar`, one for all rows or one for each; `pan_and_scan`; `tools` and
            `chat_template_kwargs`, as for `encode`; and `max_new_tokens`, `min_new_tokens`,
            `sampler`, `key`, `stop_tokens`, `process`, `top_logprobs`, `draft` and
            `quantize_cache`, as for `generate`.
    """
    if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
        raise ValueError("complete takes a list of prompts. For one prompt, pass [prompt].")
    if check_count("The number of prompts", len(prompts), 0, MAX_ROWS) == 0:
        return []
    settings = TextSettings().with_options(options)
    images = _images_for_each_prompt(images, len(prompts))
    replies = start_replies(model, tokenizer, prompts, images, settings)
    pieces = list(replies.pieces(at_once=True, may_fail=details))
    if details:
        return replies.finish()[0]
    return ["".join(row) for row in zip(*pieces, strict=True)]


def stream(
    model: Gemma,
    tokenizer: Tokenizer,
    prompt: TextPrompt,
    *,
    images: Pictures = (),
    **options: Unpack[Options],
) -> Iterator[str]:
    """The text that `complete` gives for one prompt, piece by piece as it is generated."""
    settings = TextSettings().with_options(options)
    replies = start_replies(model, tokenizer, [prompt], [images], settings)
    return (piece for (piece,) in replies.pieces() if piece)


def start_replies(
    model: Gemma,
    tokenizer: Tokenizer,
    prompts: Sequence[TextPrompt],
    images: Sequence[Pictures],
    settings: TextSettings,
) -> ReplyStream:
    """Encode and prefill the prompts."""
    vocabulary, limit = vocabulary_of(tokenizer), model.config.max_position_embeddings
    is_turn = [not isinstance(prompt, str) for prompt in prompts]
    settings, stop_strings = settings.for_replies(model, vocabulary, is_turn)

    rows, features = [], []
    for row, (prompt, pictures) in enumerate(zip(prompts, images, strict=True)):
        with _naming_the_prompt(row, len(prompts)):
            ids, pixels = encode_with_images(
                model,
                tokenizer,
                prompt,
                pictures,
                pan_and_scan=settings.pan_and_scan,
                tools=settings.tools,
                chat_template_kwargs=settings.chat_template_kwargs,
            )
        if len(ids) >= limit:
            raise CacheError(
                f"Prompt {row} is {len(ids)} tokens, and the model's limit is {limit}. Shorten it: "
                f"the limit of {limit} is for the prompt and its reply together."
            )
        rows.append(ids)
        features += encode_images(model.vision, pixels, model.mesh)
    state = start(model, make_prompt(model, rows, images=features), settings)
    return ReplyStream(model, vocabulary, state, settings, stop_strings)


@contextlib.contextmanager
def _naming_the_prompt(row: int, num_prompts: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if num_prompts > 1:
            error.args = (f"Prompt {row}: {error}",)
        raise


def _images_for_each_prompt(images: Sequence[Pictures] | None, num_prompts: int) -> list[Pictures]:
    if images is None:
        return [()] * num_prompts
    given = as_list(images)
    if len(given) == num_prompts:
        return given
    if num_prompts == 1:  # they can only be that prompt's own
        return [given]
    raise ValueError(
        f"images needs one list for each of {num_prompts} prompts, and has {len(given)}."
    )
