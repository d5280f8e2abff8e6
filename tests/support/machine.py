"""The Hypothesis machine of cache operations, which every form of attention has to pass."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from jaxslide import CacheError
from tests.support.checks import close
from tests.support.tiny import VOCAB


def run_random_operations(model, spec, *, examples=40, steps=30, roomy=1024):
    """Append, rewind, reorder and grow a cache at random, checking each logit against `spec`."""
    counts = st.lists(st.integers(0, 19), min_size=2, max_size=2)
    outcomes = set()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.cache = model.init_cache(2, 12, max_rewind=3)
            self.rows, self.furthest = [[], []], [0, 0]

        @rule(counts=counts, seed=st.integers(0, 99), width=st.sampled_from([1, 5, 19]))
        def append(self, counts, seed, width):
            rng = np.random.default_rng(seed)
            tokens = rng.integers(0, VOCAB, (2, width))
            mask = np.stack([rng.permutation(width) < count for count in counts])
            rows = [
                old + new[real].tolist()
                for old, new, real in zip(self.rows, tokens, mask, strict=True)
            ]
            if max(map(len, rows)) > self.cache.max_length:
                with pytest.raises(CacheError, match="do not fit"):
                    model(tokens, self.cache, mask=mask)
                self.cache = self.cache.grow(roomy)
            logits, self.cache = model(tokens, self.cache, mask=mask)
            for i in np.flatnonzero(mask.any(axis=1)):
                close(np.asarray(logits)[i, mask[i]], spec.logits(rows[i])[len(self.rows[i]) :])
            self.rows, self.furthest = rows, np.maximum(self.furthest, list(map(len, rows)))

        @rule(counts=counts)
        def rewind(self, counts):
            steps = [min(n // 2, len(row)) for n, row in zip(counts, self.rows, strict=True)]
            try:
                self.cache = self.cache.rewind(steps)
            except CacheError:
                assert max(self.furthest - (self.cache.lengths - np.array(steps))) > 3
                outcomes.add("refused")
                return
            outcomes.add("wrapped" if max(self.furthest) > 16 and any(steps) else "short")
            self.rows = [row[: len(row) - n] for row, n in zip(self.rows, steps, strict=True)]
            self.furthest = np.where(list(map(len, self.rows)), self.furthest, 0)

        @rule(order=st.lists(st.integers(0, 1), min_size=2, max_size=2))
        def take(self, order):
            self.cache = self.cache.take(order)
            self.rows, self.furthest = [self.rows[i] for i in order], np.take(self.furthest, order)

        @rule()
        def grow(self):
            self.cache = self.cache.grow(max(self.cache.max_length, 40))

        @invariant()
        def holds_the_rows(self):
            held = zip(self.cache.tokens.tolist(), self.cache.lengths.tolist(), strict=True)
            assert [row[:length] for row, length in held] == self.rows

    run_state_machine_as_test(
        Machine, settings=settings(max_examples=examples, stateful_step_count=steps)
    )
    assert outcomes == {"refused", "wrapped", "short"}
