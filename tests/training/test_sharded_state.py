"""A training state is split over every axis of a mesh, and trains as it does on one device."""

import json
import math
from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide import TrainState, train_step
from jaxslide.bench.footprint import abstract_state, training_footprint
from jaxslide.cli.main import main
from jaxslide.core.config import SIZES
from tests.support import gpus
from tests.support.checks import close, long, same_tree
from tests.support.compilations import nothing_compiles
from tests.support.programs import Target
from tests.training.test_step import BATCH

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
MOMENTUM = optax.sgd(1e-3, momentum=0.9)  # Adam would magnify the rounding of a tiny gradient


def on_mesh(folder, shape):
    mesh = jax.make_mesh(shape, ("data", "model"), devices=jax.devices()[: math.prod(shape)])
    return jaxslide.load(folder, dtype="float32", mesh=mesh)


def fresh(model, rank, optimizer=MOMENTUM):
    return TrainState.create(model.with_lora(rank) if rank else model, optimizer)


def bytes_on_a_device(state):
    leaves = jax.tree.leaves((state.weights, state.opt_state))
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)


def share_of_a_device(state):
    leaves = jax.tree.leaves((state.weights, state.opt_state))
    return bytes_on_a_device(state) / sum(leaf.nbytes for leaf in leaves)


@pytest.mark.parametrize(
    ("flavour", "shape", "rank", "microbatches"),
    [
        (None, (4, 2), 0, 1),
        long(None, (8, 1), 0, 1),
        long(None, (2, 4), 2, 2),
        long(None, (1, 8), 2, 1),
        long("e2b", (2, 4), 0, 2),
        long("moe", (4, 2), 0, 1),
    ],
)
def test_eight_devices_hold_an_eighth_each_and_train_as_one(
    folder, load_gemma4, tmp_path, flavour, shape, rank, microbatches
):
    folder = load_gemma4(flavour)[2] if flavour else folder
    spread = on_mesh(folder, shape)
    ours, theirs = fresh(spread, rank), fresh(jaxslide.load(folder, dtype="float32"), rank)
    assert share_of_a_device(ours) <= 0.15
    options = {"microbatches": microbatches, "donate": True, "has_aux": True}
    ours, *_ = train_step(ours, BATCH, **options)
    with nothing_compiles():
        ours, *results = train_step(ours, BATCH, **options)
    theirs, *expected = train_step(train_step(theirs, BATCH)[0], BATCH, has_aux=True)
    np.testing.assert_allclose(jax.tree.leaves(results), jax.tree.leaves(expected), rtol=1e-3)
    jax.tree.map(partial(close, atol=1e-6), ours.weights, theirs.weights)
    error = optax.tree.norm(jax.tree.map(np.subtract, ours.opt_state, theirs.opt_state))
    assert error < 1e-4 * optax.tree.norm(theirs.opt_state)
    assert share_of_a_device(ours) <= 0.15

    first = spread.with_lora(rank) if rank else spread
    for before, after in zip(jax.tree.leaves(first), jax.tree.leaves(ours.model), strict=True):
        assert before.sharding == after.sharding  # so generating with it compiles nothing new

    jaxslide.save_state(ours, tmp_path / "state")
    for like in (theirs, fresh(on_mesh(folder, shape[::-1]), rank)):
        loaded = jaxslide.load_state(like, tmp_path / "state")
        same_tree(loaded.replace(frozen=None), ours.replace(frozen=None))
        assert share_of_a_device(loaded) == share_of_a_device(like)


@pytest.mark.parametrize("is_explicit", [long(False), long(True)])
def test_a_step_gathers_one_layer_at_a_time(model, is_explicit):
    def temporaries(depth):
        wide = {"hidden_size": 512, "intermediate_size": 2048}
        config = model.config.replace(layer_types=model.config.layer_types[:1] * depth, **wide)
        target = Target(jax.devices(), (8, 1))
        program = target.train(target.model(config, dtype="float32"), 8, 8, rank=0)
        if not is_explicit:
            return program.lower().compile().memory_analysis().temp_size_in_bytes
        explicit = (jax.sharding.AxisType.Explicit,) * 2
        mesh = jax.sharding.Mesh(target.mesh.devices, ("data", "model"), axis_types=explicit)
        arguments = jax.tree.map(
            lambda leaf: leaf.update(sharding=leaf.sharding.update(mesh=mesh)), program.arguments
        )
        with jax.set_mesh(mesh):
            compiled = program._replace(arguments=arguments).lower().compile()
        return compiled.memory_analysis().temp_size_in_bytes

    one_layer = 3 * 512 * 2048 * 4
    assert temporaries(6) - temporaries(2) < 4 * one_layer * 0.5  # if all are gathered, 1.5


@pytest.mark.long
@gpus.needs_compiler
def test_plan_bounds_a_step_that_is_compiled_for_eight_gpus():
    config = SIZES["4b"].replace(layer_types=SIZES["4b"].layer_types[:6])
    target = Target(gpus.devices("a100", 8), (4, 2))
    model = target.model(config)
    analysis = target.train(model, 4, 2048, rank=0).lower().compile(gpus.NO_AUTOTUNING)
    analysis = analysis.memory_analysis()
    planned = training_footprint(abstract_state(model.replace(mesh=None), 0), 4, 2048, 1, (4, 2))
    assert analysis.argument_size_in_bytes == pytest.approx(planned.state, rel=0.01)
    assert planned.working / 2 < analysis.temp_size_in_bytes < planned.working


@pytest.mark.parametrize("rank", [0, 2])
def test_plan_counts_what_a_device_holds(folder, capsys, rank):
    flags = f"--train --model {folder} --context 64 --device t4 --lora-rank {rank} --mesh 4,2"
    assert main(["plan", "--json", *flags.split()]) == 0
    state = fresh(on_mesh(folder, (4, 2)), rank, optax.adam(1))
    assert json.loads(capsys.readouterr().out)["state"] == bytes_on_a_device(state)
