"""Decoding with Gemma 4's drafter at full width, compiled for GPUs and lowered for a TPU."""

import jax
import numpy as np
import pytest

from jaxslide.core.config import GLOBAL, LOCAL, shares_keys
from jaxslide.decoding.drafts import AssistantDraft
from jaxslide.model.assistant import AssistantConfig, abstract_assistant
from jaxslide.model.weights import quantized
from tests.ops.test_gemma4_programs import shallow
from tests.support import gpus
from tests.support.hlo import Module
from tests.support.programs import Target, cache_of, has_cpu_trick

pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache"),
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def draft_for(model):
    """The published sizes, with one layer of each kind."""
    own = {"layer_types": (LOCAL, GLOBAL), "num_kv_shared_layers": 0}
    own |= {"use_double_wide_mlp": False, "hidden_size_per_layer_input": 0}
    sizes = {"backbone_hidden_size": model.config.hidden_size}
    if shares_keys(model.config):
        own |= {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4}
        sizes |= {"num_centroids": 2048, "centroid_intermediate_top_k": 32}
    else:
        own |= {"hidden_size": 1024, "intermediate_size": 8192}
    config = AssistantConfig(text=model.config.replace(**own), **sizes)
    params = abstract_assistant(config, model.dtype).params
    if model.quantize:
        params = jax.eval_shape(
            lambda floats: quantized(floats, model.quantize, model.dtype), params
        )
    assistant = abstract_assistant(config, model.dtype).replace(params=params, mesh=model.mesh)
    return AssistantDraft(assistant, min_confidence=np.float32(0.4))


def decoding(target, model, cache, draft):
    draft.check(model)
    program = target.decode(model, cache, draft)
    model, draft, state, steps = program.arguments
    _, hidden = jax.eval_shape(
        lambda draft, cache: draft.start(model, cache, 1, True), draft, cache
    )
    state = state.replace(draft_state=target.placed(hidden))
    return program._replace(arguments=(model, draft, state, steps))


@gpus.needs_compiler
@pytest.mark.parametrize(
    ("card", "size", "quantize", "rows", "quantize_cache"),
    [
        ("t4", "e2b", "int8", 1, None),
        ("h100", "31b", None, 4, "int8"),
        slow("l4", "e2b", None, 1, None),
        slow("l4", "e4b", "int4", 4, None),
        slow("l4", "gemma-4-12b", "int4", 1, None),
        slow("a100", "e4b", "int8", 32, "int8"),
    ],
)
def test_decoding_copies_nothing_and_has_no_open_loop(card, size, quantize, rows, quantize_cache):
    target = Target(gpus.devices(card))
    model = target.model(shallow(size), quantize, gpus.default_dtype(card))
    cache = cache_of(model, rows, 4096 if rows > 4 else 32_768, quantize_cache)
    # In float32, the model's own check of more than 32 queries to a KV head copies what it reads.
    draft = draft_for(model).replace(num_tokens=3 if card == "t4" else 4)
    compiled = decoding(target, model, cache, draft).lower().compile()
    module = Module(compiled.as_text())
    assert not module.open_loops()
    assert compiled.memory_analysis().alias_size_in_bytes >= cache.nbytes
    for instruction, made in module.copies(target.shards(cache, rank=4)):
        # For that check, a T4 also copies a span of up to half its L2 cache, and reads it there.
        assert card == "t4" and 4 * made.size <= 2**21 and "assistant" not in instruction.details
    both = (model, draft)
    assert not module.copies([*target.shards(both, rank=2), *target.shards(both, rank=3)])


@pytest.mark.parametrize(
    ("size", "quantize", "mesh", "attention"),
    [("e2b", "int8", (1, 1), "ragged"), ("31b", "int4", (2, 4), "portable")],
)
def test_decoding_lowers_for_a_tpu(size, quantize, mesh, attention):
    target = Target(jax.devices(), mesh)
    model = target.model(shallow(size), quantize, attention=attention)
    program = decoding(target, model, cache_of(model, 2, 32_768), draft_for(model))
    text = program.lower("tpu").as_text(debug_info=True)
    assert "assistant" in text and not has_cpu_trick(text) and "callback" not in text
    assert ("tpu_custom_call" in text) == (attention == "ragged")


@pytest.mark.parametrize(
    ("dtype", "quantize", "mesh"), [("bfloat16", None, (1, 1)), ("float32", "int8", (1, 4))]
)
def test_a_cpu_reads_only_the_chosen_clusters_of_the_head(dtype, quantize, mesh):
    target = Target(jax.devices(), mesh)
    model = target.model(
        shallow("e2b").replace(hidden_size=64, intermediate_size=64), quantize, dtype
    )
    program = decoding(target, model, cache_of(model, 1, 512), draft_for(model))
    made = Module(program.lower().compile().as_text()).results(
        "fusion", "copy", "convert", "all-gather"
    )
    of_the_head = [each.size for each in made if each.shape[-1:] == (256,)]
    assert max(of_the_head) == 32 * 128 * 256
