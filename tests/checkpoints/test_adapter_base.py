"""An adapter goes only on the model that it was trained on."""

import dataclasses
import json

import jax
import pytest

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints.convert import convert
from jaxslide.cli.main import main
from tests.support.checks import same_tree
from tests.support.tiny import Spec


@pytest.fixture(scope="module")
def sibling(spec, tmp_path_factory):
    """The same weights but for one matrix, as after an earlier adapter was merged."""
    name = "model.layers.1.mlp.up_proj.weight"
    changed = Spec(spec.config, spec.weights | {name: 1.02 * spec.weights[name]})
    return changed.write(tmp_path_factory.mktemp("sibling"))


@pytest.mark.parametrize("format", ["peft", "orbax"])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_other_weights_of_the_same_precision_are_refused(
    model, folder, sibling, tmp_path, format, quantize
):
    tuned = model.quantized(quantize).with_lora(2)
    jaxslide.save(tuned, tmp_path, format=format)
    for precision in ({"quantize": quantize}, {"dtype": "bfloat16"}, {"quantize": "int8"}):
        same_tree(jaxslide.load(folder, adapter=tmp_path, **precision).adapter, tuned.adapter)
    with pytest.raises(CheckpointError, match=r"layers.1.mlp.up_proj.*force_adapter=True"):
        jaxslide.load(sibling, adapter=tmp_path, quantize=quantize)
    forced = jaxslide.load(sibling, adapter=tmp_path, quantize=quantize, force_adapter=True)
    same_tree(forced.adapter, tuned.adapter)


def test_convert_merges_into_no_other_weights_unless_forced(model, sibling, tmp_path, capsys):
    jaxslide.save(model.with_lora(2), tmp_path / "in", format="peft")
    command = ["convert", str(sibling), f"{tmp_path}/out", f"--adapter={tmp_path}/in", "--to=hf"]
    assert main(command) == 1 and not (tmp_path / "out").exists()
    assert "--force-adapter" in capsys.readouterr().err
    assert main([*command, "--force-adapter"]) == 0


@pytest.mark.parametrize("change", [{"sliding_window": 4}, {"rope_local_base_freq": 500.0}])
def test_a_changed_config_is_never_dropped(model, folder, tmp_path, change):
    (name,) = change
    changed = model.replace(config=dataclasses.replace(model.config, **change))
    jaxslide.save(changed.with_lora(2), tmp_path / "whole")
    for export in (
        lambda: jaxslide.save(changed.with_lora(2), tmp_path / "out", format="peft"),
        lambda: jaxslide.save(changed.with_lora(2), tmp_path / "out", format="peft", base=folder),
        lambda: convert(tmp_path / "whole", tmp_path / "out", format="peft"),
    ):
        with pytest.raises(CheckpointError, match=f"{name} is .*orbax or the hf format"):
            export()
    with pytest.raises(CheckpointError, match=f"{name} is .*Load it by itself"):
        jaxslide.load(folder, adapter=tmp_path / "whole")

    jaxslide.save(changed, tmp_path / "base", format="hf")
    jaxslide.save(changed.with_lora(2), tmp_path / "out", format="peft", base=tmp_path / "base")
    assert jaxslide.load(tmp_path / "out").config == changed.config


def test_a_base_without_the_merged_first_stage_cannot_be_named(model, folder, tmp_path):
    first = model.with_lora(2)
    first = first.replace(adapter=jax.tree.map(lambda factor: factor + 0.1, first.adapter))
    second = first.merged().with_lora(2)
    with pytest.raises(CheckpointError, match="earlier adapter was merged"):
        jaxslide.save(second, tmp_path / "out", format="peft", base=folder)
    jaxslide.save(second.without_lora(), tmp_path / "base", format="hf")
    jaxslide.save(second, tmp_path / "out", format="peft", base=tmp_path / "base")
    same_tree(jaxslide.load(tmp_path / "out"), second)


def test_the_bases_config_can_still_be_edited(model, spec, tmp_path):
    base = spec.write(tmp_path / "base")
    jaxslide.save(model.with_lora(2), tmp_path / "adapter", format="peft", base=base)
    (base / "config.json").write_text(json.dumps(spec.config | {"sliding_window": 4}))
    assert jaxslide.load(tmp_path / "adapter").config.sliding_window == 4
