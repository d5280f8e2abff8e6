"""The real programs, lowered for a TPU or a GPU by JAX alone. These need neither compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide.core.config import VisionConfig
from jaxslide.model.vision import abstract_vision
from jaxslide.ops import backend
from jaxslide.training.losses import default_loss
from tests.support.programs import Program, Target, cache_of, has_cpu_trick, two_layers

pytestmark = pytest.mark.long
ONES = np.ones((2, 4096), np.int32)
PACKED = jaxslide.Batch(ONES, ONES > 0, segments=ONES)


@pytest.mark.parametrize(("quantize", "mesh"), [(None, (1, 1)), ("int8", (2, 4))], ids=str)
def test_every_program_lowers_without_a_cpu_trick(quantize, mesh):
    target = Target(jax.devices(), mesh)
    tower = VisionConfig(num_hidden_layers=1)
    vision = abstract_vision(tower, 2560, jnp.dtype("bfloat16"))
    model = target.model(two_layers("4b"), quantize, vision=vision)
    cache, small = cache_of(model, 1, 32768, quantize), target.model(two_layers("1b"))
    for program in (
        target.prefill(model, cache),
        target.prefill_with_image(model, cache),
        target.decode(model, cache),
        target.decode(model, cache, jaxslide.LookupDraft()),
        target.decode(model, cache, jaxslide.ModelDraft(small)),
        target.decode_in_slots(model, cache, top_logprobs=1),
        target.train(model, 2, 4096),
    ):
        # `jax.export` refuses the layout constraint in a TPU's cache writes.
        for_tpu = program.lower("tpu").as_text(debug_info=True)
        for text in (program.export("cuda").mlir_module(), for_tpu):
            assert "stablehlo.dot_general" in text and not has_cpu_trick(text)
    for_cpu = target.decode(model, cache)
    assert has_cpu_trick(for_cpu.export("cpu").mlir_module())
    assert has_cpu_trick(for_cpu.lower("cpu").as_text(debug_info=True))


def test_int4_lowers_without_the_cpu_kernel():
    target = Target(jax.devices())
    model = target.model(two_layers("4b"), "int4")
    cache = cache_of(model, 1, 4096)
    for program in (target.prefill(model, cache), target.decode(model, cache)):
        for platform in ("tpu", "cuda"):
            assert not has_cpu_trick(program.lower(platform).as_text(debug_info=True))
        assert "@jaxslide_int4" in program.lower("cpu").as_text()


@pytest.mark.parametrize("mesh", [(1, 1), (2, 4)], ids=str)
def test_the_pallas_kernels_lower_for_a_tpu(mesh):
    target = Target(jax.devices(), mesh)
    ragged, splash = (
        target.model(two_layers("4b"), attention=name) for name in ("ragged", "splash")
    )
    cache = cache_of(ragged, 2, 32768)
    for program in (
        target.decode(ragged, cache),
        target.prefill(splash, cache),
        target.train(splash, 2, 4096),
        target.train_on(splash, PACKED, default_loss),
    ):
        assert "tpu_custom_call" in program.lower("tpu").as_text()


@pytest.mark.parametrize("mesh", [(1, 1), (2, 4)], ids=str)
def test_cudnn_lowers_for_cuda(mesh, monkeypatch):
    """JAX checks the shapes against cuDNN's limits; only its look at the device is replaced."""
    library = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{library}.check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(f"{library}.check_compute_capability", lambda wanted: True)
    monkeypatch.setattr(backend, "cudnn_head_limit", lambda: 256)
    target = Target(jax.devices(), mesh)
    model = target.model(two_layers("4b"), attention="cudnn")
    cache = cache_of(model, 2, 32768)

    def mean_logit(model, cache):
        return model(jnp.ones((2, 129), int), cache)[0].mean()

    gradient = Program(jax.jit(jax.grad(mean_logit)), target.placed((model, cache)), {})
    training = target.train(model, 2, 4096), target.train_on(model, PACKED, default_loss)
    for program in (target.prefill(model, cache), *training, gradient):
        assert "cudnn$fmha" in program.lower("cuda").as_text()
