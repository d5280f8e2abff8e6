"""Write a tiny sample of each stored format: python scripts/write_samples.py tests/samples/vN

Run it once for each new format version. Earlier samples stay, so that they must keep opening.
"""

import json
import sys
from pathlib import Path

import jax
import optax

import jaxslide


def main(folder: Path) -> None:
    tokenizer = jaxslide.load_tokenizer("demo")
    config = jaxslide.Config(
        vocab_size=len(tokenizer),
        hidden_size=4,
        intermediate_size=4,
        layer_types=("sliding_attention", "full_attention"),
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=2,
        query_pre_attn_scalar=2,
        sliding_window=4,
        max_position_embeddings=64,
    )
    base = jaxslide.Gemma.random(config, jax.random.key(0), dtype="float32")
    batch = jaxslide.make_batch(tokenizer, ["Once upon a time"])
    state = jaxslide.TrainState.create(base.with_lora(2), optax.adam(0.1))
    state, _ = jaxslide.train_step(state, batch)
    model = state.model.replace(stop_tokens=(1, 5), sampler=jaxslide.Sampler(top_k=3))
    cache = jaxslide.generate(model, [list(range(20))], max_new_tokens=0).cache.rewind(2)
    chat = jaxslide.Chat(model, tokenizer, system="Hi", max_new_tokens=3)
    chat.send("Hello")

    jaxslide.save(model, folder / "checkpoint", tokenizer=tokenizer)
    jaxslide.save_state(state, folder / "state")
    jaxslide.save_cache(model, cache, folder / "cache")
    chat.save(folder / "conversation")
    expected = {
        "logits": model([[7]], cache)[0][0, 0, :8].tolist(),
        "messages": chat.messages,
        "loss after another step": float(
            jaxslide.loss(jaxslide.train_step(state, batch)[0].model, batch)
        ),
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
