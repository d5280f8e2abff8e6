"""Pixels and ids in, against `Gemma3ForConditionalGeneration`. The window is 8."""

import inspect
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxslide
from jaxslide.checkpoints.convert import convert
from jaxslide.model.vision import encode_images
from jaxslide.ops import attention, backend
from tests.support import tiny
from tests.support.checks import (
    close,
    image_logits,
    multimodal,
    rows,
    same_tree,
    transformers_model,
)

PIXELS = np.random.default_rng(0).uniform(-1, 1, (3, 3, 8, 8)).astype(np.float32)


def text(count, seed=0):
    return tiny.ids(count, seed, vocab=tiny.BOI)


def image(size=4):
    return [tiny.BOI, *[tiny.SOFT] * size, tiny.EOI]


TWO = [*text(5), *image(), *text(2), *image(), *text(9)]  # each image lies across a wrap
ONE = [*image(), *text(3, seed=1)]


def check_reply(theirs, prompt, pixels, out, row=0):
    tokens = rows(out)[row]
    expected = image_logits(theirs, [*prompt, *tokens], pixels)[len(prompt) - 1 : -1]
    assert tokens == expected.argmax(-1).tolist()
    close(out.logprobs[row, : len(tokens)], tiny.log_softmax(expected).max(-1))


def test_a_padded_batch_with_different_counts_of_images(seeing):
    prompts, shares = [TWO, text(4), ONE], [PIXELS[:2], [], PIXELS[2:]]
    ids = np.array([[tiny.SOFT] * (len(TWO) - len(row)) + row for row in prompts])
    mask = np.arange(len(TWO))[::-1] < np.array([[len(row)] for row in prompts])
    logits, _ = seeing.model(ids, mask=mask, images=PIXELS)
    out = jaxslide.generate(seeing.model, ids, mask=mask, images=PIXELS, max_new_tokens=12)
    for row, (prompt, pixels) in enumerate(zip(prompts, shares, strict=True)):
        close(logits[row, -len(prompt) :], image_logits(seeing.theirs, prompt, pixels))
        check_reply(seeing.theirs, prompt, pixels, out, row)


def test_chunks_and_rewinds_are_exact_or_refused(seeing):
    model, expected = seeing.model, image_logits(seeing.theirs, TWO, PIXELS[:2])
    first, cache = model([TWO[:14]], model.init_cache(1, 64, max_rewind=0), images=PIXELS[:1])
    second, cache = model([TWO[14:]], cache, images=PIXELS[1:2])
    close(np.concatenate([first[0], second[0]]), expected)

    _, cache = model([TWO], model.init_cache(1, 64, max_rewind=16), images=PIXELS[:2])
    swapped, _ = model([TWO[14:]], cache.rewind(14), images=PIXELS[2:])
    close(swapped[0], image_logits(seeing.theirs, TWO, PIXELS[::2])[14:])
    close(model([TWO[18:]], cache.rewind(10))[0][0], expected[18:])
    for steps in (11, 12, 13):
        with pytest.raises(jaxslide.CacheError, match="would cut an image"):
            cache.rewind(steps)
    assert not jax.jit(lambda cache: cache.rewind(12).valid)(cache)
    with pytest.raises(ValueError, match="cuts an image"):
        model([TWO[:8]], cache, images=PIXELS[:1])


def test_an_image_across_every_place_in_a_prefill_chunk(seeing, monkeypatch):
    monkeypatch.setattr(backend, "prefill_chunk", lambda: 6)
    prompts = [[*text(1 + shift), *image(), *image(), 9] for shift in range(6)]
    pixels = np.concatenate([PIXELS[[row % 3, 0]] for row in range(6)])
    out = jaxslide.generate(seeing.model, prompts, images=pixels, max_new_tokens=3)
    for row, prompt in enumerate(prompts):
        check_reply(seeing.theirs, prompt, pixels[2 * row : 2 * row + 2], out, row)


def test_an_image_wider_than_the_window_across_query_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 8)
    theirs = multimodal(tiny.Spec.create(layer_types=[tiny.GLOBAL, tiny.LOCAL]), image_tokens=16)
    theirs.save_pretrained(tmp_path)
    ids = [*text(14), *image(16), *text(21)]
    logits, _ = jaxslide.load(tmp_path, vision=True)([ids], images=PIXELS[:1])
    close(logits[0], image_logits(theirs, ids, PIXELS[:1]))


def test_under_jit_a_wrong_count_gives_no_tokens(seeing):
    run = jax.jit(lambda m, ids, x: jaxslide.generate(m, ids, images=x, max_new_tokens=4))
    check_reply(seeing.theirs, ONE, PIXELS[:1], run(seeing.model, np.array([ONE]), PIXELS[:1]))
    out = run(seeing.model, np.array([text(len(ONE))]), PIXELS[:1])
    assert rows(out) == [[]] and out.finish_reason[0] == jaxslide.FinishReason.INVALID


