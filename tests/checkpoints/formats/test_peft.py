import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints.convert import convert
from tests.support.checks import close, multimodal, same_tree, torch_logits, transformers_model
from tests.support.tiny import Spec, ids

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def base(spec, tmp_path_factory):
    return spec.write(tmp_path_factory.mktemp("base"))


def from_peft(base, folder, **options):
    """Save a random adapter with PEFT, and return PEFT's logits."""
    import torch

    torch.manual_seed(0)
    options = {
        "r": 4,
        "lora_alpha": 8,
        "target_modules": "all-linear",
        "init_lora_weights": False,
    } | options
    model = peft.get_peft_model(transformers_model(base), peft.LoraConfig(**options)).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return torch_logits(model, ids(20))


def logits(model):
    return model([ids(20)])[0][0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "lora_dropout": 0.1},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3, "v_proj": 20}},
    ],
    ids=str,
)
def test_adapters_match_peft_in_and_out(base, tmp_path, options):
    expected = from_peft(base, tmp_path / "in", **options)
    model = jaxslide.load(base, adapter=tmp_path / "in", dtype="float32")
    close(logits(model), expected)
    same_tree(jaxslide.load(tmp_path / "in", dtype="float32"), model)  # alone, it finds its base
    convert(tmp_path / "in", tmp_path / "out", format="peft", verify=True)
    again = peft.PeftModel.from_pretrained(transformers_model(base), tmp_path / "out")
    close(torch_logits(again, ids(20)), expected)


BOTH = ["lm_head", "embed_tokens"]


def train_more_than_lora(base, folder, vocab, save_embeddings="auto", **options):
    import torch

    def resized():
        torch.manual_seed(0)
        model = transformers_model(base)
        if vocab:
            model.resize_token_embeddings(vocab, mean_resizing=False)
        return model

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], **options)
    model = peft.get_peft_model(resized(), config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=save_embeddings)
    return model, resized


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "vocab, options, is_tied",
    [
        (None, {"modules_to_save": BOTH}, False),
        (None, {"modules_to_save": ["lm_head"]}, False),
        (None, {"modules_to_save": ["embed_tokens", "norm"]}, False),
        (None, {"modules_to_save": BOTH, "ensure_weight_tying": True}, True),
        (None, {"trainable_token_indices": [5, 3]}, True),
        (None, {"trainable_token_indices": {"lm_head": [5]}}, False),
        (None, {"trainable_token_indices": {"embed_tokens": [5, 3], "lm_head": [7]}}, False),
        (390, {}, True),
        (380, {"modules_to_save": ["lm_head"]}, False),
        (390, {"modules_to_save": BOTH}, False),
        (390, {"trainable_token_indices": [389, 3]}, True),
        (386, {"trainable_token_indices": [385, 384], "save_embeddings": False}, True),
    ],
    ids=str,
)
def test_whole_weights_and_token_rows_match_peft_in_and_out(
    base, tmp_path, vocab, options, is_tied
):
    theirs, resized = train_more_than_lora(base, tmp_path / "in", vocab, **options)
    tokens = [3, 5, 7, (vocab or 384) - 1, *ids(16, vocab=380)]
    expected = torch_logits(theirs, tokens)
    model = jaxslide.load(tmp_path / "in", dtype="float32")
    close(model([tokens])[0][0], expected)
    assert model.config.tie_word_embeddings == is_tied

    jaxslide.save(model, tmp_path / "out", format="peft", base=base)
    same_tree(jaxslide.load(tmp_path / "out", dtype="float32"), model)
    close(
        torch_logits(peft.PeftModel.from_pretrained(resized(), tmp_path / "out"), tokens), expected
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_replaced_weights_stay_with_the_adapter_through_orbax_and_on_int8(base, tmp_path):
    theirs, _ = train_more_than_lora(base, tmp_path / "in", 390, modules_to_save=BOTH)
    expected = torch_logits(theirs, ids(20))
    convert(tmp_path / "in", tmp_path / "orbax", verify=True)
    convert(tmp_path / "orbax", tmp_path / "peft", format="peft", verify=True)
    convert(tmp_path / "orbax", tmp_path / "hf", format="hf")
    close(torch_logits(transformers_model(tmp_path / "hf"), ids(20)), expected)
    for name in ("orbax", "peft"):
        close(logits(jaxslide.load(base, adapter=tmp_path / name, dtype="float32")), expected)
    convert(base, tmp_path / "int8", quantize="int8")
    on_int8 = logits(jaxslide.load(tmp_path / "int8", adapter=tmp_path / "in", dtype="float32"))
    assert np.corrcoef(np.ravel(on_int8), expected.ravel())[0, 1] > 0.999


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_new_rows_that_were_not_saved_are_missed(base, tmp_path):
    train_more_than_lora(base, tmp_path, 390, False, trainable_token_indices=[389])
    with pytest.raises(CheckpointError, match="save_embedding_layers=True"):
        jaxslide.load(tmp_path)


def test_our_lora_agrees_unmerged_merged_exported_and_in_peft(base, tmp_path):
    plain = jaxslide.load(base, dtype="float32")
    model = plain.with_lora(4, alpha=8)
    assert len(jax.tree.leaves(model.adapter)) == 2 * 7 * 2
    close(logits(model), logits(plain))
    rng = np.random.default_rng(0)
    trained = jax.tree.map(lambda w: w + rng.normal(0, 0.1, w.shape).astype("f"), model.adapter)
    model = model.replace(adapter=trained)
    expected = np.asarray(logits(model))
    assert np.abs(expected - logits(plain)).max() > 0.1

    for format in ("orbax", "hf", "peft"):
        jaxslide.save(model, tmp_path / format, format=format, base=base)
        close(logits(jaxslide.load(tmp_path / format, dtype="float32")), expected)
    same_tree(jaxslide.load(base, adapter=tmp_path / "orbax", dtype="float32"), model)
    close(logits(model.merged()), expected)
    close(torch_logits(transformers_model(tmp_path / "hf"), ids(20)), expected)
    theirs = peft.PeftModel.from_pretrained(transformers_model(base), tmp_path / "peft")
    close(torch_logits(theirs, ids(20)), expected)


def test_an_adapter_of_a_multimodal_model_in_and_out(tmp_path):
    multimodal(Spec.create()).save_pretrained(tmp_path / "base")
    expected = from_peft(tmp_path / "base", tmp_path / "in", target_modules=["q_proj", "v_proj"])
    assert any("vision" in name for name in load_file(tmp_path / "in/adapter_model.safetensors"))
    close(logits(jaxslide.load(tmp_path / "in", dtype="float32")), expected)
    convert(tmp_path / "in", tmp_path / "out", format="peft")
    again = peft.PeftModel.from_pretrained(transformers_model(tmp_path / "base"), tmp_path / "out")
    close(torch_logits(again, ids(20)), expected)

    convert(tmp_path / "in", tmp_path / "orbax", verify=True)
    convert(tmp_path / "orbax", tmp_path / "back", format="peft", verify=True)
    seeing = jaxslide.load(tmp_path / "in", vision=True)
    for name in ("out", "orbax", "back"):
        same_tree(jaxslide.load(tmp_path / "base", adapter=tmp_path / name, vision=True), seeing)
    theirs = peft.PeftModel.from_pretrained(transformers_model(tmp_path / "base"), tmp_path / "in")
    same_tree(*(jax.tree.map(np.asarray, dict(each.state_dict())) for each in (again, theirs)))
    with pytest.raises(CheckpointError, match="vision tower"):  # where the factors are merged
        jaxslide.save(seeing, tmp_path / "lossy", format="peft")


@pytest.fixture(scope="module")
def saved_adapter(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    from_peft(base, folder, target_modules=["q_proj", "v_proj"])
    return folder


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter, tmp_path / "adapter")


def edit(adapter, **settings):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [5]},
        {"peft_type": "IA3"},
        {"an_option_of_a_later_peft": True},
    ],
    ids=str,
)
def test_what_a_plain_merge_would_get_wrong_is_refused_by_name(base, adapter, setting):
    edit(adapter, **setting)
    with pytest.raises(CheckpointError, match=f"{next(iter(setting))}.*merge_and_unload"):
        jaxslide.load(base, adapter=adapter)


