import numpy as np
import pytest

from tests.support.tiny import VOCAB


@pytest.mark.parametrize(
    "tokens, mask, cause",
    [
        ([5, 6], None, r"\[batch, time\]"),
        (np.zeros((1, 2, 3), int), None, r"\[batch, time\]"),
        ([[5.0, 6.0]], None, "integers"),
        ([[True]], None, "integers"),
        ([[5, VOCAB]], None, f"{VOCAB} .* outside the vocabulary"),
        ([[-1]], None, "outside the vocabulary"),
        (np.array([[2**32 + 5]]), None, "outside the vocabulary"),
        ("Hello", None, "not text"),
        ([[]], None, "no tokens"),
        ([[5, 6]], [[True]], "mask must be"),
        (np.ones((1, 2049), int), None, "limit of 2048"),
    ],
)
def test_bad_tokens_name_the_cause(model, tokens, mask, cause):
    with pytest.raises(ValueError, match=cause):
        model(tokens, mask=mask)
