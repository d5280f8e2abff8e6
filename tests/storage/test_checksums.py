import hashlib
import itertools

import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxslide.storage.checksums import add, checksum


def by_definition(array):
    """The manual's definition, one word at a time."""

    def weight(axis, place):
        stream = hashlib.shake_128(f"axis {axis}".encode()).digest(8 * place + 8)
        return int.from_bytes(stream[-8:], "little") | 1

    array, total = np.atleast_1d(array), 0
    for index in np.ndindex(array.shape[:-1]):
        row = array[index].tobytes()
        for place in range(-(-len(row) // 8)):
            word = int.from_bytes(row[8 * place : 8 * place + 8], "little")
            term = word + (word >> 32)
            for axis, at in enumerate([*index, place]):
                term *= weight(axis, at)
            total += term
    return total % 2**64


@given(
    st.lists(st.integers(1, 9), max_size=3),
    st.sampled_from([np.float32, jnp.bfloat16, np.int8, bool]),
    st.data(),
)
def test_the_shards_add_up_to_the_whole_however_it_is_cut(shape, dtype, data):
    array = np.asarray(np.random.default_rng(0).normal(0, 50, shape)).astype(dtype)
    assert checksum(array) == by_definition(array)
    cuts = [sorted({0, size, data.draw(st.integers(0, size))}) for size in shape]
    shares = [
        checksum(array[tuple(slice(*span) for span in block)], [start for start, _ in block])
        for block in itertools.product(*map(itertools.pairwise, cuts))
    ]
    assert add(shares) == checksum(array)


def test_one_or_two_flipped_bits_and_swapped_rows_always_show():
    array = np.random.default_rng(0).integers(0, 256, (2, 8), np.uint8)
    bits, original = np.unpackbits(array), checksum(array)
    for places in itertools.combinations_with_replacement(range(len(bits)), 2):
        changed = bits.copy()
        changed[list(set(places))] ^= 1
        assert checksum(np.packbits(changed).reshape(array.shape)) != original, places
    assert checksum(array[::-1]) != original
