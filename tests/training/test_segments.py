"""Packed rows have the loss and the gradient of their separate documents. The window is 8."""

import jax
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide import Batch, TrainState, train_step
from tests.support.checks import close, long
from tests.support.tiny import ids

SGD = optax.sgd(1.0)


def batch_of(lengths, width):
    """A batch with documents of these lengths in each row, and those documents."""
    documents = [[ids(size, 7 * row + size) for size in each] for row, each in enumerate(lengths)]
    tokens, segments = np.zeros((2, len(lengths), width), np.int32)
    for row, each in enumerate(lengths):
        tokens[row, : sum(each)] = np.concatenate(documents[row])
        segments[row, : sum(each)] = np.repeat(np.arange(len(each), 0, -1), each)
    batch = Batch(tokens, np.ones_like(tokens, bool), segments=segments)
    return batch, [document for row in documents for document in row]


def reference_loss(spec, documents):
    return -np.concatenate([spec.logprobs(each[:1], each[1:]) for each in documents]).mean()


def separately(documents):
    tokens = np.array([each + [0] * (30 - len(each)) for each in documents])
    return Batch(tokens, tokens > 0)


PACKED, DOCUMENTS = batch_of([[3, 21, 12], [1, 30]], 40)


@pytest.mark.parametrize("flavour", ["gemma3", long("e2b"), long("dense"), long("moe")])
def test_the_update_is_that_of_the_separate_documents(model, spec, load_gemma4, flavour):
    if flavour != "gemma3":
        model, spec, _ = load_gemma4(flavour)
    state = TrainState.create(model, SGD)
    stepped, value = train_step(state, PACKED, microbatches=2)
    close(value, reference_loss(spec, DOCUMENTS), atol=2e-5)
    expected, _ = train_step(state, separately([each for each in DOCUMENTS if len(each) > 1]))
    jax.tree.map(close, stepped.weights, expected.weights)
    assert abs(jaxslide.loss(model, PACKED.replace(segments=None)) - value) > 1e-3


def test_gemma_4_with_shared_keys_and_embeddings_for_each_layer(load_gemma4):
    model, spec, _ = load_gemma4()
    close(jaxslide.loss(model, PACKED), reference_loss(spec, DOCUMENTS), atol=2e-5)


def test_documents_across_blocks_of_queries_with_padding_anywhere(model, spec):
    batch, documents = batch_of([[250, 9, 300, 2], [600]], 600)
    places = np.stack([np.random.default_rng(row).permutation(640) < 600 for row in range(2)])
    tokens, segments = np.ones((2, 2, 640), np.int32)
    tokens[places], segments[places] = batch.tokens.ravel(), batch.segments.ravel()
    targets = np.ones_like(places)
    expected = reference_loss(spec, documents)
    close(jaxslide.loss(model, Batch(tokens, targets, segments=segments * places)), expected, 1e-5)
    close(jaxslide.loss(model, Batch(tokens, targets, places, segments=segments)), expected, 1e-5)


def test_hooks_and_attention_see_each_document_from_position_0(model):
    model = model.with_hooks({"embed": lambda x, positions: x + positions[..., None] / 9})
    sites = ["layers.*.attention", "final"]
    packed = jaxslide.activations(model, PACKED.tokens, sites, segments=PACKED.segments)
    alone = jaxslide.activations(model, [DOCUMENTS[1]], sites)
    close(packed.pop("final")[0, 3:24], alone["final"][0])
    for site, probabilities in packed.items():
        close(probabilities[0, :, 3:24], np.pad(alone[site][0], [(0, 0), (0, 0), (3, 16)]))
    with pytest.raises(ValueError, match="no cache"):
        jaxslide.activations(model, [[5]], sites, cache=model.init_cache(), segments=[[1]])


@pytest.mark.long
@pytest.mark.parametrize("shape", [(2, 2), (4, 1)])
def test_on_a_mesh(model, folder, shape):
    mesh = jax.make_mesh(shape, ("data", "model"), devices=jax.devices()[:4])
    spread = jaxslide.load(folder, dtype="float32", mesh=mesh)
    ours, theirs = (train_step(TrainState.create(each, SGD), PACKED) for each in (spread, model))
    jax.tree.map(close, (ours[0].weights, ours[1]), (theirs[0].weights, theirs[1]))


def test_bad_segments_raise_or_under_a_trace_give_nan(model):
    in_two_places = np.where(np.arange(40) == 30, 3, PACKED.segments).astype(np.int32)
    for changes, cause in [
        ({"segments": in_two_places}, "Row 0 .* two places"),
        ({"segments": -PACKED.segments}, "negative"),
        ({"segments": PACKED.segments[:, :5]}, "the ids' shape"),
        ({"segments": PACKED.segments > 0}, "integers"),
        ({"rejected": PACKED}, "pairs takes no `segments`"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jaxslide.loss(model.with_lora(2), PACKED.replace(**changes))
    assert np.isnan(jax.jit(jaxslide.loss)(model, PACKED.replace(segments=in_two_places)))
