import csv
import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxslide
from jaxslide.checkpoints.convert import convert
from jaxslide.cli.main import main
from jaxslide.training import loop
from jaxslide.training.losses import default_loss
from tests.support import gemma4_text, pictures
from tests.support.chats import A, U
from tests.support.checks import close, long, same_tree, torch_logits, transformers_model
from tests.support.tiny import EOS, ids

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


QUICK = {"steps": 8, "batch_size": 2, "learning_rate": 0.01, "save_every": 4, "lora_layers": [1]}


@pytest.fixture
def killed(monkeypatch):
    """Runs `finetune` until it is interrupted at a step."""

    def killed(at, *arguments, **options):
        def interrupted(state, *arguments, step=loop.train_step, **options):
            if state.step == at:
                raise KeyboardInterrupt
            return step(state, *arguments, **options)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loop, "train_step", interrupted)
            jaxslide.finetune(*arguments, **options)

    return killed


def test_a_second_stage_exports_both_as_one_adapter(model, folder, tokenizer, tmp_path):
    pairs = [{"prompt": f"Item {i}?", "chosen": "Aye.", "rejected": "Noted."} for i in range(11)]
    sft, dpo, export = (tmp_path / name for name in ("sft", "dpo", "peft"))
    jaxslide.finetune(model, tokenizer, RECORDS, sft, base=str(folder), **QUICK)
    first = jaxslide.load(sft)
    options = QUICK | {"lora_layers": None, "lora_projections": ["up_proj"], "lora_rank": 2}
    run = jaxslide.finetune(first, tokenizer, pairs, dpo, base=str(sft), **options)
    close(run.metrics[0]["validation_loss"], np.log(2))  # the reference is the first stage

    # The same second stage on merged weights is the independent result.
    merged = jaxslide.finetune(first.merged(), tokenizer, pairs, tmp_path / "merged", **options)
    expected = merged.model([ids(20)])[0]
    assert abs(expected - first([ids(20)])[0]).max() > 0.1
    convert(dpo, export, format="peft")
    for each in (run.model, jaxslide.load(export), jaxslide.load(folder, adapter=dpo)):
        close(each([ids(20)])[0], expected, atol=5e-3)
    with pytest.raises(jaxslide.CheckpointError, match="other weights"):
        jaxslide.load(folder, adapter=tmp_path / "merged")
    peft = pytest.importorskip("peft")
    theirs = peft.PeftModel.from_pretrained(transformers_model(folder), export)
    close(torch_logits(theirs, ids(20)), expected[0], atol=5e-3)


@pytest.mark.parametrize("flavour", [None, long("e2b")])
def test_packed_rows_have_the_loss_of_their_examples(
    model, tokenizer, load_gemma4, tmp_path, killed, flavour
):
    if flavour:
        model, tokenizer = load_gemma4()[0], gemma4_text.tokenizer()
    options = QUICK | {"validation": RECORDS[:5], "max_length": 128, "steps": None, "epochs": 2}
    options |= {"save_every": 1, "report": (notices := []).append}
    whole = jaxslide.finetune(model, tokenizer, RECORDS, tmp_path / "whole", pack=True, **options)
    apart = jaxslide.make_batch(tokenizer, RECORDS[:5])
    close(whole.metrics[0]["validation_loss"], jaxslide.loss(model, apart))
    close(whole.metrics[-1]["validation_loss"], jaxslide.loss(whole.model, apart))
    rows = int(re.search(r"Packed into (\d+) rows", "".join(notices))[1])
    assert whole.step == rows < len(RECORDS) / 2  # two epochs, of two rows a step

    given = (model, tokenizer, RECORDS, tmp_path / "broken")
    killed(2, *given, pack=True, **options)
    with pytest.raises(ValueError, match="different --pack"):
        jaxslide.finetune(*given, **options | {"epochs": None, "steps": rows})
    assert jaxslide.finetune(*given, pack=True, **options).metrics == whole.metrics


