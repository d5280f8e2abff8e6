"""Training and scoring with images, against transformers. An image is four tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide import Batch, TrainState, train_step
from jaxslide.storage.trees import named_leaves
from tests.support import tiny
from tests.support.checks import close, image_logits, same_tree

SGD = optax.sgd(1.0)
IMAGE = [tiny.BOI, *[tiny.SOFT] * 4, tiny.EOI]
PIXELS = np.random.default_rng(0).uniform(-1, 1, (4, 3, 8, 8)).astype(np.float32)


def text(count, seed=0):
    return tiny.ids(count, seed, vocab=tiny.BOI)


PROMPTS = [[*text(5), *IMAGE, 9, *IMAGE, 8], text(4), [2, *IMAGE], [*text(2), *IMAGE]]
SHARES = [PIXELS[:2], PIXELS[:0], PIXELS[2:3], PIXELS[3:]]
REPLIES = [text(10, seed) for seed in range(4)]


def batch_of(replies):
    tokens, targets = np.zeros((4, 30), np.int32), np.zeros((4, 30), bool)
    images = np.full((4, 3, 3, 8, 8), np.nan, np.float32)  # padding is never read
    for row, (prompt, reply) in enumerate(zip(PROMPTS, replies, strict=True)):
        tokens[row, : len(prompt) + 10] = prompt + reply
        targets[row, len(prompt) : len(prompt) + 10] = True
        images[row, : len(SHARES[row])] = SHARES[row]
    return Batch(tokens, targets, images=images)


BATCH = batch_of(REPLIES)


def their_logprobs(theirs):
    for prompt, reply, pixels in zip(PROMPTS, REPLIES, SHARES, strict=True):
        logits = image_logits(theirs, prompt + reply, pixels)[len(prompt) - 1 : -1]
        yield tiny.log_softmax(logits)[np.arange(10), reply]


def test_the_loss_and_the_gradients_are_those_of_transformers(seeing):
    import torch

    tokens = torch.tensor(BATCH.tokens, dtype=torch.long)
    expected = seeing.theirs(
        input_ids=tokens,
        pixel_values=torch.tensor(PIXELS),
        token_type_ids=(tokens == tiny.SOFT).long(),
        labels=tokens.where(torch.tensor(BATCH.targets), -100),
        use_cache=False,
    ).loss
    names, weights = zip(*seeing.theirs.model.language_model.named_parameters(), strict=True)
    state, value = train_step(TrainState.create(seeing.model, SGD), BATCH, microbatches=2)
    close(value, expected.item(), atol=1e-5)
    grads = named_leaves(jax.tree.map(jnp.subtract, seeing.model.params, state.weights))
    for name, grad in zip(names, torch.autograd.grad(expected, weights), strict=True):
        close(grads[name], grad, atol=2e-5)
    same_tree(state.model.vision, seeing.model.vision)


def test_packed_rows_with_images(seeing):
    documents = [prompt + reply for prompt, reply in zip(PROMPTS, REPLIES, strict=True)]
    batch = Batch(
        np.concatenate(documents)[None],
        np.concatenate([BATCH.targets[row, : len(each)] for row, each in enumerate(documents)])[
            None
        ],
        segments=np.repeat([1, 2, 3, 4], [len(each) for each in documents])[None],
        images=PIXELS[None],
    )
    close(jaxslide.loss(seeing.model, batch), -np.mean(list(their_logprobs(seeing.theirs))), 1e-5)


def test_scores_in_several_passes(seeing, monkeypatch):
    monkeypatch.setattr("jaxslide.decoding.score._TOKENS_PER_PASS", 3 * 32)
    expected = list(their_logprobs(seeing.theirs))
    for images in (PIXELS, BATCH.images):
        close(jaxslide.score(seeing.model, PROMPTS, REPLIES, images=images), expected)


@pytest.mark.long
def test_scores_under_a_trace_and_after_a_cache(seeing, monkeypatch):
    monkeypatch.setattr("jaxslide.decoding.score._TOKENS_PER_PASS", 3 * 32)
    expected = list(their_logprobs(seeing.theirs))
    mask = np.arange(30) < np.array([[len(each)] for each in PROMPTS])
    traced = jax.jit(jaxslide.score)
    replies = np.array(REPLIES)
    close(traced(seeing.model, BATCH.tokens, replies, mask=mask, images=BATCH.images), expected)
    _, cache = seeing.model([PROMPTS[0][:12]], seeing.model.init_cache(1, 64), images=PIXELS[:1])
    rest = jaxslide.score(
        seeing.model, [PROMPTS[0][12:]], REPLIES[:1], cache=cache, images=PIXELS[1:2]
    )
    close(rest, expected[:1])


@pytest.mark.long
def test_pairs_with_images(seeing):
    worse = REPLIES[::-1]
    pairs = BATCH.replace(rejected=batch_of(worse))
    state, first = train_step(TrainState.create(seeing.model.with_lora(2), optax.sgd(0.01)), pairs)

    def margins(model):
        scores = [jaxslide.score(model, PROMPTS, each, images=PIXELS) for each in (REPLIES, worse)]
        return (scores[0] - scores[1]).sum(axis=1)

    expected = np.log1p(np.exp(-0.1 * (margins(state.model) - margins(seeing.model)))).mean()
    close([first, jaxslide.loss(state.model, pairs)], [np.log(2), expected])
    assert expected < first - 0.001


@pytest.mark.long
def test_the_tower_takes_no_gradient_and_a_mesh_changes_nothing(seeing):
    expected = jax.jit(jax.grad(jaxslide.loss))(seeing.model, BATCH)
    assert not any(leaf.any() for leaf in jax.tree.leaves(expected.vision))
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    spread = jaxslide.load(seeing.folder, vision=True, mesh=mesh)
    state, _ = train_step(TrainState.create(spread, SGD), BATCH)
    jax.tree.map(close, jax.tree.map(np.subtract, spread.params, state.weights), expected.params)


def test_a_bad_batch_names_the_cause(seeing, model):
    halves = np.where(np.arange(30) < 8, 1, 2) * np.ones((4, 1), int)
    for changes, cause in [
        ({"images": BATCH.images[:, :1]}, "Row 0 has tokens for 2 images"),
        ({"images": BATCH.images[:2]}, "2 rows"),
        ({"images": PIXELS}, r"\[rows, max_images, 3, 8, 8\]"),
        ({"targets": BATCH.tokens > 0}, "image token is a target"),
        ({"tokens": BATCH.tokens[:, :8], "targets": BATCH.targets[:, :8]}, "cuts an image"),
        ({"segments": halves}, "image in two segments"),
        ({"rejected": Batch(BATCH.tokens % 9, BATCH.targets)}, "both sides"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jaxslide.loss(seeing.model, BATCH.replace(**changes))
    with pytest.raises(ValueError, match="vision=True"):
        jaxslide.loss(model, BATCH)
