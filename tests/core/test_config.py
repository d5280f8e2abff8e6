import numpy as np
import pytest

from jaxslide import Config


def test_a_preset_is_changed_in_a_copy():
    published = Config.preset("4B")
    changed = published.replace(sliding_window=np.int64(256))
    assert (published.sliding_window, published.num_hidden_layers) == (1024, 34)
    assert changed.windows[:6] == (256,) * 5 + (None,)
    assert changed.replace(sliding_window=1024) == Config.preset("4b")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sliding_window": 0}, "sliding_window must be an integer above 0"),
        ({"hidden_size": 64.5}, "hidden_size must be an integer"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 2}, "no field num_hidden_layers. It has .*layer_types"),
    ],
)
def test_bad_changes_are_named(changes, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Config.preset("4b").replace(**changes)


def test_an_unknown_preset_lists_the_others():
    with pytest.raises(ValueError, match="'2b'. Choose from 270m, 1b, 4b, 12b, 27b"):
        Config.preset("2b")
