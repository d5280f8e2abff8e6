"""`Engine`: many requests at once, each with the reply that it would get alone."""

import collections
import contextlib
import dataclasses
import importlib.util
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import jax
import numpy as np

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.checks import check_assignment, check_count, is_deleted
from jaxslide.core.errors import CacheError, when_out_of_memory
from jaxslide.core.sharding import place_like
from jaxslide.decoding.constraints import Process, can_call_the_host
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.prefill import FREE_TOKENS
from jaxslide.decoding.settings import Caps, Settings, is_list
from jaxslide.engine.jobs import Context, Job, keys_of
from jaxslide.engine.options import Options, TextSettings, check_prompts
from jaxslide.engine.replies import Reply, failed_reply
from jaxslide.engine.request import AnyPrompt, EncodedPrompt, Event, Request, encode_prompt
from jaxslide.engine.scheduler import LOOK_AHEAD, Scheduler, Stats
from jaxslide.model.gemma import Gemma
from jaxslide.model.sampler import Sampler
from jaxslide.model.vision import Pixels
from jaxslide.ops import backend
from jaxslide.text.encoding import Pictures, images_for_each_prompt
from jaxslide.text.grammar import Grammar

_SHARED = ("draft", "quantize_cache", "process")
_FIXED = (
    *("batch_size", "max_length", "prefix_bytes", "max_rewind"),
    *("max_top_k", "max_logit_bias", "max_stop_tokens", "max_top_logprobs"),
)
_TO_SAVE_MEMORY = "Lower batch_size, max_length or prefix_bytes, or quantize the cache."


