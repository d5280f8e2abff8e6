"""Write a tiny sample of each stored format: python scripts/write_samples.py tests/samples/vN

Run it once for each new format version. Earlier samples stay, so that they must keep opening.
Use the oldest supported JAX, since none reads what a later one has exported.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.export
import numpy as np
import optax
from PIL import Image

import jaxslide
from jaxslide.cli.main import main
from jaxslide.core.config import VisionConfig
from jaxslide.model.siglip import ImageEncoder
from jaxslide.model.vision import Vision

IMAGE_TEMPLATE = """<bos>{% for m in messages %}<start_of_turn>
{%- if m.content is string %}{{ m.content }}{% else %}
{%- for part in m.content %}{{ part.get("text", "<start_of_image>") }}{% endfor %}
{%- endif %}<end_of_turn>{% endfor %}<start_of_turn>"""


def tiny_model(vocab_size: int) -> jaxslide.Gemma:
    config = jaxslide.Config(
        vocab_size=vocab_size,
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
    return jaxslide.Gemma.random(config, jax.random.key(0), dtype="float32")


def write_text(folder: Path) -> None:
    tokenizer = jaxslide.load_tokenizer("demo")
    base = tiny_model(len(tokenizer))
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


def write_int8_with_images(folder: Path) -> None:
    tokenizer = jaxslide.load_tokenizer("demo")
    markers = ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = IMAGE_TEMPLATE
    begin, end, soft = tokenizer.convert_tokens_to_ids(markers)
    tower = VisionConfig(
        hidden_size=4,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=4,
        patch_size=2,
        mm_tokens_per_image=4,
        image_token_index=soft,
        boi_token_index=begin,
        eoi_token_index=end,
    )
    picture = Image.linear_gradient("L")
    params = ImageEncoder(tower, 4).init(jax.random.key(1), jax.numpy.zeros((3, 4, 4)))["params"]
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_model(len(tokenizer)).replace(vision=Vision(params, tower))
        jaxslide.save(model, Path(scratch) / "float")
        model = jaxslide.load(Path(scratch) / "float", quantize="int8", vision=True)
    chat = jaxslide.Chat(model, tokenizer, max_new_tokens=3, quantize_cache="int8")
    chat.send("Hello", images=picture)

    jaxslide.save(model, folder / "checkpoint", tokenizer=tokenizer)
    chat.save(folder / "conversation")
    pixels = jaxslide.encode_with_images(model, tokenizer, "Hello", picture)[1]
    logits, _ = model([[*[soft] * 4, 7]], chat.cache, images=pixels)
    expected = {"logits": logits[0, -1, :8].tolist(), "messages": chat.messages}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def write_tool_use(folder: Path, checkpoint: Path) -> None:
    model = jaxslide.load(checkpoint, dtype="float32")
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": [1, 2]}}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Add"}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "name": "add", "tool_call_id": "1", "content": {"sum": 3}},
    ]
    options = {"tools": [{"name": "add"}], "chat_template_kwargs": {"mood": "glad"}}
    tokenizer = jaxslide.load_tokenizer(checkpoint)
    jaxslide.Chat(model, tokenizer, messages=messages, **options).save(folder / "conversation")
    (folder / "expected.json").write_text(json.dumps({"messages": messages}, indent=2) + "\n")


def write_hooked_cache(folder: Path, checkpoint: Path) -> None:
    model = jaxslide.load(checkpoint, dtype="float32").with_hooks({"embed": lambda x, _: x * x})
    jaxslide.save_cache(model, jaxslide.generate(model, [[5, 6]], max_new_tokens=0).cache, folder)


def write_run(folder: Path, checkpoint: Path, *more_flags: str) -> None:
    """A fine-tune that was interrupted after its checkpoint at step 2, and how it would end."""
    model = jaxslide.load(checkpoint, dtype="float32").replace(adapter=None)
    jaxslide.save(model, folder / "base", tokenizer=jaxslide.load_tokenizer(checkpoint))
    (folder / "data.txt").write_text("Once upon a time\n\nThe end\n\nMy name is Mira.\n")
    flags = ["--steps=4", "--save-every=2", "--batch-size=1", "--lora-rank=2", "--dtype=float32"]
    flags += ["--learning-rate=0.1", *more_flags]
    command = ["finetune", f"--model={folder / 'base'}", f"--data={folder / 'data.txt'}", *flags]

    def interrupted(state, *arguments, **options):
        if state.step == 3:
            raise KeyboardInterrupt
        return jaxslide.train_step(state, *arguments, **options)

    without_local_paths = mock.patch("jaxslide.checkpoints.save._name_of", lambda base: None)
    with mock.patch("jaxslide.training.loop.train_step", interrupted), without_local_paths:
        main([*command, f"--out={folder / 'out'}"])
    with tempfile.TemporaryDirectory() as whole:
        main([*command, f"--out={whole}"])
        adapter = jaxslide.load(whole, dtype="float32").adapter
    sums = [float(abs(factor).sum()) for factor in jax.tree.leaves(adapter)]
    expected = {"flags": flags, "sizes of the factors": sums}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def write_batch(folder: Path, checkpoint: Path) -> None:
    """A batch that was killed in its third line, and how it would end."""
    folder.mkdir()
    source, out = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text("".join(json.dumps({"prompt": "Once " * n}) + "\n" for n in range(1, 5)))
    flags = ["--raw", "--max-new-tokens=8", "--seed=3", "--stop=never", "--dtype=float32"]
    main(["batch", str(source), str(out), f"--model={checkpoint}", *flags])
    lines = out.read_text().splitlines(keepends=True)
    out.write_text("".join(lines[:2]) + lines[2][:20])
    expected = {"flags": flags, "lines": lines}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def write_gemma_4(folder: Path) -> None:
    """One model with all that any size of Gemma 4 has: its base, adapter, cache and training."""
    config = tiny_model(vocab_size=16).config.replace(
        model_type="gemma4_text",
        layer_types=("sliding_attention", "full_attention") * 2,
        query_pre_attn_scalar=1,
        num_key_value_heads=2,
        global_head_dim=8,
        num_global_key_value_heads=1,
        partial_rotary_factor=0.5,
        attention_k_eq_v=True,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=2,
        final_logit_softcapping=3,
    )
    base = jaxslide.Gemma.random(config, 0, dtype="float32")
    random = np.random.default_rng(0)

    def shaken(weight):  # norms and scalars begin at 1, where losing one would not show
        return weight + random.normal(0, 0.2, weight.shape).astype(np.float32)

    base = base.replace(params=jax.tree.map(shaken, base.params), suppress_tokens=(9, 3))
    tokens = np.arange(12)[None]
    batch = jaxslide.Batch(tokens, tokens > 0)
    state = jaxslide.TrainState.create(base.with_lora(2), optax.adam(0.1))
    state, _ = jaxslide.train_step(state, batch)
    _, cache = state.model(tokens, base.init_cache(1, 16))

    jaxslide.save(base, folder / "base")
    jaxslide.save(state.model, folder / "peft", format="peft")
    jaxslide.save_cache(state.model, cache, folder / "cache")
    jaxslide.save_state(state, folder / "state")
    expected = {"logits": state.model([[7]], cache)[0][0, 0].tolist()}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def write_exported_function(folder: Path, samples: Path) -> None:
    """A function that has every public pytree among its arguments and results."""
    model = jaxslide.load(samples / "checkpoint", dtype="float32")
    seeing = jaxslide.load(samples / "int8_with_images/checkpoint", dtype="float32", vision=True)

    def reply(model, cache, sampler, batch, passed_on):
        out = jaxslide.generate(model, batch.tokens, cache=cache, sampler=sampler, max_new_tokens=9)
        return out, jaxslide.score(model, batch.tokens, out.tokens, details=True), passed_on

    tokens = jax.numpy.array([[5, 6, 7]])
    arguments = (
        model,
        jaxslide.load_cache(model, samples / "cache"),
        jaxslide.Sampler(top_k=5),
        jaxslide.Batch(tokens, tokens > 5),
        [jaxslide.LookupDraft(2), jaxslide.ModelDraft(seeing, 3)],
    )
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or it would name local files
    exported = jax.export.export(jax.jit(reply), platforms=["cpu", "cuda"])(*arguments)
    out, _, _ = exported.call(*arguments)
    folder.mkdir()
    (folder / "reply").write_bytes(exported.serialize())
    expected = {"tokens": out.tokens.tolist(), "logprobs": out.logprobs.tolist()}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    write_text(root)
    write_int8_with_images(root / "int8_with_images")
    write_tool_use(root / "tool_use", root / "checkpoint")
    write_hooked_cache(root / "hooked_cache", root / "checkpoint")
    jaxslide.save(jaxslide.load(root / "checkpoint"), root / "peft", format="peft")
    write_run(root / "run", root / "checkpoint")
    write_run(root / "best_run", root / "checkpoint", "--keep-best", "--weight-decay=0.1")
    write_batch(root / "batch", root / "checkpoint")
    write_gemma_4(root / "gemma4")
    write_exported_function(root / "exported", root)
