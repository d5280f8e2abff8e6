"""`complete` and `stream`: text around the same loop that `generate` runs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal, Unpack, cast, overload

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.errors import CacheError, when_out_of_memory
from jaxslide.decoding.constraints import Process
from jaxslide.decoding.loop import capacity_for, start
from jaxslide.decoding.settings import Caps, is_list
from jaxslide.engine.engine import Engine, replies_in_order
from jaxslide.engine.options import Options, TextSettings, check_prompts
from jaxslide.engine.replies import Reply, ReplyStream
from jaxslide.engine.request import Request, encode_prompt
from jaxslide.engine.reuse import cache_for_prompts, count_reusable, resume
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma, make_prompt
from jaxslide.model.prompt import image_starts
from jaxslide.model.vision import encode_images
from jaxslide.ops import backend
from jaxslide.text.encoding import Pictures, images_for_each_prompt
from jaxslide.text.messages import TextPrompt
from jaxslide.text.vocabulary import vocabulary_of


@overload
def complete(
    model: Gemma,
    tokenizer: Tokenizer,
    prompts: Sequence[TextPrompt],
    *,
    images: Sequence[Pictures] | None = None,
    cache: KVCache | None = None,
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
    cache: KVCache | None = None,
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
    cache: KVCache | None = None,
    details: bool = False,
    **options: Unpack[Options],
) -> list[str] | list[Reply]:
    """The new text for each prompt.

    A long list of prompts goes through an `Engine`, so the memory that it takes is bounded.
    `generate` describes `max_new_tokens`, `min_new_tokens`, `sampler`, `key`, `stop_tokens`,
    `process`, `top_logprobs`, `draft` and `quantize_cache`, which are among the options.

    Args:
        model: The model.
        tokenizer: Its tokenizer.
        prompts: A list. Each is text to continue, or a list of messages, as for `encode`.
        images: For each prompt, its files or PIL images, placed as by `encode_with_images`.
        cache: A cache that this model has filled with the start of the prompts, which is then not
            read again. It has one row for all prompts, or one for each. Unlike in `generate`, a
            prompt is still the whole text, so the cache only saves time. It is left as it is, and
            need not have room for the rest. A prompt is read again from its first image on, and all
            prompts run as one batch.
        details: Return a `Reply` for each prompt, which also has its tokens and why it ended. A row
            that fails is then `INVALID`. Otherwise it raises.
        **options: Those of `generate` that are named above; `stop`, a string or a list of strings
            that end a reply and are left out of its text; `grammar`, a `Grammar` for all prompts or
            a list with one for each; `tools` and `chat_template_kwargs`, as for `encode`; and
            `pan_and_scan`, as for `encode_with_images`.

    Raises:
        CacheError: A prompt is beyond the model's limit, or does not begin with the text in
            `cache`. White space and control tokens are not compared.
    """
    if check_prompts(prompts, "complete") == 0:
        return []
    settings = TextSettings().with_options(options)
    images = images_for_each_prompt(images, len(prompts))
    needs_one_batch = cache is not None or is_list(settings.process)  # an Engine takes neither
    if len(prompts) > backend.batch_size() and not needs_one_batch:
        finished = _complete_with_engine(model, tokenizer, prompts, images, settings, details)
        return finished if details else [reply.text for reply in finished]
    replies = start_replies(model, tokenizer, prompts, images, settings, cache)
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
    cache: KVCache | None = None,
    **options: Unpack[Options],
) -> Iterator[str]:
    """The text that `complete` gives for one prompt, piece by piece as it is generated.

    The prompt is checked and read at once, and the reply is decoded as you iterate.

    Args:
        model: The model.
        tokenizer: Its tokenizer.
        prompt: Text to continue, or a list of messages, as for `encode`.
        images: Its files or PIL images, placed as by `encode_with_images`.
        cache: A cache of one row that holds the start of the prompt, as for `complete`.
        **options: As for `complete`.
    """
    settings = TextSettings().with_options(options)
    replies = start_replies(model, tokenizer, [prompt], [images], settings, cache)
    return (piece for (piece,) in replies.pieces() if piece)


def start_replies(
    model: Gemma,
    tokenizer: Tokenizer,
    prompts: Sequence[TextPrompt],
    images: Sequence[Pictures],
    settings: TextSettings,
    cache: KVCache | None = None,
) -> ReplyStream:
    """Encode the prompts, and prefill what `cache` does not hold of them."""
    vocabulary = vocabulary_of(tokenizer)
    is_turn = [not isinstance(prompt, str) for prompt in prompts]
    settings, stop_strings = settings.for_replies(model, vocabulary, is_turn)

    rows, features = [], []
    for row, (prompt, pictures) in enumerate(zip(prompts, images, strict=True)):
        with _naming_the_prompt(row, len(prompts)):
            ids, pixels = settings.encode(model, tokenizer, prompt, pictures)
        _check_length(model, ids, row)
        rows.append(ids)
        features += encode_images(model.vision, pixels, model.mesh)

    if cache is None:
        unread, reused = make_prompt(model, rows, images=features), [0] * len(rows)
    else:
        cache = cache_for_prompts(model, tokenizer, cache, rows)
        # Ids cannot tell one image from another, and decoding begins by reading the last token.
        limits = [min([*image_starts(ids, model.image_token), len(ids[:-1])]) for ids in rows]
        reused = count_reusable(cache, rows, limits)
        cache, unread = resume(model, cache, rows, features, reused, settings.longest_reply)
    state = start(model, unread, settings, cache=cache)
    return ReplyStream(model, vocabulary, state, settings, stop_strings, reused)


def _complete_with_engine(
    model: Gemma,
    tokenizer: Tokenizer,
    prompts: Sequence[TextPrompt],
    images: Sequence[Pictures],
    settings: TextSettings,
    may_fail: bool,
) -> list[Reply]:
    def requests() -> Iterator[Request]:
        rows = zip(prompts, images, settings.split(len(prompts)), strict=True)
        for row, (prompt, pictures, own) in enumerate(rows):
            with _naming_the_prompt(row, len(prompts)):
                encoded = encode_prompt(model, tokenizer, prompt, pictures, own)
                request = Request(model, tokenizer, encoded, own)
            _check_length(model, request.job.ids, row)
            yield request

    # A first pass finds any bad prompt and the sizes, and keeps nothing, since pixels are large.
    caps, longest = Caps(), 0
    for request in requests():
        job = request.job
        caps |= Caps.needed_by(job.settings, model.config.vocab_size)
        longest = max(longest, len(job.ids) + int(job.settings.max_new_tokens[0]))
    engine = Engine(
        model,
        tokenizer,
        batch_size=backend.batch_size(),
        max_length=capacity_for(model, longest),
        draft=settings.draft,
        quantize_cache=settings.quantize_cache,
        process=cast(Process | None, settings.process),
        max_top_k=caps.top_k,
        max_logit_bias=caps.logit_bias,
        max_stop_tokens=caps.stop_tokens,
        max_top_logprobs=caps.top_logprobs,
    )
    replies = []
    for row, reply in enumerate(replies_in_order(engine, requests())):
        if reply.error and not may_fail:
            raise ValueError(f"Prompt {row}: {reply.error}")
        replies.append(reply)
    return replies


def _check_length(model: Gemma, ids: list[int], row: int) -> None:
    if len(ids) >= (limit := model.config.max_position_embeddings):
        raise CacheError(
            f"Prompt {row} is {len(ids)} tokens, and the model's limit is {limit}. Shorten it: "
            f"the limit of {limit} is for the prompt and its reply together."
        )


@contextlib.contextmanager
def _naming_the_prompt(row: int, num_prompts: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if num_prompts > 1:
            error.args = (f"Prompt {row}: {error}",)
        raise
