import json
import os
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxslide
from jaxslide.checkpoints.convert import convert
from jaxslide.checkpoints.save import RepeatedSave
from jaxslide.cli import finetune
from jaxslide.cli.main import main
from jaxslide.training import loop
from tests.support.checks import long, python, same_tree, with_our_devices

KILLED = """
import os, signal, sys
from jaxslide.cli import main
from jaxslide.training import loop
step = loop.train_step
def train_step(state, *arguments, **options):
    if state.step == 34:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(state, *arguments, **options)
loop.train_step = train_step
main.main(sys.argv[1:])
"""
IN_TRANSFORMERS = """
import json, sys, transformers
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if folder.endswith("peft"):  # for which transformers would take the base model's
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    messages = [{"role": "user", "content": "Item 99?"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompt.removeprefix("<bos>"), return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    print(json.dumps(tokenizer.decode(tokens)))
"""


@pytest.fixture(scope="module")
def command(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("finetune")
    shutil.copytree(folder, root / "base")
    records = [{"prompt": f"Item {i}?", "completion": "Noted."} for i in range(30)]
    records.append({"prompt": "x" * 100, "completion": "Too late."})
    (root / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    shared = [f"--model={root}/base", f"--data={root}/data.jsonl", "--dtype=float32"]
    shared += ["--steps=60", "--learning-rate=0.01", "--max-length=64", "--save-every=30"]
    return lambda out, *flags: ["finetune", *shared, f"--out={out}", *flags]


def check_in_transformers(tuned, capsys):
    """A base model that was tuned on chats ends its turn there too, merged or as an adapter."""
    pytest.importorskip("peft")
    exports = [str(tuned.with_name(format)) for format in ("hf", "peft")]
    for export in exports:
        convert(tuned, export, format=Path(export).name)
    capsys.readouterr()
    with mock.patch("sys.argv", ["-c", *exports]):
        exec(IN_TRANSFORMERS, {})
    assert capsys.readouterr().out.split() == ['"Noted.<end_of_turn>"'] * 2
    if older := os.environ.get("JAXSLIDE_TEST_TRANSFORMERS"):
        done = python("-c", IN_TRANSFORMERS, *exports, env=os.environ | {"PYTHONPATH": older})
        assert done.stdout.split() == ['"Noted.<end_of_turn>"'] * 2


@pytest.mark.parametrize("rank", [4, long(0)])
def test_it_teaches_a_reply_and_a_killed_run_resumes_to_the_same_weights(
    command, tmp_path, capsys, rank
):
    whole, broken = (
        command(tmp_path / name, f"--lora-rank={rank}") for name in ("whole", "broken")
    )
    assert main(whole) == 0
    losses, err = capsys.readouterr()
    assert "1 longer than --max-length 64 and left out (the first is on line 31)" in err
    assert err.index("Item 0?<end_of_turn>\n<start_of_turn>model\n[[Noted.") < err.index("Training")
    assert "60/60" in err and "validation" in err
    assert main(["generate", "Item 99?", f"--model={tmp_path}/whole", "--max-new-tokens=9"]) == 0
    assert capsys.readouterr().out == "Noted.\n"

    killed = python("-c", KILLED, *broken, "--mesh=1,1", check=False, env=with_our_devices())
    assert killed.returncode == -9
    assert main([*broken, "--seed=1"]) == 1
    assert "different --seed" in capsys.readouterr().err
    assert main(broken) == 0
    resumed = capsys.readouterr()
    assert "Resuming at step 30" in resumed.err and resumed.out == losses
    assert main(broken) == 0 and capsys.readouterr().out == losses  # though nothing is left to do
    trained = jaxslide.load(tmp_path / "whole", dtype="float32")
    same_tree(jaxslide.load(tmp_path / "broken", dtype="float32"), trained)
    assert (trained.adapter is None) == (rank == 0)
    if rank:
        check_in_transformers(tmp_path / "whole", capsys)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(
    command, tmp_path, capsys, monkeypatch
):
    step, kept = loop.train_step, []

    def diverging(state, batch, **options):
        if state.step == 30:
            kept.append(jax.tree.map(np.array, state.model))
        state, loss, aux = step(state, batch, **options)
        return state, float("nan") if state.step == 34 else loss, aux

    monkeypatch.setattr(loop, "train_step", diverging)
    assert main(command(tmp_path, "--lora-rank=4")) == 1
    assert "not finite at step 34" in capsys.readouterr().err
    same_tree(jaxslide.load(tmp_path, dtype="float32"), kept[0])


def test_mistakes_stop_it_before_training(command, tmp_path, capsys):
    (tmp_path / "bad.jsonl").write_text('{"text": "ok"}\n{"txt": "typo"}\n')
    base = command("")[1].removeprefix("--model=")
    for flags, cause in [
        ([f"--data={tmp_path}/bad.jsonl"], "line 2"),
        ([f"--data={tmp_path}/absent.jsonl"], "does not exist"),
        (["--steps=0"], "--steps"),
        (["--lora-rank=1000000"], "--lora-rank is 1,000,000, and the limit"),
        (["--batch-size=1000000"], "--batch-size is 1,000,000, and the limit"),
        (["--out=~nobody-here/out"], "home folder"),
        (["--microbatches=3"], "multiple"),
        (["--weight-decay=-1"], "--weight-decay must be 0 or more"),
        (["--warmup-steps=60"], "below the 60 steps"),
        (["--lora-alpha=4", "--lora-rank=0"], "--lora-alpha needs a --lora-rank"),
        (["--adapter-only", "--lora-rank=0"], "--adapter-only needs a --lora-rank"),
        ([f"--out={tmp_path}", "--overwrite"], "never overwritten"),
        ([f"--out={base}", "--overwrite"], "never replaced"),
    ]:
        assert main(command(tmp_path / "out", *flags)) == 1
        assert cause in capsys.readouterr().err
        assert not (tmp_path / "out").exists()


def test_a_run_holds_its_folder_from_start_to_end(command, tmp_path, capsys, monkeypatch):
    arguments, rivals = command(tmp_path / "out", "--lora-rank=4"), []

    def beside_a_rival(function):
        def run(*inputs, **options):
            rivals.append(main([*arguments, "--overwrite"]))
            return function(*inputs, **options)

        return run

    monkeypatch.setattr(finetune, "load_model", beside_a_rival(finetune.load_model))
    monkeypatch.setattr(RepeatedSave, "commit", beside_a_rival(RepeatedSave.commit))
    assert main(arguments) == 0 and rivals == [1] * 4
    assert capsys.readouterr().err.count("Another process is writing") == 4
