"""The large programs of the notebooks, at the shapes that their cells give Gemma's 4B."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxslide
from jaxslide.core.config import VisionConfig
from jaxslide.model.vision import abstract_vision
from tests.support.programs import cache_of

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def ids(rows, length):
    return np.zeros((rows, length), np.int32)


def prefill(target, model):
    """Notebook 4 fills the default cache, in the longest chunks."""
    return target.prefill(model, cache_of(model, 1, 4096))


def decode(target, model):
    return target.decode(model, cache_of(model, 2, 512))


def image(target, model):
    """As deep a share of the tower as of the decoder."""
    tower = VisionConfig(num_hidden_layers=round(27 * model.config.num_hidden_layers / 34))
    model = model.replace(vision=abstract_vision(tower, model.config.hidden_size, model.dtype))
    return target.prefill_with_image(model, cache_of(model, 1, 2048))


def draft(target, model):
    """Notebook 2's draft is an int8 copy."""
    copy = target.model(model.config, "int8", model.dtype)
    return target.decode(model, cache_of(model, 1, 512), jaxslide.ModelDraft(copy))


def lora(target, model):
    return target.train(model, 2, 256)


def lens(target, model):
    def logit_lens(model, tokens):
        seen = jaxslide.activations(model, tokens, ["embed", "layers.*.residual"])
        return seen, model.unembed(seen["embed"][0])

    return target.call(logit_lens, model, ids(1, 32))


def attention(target, model):
    """The last layer is asked for, so that none is dropped."""
    sites = ["layers.0.attention", f"layers.{model.config.num_hidden_layers - 1}.attention"]
    return target.call(lambda *given: jaxslide.activations(*given, sites), model, ids(1, 2316))


def rollouts(target, model):
    """Notebooks 4 and 5 write 16 stories at once."""
    return target.decode(model, cache_of(model, 16, 512))


def grpo(target, model):
    """`score` with its gradient, in notebook 5's own loss."""
    cells = json.loads((NOTEBOOKS / "5_grpo.ipynb").read_text())["cells"]
    (cell,) = (text for cell in cells if "def grpo_loss" in (text := "".join(cell["source"])))
    names = {"jaxslide": jaxslide, "jax": jax, "jnp": jnp}
    names |= {"TEMPERATURE": 0.9, "CLIP": 0.2, "KL_WEIGHT": 0.02}
    exec(cell, names)
    prompts, replies = ids(16, 20), ids(16, 16)
    batch = {"prompts": prompts, "mask": prompts == 0, "replies": replies, "is_reply": replies == 0}
    batch["advantages"] = np.zeros(16, np.float32)
    batch["old_logprobs"] = np.zeros((16, 16), np.float32)
    return target.train_on(model, batch, names["grpo_loss"])


def engine(target, model):
    """With its default slots."""
    return target.decode_in_slots(model, cache_of(model, 8, 4096), top_logprobs=1)


PROGRAMS = [prefill, decode, image, draft, lora, lens, attention, rollouts, grpo, engine]
