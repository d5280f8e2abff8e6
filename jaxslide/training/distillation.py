"""Distillation: a loss that moves a model's distribution towards a teacher's."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core import axes
from jaxslide.model.gemma import Gemma
from jaxslide.model.logprobs import Head, at_targets
from jaxslide.training.losses import Batch, check_batch, target_states

_SPARE_IDS = 64  # Gemma 3's larger models pad the same tokenizer's 262,144 ids with so many


@axes.on_any_mesh
def distill_loss(
    model: Gemma, batch: Batch, *, teacher: Gemma, remat: bool = True
) -> tuple[Float[Array, " batch"], Int[Array, " batch"]]:
    """KL(teacher || model) at a batch's targets, in the form of a `loss_fn`.

    It returns each row's sum over its targets, in nats, and their number. Give it a teacher with
    `loss_fn=jax.tree_util.Partial(distill_loss, teacher=teacher)`.

    Args:
        model: The student.
        batch: Its targets say where the two distributions of the next token are compared.
        teacher: A model with the same tokenizer and mesh, of any size, dtype and quantization. It
            takes no gradient. It gives no probability to an id that only one of the two has.
        remat: Recompute each layer's activations in the backward pass, to save memory.
    """
    check_teacher(model, teacher)
    batch = check_batch(teacher, check_batch(model, batch))
    if batch.rejected is not None:
        raise ValueError("Distillation takes no pairs. Give records without `rejected`.")
    return _distill(model, teacher, batch, remat)


@partial(axes.jit, static_argnames="remat")
def _distill(model: Gemma, teacher: Gemma, batch: Batch, remat: bool) -> tuple[Array, Array]:
    teacher = lax.stop_gradient(teacher)
    theirs = target_states(teacher, batch, remat=False)
    ours = target_states(model, batch, remat=remat)
    divergence = jax.tree_util.Partial(_divergence, Head.of(teacher))
    losses = at_targets(Head.of(model), ours, divergence, theirs.hidden)
    totals = jnp.where(theirs.valid, losses.sum(axis=1), jnp.nan)  # the teacher may lack an id
    return totals, (ours.places > 0).sum(axis=1)


def _divergence(
    teacher: Head,
    logits: Float[Array, "batch time vocab"],
    teachers_hidden: Float[Array, "batch time hidden"],
) -> Float[Array, "batch time"]:
    teachers_logits = teacher.logits(teachers_hidden)
    common = min(logits.shape[-1], teachers_logits.shape[-1])
    wanted = jax.nn.log_softmax(teachers_logits[..., :common])
    gaps = wanted - logits[..., :common]
    return (jnp.exp(wanted) * gaps).sum(axis=-1) + jax.nn.logsumexp(logits, axis=-1)


def check_teacher(model: Gemma, teacher: Gemma) -> None:
    """Raise unless `teacher` is on the model's devices and, going by its config, has its ids."""
    if not isinstance(teacher, Gemma):
        raise ValueError(f"teacher must be a model from jaxslide.load, not {teacher!r:.60}.")
    if teacher.mesh != model.mesh:
        raise ValueError("The teacher is on other devices. Load it with mesh=model.mesh.")
    ours, theirs = model.config, teacher.config
    gap = (ours.vocab_size - model.num_new_tokens) - (theirs.vocab_size - teacher.num_new_tokens)
    if ours.model_type != theirs.model_type or abs(gap) > _SPARE_IDS:
        raise ValueError(
            f"The teacher has another tokenizer: it is a {theirs.model_type} with "
            f"{theirs.vocab_size} ids, and the model a {ours.model_type} with {ours.vocab_size}. "
            "Use a teacher of the model's own generation."
        )


def check_same_tokenizer(tokenizer: Tokenizer, teachers_tokenizer: Tokenizer) -> None:
    """Raise if an id means different things to the two. Either may have further ids."""
    count = min(len(tokenizer), len(teachers_tokenizer))
    ours = tokenizer.convert_ids_to_tokens(range(count))
    theirs = teachers_tokenizer.convert_ids_to_tokens(range(count))
    for token in range(count):
        if ours[token] != theirs[token]:
            raise ValueError(
                f"The teacher has another tokenizer: id {token} is {theirs[token]!r} to it, and "
                f"{ours[token]!r} to the model. Use a teacher of the model's own generation."
            )
