"""`Scheduler`: continuous batching over the one decode loop, with fixed slots and no paging.

Each step reads about one chunk of the next prompts, and then decodes a burst in every slot. The
next prompt is read even while all slots are taken, so that a slot which ends is refilled at once.
"""

import collections
import dataclasses
import itertools

import jax

from jaxslide.core.checks import check_count
from jaxslide.core.terminal import size
from jaxslide.decoding.prefill import FREE_TOKENS
from jaxslide.decoding.settings import Caps, Settings
from jaxslide.decoding.state import FinishReason
from jaxslide.engine.jobs import Job
from jaxslide.engine.prefixes import PrefixStore, usable_length
from jaxslide.engine.slots import JobPrefill, Progress, RowCaches, Slots, copied
from jaxslide.model.cache import earliest_length
from jaxslide.model.gemma import Gemma
from jaxslide.ops import backend

LOOK_AHEAD = 32  # how many waiting prompts a new one is compared with, for a prefix that they share
_PREFIX_BYTES, _FEWEST_SNAPSHOTS = 2**30, 4


@dataclasses.dataclass(frozen=True)
class Stats:
    """What an engine is doing, and has done since it was made.

    Attributes:
        running: How many requests are in a slot.
        waiting: How many are not in one yet.
        prefix_bytes: The size of the stored prefixes.
        prompt_tokens: The tokens of all prompts that were begun.
        cached_tokens: How many of those came from a stored prefix.
        generated_tokens: The tokens of all replies.
        slots_offered: The slots of each burst of decoding during which a request waited, summed.
        slots_used: How many of those held a request.
    """

    running: int = 0
    waiting: int = 0
    prefix_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    slots_offered: int = 0
    slots_used: int = 0


