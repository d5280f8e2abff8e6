import numpy as np
import pytest

from jaxslide import Sampler


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_k": -1},
        {"top_k": 2.5},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"min_p": np.float32(2)},
        {"repetition_penalty": 0},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": "high"},
        {"logit_bias": [1, 2]},
        {"logit_bias": {"the": 1.0}},
        {"logit_bias": {-1: 1.0}},
        {"logit_bias": {5: float("inf")}},
        {"logit_bias": {5: float("nan")}},
        {"repetition_penalty": float("inf")},
    ],
)
def test_impossible_values_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Sampler(**setting)
