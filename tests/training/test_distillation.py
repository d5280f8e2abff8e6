"""`distill_loss`, against a plain KL of all the logits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import jaxslide
from jaxslide import Batch, Config, Gemma, TrainState, distill_loss, train_step
from jaxslide.training.distillation import check_same_tokenizer
from tests.support import gemma4_text, tiny
from tests.support.checks import close, long
from tests.support.compilations import nothing_compiles
from tests.support.tiny import VOCAB, ids, log_softmax

SGD = optax.sgd(1.0)
TOKENS = np.reshape(ids(2 * 150, vocab=300), (2, 150))  # two chunks of logits, past the window
TARGETS = np.arange(150) >= np.array([[0], [100]])
BATCH = Batch(TOKENS, TARGETS)


def reference(student, teacher, tokens, targets):
    """The sum of one sequence's divergences, from two NumPy models."""
    ours = log_softmax(student.logits(tokens))
    theirs = log_softmax(teacher.logits(tokens)[:, : ours.shape[1]])
    divergences = (np.exp(theirs) * (theirs - ours[:, : theirs.shape[1]])).sum(-1)
    return divergences[:-1][targets[1:]].sum()


def plain(model, batch, teacher, **inputs):
    ours, theirs = (
        jax.nn.log_softmax(each(batch.tokens, **inputs)[0][:, :-1]) for each in (model, teacher)
    )
    divergences = (jnp.exp(theirs) * (theirs - ours)).sum(-1)
    return divergences * batch.targets[:, 1:], batch.targets[:, 1:]


def check_step_is_plain(model, teacher, batch=BATCH, **options):
    state = TrainState.create(model, SGD)
    stepped, loss = train_step(
        state, batch, loss_fn=Partial(distill_loss, teacher=teacher), **options
    )
    expected, plain_loss = train_step(state, batch, loss_fn=Partial(plain, teacher=teacher))
    close(loss, plain_loss)
    jax.tree.map(close, stepped.weights, expected.weights)
    assert optax.tree.norm(optax.tree.sub(stepped.weights, state.weights)) > 0.1


def test_the_step_is_that_of_a_plain_kl_and_another_teacher_compiles_nothing(model, other):
    check_step_is_plain(model, other, microbatches=2)
    state = TrainState.create(model, SGD)
    with nothing_compiles():
        itself = Partial(distill_loss, teacher=model)
        close(train_step(state, BATCH, loss_fn=itself, microbatches=2)[1], 0)


@pytest.mark.parametrize("narrow_teaches", [True, long(False)])
def test_two_widths_of_one_vocabulary_work_together(model, spec, build, narrow_teaches):
    pairs = [build(seed=2, vocab_size=VOCAB + 64, hidden_size=48), (model, spec)]
    (student, students_spec), (teacher, teachers_spec) = pairs if narrow_teaches else pairs[::-1]
    totals, counts = distill_loss(student, BATCH, teacher=teacher)
    expected = [
        reference(students_spec, teachers_spec, *row) for row in zip(TOKENS, TARGETS, strict=True)
    ]
    close(totals, expected, atol=2e-3)
    assert counts.tolist() == [149, 50]


@pytest.mark.long
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_gemma_4_learns_from_capped_and_quantized_logits(load_gemma4, quantize):
    teacher = load_gemma4("moe")[0].quantized(quantize)
    assert teacher.config.final_logit_softcapping
    check_step_is_plain(load_gemma4()[0].with_lora(2), teacher)


