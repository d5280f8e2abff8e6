"""Whether a trained drafter is right as often past the window as before it.

This trains a small Gemma 4 and a drafter for it on the demo's stories, in about six minutes of one
CPU core. A story is easier to guess in some places than in others, so the same stretch of it is
measured twice: after a bare prompt, and after one that filler pushes past the window.
"""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import header, row
from jaxtyping import Array, PyTree

import jaxslide
from jaxslide.core.buckets import pad_axis
from jaxslide.core.config import GEMMA_4, GLOBAL, LOCAL, key_owners
from jaxslide.decoding.drafts import AssistantDraft
from jaxslide.model.assistant import Assistant, AssistantConfig, Drafter, Keys, initial_params
from jaxslide.model.gemma import forward, to_logits

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
import demo_stories

WINDOW = 64
LENGTH = 192
BATCH_SIZE = 8
GUESSES = 4
NEW_TOKENS = 44  # with a bare prompt, these end before the window does
TOKENIZER = jaxslide.load_tokenizer("demo")
BOS = TOKENIZER.bos_token_id
CONFIG = jaxslide.Config(
    model_type=GEMMA_4,
    vocab_size=16 * -(-len(TOKENIZER) // 16),
    hidden_size=64,
    intermediate_size=128,
    layer_types=(LOCAL, GLOBAL, LOCAL, GLOBAL),
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    global_head_dim=32,
    query_pre_attn_scalar=1,
    partial_rotary_factor=0.25,
    sliding_window=WINDOW,
    max_position_embeddings=512,
    final_logit_softcapping=30,
    num_kv_shared_layers=2,
    hidden_size_per_layer_input=8,
)
DRAFTER = AssistantConfig(
    text=CONFIG.replace(
        hidden_size=32,
        intermediate_size=64,
        layer_types=(LOCAL, GLOBAL),
        num_kv_shared_layers=0,
        hidden_size_per_layer_input=0,
    ),
    backbone_hidden_size=CONFIG.hidden_size,
)


def ids_of(text: str) -> list[int]:
    return TOKENIZER.encode(text, add_special_tokens=False)


def filler(rng: random.Random, count: int) -> list[int]:
    """Letters that have nothing to do with the story."""
    return rng.choices(TOKENIZER.convert_tokens_to_ids(list("abcdefghijklmnop")), k=count)


def batches(steps: int, seed: int) -> Iterator[jaxslide.Batch]:
    """The starts of stories, after filler of any length."""
    rng = random.Random(seed)
    for _ in range(steps):
        tokens = np.zeros((BATCH_SIZE, LENGTH), np.int32)
        targets = np.zeros_like(tokens, bool)
        for index in range(BATCH_SIZE):
            prompt = [BOS, *filler(rng, max(rng.randint(-40, 140), 0)), *ids_of("\n")]
            story = ids_of(demo_stories.example(rng)["completion"])
            text = [*prompt, *story][:LENGTH]
            tokens[index, : len(text)] = text
            targets[index, len(prompt) : len(text)] = True
        yield jaxslide.Batch(tokens, targets)


def optimizer_for(steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, 6e-3, 30, steps, 1e-4)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(schedule))


def train_model(steps: int) -> jaxslide.Gemma:
    model = jaxslide.Gemma.random(CONFIG, 0, dtype="float32")
    state = jaxslide.TrainState.create(model, optimizer_for(steps))
    for batch in batches(steps, seed=0):
        state, loss = jaxslide.train_step(state, batch, remat=False, donate=True)
    print(f"The model's loss after {steps} steps is {loss:.2f}.")
    return state.model


