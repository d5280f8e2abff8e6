"""Assertions and probes that several test files share."""

import copy
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxslide
from jaxslide.decoding.loop import decode, start
from jaxslide.decoding.settings import RowSettings
from jaxslide.model.gemma import make_prompt
from tests.support import tiny

NUM_DEVICES = 8


def long(*values):
    """A case of a parametrized test that is left to the long tier."""
    return pytest.param(*values, marks=pytest.mark.long)


def close(actual, expected, atol=1e-4):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=atol, rtol=0, equal_nan=False)


def same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def rows(out):
    """The valid tokens of each row of a generation."""
    return [row[:n] for row, n in zip(out.tokens.tolist(), out.lengths.tolist(), strict=True)]


def is_greedy(spec, context, out, row=0):
    """Every token is the reference's likeliest, with the reference's log-probability."""
    tokens = rows(out)[row]
    assert tokens == spec.logits([*context, *tokens])[len(context) - 1 : -1].argmax(-1).tolist()
    close(np.asarray(out.logprobs)[row, : len(tokens)], spec.logprobs(context, tokens))


def transformers_model(folder, **options):
    """transformers' float32 model of a folder, which must hold exactly its weights."""
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.eval()


def multimodal(spec, image_tokens=4, image_size=8):
    """transformers' image-and-text model around a tiny decoder, with no weight left trivial."""
    torch = pytest.importorskip("torch")
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "patch_size": 2}
    vision |= {"num_attention_heads": 2, "image_size": image_size, "vision_use_head": False}
    config = Gemma3Config(
        text_config=copy.deepcopy(spec.config),
        vision_config=vision,
        mm_tokens_per_image=image_tokens,
        boi_token_index=tiny.BOI,
        eoi_token_index=tiny.EOI,
        image_token_index=tiny.SOFT,
    )
    model = Gemma3ForConditionalGeneration(config)
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    weights = {name.removeprefix("model."): torch.tensor(w) for name, w in spec.weights.items()}
    model.model.language_model.load_state_dict(weights)
    return model.eval()


def image_logits(model, ids, pixels):
    """Cache-free. Without `token_type_ids`, transformers would read the images causally."""
    import torch

    types = (torch.tensor([ids]) == tiny.SOFT).long()
    inputs = {"pixel_values": torch.tensor(np.asarray(pixels))} if len(pixels) else {}
    return torch_logits(model, ids, token_type_ids=types, **inputs)


def torch_logits(model, ids, **inputs):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False, **inputs).logits[0].numpy()


def large_copies(compiled, smallest):
    """The copies and transposes of at least `smallest` elements in a compiled program."""
    found = re.findall(r"= \(?\w+\[([\d,]+)\]\S* (?:copy|transpose)\(", compiled.as_text())
    return [shape for shape in found if np.prod([int(n) for n in shape.split(",")]) >= smallest]


def with_our_devices():
    """Variables for a subprocess that then finds our programs in the cache, and sums as we do."""
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(NUM_DEVICES)}


def python(*arguments, check=True, **options):
    """Run Python in another process."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def on_two_hosts(*arguments):
    """Run `python SCRIPT ADDRESS RANK ...` twice, and return what each printed.

    In place of a script, a function may make the arguments from the address and the rank.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    first, *rest = arguments

    def run(rank):
        start = first(address, rank) if callable(first) else [first, address, rank]
        own = variables | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        root = Path(__file__).parents[2]
        return python(*start, *rest, env=own, cwd=root, timeout=300, stdin=subprocess.DEVNULL)

    with ThreadPoolExecutor(2) as pool:
        return [done.stdout for done in pool.map(run, range(2))]


def scripted(build, successors):
    """A tiny model whose next token depends only on its last one: `successors`, or else EOS."""
    model, _ = build(layer_types=[tiny.LOCAL], hidden_size=tiny.VOCAB)
    head = np.zeros((tiny.VOCAB, tiny.VOCAB), np.float32)
    for token in range(tiny.VOCAB):
        head[successors.get(token, tiny.EOS), token] = 1
    params = jax.tree.map(np.zeros_like, model.params)
    params |= {"embed_tokens": {"weight": np.eye(tiny.VOCAB, dtype=np.float32)}}
    config = jaxslide.Config(**vars(model.config) | {"tie_word_embeddings": False})
    return model.replace(params=params | {"lm_head": {"weight": head}}, config=config)


def started(model, prompts, cache=None, draft=None, quantize_cache=None, **keywords):
    """The `DecodeState` of a request, for tests of the loop itself."""
    prompt = make_prompt(model, prompts)
    settings = RowSettings.from_keywords(model, len(prompts), **keywords)
    return start(model, prompt, settings, draft=draft, quantize_cache=quantize_cache, cache=cache)


def lowered_loop(model, prompts, **settings):
    """The loop of a request, from its shapes: no prefill is compiled or run."""
    state = jax.eval_shape(lambda: started(model, prompts, **settings))
    return decode.lower(model, state.draft, state.replace(draft=None), 9)
