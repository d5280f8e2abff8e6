"""Following a run of `finetune`, choosing its optimizer, and what its folder holds meanwhile."""

import jax
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide.storage import folders
from jaxslide.training.losses import default_loss
from jaxslide.training.recipe import Recipe
from tests.support.checks import close, long, same_tree
from tests.support.tiny import ids
from tests.training.test_finetune import QUICK, RECORDS, logged

OWN = {name: value for name, value in QUICK.items() if name != "learning_rate"}


def stop_after(step):
    def on_step(line):
        if line["step"] == step:
            raise KeyboardInterrupt

    return on_step


class Judge:
    """An `evaluate` that gives each checkpoint in turn a set mark, and keeps a copy of it."""

    def __init__(self, *marks):
        self.marks = list(marks)
        self.seen = []

    def __call__(self, model):
        self.seen.append(jax.tree.map(np.array, model))
        return {"mark": np.float32(self.marks.pop(0))}


@pytest.fixture
def run(model, tokenizer, tmp_path):
    def run(name, options=QUICK, **changes):
        return jaxslide.finetune(model, tokenizer, RECORDS, tmp_path / name, **options | changes)

    return run


@pytest.mark.parametrize("changes", [{}, long({"lora_rank": 0, "lora_layers": None})])
def test_the_best_checkpoint_is_kept_through_a_kill_and_the_last_one_resumes(
    run, tmp_path, capsys, changes
):
    options = QUICK | changes | {"save_every": 2, "keep_best": "mark"}
    lines, judge = [], Judge(1, 3, float("nan"), 3, 2)
    whole = run("whole", options, evaluate=judge, on_step=lines.append)
    assert [line["step"] for line in lines if "mark" in line] == [0, 2, 4, 6, 8]
    assert str(lines) == str(whole.metrics) == str(logged(tmp_path / "whole"))
    assert whole.step == 2
    same_tree(whole.model, judge.seen[1])
    same_tree(jax.tree.leaves(jaxslide.load(tmp_path / "whole")), jax.tree.leaves(judge.seen[1]))
    assert "unfinished" not in capsys.readouterr().err

    with pytest.raises(KeyboardInterrupt):
        run("broken", options, evaluate=Judge(1, 3, float("nan")), on_step=stop_after(5))
    same_tree(jax.tree.leaves(jaxslide.load(tmp_path / "broken")), jax.tree.leaves(judge.seen[2]))
    assert "is an unfinished run, at step 4 of 8." in capsys.readouterr().err
    with pytest.raises(ValueError, match="different --keep-best"):
        run("broken", options, keep_best=None)
    lines.clear()
    resumed = run("broken", options, evaluate=Judge(3, 2), on_step=lines.append)
    assert [line["step"] for line in lines] == [5, 6, 7, 8]
    assert str(resumed.metrics) == str(whole.metrics)
    same_tree(resumed.model, whole.model)
    same_tree(run("broken", options, evaluate=Judge()).model, whole.model)  # nothing is left to do


def test_the_lowest_validation_loss_is_the_best(run):
    options = QUICK | {"save_every": 1, "keep_best": "validation_loss"}
    result = run("out", options, validation=[{"prompt": "Item 1?", "completion": "Zzz"}])
    losses = [line["validation_loss"] for line in result.metrics]
    assert result.step == np.argmin(losses) < 8


def test_a_checkpoint_changes_all_of_the_folder_or_none_of_it(run, tmp_path, monkeypatch):
    judge = Judge(0, 1, 2)
    whole = run("whole", evaluate=judge, keep_best="mark")
    move = folders.move_file

    def killed_halfway(source, target):
        if target.name == "metrics.jsonl" and target.exists():
            raise KeyboardInterrupt
        move(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folders, "move_file", killed_halfway)
        run("broken", evaluate=Judge(0, 1), keep_best="mark")
    same_tree(jaxslide.load(tmp_path / "broken").adapter, judge.seen[1].adapter)
    assert run("broken", evaluate=Judge(2), keep_best="mark").metrics == whole.metrics