@pytest.mark.torch
@pytest.mark.long
def test_speculation_on_a_mesh_after_images(seeing, folder):
    mesh = jax.make_mesh((1, 2), ("data", "model"), devices=jax.devices()[:2])
    model = jaxslide.load(seeing.folder, vision=True, mesh=mesh)
    wide = model.vision.params["vision_tower"]["encoder"]["layers_1"]["mlp"]["fc1"]["weight"]
    assert wide.addressable_shards[0].data.shape == (6, 8)
    draft = jaxslide.ModelDraft(jaxslide.load(folder, mesh=mesh), 3)
    out = jaxslide.generate(model, [TWO], images=PIXELS[:2], max_new_tokens=16, draft=draft)
    check_reply(seeing.theirs, TWO, PIXELS[:2], out)
    assert out.accepted[0] > 0


def test_int8_weights(seeing, tmp_path):
    model = jaxslide.load(seeing.folder, vision=True, quantize="int8")
    jaxslide.save(model, tmp_path / "expanded", format="hf")
    expected = image_logits(transformers_model(tmp_path / "expanded"), TWO, PIXELS[:2])
    close(model([TWO], images=PIXELS[:2])[0][0], expected)
    cache = model.init_cache(1, 32, quantize="int8")
    close(model([TWO], cache, images=PIXELS[:2])[0][0], expected, atol=0.2)


def test_int4_weights_and_another_dtype(seeing, tmp_path):
    model = seeing.model.quantized("int4")
    jaxslide.save(model, tmp_path / "expanded", format="hf")
    expected = image_logits(transformers_model(tmp_path / "expanded"), TWO, PIXELS[:2])
    close(model([TWO], images=PIXELS[:2])[0][0], expected, atol=2e-3)
    loaded = jaxslide.load(seeing.folder, vision=True, quantize="int4", dtype="bfloat16")
    same_tree(model.astype("bfloat16"), loaded)


def test_the_tower_is_kept_through_conversion_under_the_published_names(seeing, tmp_path):
    convert(seeing.folder, tmp_path / "orbax", verify=True)
    convert(tmp_path / "orbax", tmp_path / "hf", format="hf", verify=True)
    names = load_file(tmp_path / "hf/model.safetensors")
    assert "vision_tower.vision_model.encoder.layers.1.mlp.fc2.bias" in names
    assert "language_model.model.norm.weight" in names
    # An export also stops at the template's end of a turn, as transformers would not by itself.
    for name, stop_tokens in (("orbax", (tiny.EOS,)), ("hf", (tiny.EOS, tiny.END_OF_TURN))):
        loaded = jaxslide.load(tmp_path / name, vision=True)
        same_tree(loaded, seeing.model.replace(stop_tokens=stop_tokens))
        assert jaxslide.load(tmp_path / name).vision is None
    expected = image_logits(seeing.theirs, ONE, PIXELS[:1])
    close(image_logits(transformers_model(tmp_path / "hf"), ONE, PIXELS[:1]), expected, atol=0)


def test_an_adapter_of_the_tower_is_merged(seeing, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(transformers_model(seeing.folder), settings).eval()
    theirs.save_pretrained(tmp_path)
    logits, _ = jaxslide.load(tmp_path, vision=True)([ONE], images=PIXELS[:1])
    close(logits[0], image_logits(theirs, ONE, PIXELS[:1]))


def test_a_damaged_tower_is_named_and_spares_the_text(seeing, tmp_path):
    folder = shutil.copytree(seeing.folder, tmp_path / "copy")
    weights = load_file(folder / "model.safetensors")
    del weights["multi_modal_projector.mm_soft_emb_norm.weight"]
    save_file(weights, folder / "model.safetensors")
    same_tree(jaxslide.load(folder).params, seeing.model.params)
    with pytest.raises(jaxslide.CheckpointError, match="missing tensor multi_modal_projector"):
        jaxslide.load(folder, vision=True)
    config = json.loads((folder / "config.json").read_text()) | {"mm_tokens_per_image": 9}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(jaxslide.CheckpointError, match="divides the patch grid"):
        jaxslide.load(folder, vision=True)


def test_misuse_is_explained(seeing, folder):
    text_only = jaxslide.load(folder)
    model, without_shape_check = seeing.model, inspect.unwrap(encode_images)
    for call, message in [
        (lambda: model([TWO], images=PIXELS), "room for 2 images, and 3 were given"),
        (lambda: jaxslide.generate(model, [ONE]), "room for 1 images, and 0"),
        (lambda: model([ONE], images=PIXELS[:1, :, :4, :4]), r"shape \[images, 3, 8, 8\]"),
        (lambda: without_shape_check(model.vision, PIXELS[0], None), r"shape \[images, 3, 8, 8\]"),
        (lambda: model([[tiny.SOFT] * 8], images=PIXELS[:2]), "joins two"),
        (lambda: jaxslide.generate(model, [ONE[:5]], images=PIXELS[:1]), "token of text"),
        (lambda: text_only([ONE], images=PIXELS[:1]), "vision=True"),
        (lambda: jaxslide.load(folder, vision=True), "no vision tower"),
        (lambda: jaxslide.score(model, [ONE], [[5]]), "room for 1 images, and 0"),
        (lambda: jaxslide.score(model, [[5]], [ONE]), "continuation has an image"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_images_are_never_read_again_as_text(seeing):
    model = seeing.model
    _, cache = model([TWO[14:]], model.init_cache(1, 64, max_rewind=0), images=PIXELS[:1])
    with pytest.raises(jaxslide.CacheError, match="part of an image again"):
        jaxslide.generate(model, [[]], cache=cache.rewind(1))