class Engine:
    """Continuous batching: a queue of requests, and the slots that they are decoded in.

    Each request gets the reply that it would get alone. Use an engine from one thread.

    Args:
        model: The model.
        tokenizer: Its tokenizer.
        batch_size: How many requests are decoded at once.
        max_length: How many tokens a prompt and its reply can have. None is 4,096, or the model's
            limit if that is less.
        draft: As for `generate`, for all requests.
        quantize_cache: As for `generate`, for all requests.
        process: As for `generate`, for all requests.
        prefix_bytes: The memory for snapshots of caches, from which later prompts read only what is
            new. None is 1 GiB, or four snapshots if that is more. 0 reuses nothing.
        max_rewind: How many tokens before its end a snapshot of a wrapped ring can still be reused.
        max_top_k: The largest `top_k` of a request. This and the next three limits are sizes of
            arrays, which are fixed so that a request does not cause a compilation.
        max_logit_bias: The most entries in a request's `logit_bias`.
        max_stop_tokens: The most `stop_tokens` of a request.
        max_top_logprobs: The largest `top_logprobs` of a request.

    Attributes:
        tokenizer: The tokenizer.
    """

    @when_out_of_memory(_TO_SAVE_MEMORY)
    def __init__(
        self,
        model: Gemma,
        tokenizer: Tokenizer,
        *,
        batch_size: int = 8,
        max_length: int | None = None,
        draft: Draft | None = None,
        quantize_cache: str | None = None,
        process: Process | None = None,
        prefix_bytes: int | None = None,
        max_rewind: int = 64,
        max_top_k: int = Caps.top_k,
        max_logit_bias: int = Caps.logit_bias,
        max_stop_tokens: int = Caps.stop_tokens,
        max_top_logprobs: int = Caps.top_logprobs,
    ) -> None:
        if is_list(process):
            raise ValueError("An Engine takes one process for all requests, not a list.")
        self._model, self.tokenizer, self._batch_size = model, tokenizer, batch_size
        self._caps = Caps(
            top_k=check_count("max_top_k", max_top_k, 0),
            logit_bias=check_count("max_logit_bias", max_logit_bias, 0),
            stop_tokens=check_count("max_stop_tokens", max_stop_tokens, 1),
            top_logprobs=check_count("max_top_logprobs", max_top_logprobs, 0),
        )
        self._scheduler = Scheduler(
            model,
            Settings(max_new_tokens=0, draft=draft, quantize_cache=quantize_cache, process=process),
            self._caps,
            batch_size=batch_size,
            max_length=max_length,
            max_rewind=max_rewind,
            prefix_bytes=prefix_bytes,
        )
        self._process = process
        self._requests: dict[Job, Request] = {}
        self._failures: list[Event] = []

    def __setattr__(self, name: str, value: object) -> None:
        check_assignment(self, name, (*_FIXED, *Options.__annotations__))
        super().__setattr__(name, value)

    @property
    def model(self) -> Gemma:
        """The model. While not `busy`, assign another of the same config, as after a training step.

        The stored prefixes are then dropped. Weights of the same tree and dtypes compile nothing,
        and are placed as the old ones were.
        """
        return self._model

    @model.setter
    def model(self, model: Gemma) -> None:
        if self.busy:
            raise ValueError(
                "The engine has requests under way, whose replies would mix two models. Step until "
                "it is not busy, or cancel them."
            )
        if not isinstance(model, Gemma) or model.config != self._model.config:
            raise ValueError("An engine takes only a Gemma of its own config. Make a new Engine.")
        _check_weights(model)
        if _layout(moved := model.replace(mesh=self._model.mesh)) == _layout(self._model):
            model = place_like(moved, self._model).replace(source_settings=model.source_settings)
        with when_out_of_memory(_TO_SAVE_MEMORY):
            self._scheduler.use(model)
        self._model = model

    @property
    def batch_size(self) -> int:
        """How many requests are decoded at once."""
        return self._batch_size

    @property
    def max_length(self) -> int:
        """How many tokens a prompt and its reply can have."""
        return self._scheduler.max_length

    @property
    def busy(self) -> bool:
        """Whether some request has yet to get its reply from `step`."""
        return bool(self._requests or self._failures)

    @property
    def stats(self) -> Stats:
        """What the engine is doing now, and its totals since it was made."""
        return self._scheduler.stats

    def submit(
        self, prompt: AnyPrompt, *, images: Pictures = (), **options: Unpack[Options]
    ) -> Request:
        """Check a request and queue it. The result names it in `step`'s events and for `cancel`.

        Args:
            prompt: Text to continue, a list of messages, or ids.
            images: Its files or PIL images, placed as by `encode_with_images`.
            **options: The `**options` of `complete`, except `draft`, `quantize_cache` and
                `process`, which are the engine's.
        """
        (settings,) = _settings_of(options).split(1)
        return enqueue(self, prepare_request(self, prompt, images, settings))

    def cancel(self, request: Request) -> None:
        """Free a request's slot or its place in the queue. It gets no more events.

        Args:
            request: What `submit` returned. If it has ended already, nothing happens.
        """
        if self._requests.pop(request.job, None):
            with self._restarting_on_error():
                self._scheduler.remove(request.job)
        self._failures = [event for event in self._failures if event.request is not request]

    def step(self) -> list[Event]:
        """Read a chunk of the next prompts and decode a few tokens. Call it while `busy`.

        It returns an `Event` for each request that gained something or ended. If it raises, as on
        Ctrl-C, the requests under way fail, and those that wait go on.
        """
        with self._restarting_on_error():
            events = [self._requests[job].next_event() for job in self._scheduler.step()]
            ended = [event.request.job for event in events if event.reply is not None]
            for job in ended:
                self._scheduler.remove(job)  # if a stop string ended it
        for job in ended:
            del self._requests[job]
        failures, self._failures = self._failures, []
        return failures + [event for event in events if event.tokens or event.text or event.reply]

    def run(
        self,
        prompts: Sequence[AnyPrompt],
        *,
        images: Sequence[Pictures] | None = None,
        **options: Unpack[Options],
    ) -> list[Reply]:
        """The reply to each prompt, in order. The engine must have no other requests.

        A bad prompt fails alone, with a warning: its reply is `INVALID`, and has the `error`.

        Args:
            prompts: A list. Each is text to continue, a list of messages, or ids.
            images: For each prompt, its files or PIL images.
            **options: As for `submit`. Where `complete` takes one value for each prompt, so does
                this.
        """
        count = check_prompts(prompts, "run")
        each = (prompts, images_for_each_prompt(images, count), _settings_of(options).split(count))

        def prepared(
            prompt: AnyPrompt, images: Pictures, settings: TextSettings
        ) -> Request | Reply:
            try:
                return prepare_request(self, prompt, images, settings)
            except ValueError as error:
                return failed_reply(str(error))

        replies = list(replies_in_order(self, map(prepared, *each)))
        if failed := [row for row, reply in enumerate(replies) if reply.error]:
            first = f"Prompt {failed[0]}: {replies[failed[0]].error}"
            warnings.warn(f"{len(failed)} of {count} prompts failed. {first}", stacklevel=2)
        return replies

    def warm_up(self) -> None:
        """Compile every program now, so that no request has to wait for one."""
        for request in trial_requests(self.model, self.tokenizer, self.max_length):
            list(replies_in_order(self, [request]))
            self._scheduler.forget()

    @contextlib.contextmanager
    def _restarting_on_error(self) -> Iterator[None]:
        try:
            with when_out_of_memory(_TO_SAVE_MEMORY):
                yield
        except BaseException as error:
            waiting = {job: self._requests[job] for job in self._scheduler.restart()}
            message = f"The engine was interrupted by {type(error).__name__}. Submit it again."
            lost = [request for job, request in self._requests.items() if job not in waiting]
            self._failures += [request.fail(message) for request in lost]
            self._requests = waiting
            raise


