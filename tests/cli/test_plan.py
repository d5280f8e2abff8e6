import json
import shutil

import jax
import optax
import pytest

import jaxslide
from jaxslide.cli.main import main


@pytest.fixture
def plan(capsys):
    def plan(flags):
        assert main(["plan", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


@pytest.mark.parametrize(
    ("size", "parameters"),  # of the published text decoders
    [
        ("270M", 268_098_176),
        ("google/gemma-3-1b-it", 999_885_952),
        ("4b", 3_880_263_168),
        ("gemma-3-12b-pt", 11_766_034_176),
        ("27b", 27_009_346_304),
    ],
)
def test_the_five_sizes_are_known_offline(plan, size, parameters):
    assert plan(f"--model {size} --context 1")["weights"] == 2 * parameters


@pytest.mark.parametrize(
    ("name", "weights", "cache"),  # in GB, by arithmetic on the published configs
    [
        ("google/gemma-4-E2B-it", 9.26, 0.21),
        ("e4b", 14.93, 0.56),
        ("gemma-4-12b", 23.81, 0.88),
        ("google/gemma-4-26B-A4B-it", 50.47, 0.88),
        ("31B", 61.39, 3.53),
    ],
)
def test_gemma_4s_sizes_are_known_offline(plan, name, weights, cache):
    figures = plan(f"--model {name} --context 32768")
    assert figures["weights"] / 1e9 == pytest.approx(weights, abs=0.01)
    assert figures["cache"] / 1e9 == pytest.approx(cache, abs=0.01)


def test_a_step_does_not_read_the_per_layer_table(plan, capsys):
    figures = plan("--model e2b --context 8 --device v5e")
    read = figures["weights"] - 2 * 262_144 * 35 * 256 + figures["cache"]
    assert figures["tokens_per_second_bound"] == pytest.approx(819e9 / read)
    assert main(["plan", "--model=e2b", "--context=8", "--vision"]) == 1
    assert "Gemma 4's images" in capsys.readouterr().err


def test_a_step_reads_only_the_experts_that_its_rows_choose(plan):
    experts = 2 * 30 * 128 * 3 * 704 * 2816
    for rows, unread in [(1, 120 / 128), (2, (120 / 128) ** 2), (512, 0)]:
        figures = plan(f"--model 26b --context 8 --device v5e --batch-size {rows}")
        read = figures["weights"] - unread * experts + figures["cache"]
        assert figures["tokens_per_second_bound"] == pytest.approx(rows * 819e9 / read)


@pytest.mark.parametrize("device", ["v6e", "l4"])
def test_the_26b_in_int4_fits_at_32k(plan, device):
    figures = plan(f"--model 26b-a4b --quantize int4 --context 32768 --device {device}")
    assert figures["fits"] and figures["weights"] / 1e9 == pytest.approx(14.5, abs=0.1)


def test_a_w4a16_folder_counts_with_its_embeddings_in_floats(plan, load_gemma4, tmp_path):
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config = load_gemma4()[1].config | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = f"--model {tmp_path} --context 8 --dtype bfloat16"
    saved = plan(flags)["weights"] - plan(f"{flags} --quantize int4")["weights"]
    assert saved == 384 * ((32 - 2) + (60 - 2))  # in each row, a byte a value less its scale


def test_the_longest_context_fits_and_the_next_does_not(plan):
    flags = "--model 12b --quantize int8 --context"
    longest = plan(f"{flags} 32768")["longest_context"]
    assert plan(f"{flags} {longest}")["fits"] and not plan(f"{flags} {longest + 1}")["fits"]
    assert plan("--model 12b --context 1")["longest_context"] == 0
    assert plan("--model 27b --context 131072 --batch-size 4 --mesh 1,8")["fits"]


def test_a_config_alone_gives_the_sizes_of_the_real_arrays(plan, model, folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    figures = plan(f"--model {tmp_path} --context 100 --batch-size 3 --device T4")
    assert figures["weights"] == sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    assert figures["cache"] == model.init_cache(3, 100).nbytes
    bound = 3 * 320e9 / (figures["weights"] + figures["cache"])
    assert figures["tokens_per_second_bound"] == pytest.approx(bound)

    small = jaxslide.load(folder, dtype="bfloat16", quantize="int8")
    jaxslide.save(small, tmp_path / "int8")
    weights = plan(f"--model {tmp_path}/int8 --context 1")["weights"]
    assert weights == sum(leaf.nbytes for leaf in jax.tree.leaves(small))


def test_a_gpu_counts_for_the_share_that_jax_takes(plan, capsys, monkeypatch):
    flags = "--model 12b --quantize int8 --context 1024 --device t4"
    assert plan(flags)["available"] == 12e9 and not plan(flags)["fits"]
    assert main(["plan", *flags.split()]) == 0
    assert "For 15.2 GB, set XLA_CLIENT_MEM_FRACTION=0.95" in capsys.readouterr().out

    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9")
    assert plan(flags)["available"] == pytest.approx(14.4e9) and plan(flags)["fits"]
    assert plan("--model 12b --context 1 --device v5e")["available"] == 16e9
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "90%")
    assert main(["plan", *flags.split()]) == 1
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION must be a number" in capsys.readouterr().err


@pytest.mark.parametrize("rank", [0, 2])
def test_a_training_state_has_the_size_of_the_real_arrays(plan, model, folder, rank):
    figures = plan(f"--train --model {folder} --context 64 --device t4 --lora-rank {rank}")
    state = jaxslide.TrainState.create(model.with_lora(rank) if rank else model, optax.adam(1))
    trained = (state.weights, state.opt_state)
    for name, tree in {"weights": state.frozen, "state": trained}.items():
        assert figures[name] == sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def test_the_advice_for_training_works(plan, capsys):
    flags = "--train --model 1b --device t4 --batch-size 16 --context 4096"
    assert main(["plan", *flags.split()]) == 0
    assert "does not fit. Try --quantize int8, more --microbatches" in capsys.readouterr().out
    assert plan(f"{flags} --microbatches 4")["fits"] and plan(f"{flags} --mesh 4,1")["fits"]
    for more, cause in [
        ("--train --lora-rank 0 --quantize int8", "int8 weights cannot be trained"),
        ("--train --microbatches 2", "must divide --batch-size"),
        ("--train --quantize-cache int8", "no cache"),
        ("--lora-rank 4", "Add --train"),
    ]:
        assert main(["plan", "--model=270m", "--context=8", *more.split()]) == 1
        assert cause in capsys.readouterr().err


def test_the_report_and_its_errors(capsys):
    assert main(["plan", "--model=4b", "--context=32768"]) == 0
    out = capsys.readouterr().out
    assert "7.76 GB" in out and "0.79 GB" in out and ": fits" in out and "a bound" in out
    assert main(["plan", "--model=1b", "--context=40000"]) == 1
    assert "limit of 32768" in capsys.readouterr().err