@pytest.mark.long
def test_a_mesh_gives_one_devices_step(model, other, folder, tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    jaxslide.save(other, tmp_path)
    results = []
    for where in (None, mesh):
        state = TrainState.create(jaxslide.load(folder, dtype="float32", mesh=where), SGD)
        teacher = jaxslide.load(tmp_path, dtype="float32", mesh=where, quantize="int8")
        state, loss = train_step(state, BATCH, loss_fn=Partial(distill_loss, teacher=teacher))
        results.append((state.weights, loss))
    jax.tree.map(close, *results)
    with pytest.raises(ValueError, match="other devices"):
        distill_loss(model, BATCH, teacher=teacher)


@pytest.mark.long
def test_a_packed_row_has_the_loss_of_its_documents(model, other, spec):
    segments = np.repeat([[1, 2, 3, 0]], [40, 70, 30, 10], axis=1)
    totals, counts = distill_loss(
        model, Batch(TOKENS[:1], segments > 0, segments=segments), teacher=other
    )
    documents = [TOKENS[0][segments[0] == number] for number in (1, 2, 3)]
    teacher = tiny.Spec.create(seed=1)
    expected = sum(reference(spec, teacher, each, each >= 0) for each in documents)
    close(totals, [expected], atol=2e-3)
    assert counts.tolist() == [137]


@pytest.mark.long
def test_each_model_sees_images_with_its_own_tower(seeing, other):
    student = seeing.model.astype("float32")
    teacher = student.replace(
        params=other.params, vision=jax.tree.map(jnp.negative, student.vision)
    )
    tokens = np.array([[5, tiny.BOI, *[tiny.SOFT] * 4, tiny.EOI, *ids(9, vocab=300)]])
    pixels = np.random.default_rng(0).normal(size=(1, 3, 8, 8)).astype(np.float32)
    batch = Batch(tokens, np.arange(16)[None] > 6, images=pixels[None])
    expected = plain(student, batch, teacher, images=pixels)[0].sum(axis=1)
    close(distill_loss(student, batch, teacher=teacher)[0], expected, atol=1e-3)
    with pytest.raises(ValueError, match="vision"):
        distill_loss(student, batch, teacher=other)


@pytest.mark.long
def test_the_teacher_takes_no_gradient(model, other):
    grads = jax.jit(jax.grad(lambda x: distill_loss(model, BATCH, teacher=x)[0].sum()))(other)
    assert optax.tree.norm(grads) == 0


@pytest.mark.long
@pytest.mark.parametrize("rank", [8, 0])
def test_it_needs_at_most_twice_the_temporaries_of_cross_entropy(rank):
    def temporaries(loss_fn):
        step = jax.jit(lambda state, batch, loss_fn: train_step(state, batch, loss_fn=loss_fn))
        return step.lower(state, batch, loss_fn).compile().memory_analysis().temp_size_in_bytes

    config = Config.preset("270m").replace(layer_types=[tiny.LOCAL, tiny.GLOBAL])
    teacher = jax.eval_shape(lambda: Gemma.random(config, 0, dtype="float32"))
    state = jax.eval_shape(
        lambda x: TrainState.create(x.with_lora(rank) if rank else x, SGD), teacher
    )
    batch = Batch(jnp.zeros((4, 1024), jnp.int32), jnp.ones((4, 1024), bool))
    built_in = temporaries(None)
    assert temporaries(Partial(distill_loss, teacher=teacher)) < 2 * built_in
    assert temporaries(Partial(plain, teacher=teacher)) > 4 * built_in


def test_a_teacher_or_a_batch_that_does_not_suit_is_refused(model, load_gemma4, tokenizer, build):
    wider = model.replace(config=model.config.replace(vocab_size=VOCAB + 65))
    narrower = model.replace(config=model.config.replace(vocab_size=VOCAB - 64))
    for teacher, batch, cause in [
        (load_gemma4()[0], BATCH, "another tokenizer"),
        (wider, BATCH, "another tokenizer"),
        (narrower, BATCH.replace(tokens=TOKENS + 30), "vocabulary of 320"),
        ("google/gemma-3-4b-it", BATCH, "from jaxslide.load"),
        (model, BATCH.replace(rejected=BATCH), "no pairs"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            distill_loss(model, batch, teacher=teacher)
    traced = jax.jit(distill_loss)(
        model, BATCH.replace(tokens=np.add(TOKENS, [[0], [64]])), teacher=build(vocab_size=320)[0]
    )
    assert np.isnan(traced[0]).tolist() == [False, True]

    longer = tiny.tokenizer()
    longer.add_tokens(["<new>"])
    check_same_tokenizer(tokenizer, longer)
    with pytest.raises(ValueError, match=r"another tokenizer: id \d+ is"):
        check_same_tokenizer(tokenizer, gemma4_text.tokenizer())
