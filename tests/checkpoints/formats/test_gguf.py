import numpy as np
import pytest

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints.convert import convert
from jaxslide.checkpoints.formats.gguf import parse_config
from jaxslide.checkpoints.formats.gguf_tokenizer import tokenizer_arguments
from jaxslide.cli.main import main
from jaxslide.ops import cpu_kernel
from tests.support import tiny
from tests.support.checks import close, same_tree
from tests.support.tiny import GLOBAL, LOCAL, Spec, ids

gguf = pytest.importorskip("gguf")


KINDS = gguf.GGMLQuantizationType


def write(path, tokenizer, kind=KINDS.F32, architecture="gemma3", more=None, others=None):
    """Write a file as llama.cpp does, with the gguf package's own names. Returns its reference."""
    layers = [LOCAL] * 5 + [GLOBAL]  # which a file implies by its count of blocks
    spec = Spec.create(layer_types=layers, intermediate_size=64, query_pre_attn_scalar=16)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(64)
    writer.add_block_count(6)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_key_length(16)
    writer.add_sliding_window(8)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
    writer.add_rope_scaling_factor(8.0)
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_types([6 if p[:3] == "<0x" else 3 if len(p) > 4 else 1 for p in pieces])
    writer.add_eos_token_id(1)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    if more:
        more(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3, 6)
    for name, weight in spec.weights.items():
        stored = names.get_name(name, try_suffixes=[".weight"])
        if weight.ndim == 1:
            writer.add_tensor(stored, weight + 1)
        else:
            own = (others or {}).get(stored, kind)
            packed = gguf.quants.quantize(weight, own)
            writer.add_tensor(stored, packed, raw_dtype=own)
            spec.weights[name] = gguf.quants.dequantize(packed, own)
    writer.add_tensor("v.patch_embedding.weight", np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return spec


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
def test_logits_match_the_reference(tmp_path, tokenizer, kind):
    spec = write(tmp_path / "sha256-blob", tokenizer, gguf.GGMLQuantizationType[kind])
    model = jaxslide.load(tmp_path / "sha256-blob", dtype="float32")
    close(model([ids(20)])[0][0], spec.logits(ids(20)))
    assert model.stop_tokens == (1, 106)


@pytest.mark.filterwarnings("error:.*int8")
def test_q4_0_is_kept_exactly_and_never_expanded(tmp_path, tokenizer, monkeypatch):
    """The embedding is Q4_0 too, as `llama-quantize --pure` leaves it."""
    spec = write(tmp_path / "m.gguf", tokenizer, KINDS.Q4_0)
    expand = gguf.quants.dequantize

    def expand_norms(data, kind):
        assert kind == KINDS.F32
        return expand(data, kind)

    monkeypatch.setattr(gguf.quants, "dequantize", expand_norms)
    model = jaxslide.load(tmp_path / "m.gguf", dtype="float32", quantize="int4")
    ours = tiny.matrices(model)
    assert len(ours) == 43 and all((ours[name] == spec.weights[name]).all() for name in ours)
    with cpu_kernel.enabled("0"):  # which would round the activations
        close(model([ids(20)])[0][0], spec.logits(ids(20)))


def test_the_other_matrices_of_a_q4_0_file_become_int8_with_a_notice(tmp_path, tokenizer):
    others = {"token_embd.weight": KINDS.F16, "blk.1.ffn_down.weight": KINDS.Q8_0}
    spec = write(tmp_path / "m.gguf", tokenizer, KINDS.Q4_0, others=others)
    notice = "rounded to int8: tensors embed_tokens.weight, layers.1.mlp.down_proj.weight.$"
    with pytest.warns(UserWarning, match=notice):
        model = jaxslide.load(tmp_path / "m.gguf", quantize="int4")
    for name, ours in tiny.matrices(model).items():
        is_int8 = "embed" in name or "1.mlp.down" in name
        assert (ours == (tiny.rounded if is_int8 else np.asarray)(spec.weights[name])).all()
    with pytest.warns(UserWarning, match=notice):
        convert(tmp_path / "m.gguf", tmp_path / "orbax", quantize="int4", verify=True)
    same_tree(jaxslide.load(tmp_path / "orbax", quantize="int4"), model)


def test_a_q4_0_scale_that_is_not_finite(tmp_path, tokenizer):
    write(tmp_path / "m.gguf", tokenizer, KINDS.Q4_0)
    tensors = gguf.GGUFReader(tmp_path / "m.gguf", "r+").tensors
    next(t for t in tensors if t.name == "blk.2.ffn_up.weight").data[3, :2] = 0xFF
    with pytest.raises(CheckpointError, match="layers.2.mlp.up_proj.weight holds NaN"):
        jaxslide.load(tmp_path / "m.gguf", quantize="int4")


def test_the_tokenizer_comes_along_and_through_conversion(tmp_path, tokenizer):
    write(tmp_path / "m.gguf", tokenizer)
    convert(tmp_path / "m.gguf", tmp_path / "orbax", verify=True)
    same_tree(jaxslide.load(tmp_path / "orbax"), jaxslide.load(tmp_path / "m.gguf"))
    messages = [{"role": "user", "content": "then  the inner 😀 <start_of_turn>\non"}]
    for source in ("m.gguf", "orbax"):
        ours = jaxslide.load_tokenizer(tmp_path / source)
        assert jaxslide.encode(ours, messages) == jaxslide.encode(tokenizer, messages)
        assert ours.encode("the end") == tokenizer.encode("the end")


def test_conventions_for_what_files_leave_out():
    def parsed(**extra):
        keys = {"embedding_length": 5376, "feed_forward_length": 21504, "block_count": 62}
        keys |= {
            "attention.head_count": 32,
            "attention.head_count_kv": 16,
            "attention.key_length": 128,
        }
        return parse_config({f"gemma3.{k}": v for k, v in (keys | extra).items()}, {})

    config = parsed(**{"attention.sliding_window": 1024})
    assert (config.query_pre_attn_scalar, config.rope_scaling_factor) == (168, 8)
    assert config.layer_types[:6] == (LOCAL,) * 5 + (GLOBAL,)
    assert (config.rope_theta, config.rope_local_base_freq) == (1e6, 1e4)
    for layers, width, cap in [(26, 1152, None), (62, 5376, None), (32, 4096, 30)]:
        capped = parsed(block_count=layers, embedding_length=width, final_logit_softcapping=30.0)
        assert capped.final_logit_softcapping == cap
    assert set(parsed().layer_types) == {GLOBAL}
    ollama = {"attention.sliding_window_pattern": [False, True], "rope.local.freq_base": 5.0}
    config = parsed(block_count=2, **{"attention.sliding_window": 4}, **ollama)
    assert (config.layer_types, config.rope_local_base_freq) == ((GLOBAL, LOCAL), 5)
    assert (config.query_pre_attn_scalar, config.rope_scaling_factor) == (128, 1)
    with pytest.raises(CheckpointError, match="yarn"):
        parsed(**{"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0})


@pytest.mark.parametrize("kept", [0, 100, -5000])
def test_a_truncated_file(tmp_path, tokenizer, kept):
    path = tmp_path / "m.gguf"
    write(path, tokenizer)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match="truncated"):
        jaxslide.load(path)


def test_another_architecture(tmp_path, tokenizer):
    write(tmp_path / "m.gguf", tokenizer, architecture="gemma-embedding")
    with pytest.raises(CheckpointError, match="gemma-embedding"):
        jaxslide.load(tmp_path / "m.gguf")


@pytest.mark.parametrize("number", [1, 2])
def test_each_part_of_a_split_file_says_how_to_join_them(tmp_path, number):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "gemma3", split_max_tensors=1)
    for name in ("token_embd.weight", "output_norm.weight"):
        writer.add_tensor(name, np.zeros(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(CheckpointError, match="one of several parts.*--merge"):
        jaxslide.load(tmp_path / f"m-0000{number}-of-00002.gguf")


def test_pieces_as_ollama_types_them():
    added = ["<table>", "</td>", "\n\n", "▁▁▁", "[multimodal]"]
    markers = ["<start_function_call>", "<escape>"]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", *markers, *added, *"<>/1▁\n"]
    kinds = [3] * 6 + [1] * (len(pieces) - 6)
    stored = {"model": "llama", "tokens": pieces, "token_type": kinds}
    arguments = tokenizer_arguments({f"tokenizer.ggml.{k}": v for k, v in stored.items()})
    backend = arguments["tokenizer_object"]
    encoded = backend.encode("<table>1</td>\n\n[multimodal]<escape><start_function_call>")
    assert encoded.tokens[1:] == ["<table>", "1", "</td>", "\n\n", "[multimodal]", *markers[::-1]]
    assert backend.decode(encoded.ids).endswith("<escape><start_function_call>")


def test_a_file_without_a_template_says_how_to_chat(tmp_path, folder, tokenizer, capsys):
    blob, hello = tmp_path / "sha256-blob", [{"role": "user", "content": "Hello"}]
    write(blob, tiny.tokenizer(template=None))
    with pytest.raises(ValueError, match='--tokenizer.*chat_template="gemma3"'):
        jaxslide.encode(jaxslide.load_tokenizer(blob), hello)
    assert main(["convert", str(blob), str(tmp_path / "copy"), "--chat-template=gemma3"]) == 0

    def reply(*flags):
        assert main(["generate", "Hello", "--max-new-tokens=8", f"--model={blob}", *flags]) == 0
        return capsys.readouterr()

    raw, chat = reply(), reply(f"--tokenizer={folder}")
    assert "--chat-template gemma3" in raw.err and raw.out != chat.out
    assert reply("--chat-template=gemma3").out == reply(f"--model={tmp_path}/copy").out == chat.out


def test_sampling_settings_are_honoured_or_named(tmp_path, tokenizer):
    def more(writer):
        writer.add_float32("general.sampling.temp", 0.7)
        writer.add_int32("general.sampling.top_k", 64)
        writer.add_float32("general.sampling.penalty_repeat", 1.1)
        writer.add_int32("general.sampling.mirostat", 0)

    write(tmp_path / "m.gguf", tokenizer, more=more)
    with pytest.warns(UserWarning, match="does not apply: general.sampling.penalty_repeat=1.1\\."):
        model = jaxslide.load(tmp_path / "m.gguf")
    assert model.sampler == jaxslide.Sampler(temperature=0.7, top_k=64)
