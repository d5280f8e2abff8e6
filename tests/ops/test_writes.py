from functools import partial

import jax
import numpy as np
import pytest

from jaxslide.ops import writes

FORMS = {
    "slices": partial(writes.update_slices, wraps=True),
    "row by row": partial(writes.update_slices, wraps=True, row_by_row=True),
    "scatter": writes.scatter,
    "select": writes.select,
}


@pytest.mark.parametrize(
    ("form", "width"), [(f, w) for f in FORMS for w in (1, 2, 3, 5, 12) if f != "select" or w == 1]
)
def test_a_ring_write_equals_writing_one_slot_at_a_time(form, width):
    write = FORMS[form]
    cases = np.array([(start, n) for start in range(11) for n in range(width + 1)], np.int32)
    chunk = np.arange(len(cases) * 2 * width * 3).reshape(len(cases), 2, width, 3)
    expected = np.full((len(cases), 2, 5, 3), -1)
    for row, (start, count) in enumerate(cases):
        for i in range(count):
            expected[row, :, (start + i) % 5] = chunk[row, :, i]
    written = jax.jit(partial(write, axis=2))(np.full_like(expected, -1), chunk, *cases.T)
    np.testing.assert_array_equal(written, expected)
