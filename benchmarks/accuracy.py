"""What bfloat16, quantized weights and an int8 cache cost in perplexity and KL, against float32."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from harness import header, row

import jaxslide

VARIANTS = {
    "float32": ({"dtype": "float32"}, None),
    "bfloat16": ({"dtype": "bfloat16"}, None),
    "int8 weights": ({"dtype": "float32", "quantize": "int8"}, None),
    "int8 cache": ({"dtype": "float32"}, "int8"),
    "int8 weights and cache": ({"dtype": "float32", "quantize": "int8"}, "int8"),
    "int4 weights": ({"dtype": "float32", "quantize": "int4"}, None),
}


@jax.jit
def losses(logits: jax.Array, exact: jax.Array, following: jax.Array) -> jax.Array:
    ours, theirs = jax.nn.log_softmax(logits[0]), jax.nn.log_softmax(exact[0])
    surprise = -ours[jnp.arange(len(ours)), following].sum()
    return jnp.array([surprise, (jnp.exp(theirs) * (theirs - ours)).sum()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--tokens", type=int, default=3072)
    parser.add_argument("--chunk", type=int, default=128, help="8 or less is decoding's arithmetic")
    parser.add_argument("--q4-0", metavar="GGUF", help="the same model as llama.cpp rounds it")
    args = parser.parse_args()
    text = topics["execmodel"] + topics["types"]
    text = args.text.read_text(encoding="utf-8") if args.text else " ".join(text.split())
    ids = np.array(jaxslide.encode(jaxslide.load_tokenizer(args.model), text))
    count = min(args.tokens, len(ids) - 1) // args.chunk * args.chunk

    variants = {name: (args.model, *variant) for name, variant in VARIANTS.items()}
    if args.q4_0:
        variants["Q4_0 file, expanded"] = (args.q4_0, *VARIANTS["float32"])
        variants["Q4_0 file, as int4"] = (args.q4_0, *VARIANTS["int4 weights"])
    models = {name: jaxslide.load(source, **how) for name, (source, how, _) in variants.items()}
    caches = {
        n: models[n].init_cache(1, count, quantize=kind) for n, (*_, kind) in variants.items()
    }
    totals = dict.fromkeys(variants, 0.0)
    for start in range(0, count, args.chunk):
        chunk, logits = ids[start : start + args.chunk + 1], {}
        for name, model in models.items():
            logits[name], caches[name] = model(chunk[None, :-1], caches[name])
            totals[name] += np.asarray(losses(logits[name], logits["float32"], chunk[1:])) / count
    header(f"{count} tokens", "Perplexity", "Change", "Mean KL")
    for name, (surprise, divergence) in totals.items():
        change = np.exp(surprise - totals["float32"][0]) - 1
        row(name, f"{np.exp(surprise):.2f}", f"{change:+.2%}", f"{divergence:.5f}")


if __name__ == "__main__":
    main()