def test_unsloths_notes_on_its_training_change_nothing(base, adapter):
    expected = jaxslide.load(base, adapter=adapter)
    edit(adapter, unsloth_fixed=True, unsloth_training_method="lora", unsloth_version="2026.3")
    loaded = jaxslide.load(base, adapter=adapter)
    jax.tree.map(np.testing.assert_array_equal, loaded, expected)


Q = "base_model.model.model.layers.0.self_attn.q_proj."


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({Q + "lora_B.weight": None}, "missing tensor .*q_proj.lora_B"),
        ({Q + "lora_A.weight": None, Q + "lora_B.weight": None}, "missing .*q_proj.lora_A"),
        ({Q + "lora_A.weight": np.ones((4, 31), "f")}, r"shape \[4, 31\]"),
        ({Q + "lora_A.weight": np.full((4, 32), np.nan, "f")}, "NaN"),
        (
            {"base_model.model.model.embed_tokens.lora_embedding_A": np.ones(1, "f")},
            "lora_embedding_A",
        ),
    ],
)
def test_bad_adapter_tensors_are_named(base, adapter, changes, cause):
    path = adapter / "adapter_model.safetensors"
    save_file({k: v for k, v in (load_file(path) | changes).items() if v is not None}, path)
    with pytest.raises(CheckpointError, match=cause):
        jaxslide.load(base, adapter=adapter)


def test_a_lost_base_and_a_pickle(base, adapter):
    edit(adapter, base_model_name_or_path="/elsewhere/gemma")
    with pytest.raises(CheckpointError, match="--adapter"):
        jaxslide.load(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="never opened"):
        jaxslide.load(base, adapter=adapter)


@pytest.mark.parametrize(
    "setting", [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [5]}], ids=str
)
def test_what_the_config_says_was_trained_must_be_there(base, adapter, setting):
    edit(adapter, **setting)
    with pytest.raises(CheckpointError, match="is missing"):
        jaxslide.load(base, adapter=adapter)


def test_a_base_in_bitsandbytes_gets_the_command_to_run(adapter):
    edit(adapter, base_model_name_or_path="unsloth/gemma-3-4b-it-unsloth-bnb-4bit")
    with pytest.raises(
        CheckpointError, match=f"--model unsloth/gemma-3-4b-it --adapter {adapter}$"
    ):
        jaxslide.load(adapter)