def prepare_request(
    engine: Engine, prompt: AnyPrompt, images: Pictures, settings: TextSettings
) -> Request:
    """Encode and check `prompt` with its `images` and `settings`, in any thread."""
    encoded = encode_prompt(engine.model, engine.tokenizer, prompt, images, settings)
    return request_for(engine, encoded, settings)


def request_for(engine: Engine, prompt: EncodedPrompt, settings: TextSettings) -> Request:
    check_prompt_length(engine, len(prompt.ids))
    settings = dataclasses.replace(settings, process=engine._process)
    request = Request(engine.model, engine.tokenizer, prompt, settings)
    engine._caps.check(request.job.settings, engine.model.config.vocab_size)
    return request


def check_prompt_length(engine: Engine, length: int) -> None:
    if length >= engine.max_length:
        raise CacheError(
            f"The prompt is {length} tokens, and the limit is {engine.max_length} for a prompt "
            "and its reply together. Shorten it, or raise max_length (--max-length)."
        )


def enqueue(engine: Engine, request: Request) -> Request:
    """Queue a `request` that `prepare_request` made."""
    _check_weights(engine.model)
    engine._requests[request.job] = request
    engine._scheduler.add(request.job)
    return request


def replies_in_order(engine: Engine, requests: Iterable[Request | Reply]) -> Iterator[Reply]:
    """The replies to `requests`, in order. Only a few are taken ahead."""
    if engine.busy:
        raise ValueError("The engine has other requests. Step until it is not busy, first.")
    upcoming = iter(requests)
    queue: collections.deque[Request | Reply] = collections.deque()
    finished: dict[Request, Reply] = {}
    try:
        while True:
            while engine.stats.waiting <= LOOK_AHEAD and (request := next(upcoming, None)):
                queue.append(enqueue(engine, request) if isinstance(request, Request) else request)
            if not queue:
                return
            if isinstance(first := queue[0], Reply) or first in finished:
                queue.popleft()
                yield first if isinstance(first, Reply) else finished.pop(first)
            else:
                finished |= {event.request: event.reply for event in engine.step() if event.reply}
    finally:
        for request in queue:
            if isinstance(request, Request):
                engine.cancel(request)


def _check_weights(model: Gemma) -> None:
    if is_deleted(model):
        raise ValueError(
            "The model's weights were consumed by a call with donate=True. Assign the model of the "
            "state that it returned: engine.model = state.model."
        )


def _layout(model: Gemma) -> tuple[Any, ...]:
    """What decides a program, apart from where the weights are."""
    leaves, tree = jax.tree.flatten(model)
    return tree, [(np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]


def _settings_of(options: Options) -> TextSettings:
    for name in _SHARED:
        if options.get(name) is not None:
            raise TypeError(f"All requests share `{name}`. Pass it to Engine(...) instead.")
    return TextSettings().with_options(options)


def trial_requests(model: Gemma, tokenizer: Tokenizer, max_length: int) -> Iterator[Request]:
    short = TextSettings(max_new_tokens=2, stop_tokens=[0])

    def encoded(ids: list[int], pixels: Pixels | None = None) -> EncodedPrompt:
        return EncodedPrompt(ids, Context(keys_of(ids, pixels, model.image_token)), pixels)

    def request(length: int = 2, **options: Any) -> Request:
        settings = dataclasses.replace(short, **options)
        return Request(model, tokenizer, encoded([0] * min(length, max_length - 1)), settings)

    chunk = FREE_TOKENS
    while chunk <= backend.prefill_chunk():
        yield request(chunk + 1, sampler=Sampler(), key=0)
        chunk *= 4
    yield request(top_logprobs=1)
    if importlib.util.find_spec("llguidance") and can_call_the_host():
        yield request(grammar=Grammar.regex(".*"))

    scored = request()
    scored.job.scores_prompt = True
    yield scored

    if model.vision is not None and model.vision.config.mm_tokens_per_image + 1 < max_length:
        config = model.vision.config
        ids = [config.image_token_index] * config.mm_tokens_per_image + [0]
        pixels = np.zeros((1, 3, config.image_size, config.image_size), np.float32)
        yield Request(model, tokenizer, encoded(ids, pixels), short)
