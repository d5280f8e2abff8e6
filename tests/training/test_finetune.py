import csv
import json

import numpy as np
import pytest

import jaxslide
from jaxslide.cli.main import main
from jaxslide.training import loop
from tests.support.checks import close, same_tree

RECORDS = [{"prompt": f"Item {i}?", "completion": "Noted."} for i in range(11)]


def logged(folder):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert {line.pop("version") for line in lines} == {1}
    return lines


def test_a_run_counts_epochs_logs_each_step_once_and_can_be_extended(
    model, tokenizer, tmp_path, monkeypatch
):
    def run(name, epochs):
        options = {"batch_size": 2, "learning_rate": 0.01, "save_every": 4, "lora_layers": [1]}
        return jaxslide.finetune(
            model, tokenizer, RECORDS, tmp_path / name, epochs=epochs, **options
        )

    whole = run("whole", 2)  # of the ten examples that are not held out
    assert whole.metrics == logged(tmp_path / "whole")
    assert [row["step"] for row in whole.metrics] == list(range(11))
    assert [row["step"] for row in whole.metrics if "validation_loss" in row] == [0, 4, 8, 10]
    assert whole.metrics[-1]["epoch"] == 2 and list(whole.model.adapter.params) == ["layers_1"]
    same_tree(jaxslide.load(tmp_path / "whole").adapter, whole.model.adapter)

    def interrupted(state, *arguments, step=loop.train_step, **options):
        if state.step == 6:
            raise KeyboardInterrupt
        return step(state, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "train_step", interrupted)
        run("broken", 2)
    assert run("broken", 2).metrics == logged(tmp_path / "broken") == whole.metrics

    longer = run("whole", 3).metrics
    assert longer[:11] == whole.metrics and [row["step"] for row in longer] == list(range(16))
    assert longer[-1]["validation_loss"] < whole.metrics[-1]["validation_loss"]
    with pytest.raises(ValueError, match="different --steps"):
        run("whole", 1)


def test_a_full_fine_tune_is_stored_in_the_float32_that_it_was_trained_in(
    model, tokenizer, tmp_path
):
    narrow, options = model.astype("bfloat16"), {"lora_rank": 0, "learning_rate": 1e-5}
    jaxslide.finetune(narrow, tokenizer, RECORDS, tmp_path, steps=2, batch_size=2, **options)
    before, after = (
        np.array(each.params["layers_0"]["mlp"]["up_proj"]["weight"], np.float32)
        for each in (narrow, jaxslide.load(tmp_path, dtype="float32"))
    )
    assert (before != after).mean() > 0.9  # steps that bfloat16 would round away
    close(after, before)


def test_the_command_trains_a_table_of_pairs_by_dpo(folder, tokenizer, tmp_path, capsys):
    pairs = [{"prompt": f"Item {i}?", "chosen": "Noted.", "rejected": "No!"} for i in range(12)]
    pairs.append({"prompt": "Long?", "chosen": "x" * 99 + "a", "rejected": "x" * 99 + "b"})
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(pairs[0]))
        writer.writeheader()
        writer.writerows(pairs)
    command = ["finetune", f"--model={folder}", f"--data={tmp_path}/pairs.csv"]
    command += ["--epochs=3", "--learning-rate=0.01", "--max-length=64", "--dpo-beta=0.3"]
    flags = ["--lora-layers=0-1", "--lora-projections=v_proj,down_proj"]
    assert main([*command, *flags, f"--out={tmp_path}/out"]) == 0
    assert "1 longer than --max-length 64 and left out" in capsys.readouterr().err

    first, *_, last = logged(tmp_path / "out")
    close(first["validation_loss"], np.log(2))
    assert last["validation_loss"] < 0.3 and last["step"] == 9
    tuned, prompt = jaxslide.load(tmp_path / "out"), [{"role": "user", "content": "Item 99?"}]
    prompts = [jaxslide.encode(tokenizer, prompt)] * 2
    replies = [tokenizer.encode(text, add_special_tokens=False) for text in ("Noted.", "No!")]
    after, before = (jaxslide.score(m, prompts, replies) for m in (tuned, tuned.without_lora()))
    gains = (after - before).sum(axis=1)
    assert gains[0] > gains[1] + 1
    assert main([*command, "--lora-rank=0", f"--out={tmp_path}/full"]) == 1
    assert "--lora-rank above 0" in capsys.readouterr().err and not (tmp_path / "full").exists()