class Scheduler:
    """`Engine` describes the arguments. `shared` has those that are also `generate`'s."""

    def __init__(
        self,
        model: Gemma,
        shared: Settings,
        caps: Caps,
        *,
        batch_size: int,
        max_length: int | None,
        max_rewind: int,
        prefix_bytes: int | None,
    ) -> None:
        self._shared, self._caps, self._prefix_bytes = shared, caps, prefix_bytes
        self._batch_size, self._max_length, self._max_rewind = batch_size, max_length, max_rewind
        self._num_top = min(caps.top_logprobs, model.config.vocab_size)
        self.use(model)
        self.max_length = self._empty.cache.max_length

        self._waiting: collections.deque[Job] = collections.deque()
        self._prefilling: JobPrefill | None = None
        self._branch = 0  # where in the prompt that is being read to take a snapshot, if anywhere
        self._running: list[Job | None] = [None] * batch_size
        self._totals: collections.Counter[str] = collections.Counter()

    @property
    def stats(self) -> Stats:
        return Stats(
            running=len(self._running) - self._running.count(None),
            waiting=len(self._waiting) + (self._prefilling is not None),
            prefix_bytes=self._prefixes.nbytes,
            **self._totals,
        )

    def use(self, model: Gemma) -> None:
        """Decode with `model` from now on, with no prefix of another. No job may be under way."""
        self._slots: Slots | None = None  # first, so that two sets never take memory together
        slots = self._new_slots(model)
        empty = slots.take(0)
        self._prefixes = _prefix_store(empty, self._prefix_bytes)
        self._model, self._slots, self._empty = model, slots, empty

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def remove(self, job: Job) -> None:
        """Drop a job, wherever it is. What a running one has read is kept as a prefix."""
        if job in self._running:
            self._release(self._running.index(job))
        elif self._prefilling is not None and self._prefilling.job is job:
            self._prefilling = None
        elif job in self._waiting:
            self._waiting.remove(job)

    def step(self) -> list[Job]:
        """Returns the jobs that were in a slot. Those with a finish reason have left it."""
        self._slots = self._slots or self._new_slots(self._model)
        self._admit(self._slots)
        running = {slot: job for slot, job in enumerate(self._running) if job is not None}
        if not running:
            return []
        if self.stats.waiting:
            self._totals.update(slots_offered=len(self._running), slots_used=len(running))
        progress = self._slots.advance()
        for slot, job in running.items():
            self._record(job, progress, slot)
            if job.finish_reason is not None:
                self._release(slot)
        return list(running.values())

    def restart(self) -> list[Job]:
        """After a step was cut short, no donated buffer can be trusted. Returns who still waits."""
        self._slots, self._prefilling, self._running = None, None, [None] * len(self._running)
        return list(self._waiting)

    def forget(self) -> None:
        """Drop the stored prefixes, and count from zero."""
        self._prefixes.clear()
        self._totals.clear()

    def _new_slots(self, model: Gemma) -> Slots:
        cache = model.init_cache(
            self._batch_size,
            self._max_length,
            max_rewind=self._max_rewind,
            quantize=self._shared.quantize_cache,
        )
        return Slots(model, cache, self._shared, self._caps)

    def _admit(self, slots: Slots) -> None:
        budget = backend.prefill_chunk()
        while self._prefilling or self._waiting:
            prefilling = self._prefilling = self._prefilling or self._begin(self._waiting.popleft())
            job = prefilling.job
            while not prefilling.is_done and budget > 0:
                is_before_branch = prefilling.position < self._branch
                limit = self._branch if is_before_branch else len(job.ids) - 1
                amount = prefilling.read_piece(limit)
                # The logits of a scored piece cost more than a whole chunk does without them.
                budget -= budget if job.scores_prompt else max(amount, FREE_TOKENS)
                if prefilling.position == self._branch:
                    self._prefixes.add(copied(prefilling.row), job.context)
            if not prefilling.is_done or None not in self._running:
                return
            slot = self._running.index(None)
            slots.fill(slot, prefilling.row, len(job.ids), job.settings)
            # A reply's text can encode to other ids than were generated, beyond a rewind's reach.
            self._prefixes.add(prefilling.row, job.context)
            self._running[slot], self._prefilling = job, None

    def _begin(self, job: Job) -> JobPrefill:
        source, reused = (None, 0) if job.scores_prompt else self._prefixes.find(job.context)
        job.cached_tokens = reused
        self._totals.update(prompt_tokens=len(job.ids), cached_tokens=reused)
        usable = [(each, usable_length(each, job.context)) for each in self._prefixes.contexts]
        # The job takes the message ends of the texts that it repeats, such as its earlier replies.
        ends = {end for stored, length in usable for end in stored.message_ends if end <= length}
        job.context = job.context.with_ends(ends)
        lengths = [length for _, length in usable]
        self._branch = self._find_branch(job, lengths) if self._prefixes.capacity else 0
        return JobPrefill(
            self._model, self._shared.draft, job, source or self._empty, reused, self._num_top
        )

    def _find_branch(self, job: Job, stored_lengths: list[int]) -> int:
        """The longest prefix that other prompts share, and that no other snapshot would reach."""
        upcoming = [other.context for other in itertools.islice(self._waiting, LOOK_AHEAD)]
        lengths = [*stored_lengths, job.shared_length]
        lengths += [usable_length(job.context, each) for each in upcoming]
        first = job.cached_tokens + FREE_TOKENS
        last = earliest_length(self._empty.cache, len(job.ids) - 1)
        return max((length for length in lengths if first <= length < last), default=0)

    def _record(self, job: Job, progress: Progress, slot: int) -> None:
        own = jax.tree.map(lambda rows: rows[slot], progress)
        job.tokens += job.as_tokens(own.tokens[: own.counts], own.logprobs, own.top)
        job.drafted, job.accepted = int(own.drafted), int(own.accepted)
        job.finish_reason = FinishReason(own.finish_reasons) if own.has_ended else None
        self._totals.update(generated_tokens=int(own.counts))

    def _release(self, slot: int) -> None:
        job, slots = self._running[slot], self._slots
        assert job is not None and slots is not None
        if self._prefixes.capacity:
            self._prefixes.add(slots.take(slot), job.context_with_reply())
        slots.vacate(slot)
        self._running[slot] = None


def _prefix_store(row: RowCaches, max_bytes: int | None) -> PrefixStore:
    row_bytes = sum(cache.nbytes for cache in row if cache is not None)
    if max_bytes is None:
        max_bytes = max(_PREFIX_BYTES, _FEWEST_SNAPSHOTS * row_bytes)
    if 0 < check_count("prefix_bytes", max_bytes, 0) < row_bytes:
        raise ValueError(
            f"The memory for prefixes is {size(max_bytes)}, and one snapshot takes "
            f"{size(row_bytes)}. Raise it, or set it to 0 to reuse nothing."
        )
    return PrefixStore(max_bytes, row_bytes)