@pytest.mark.parametrize("flavour", [None, long("e2b")])
def test_the_command_distils_and_knows_its_teacher(folder, load_gemma4, tmp_path, capsys, flavour):
    folder = load_gemma4()[2] if flavour else folder
    model, tokenizer = jaxslide.load(folder, dtype="float32"), jaxslide.load_tokenizer(folder)
    teacher = model.replace(params=jax.tree.map(lambda weight: 0.8 * weight, model.params))
    other = teacher.replace(config=teacher.config.replace(rope_theta=1e3))
    jaxslide.save(teacher, tmp_path / "teacher", tokenizer=tokenizer)
    jaxslide.save(other, tmp_path / "other", tokenizer=tokenizer)
    (tmp_path / "data.txt").write_text("One two three\n\nFour five")
    command = ["finetune", f"--model={folder}", f"--data={tmp_path}/data.txt", "--mesh=1,1"]
    command += [f"--out={tmp_path}/out", "--learning-rate=0.01", "--lora-layers=1", "--no-remat"]
    assert main([*command, "--steps=8", f"--teacher={tmp_path}/teacher"]) == 0
    first, *_, last = logged(tmp_path / "out")
    batch = jaxslide.make_batch(tokenizer, ["One two three", "Four five"])
    expected = jaxslide.loss(model, batch, loss_fn=Partial(jaxslide.distill_loss, teacher=teacher))
    close(first["validation_loss"], expected)
    assert last["validation_loss"] < 0.9 * expected

    for flags, cause in [
        ([], "different --teacher"),
        ([f"--teacher={folder}"], "different --teacher"),
        ([f"--teacher={tmp_path}/other"], "different rope_theta in its teacher"),
        (["--teacher=demo"], "another tokenizer"),
        ([f"--teacher={tmp_path}/out"], "never replaced"),
        ([f"--teacher={folder}", "--dpo-beta=1"], "A teacher decides the loss"),
    ]:
        assert main([*command, "--steps=9", *flags]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.torch
def test_the_command_trains_on_images(seeing, tokenizer, tmp_path, capsys):
    records = []
    for name, picture in {"cat": pictures.A, "dog": pictures.B}.items():
        picture.save(tmp_path / f"{name}.png")
        question = [{"type": "image", "image": f"{tmp_path}/{name}.png"}]
        records.append({"messages": [U(question), A(name)]})
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = ["finetune", f"--model={seeing.folder}", f"--data={tmp_path}/data.jsonl"]
    command += [f"--out={tmp_path}/out", "--learning-rate=0.01", "--steps=60", "--mesh=1,1"]
    assert main(command) == 1 and "--vision" in capsys.readouterr().err
    assert main([*command, "--vision"]) == 0
    tuned = jaxslide.load(tmp_path / "out", vision=True)
    same_tree(tuned.vision, seeing.model.vision)
    questions = [record["messages"][:1] for record in records]
    assert jaxslide.complete(tuned, tokenizer, questions, max_new_tokens=5) == ["cat", "dog"]

    given = (tokenizer, tmp_path / "data.jsonl", tmp_path / "out")
    other = seeing.model.replace(vision=jax.tree.map(lambda weight: -weight, seeing.model.vision))
    with pytest.raises(ValueError, match="different vision tower"):
        jaxslide.finetune(other, *given, steps=60, learning_rate=0.01)
    with pytest.raises(ValueError, match="teacher with vision=True"):
        jaxslide.finetune(other, *given, teacher=other.replace(vision=None))


def scaled_loss(scale, model, batch):
    total, weight = default_loss(model, batch)
    return scale * total, weight


def test_a_run_resumes_only_with_what_behaves_the_same(model, tokenizer, tmp_path, killed):
    def add(amount, x, positions):
        return x + amount * (positions == 7)[..., None]

    def arguments(model=model, amount=1.0, scale=1.0, **options):
        hooked = model.with_hooks({"final": Partial(add, amount)})
        options = QUICK | {"loss_fn": Partial(scaled_loss, scale), "report": [].append} | options
        return (hooked, tokenizer, RECORDS, tmp_path), options

    given, options = arguments()
    killed(6, *given, **options)
    narrow = model.replace(config=dataclasses.replace(model.config, rope_theta=1e5))
    for changes, name in [
        ({"scale": 1.01}, "loss_fn"),
        ({"amount": 1.01}, "set of hooks"),
        ({"model": narrow}, "rope_theta"),
        ({"validation": RECORDS[:3]}, "--(data|validation)"),
    ]:
        given, options = arguments(**changes)
        with pytest.raises(ValueError, match=f"a different {name}"):
            jaxslide.finetune(*given, **options)
    given, options = arguments(report=(notices := []).append)
    jaxslide.finetune(*given, **options)
    assert "Resuming at step 4." in notices


def test_overwrite_resumes_this_run_and_replaces_any_other(model, tokenizer, tmp_path, killed):
    given, notices = (model, tokenizer, RECORDS, tmp_path), []

    def resumes(**options):
        notices.clear()
        metrics = jaxslide.finetune(
            *given, overwrite=True, report=notices.append, **options
        ).metrics
        assert metrics == logged(tmp_path) and len(metrics) == 9
        return "Resuming at step 4." in notices

    first = jaxslide.finetune(*given, **QUICK).model
    (tmp_path / "notes.txt").write_text("mine")
    other = QUICK | {"seed": 1}
    killed(6, *given, overwrite=True, **other)
    assert len(logged(tmp_path)) == 5
    assert not np.array_equal(jaxslide.load(tmp_path)([ids(20)])[0], first([ids(20)])[0])
    assert resumes(**other) and not resumes(**other)
    killed(6, *given, overwrite=True, **other)
    assert not resumes(**QUICK) and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("change", [{"final_logit_softcapping": -3.0}, {"sliding_window": 2**25}])
def test_a_config_that_cannot_be_saved_is_found_before_any_step(
    model, tokenizer, tmp_path, monkeypatch, change
):
    monkeypatch.setattr(loop, "train_step", None)
    model = model.replace(config=dataclasses.replace(model.config, **change))
    with pytest.raises(jaxslide.CheckpointError, match=f"cannot be saved.*{next(iter(change))}"):
        jaxslide.finetune(model, tokenizer, RECORDS, tmp_path, **QUICK)


def test_a_model_without_stop_tokens_gets_the_eos_that_it_learns(model, tokenizer, tmp_path):
    config = dataclasses.replace(model.config, sliding_window=np.int64(8))
    blank = jaxslide.Gemma.random(config, 0, dtype="float32")
    run = jaxslide.finetune(blank, tokenizer, ["One", "Two"], tmp_path / "run", **QUICK)
    assert run.model.stop_tokens == jaxslide.load(tmp_path / "run").stop_tokens == (EOS,)
    for format in ("orbax", "hf"):
        jaxslide.save(blank, tmp_path / format, format=format, tokenizer=tokenizer)
        assert EOS in json.loads((tmp_path / format / "config.json").read_text())["eos_token_id"]
