from functools import partial

import jax
import numpy as np
import pytest

from jaxslide.ops import writes


@pytest.mark.parametrize("width", [1, 2, 3, 5, 12])
@pytest.mark.parametrize(
    "write",
    [
        partial(writes.update_slices, wraps=True),
        partial(writes.update_slices, wraps=True, row_by_row=True),
        writes.scatter,
    ],
    ids=["slices", "row by row", "scatter"],
)
def test_a_ring_write_equals_writing_one_slot_at_a_time(width, write):
    cases = np.array([(start, n) for start in range(11) for n in range(width + 1)], np.int32)
    chunk = np.arange(len(cases) * 2 * width * 3).reshape(len(cases), 2, width, 3)
    expected = np.full((len(cases), 2, 5, 3), -1)
    for row, (start, count) in enumerate(cases):
        for i in range(count):
            expected[row, :, (start + i) % 5] = chunk[row, :, i]
    written = jax.jit(partial(write, axis=2))(np.full_like(expected, -1), chunk, *cases.T)
    np.testing.assert_array_equal(written, expected)
