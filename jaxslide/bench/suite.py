"""The whole benchmark: each variant is checked and then timed, until the time is up."""

import dataclasses
import re
import time
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxslide.bench import exactness, roofline, timing
from jaxslide.bench.variants import Variant, random_model, variants
from jaxslide.checkpoints.load import load
from jaxslide.core.config import Config
from jaxslide.core.errors import DoesNotFitError, is_out_of_memory
from jaxslide.model.gemma import Gemma
from jaxslide.ops.kernels import DECODING_KERNELS, PALLAS_KERNELS, try_pallas

OUT_OF_TIME = "out of time"
OUT_OF_MEMORY = "out of memory"
_EXACT = Variant("float32")
# A kernel that overflows a core's own memory is broken, however small the model is.
# Only the first line counts, since the rest of a message lists every kind of memory.
_ON_CHIP = re.compile(r".*\b([vs]mem|shared memory)\b", re.IGNORECASE)


@dataclasses.dataclass
class Result:
    """One check or one timing. If it did not run, `skipped` or `failure` says why."""

    variant: Variant
    name: str
    check: exactness.Check | None = None
    tokens_per_second: float | None = None
    share_of_limit: float | None = None
    skipped: str | None = None
    failure: str | None = None

    @property
    def has_run(self) -> bool:
        return self.skipped is None and self.failure is None

    @property
    def has_failed(self) -> bool:
        return self.failure is not None or (self.check is not None and not self.check.passed)


class Suite:
    """Benchmarks the checkpoint at `source`, or random weights if that is None.

    `stored` is the scheme in which the checkpoint is already quantized, if any.
    """

    def __init__(
        self,
        source: str | None,
        config: Config,
        stored: str | None,
        mesh: Mesh | None,
        seconds: float,
    ) -> None:
        self.source = source
        self.config = config
        self.mesh = mesh
        self.deadline = time.monotonic() + seconds
        self.variants = variants(config, stored)
        self.limits: dict[str, roofline.Limits] = {}
        self._cases: list[timing.Case] = []
        self._model: Gemma | None = None

    def measure_limits(self) -> list[Result]:
        """Fills `limits`, and returns the measurements that could not be made."""
        plain = dict.fromkeys(Variant(variant.dtype) for variant in self.variants)
        results = [_run(variant, "Measuring the limits", self._measure) for variant in plain]
        return [result for result in results if not result.has_run]

    def results(self) -> Iterator[Result]:
        # Equal tokens are promised in float32, so that is checked whatever else there is time for.
        yield _run(_EXACT, "Exactness, probe", self._check_probe)
        for variant in self.variants:
            yield from self._results_of(variant)

    def _results_of(self, variant: Variant) -> Iterator[Result]:
        """Its checks and timings. Trying Pallas and loading are results only if they do not run."""
        if variant.attention in PALLAS_KERNELS:
            trial = self._attempt(variant, "A one-line Pallas kernel", lambda _: try_pallas())
            if not trial.has_run:
                yield trial
                return
        if variant != _EXACT:
            yield self._attempt(variant, "Exactness, probe", self._check_probe)
        is_first_to_load = not self._cases
        loading = self._attempt(variant, "Loading", self._load)
        if not loading.has_run:
            yield loading
            return
        for case in self._cases:
            if case.kind == "prefill" or variant.attention in DECODING_KERNELS:
                yield self._attempt(variant, case.name, partial(self._time, case))
        if is_first_to_load:
            yield self._attempt(variant, "Exactness, whole model", self._check_whole)

    def _attempt(self, variant: Variant, name: str, work: Callable[[Result], None]) -> Result:
        if time.monotonic() > self.deadline:
            return Result(variant, name, skipped=OUT_OF_TIME)
        return _run(variant, name, work)

    def _measure(self, result: Result) -> None:
        self.limits[result.variant.dtype] = roofline.measure(jnp.dtype(result.variant.dtype))

    def _load(self, result: Result) -> None:
        variant = result.variant
        if self._has_weights_for(variant):
            return
        self._model = None  # frees the device first
        if self.source is None:
            model = random_model(self.config, variant, self.mesh)
        else:
            model = load(
                self.source, dtype=variant.dtype, quantize=variant.quantize, mesh=self.mesh
            )
        jax.block_until_ready(model)
        if not self._cases:  # every variant runs the cases of the first, so that they compare
            self._cases = timing.cases(model)
        self._model = model

    def _has_weights_for(self, variant: Variant) -> bool:
        if self._model is None:
            return False
        return self._model.dtype == variant.dtype and self._model.quantize == variant.quantize

    def _loaded(self, variant: Variant) -> Gemma:
        assert self._model is not None
        return self._model.replace(attention=variant.attention)

    def _check_probe(self, result: Result) -> None:
        result.check = exactness.check_probe(self.config, result.variant, self.mesh)

    def _check_whole(self, result: Result) -> None:
        """Check the programs that were timed, on a prompt that is longer than the window."""
        variant = result.variant
        case = self._cases[0]
        model = self._loaded(variant)
        cache = model.init_cache(1, case.capacity, quantize=variant.quantize_cache)
        length = min(max(self.config.sliding_window + 100, 1024), case.context)
        result.check = exactness.check(model, variant, cache, [length])

    def _time(self, case: timing.Case, result: Result) -> None:
        variant = result.variant
        model = self._loaded(variant)
        result.tokens_per_second = timing.tokens_per_second(model, case, variant.quantize_cache)
        if measured := self.limits.get(variant.dtype):
            limit = timing.limit(model, case, variant.quantize_cache, measured)
            result.share_of_limit = result.tokens_per_second / limit


def _run(variant: Variant, name: str, work: Callable[[Result], None]) -> Result:
    """Record any failure of `work` instead of raising it, so that the rest runs and is reported."""
    result = Result(variant, name)
    try:
        work(result)
    except Exception as error:  # the compilers and Pallas have no common error
        is_too_large = isinstance(error, DoesNotFitError) or is_out_of_memory(error)
        if is_too_large and not _ON_CHIP.match(str(error)):
            result.skipped = OUT_OF_MEMORY
        else:
            result.failure = f"{type(error).__name__}: {str(error).strip()}"
    return result


def fastest(results: list[Result]) -> dict[str, Variant]:
    """For each case, the fastest of the variants in which nothing failed."""
    failed = {result.variant for result in results if result.has_failed}
    rates: dict[str, dict[Variant, float]] = {}
    for result in results:
        if result.tokens_per_second and result.variant not in failed:
            rates.setdefault(result.name, {})[result.variant] = result.tokens_per_second
    return {case: max(of_case, key=of_case.__getitem__) for case, of_case in rates.items()}