def drafter_loss(params: PyTree, model: jaxslide.Gemma, batch: jaxslide.Batch) -> Array:
    """The divergence from the model, of a chain of guesses that begins at every position."""
    hidden, chunks, _ = forward(model, batch.tokens, None)
    wanted = jax.nn.log_softmax(to_logits(model, hidden))
    embedded = model.params["embed_tokens"]["weight"][batch.tokens] * CONFIG.hidden_size**0.5
    owners = zip(key_owners(CONFIG), chunks, strict=True)
    keys = {CONFIG.layer_types[index]: Keys(chunk) for index, chunk in owners}
    drafter = Drafter(DRAFTER, model.dtype).bind({"params": params})
    starts = jnp.zeros(BATCH_SIZE, jnp.int32)

    def guess(hidden: Array, ahead: Array) -> tuple[Array, Array]:
        later = partial(jnp.roll, shift=-ahead, axis=1)
        candidates, hidden = drafter(later(embedded), hidden, keys, starts)
        guessed = jax.nn.log_softmax(candidates.logits)
        divergence = optax.losses.kl_divergence_with_log_targets(guessed, later(wanted))
        # Position 0 has no key to see, and the last ones have wrapped around.
        positions = jnp.arange(LENGTH)
        counts = later(batch.targets) & (positions > 0) & (positions + ahead < LENGTH)
        return hidden, divergence.mean(where=counts)

    _, losses = jax.lax.scan(guess, jnp.roll(hidden, 1, axis=1), jnp.arange(GUESSES))
    return losses.mean()


def train_drafter(model: jaxslide.Gemma, steps: int) -> Assistant:
    optimizer = optimizer_for(steps)

    @jax.jit
    def update(params: PyTree, moments: PyTree, model: PyTree, batch: PyTree) -> tuple:
        loss, gradients = jax.value_and_grad(drafter_loss)(params, model, batch)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    params = initial_params(DRAFTER, model.dtype, jax.random.key(1))
    moments = optimizer.init(params)
    for batch in batches(steps, seed=1):
        params, moments, loss = update(params, moments, model, batch)
    print(f"The drafter's divergence from it after {steps} steps is {loss:.2f}.")
    return Assistant(params, DRAFTER)


class SlotsAsPositions(AssistantDraft):
    """The control, with another library's fault: it reads a ring as if that never wrapped."""

    def guess(self, state, model, cache, room, choose):
        unwrapped = jax.tree.map(partial(pad_axis, size=cache.max_length, axis=2), cache.layers)
        return super().guess(state, model, cache.replace(layers=unwrapped), room, choose)


def measure(model: jaxslide.Gemma, assistant: Assistant, num_stories: int) -> None:
    drafts = {
        "Four guesses a step": AssistantDraft(assistant, GUESSES, min_confidence=0),
        "The default, min_confidence=0.4": AssistantDraft(assistant, GUESSES),
        "Control: slots taken for positions": SlotsAsPositions(assistant, min_confidence=0),
    }
    rng = random.Random(2)
    cache = model.init_cache(num_stories, LENGTH, max_rewind=0)
    options = {"max_new_tokens": NEW_TOKENS, "sampler": jaxslide.Sampler(top_k=64, top_p=0.95)}
    cells: dict[str, list[str]] = {name: [] for name in drafts}
    places = {"Before the window": 0, "Across it": WINDOW - 24, "Past it": 2 * WINDOW}
    for count in places.values():
        prompts = [[BOS, *filler(rng, count), *ids_of("\n")] for _ in range(num_stories)]
        plain = jaxslide.generate(model, prompts, cache=cache, **options)
        for name, draft in drafts.items():
            out = jaxslide.generate(model, prompts, cache=cache, draft=draft, **options)
            rates = np.array(out.accepted / out.drafted)
            error = 2 * rates.std() / np.sqrt(num_stories)
            gain = out.lengths.sum() / (out.lengths - out.accepted).sum()
            num_other = (out.tokens != plain.tokens).any(axis=1).sum()
            note = f"; {num_other} other texts" if num_other else ""
            cells[name].append(f"{out.acceptance_rate:.1%} ± {error:.1%}, {gain:.2f}{note}")
    print(f"\nA story past the window: {TOKENIZER.decode(plain.tokens[0].tolist())}")
    print("\nGuesses accepted, with two standard errors, and tokens a step:")
    header("Draft", *places)
    for name in drafts:
        row(name, *cells[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=700, help="for each of the two")
    parser.add_argument("--stories", type=int, default=256, help="to measure on")
    args = parser.parse_args()
    started = time.perf_counter()
    model = train_model(args.steps)
    assistant = train_drafter(model, args.steps)
    print(f"Training took {time.perf_counter() - started:.0f} s.")
    measure(model, assistant, args.stories)


if __name__ == "__main__":
    main()
