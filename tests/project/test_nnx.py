"""The manual's NNX module, on the tiny model."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxslide
from tests.support.checks import same_tree

PAGE = Path(__file__).parents[2] / "docs" / "how-to" / "transformations.md"


@pytest.mark.colab
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_it_trains_its_adapter_and_head_and_nothing_else(model):
    section = PAGE.read_text(encoding="utf-8").partition("## Inside an NNX module")[2]
    names = {"jax": jax, "jnp": jnp, "jaxslide": jaxslide, "model": model}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    classifier, losses = names["classifier"], names["losses"]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.95 * losses[0]
    assert classifier.lora["layers_0"]["mlp"]["up_proj"]["lora_B"][...].any()
    same_tree(classifier.gemma.params, model.params)
