import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints.convert import convert
from jaxslide.checkpoints.formats.gguf import read
from jaxslide.checkpoints.formats.gguf_tokenizer import tokenizer_arguments
from jaxslide.checkpoints.precision import in_precision
from jaxslide.checkpoints.reading import open_checkpoint
from jaxslide.checkpoints.sources import locate
from jaxslide.ops import cpu_kernel
from tests.support import gemma4_text, tiny
from tests.support.checks import close, same_tree, torch_logits, transformers_model
from tests.support.gemma4 import FLAVOURS, Spec
from tests.support.gemma4_text import MARKERS
from tests.support.tiny import GLOBAL, LOCAL, ids

gguf = pytest.importorskip("gguf")

KINDS = gguf.GGMLQuantizationType
LLAMA_CPP = os.environ.get("JAXSLIDE_TEST_LLAMA_CPP")
# llama.cpp types these as user-defined, so that it prints them.
PRINTED = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
]
MESSAGES = [{"role": "user", "content": "then  the <|channel> 😀 <turn|>\n\non"}]


def settings_of(spec):
    """The keys that llama.cpp's converter writes for a model, without their prefix."""
    config = spec.config
    is_local = [kind == LOCAL for kind in config["layer_types"]]
    kv_heads = config["num_key_value_heads"]
    if config["attention_k_eq_v"]:
        kv_heads = [kv_heads if each else config["num_global_key_value_heads"] for each in is_local]
    widths = config["intermediate_size"]
    if config["use_double_wide_mlp"]:
        shared = config["num_kv_shared_layers"]
        widths = [widths] * (len(is_local) - shared) + [2 * widths] * shared
    experts = {
        "expert_count": config.get("num_experts"),
        "expert_used_count": config.get("top_k_experts"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    }
    return {key: value for key, value in experts.items() if value} | {
        "block_count": len(is_local),
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "feed_forward_length": widths,
        "final_logit_softcapping": config["final_logit_softcapping"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": kv_heads,
        "attention.key_length": config["global_head_dim"],
        "attention.value_length": config["global_head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.value_length_swa": config["head_dim"],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": is_local,
        "rope.freq_base": config["rope_parameters"][GLOBAL]["rope_theta"],
        "rope.freq_base_swa": config["rope_parameters"][LOCAL]["rope_theta"],
        "rope.dimension_count": config["global_head_dim"],
        "rope.dimension_count_swa": config["head_dim"],
    }


def vocabulary_of(tokenizer):
    """The keys that llama.cpp's converter writes for a tokenizer."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(MARKERS, gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(PRINTED, gguf.TokenType.USER_DEFINED)
    return {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kinds.get(t, gguf.TokenType.NORMAL)) for t in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def stored_name(name, names):
    """The converter makes two exceptions to the gguf package's `names`."""
    for scale, module in [("scale", "router.proj"), ("per_expert_scale", "experts.down_proj")]:
        if name.endswith(f"router.{scale}"):
            return names.get_name(name.replace(f"router.{scale}", module)) + ".scale"
    return names.get_name(name.removesuffix(".weight")) + ".weight"


def write(path, spec, kind=KINDS.F32, architecture="gemma4", keys=None, tensors=None, apart=None):
    """Write `spec` with the gguf package's own names, and give it the rounded weights.

    `keys` and `tensors` are changes to the file, in which None removes one. `apart` is the kind of
    the experts' up_proj, if that is not joined to their gate_proj.
    """
    writer = gguf.GGUFWriter(path, architecture)
    metadata = {f"{architecture}.{key}": value for key, value in settings_of(spec).items()}
    for key, value in (metadata | vocabulary_of(gemma4_text.tokenizer()) | (keys or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, spec.config["num_hidden_layers"])

    def add(stored, weight, own):
        packed = gguf.quants.quantize(weight, own)
        writer.add_tensor(stored, packed, raw_dtype=own)
        return gguf.quants.dequantize(packed, own)

    for name, weight in spec.weights.items():
        stored = stored_name(name, names)
        own = kind if weight.ndim > 1 and "router" not in name else KINDS.F32
        if apart is not None and "gate_up" in stored:
            gate, up = np.split(weight, 2, axis=1)
            gate = add(stored.replace("gate_up", "gate"), gate, own)
            up = add(stored.replace("gate_up", "up"), up, apart)
            spec.weights[name] = np.concatenate([gate, up], axis=1)
        else:
            spec.weights[name] = add(stored, weight, own)
    pairs = spec.config["global_head_dim"] // 2
    turned = int(pairs * spec.config["rope_parameters"][GLOBAL]["partial_rotary_factor"])
    others = {"rope_freqs.weight": [1] * turned + [1e30] * (pairs - turned)} | (tensors or {})
    for name, values in others.items():
        if values is not None:
            writer.add_tensor(name, np.array(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    keys = {"tokenizer.ggml.suppress_tokens": [383, 382]}
    return write(tmp_path_factory.mktemp("gguf") / "m.gguf", Spec.create(), keys=keys)


def check_is_the_same_model(path, spec, folder):
    ours = jaxslide.load(path, dtype="float32")
    expected = jaxslide.load(spec.write(folder), dtype="float32")
    assert ours.config == expected.config
    same_tree(ours.params, expected.params)


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("kind", ["F32", "BF16"])
def test_a_file_gives_the_model_of_its_folder(tmp_path, flavour, kind):
    spec = Spec.create(flavour)
    check_is_the_same_model(write(tmp_path / "m.gguf", spec, KINDS[kind]), spec, tmp_path)


def test_other_rope_settings_no_soft_cap_and_an_untied_head(tmp_path):
    rope = {
        LOCAL: {"rope_type": "default", "rope_theta": 500.0},
        GLOBAL: {"rope_type": "proportional", "rope_theta": 7e3, "partial_rotary_factor": 0.5},
    }
    spec = Spec.create("dense", rope_parameters=rope, final_logit_softcapping=None)
    spec.weights["lm_head.weight"] = -spec.weights["model.embed_tokens.weight"]
    check_is_the_same_model(write(tmp_path / "m.gguf", spec), spec, tmp_path)


def test_unused_keys_of_sharing_layers_and_ollamas_towers_are_passed_over(tmp_path):
    shapes = {
        "blk.3.attn_k.weight": (16, 32),
        "blk.3.attn_v.weight": (16, 32),
        "blk.4.attn_k_norm.weight": (32,),
        "v.patch_embd.weight": (4,),
        "a.blk.0.attn_q.weight": (4, 4),
        "mm.a.fc.weight": (4, 4),
    }
    unused = {name: np.full(shape, np.nan) for name, shape in shapes.items()}
    spec = Spec.create()
    check_is_the_same_model(write(tmp_path / "m.gguf", spec, tensors=unused), spec, tmp_path)


@pytest.mark.filterwarnings("error:.*int8")
def test_q4_0_keeps_its_bits_in_the_per_layer_matrices_too(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxslide.storage.tensors.BLOCK_VALUES", 1000)
    spec = Spec.create(hidden_size_per_layer_input=32)
    path = write(tmp_path / "m.gguf", spec, KINDS.Q4_0)
    model = jaxslide.load(path, dtype="float32", quantize="int4")
    ours = tiny.matrices(model)
    assert ours.keys() == {name for name, weight in spec.weights.items() if weight.ndim == 2}
    assert all((ours[name] == spec.weights[name]).all() for name in ours)
    with cpu_kernel.enabled("0"):  # which would round the activations
        close(model([ids(20)])[0][0], spec.logits(ids(20)))


@pytest.mark.filterwarnings("error:.*int8")
@pytest.mark.parametrize("apart", [None, KINDS.Q4_0], ids=["joined", "apart"])
def test_q4_0_keeps_the_bits_of_the_experts(tmp_path, monkeypatch, apart):
    monkeypatch.setattr("jaxslide.storage.tensors.BLOCK_VALUES", 500)
    spec = Spec.create("moe")
    path = write(tmp_path / "m.gguf", spec, KINDS.Q4_0, apart=apart)
    check_is_the_same_model(path, spec, tmp_path)
    ours = tiny.matrices(jaxslide.load(path, dtype="float32", quantize="int4"))
    assert sum("experts" in name for name in ours) == 4
    assert all((ours[name] == spec.weights[name]).all() for name in ours)


def test_experts_whose_halves_differ_in_kind_are_rounded_to_int8(tmp_path):
    spec = Spec.create("moe")
    path = write(tmp_path / "m.gguf", spec, KINDS.Q4_0, apart=KINDS.Q8_0)
    with pytest.warns(UserWarning, match="rounded to int8: tensors layers.0.experts.gate_up_proj"):
        ours = tiny.matrices(jaxslide.load(path, dtype="float32", quantize="int4"))
    name = "model.layers.1.experts.gate_up_proj"
    close(ours[name], tiny.rounded(spec.weights[name]), atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "quantize"), [("Q4_0", "int4"), ("Q8_0", "int8"), ("Q8_0", None)], ids=str
)
def test_the_per_layer_table_never_exists_in_float32(tmp_path, monkeypatch, kind, quantize):
    monkeypatch.setattr("jaxslide.storage.tensors.BLOCK_VALUES", 10_000)
    spec = Spec.create(vocab_size=2**13, hidden_size_per_layer_input=32)
    path = write(tmp_path / "m.gguf", spec, KINDS[kind])
    checkpoint = in_precision(open_checkpoint(locate(path)), np.dtype("bfloat16"), quantize)
    tracemalloc.start()
    try:
        table = checkpoint.tensors["embed_tokens_per_layer.weight"].read()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert table.nbytes <= peak < table.nbytes + table.size  # float32 would add four times that


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "clip"}, "an mmproj file"),
        ({"architecture": "gemma4-assistant"}, "'gemma4-assistant'.* a drafter"),
        ({"keys": {"gemma4.expert_count": 128}}, "lacks gemma4.expert_used_count"),
        ({"keys": {"gemma4.attention.causal": False}}, "attention.causal=False"),
        ({"keys": {"gemma4.attention.head_count_kv": [1, 2, 1, 1, 1]}}, r"kv=\[1, 2, 1, 1, 1]"),
        ({"keys": {"gemma4.attention.head_count_kv": [1, 1]}}, "each of 5 layers"),
        ({"keys": {"gemma4.attention.key_length_swa": None}}, "lacks gemma4.attention.key_len"),
        ({"keys": {"gemma4.attention.sliding_window_pattern": [True] * 5}}, "last layer is local"),
        ({"keys": {"gemma4.attention.value_length": 16}}, "value_length=16"),
        ({"keys": {"gemma4.feed_forward_length": [64, 64, 64, 96, 96]}}, "feed_forward_length="),
        ({"keys": {"gemma4.rope.dimension_count": 8}}, "dimension_count=8"),
        ({"keys": {"gemma4.rope.dimension_count_swa": 8}}, "dimension_count_swa=8"),
        ({"keys": {"gemma4.rope.scaling.factor": 8.0}}, "scaling.factor=8"),
        ({"tensors": {"rope_freqs.weight": None}}, "lacks gemma4.rope_freqs"),
        ({"tensors": {"rope_freqs.weight": [1] * 4 + [8] * 12}}, "rope_freqs="),
        ({"tensors": {"rope_freqs.weight": [1, 1e30] * 8}}, "rope_freqs="),
        ({"tensors": {"rope_freqs.weight": [1] * 2 + [1e30] * 6}}, "rope_freqs="),
        ({"tensors": {"blk.0.attn_qkv.weight": np.ones((96, 32))}}, "without --fuse-qkv"),
        ({"tensors": {"blk.0.attn_q.scale": [2]}}, "unexpected tensor blk.0.attn_q.scale"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        jaxslide.load(write(tmp_path / "m.gguf", Spec.create(), **changes))


def test_all_three_stops_and_the_suppressed_tokens_come_along_and_through_conversion(
    file, tmp_path
):
    convert(file, tmp_path / "hf", format="hf", verify=True)
    start_of_result = gemma4_text.tokenizer().convert_tokens_to_ids("<|tool_response>")
    for model in map(jaxslide.load, (file, tmp_path / "hf")):
        assert model.stop_tokens == (1, 106, start_of_result)
        assert set(model.suppress_tokens) == {382, 383}


def test_the_tokenizer_is_the_original_and_stays_so_through_conversion(file, tmp_path):
    original = gemma4_text.tokenizer()
    convert(file, tmp_path / "hf", format="hf")
    for ours in map(jaxslide.load_tokenizer, (file, tmp_path / "hf")):
        assert ours.added_tokens_decoder == original.added_tokens_decoder
        assert set(ours.all_special_tokens) == set(MARKERS)
        assert ours.encode("on the end") == original.encode("on the end")
        for prompt in (MESSAGES, "the end", "<bos>the end"):
            encoded = jaxslide.encode(ours, prompt)
            assert encoded == jaxslide.encode(original, prompt)
            assert encoded[0] == tiny.BOS and encoded.count(tiny.BOS) == 1


def test_markers_are_special_however_a_file_types_them_and_other_added_tokens_are_not(file):
    metadata, _ = read(file)
    tokens = [*metadata["tokenizer.ggml.tokens"], "<mine>"]
    kinds = [gguf.TokenType.NORMAL] * tiny.VOCAB + [gguf.TokenType.USER_DEFINED]
    changes = {"model": "llama", "tokens": tokens, "token_type": kinds}  # Ollama says "llama"
    changed = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    added = tokenizer_arguments(changed)["tokenizer_object"].get_added_tokens_decoder().values()
    expected = {marker: True for marker in MARKERS if marker != "<mask>"} | {"<mine>": False}
    assert {token.content: token.special for token in added} == expected


def test_a_file_without_merges_says_where_to_get_a_tokenizer(tmp_path):
    path = write(tmp_path / "m.gguf", Spec.create(), keys={"tokenizer.ggml.merges": None})
    with pytest.raises(CheckpointError, match="no Gemma tokenizer.*--tokenizer"):
        jaxslide.load_tokenizer(path)


@pytest.mark.long
def test_the_real_vocabulary_gives_llama_cpps_ids():
    real = gemma4_text.real_tokenizer()
    ours = type(real)(
        **tokenizer_arguments({"general.architecture": "gemma4"} | vocabulary_of(real))
    )
    assert ours.added_tokens_decoder == real.added_tokens_decoder
    folder = gemma4_text.CONFIGS / "tokenizer"
    texts = (folder / "vectors.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = (folder / "vectors.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        assert ours.encode(text) == list(map(int, line.split()))
    tags = "<table>[multimodal]<unused0></td>\n\n\t"  # Gemma 3 matches these whole
    assert ours.encode(tags) == real.encode(tags)


@pytest.mark.long
def test_a_reply_to_messages_is_the_references(file):
    model = jaxslide.load(file, dtype="float32").replace(suppress_tokens=())
    tokenizer = jaxslide.load_tokenizer(file)
    (reply,) = jaxslide.complete(model, tokenizer, [MESSAGES], max_new_tokens=8, details=True)
    prompt = jaxslide.encode(gemma4_text.tokenizer(), MESSAGES)
    assert list(reply.tokens) == Spec.create().greedy(prompt, 8, model.stop_tokens)


@pytest.mark.long
@pytest.mark.torch
def test_transformers_opens_what_is_converted_from_a_file(file, tmp_path):
    convert(file, tmp_path / "hf", format="hf")
    logits = torch_logits(transformers_model(tmp_path / "hf"), ids(20))
    close(logits, Spec.create().logits(ids(20)))


def run_converter(folder, path):
    script = Path(LLAMA_CPP) / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder, "--outfile", path, "--outtype", "f32"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, check=True, env=os.environ | offline)
    return path


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.skipif(not LLAMA_CPP, reason="JAXSLIDE_TEST_LLAMA_CPP names no folder of llama.cpp")
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_llama_cpps_converter_writes_what_these_tests_do(tmp_path, flavour):
    """Its input is jaxslide's export of a file, so the round trip is checked in both directions."""
    spec = Spec.create(flavour)
    ours = write(tmp_path / "ours.gguf", spec)
    convert(ours, tmp_path / "hf", format="hf")
    theirs = run_converter(tmp_path / "hf", tmp_path / "theirs.gguf")

    model = jaxslide.load(theirs, dtype="float32")
    close(model([ids(20)])[0][0], spec.logits(ids(20)))
    written, _ = read(theirs)
    expected, _ = read(ours)
    for key in expected:
        assert key.startswith("GGUF.") or written[key] == expected[key], key
