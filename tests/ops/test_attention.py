import numpy as np
import pytest

import jaxslide
from tests.support import tiny
from tests.support.checks import close, rows


def test_decoding_past_the_first_quarter_of_a_large_ring(build):
    """Until then a CPU reads only that quarter. The rows get there at different steps."""
    model, spec = build(sliding_window=100, head_dim=128)
    prompts = [tiny.ids(125), tiny.ids(5, seed=1)]
    cache = model.init_cache(2, 512, max_rewind=412)
    out = jaxslide.generate(model, prompts, max_new_tokens=12, stop_tokens=(), cache=cache)
    for prompt, reply, logprobs in zip(prompts, rows(out), np.array(out.logprobs), strict=True):
        close(logprobs, spec.logprobs(prompt, reply))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_each_row_reads_its_own_blocks_of_a_global_layer(build, dtype, tolerance):
    """One row is in the last block, which overlaps the one before. Another enters a new one."""
    model, spec = build(
        dtype, layer_types=[tiny.GLOBAL, tiny.LOCAL], sliding_window=500, head_dim=128
    )
    prompts = [tiny.ids(length, seed=length) for length in (5, 650, 252)]
    cache = model.init_cache(3, 664, max_rewind=12)
    out = jaxslide.generate(model, prompts, max_new_tokens=8, stop_tokens=(), cache=cache)
    for prompt, reply, logprobs in zip(prompts, rows(out), np.array(out.logprobs), strict=True):
        close(logprobs, spec.logprobs(prompt, reply), tolerance)