def test_an_adapter_that_is_kept_alone_loads_and_can_be_trained_on(
    run, model, folder, tokenizer, tmp_path
):
    alone = QUICK | {"adapter_only": True, "base": str(folder), "lora_alpha": 3}
    judge = Judge(0, 0)
    with pytest.raises(KeyboardInterrupt):
        run("out", alone, evaluate=judge, on_step=stop_after(5))
    same_tree(jaxslide.load(tmp_path / "out").adapter, judge.seen[1].adapter)
    result = run("out", alone)
    assert not (tmp_path / "out/arrays").exists() and result.model.adapter.alpha == 3
    first = jaxslide.load(tmp_path / "out")
    same_tree(first.adapter, result.model.adapter)
    assert jaxslide.load_tokenizer(tmp_path / "out").get_vocab() == tokenizer.get_vocab()

    next_stage = alone | {"base": str(tmp_path / "out"), "steps": 1}
    second = jaxslide.finetune(first, tokenizer, RECORDS, tmp_path / "second", **next_stage)
    close(jaxslide.load(tmp_path / "second")([ids(20)])[0], second.model([ids(20)])[0])

    other = model.replace(params=jax.tree.map(lambda weight: weight + 1, model.params))
    jaxslide.save(other, tmp_path / "other")
    for base, cause in [(None, "must name"), (str(tmp_path / "other"), "has other weights")]:
        with pytest.raises(jaxslide.CheckpointError, match=cause):
            run("refused", alone, base=base)
        assert not (tmp_path / "refused").exists()


def test_a_callers_optimizer_is_used_and_must_behave_the_same_to_resume(run, model, tokenizer):
    def sgd(rate=0.1, length=8):
        return optax.sgd(optax.linear_schedule(rate, 0, length))

    judge = Judge(0, 0)
    with pytest.raises(KeyboardInterrupt):
        run("out", OWN, optimizer=sgd(), save_every=1, evaluate=judge, on_step=stop_after(1))
    for other in (sgd(rate=0.11), sgd(length=9), None):
        with pytest.raises(ValueError, match="different optimizer"):
            run("out", OWN, optimizer=other)
    first = run("out", OWN, optimizer=sgd(length=9), steps=9).metrics[1]  # an extension
    change = jax.tree.map(np.subtract, *(each.adapter.params for each in judge.seen))
    close(optax.tree.norm(change), 0.1 * first["grad_norm"])
    assert "learning_rate" not in first


def test_the_recipe_warms_up_and_decays_only_matrices():
    options = dict.fromkeys(Recipe.__dataclass_fields__)
    options |= {"batch_size": 1, "microbatches": 1, "max_length": 9, "lora_rank": 0, "seed": 0}
    options |= {"steps": 10, "learning_rate": 0.5, "warmup_steps": 4, "weight_decay": 0.1}
    recipe = Recipe(**options)
    assert np.argmax([recipe.schedule()(step) for step in range(10)]) == 4
    weights = {"matrix": np.ones((2, 2), np.float32), "norm": np.ones(2, np.float32)}
    optimizer = recipe.optimizer()
    updates, _ = optimizer.update(optax.tree.zeros_like(weights), optimizer.init(weights), weights)
    np.testing.assert_allclose(updates["matrix"], -0.05 * 0.1, rtol=1e-5)
    assert not updates["norm"].any()


@long
def test_the_further_totals_of_a_loss_are_in_the_metrics(run):
    def with_double(model, batch):
        total, weight = default_loss(model, batch)
        return total, weight, {"double": 2 * total}

    last = run("out", loss_fn=with_double).metrics[-1]
    close(last["double"], 2 * last["loss"])
    close(last["validation_double"], 2 * last["validation_loss"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"optimizer": optax.sgd(1)}, "learning_rate would have no effect"),
        ({"optimizer": optax.sgd}, "must be one of optax's"),
        ({"on_step": True}, "on_step must be a function"),
        ({"evaluate": lambda model: 0.5}, "evaluate must give a dict of numbers"),
        ({"evaluate": lambda model: {"loss": 1}}, "have a 'loss' already"),
        ({"evaluate": lambda model: {"f1": 1}, "keep_best": "F1"}, r"one of \[.*'f1'\], not 'F1'"),
        ({"keep_best": True}, "keep_best must be"),
        ({"lora_alpha": 0}, "lora_alpha must be above 0"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(run, tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        run("out", **changes)
    assert not (tmp_path / "out").exists()
