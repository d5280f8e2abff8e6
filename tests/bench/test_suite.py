"""`jaxslide bench`: what it covers, reports and catches. No test depends on a time."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas

from jaxslide.bench import exactness, roofline, suite, timing
from jaxslide.bench.variants import Variant, random_model, variants
from jaxslide.cli.main import main
from jaxslide.core import ring
from jaxslide.core.config import SIZES
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma
from jaxslide.model.weights import abstract_params
from jaxslide.ops import backend, cpu_kernel
from tests.support.compilations import traced_apart


@pytest.fixture
def bench(folder, capsys, monkeypatch):
    monkeypatch.setattr(roofline, "measure", lambda dtype: roofline.Limits(1e10, 1e11))
    monkeypatch.setattr(timing, "_SECONDS_PER_REPEAT", 0)
    monkeypatch.setattr(suite, "variants", lambda *given: variants(*given)[:2])

    def bench(*flags):
        status = main(["bench", "--model", str(folder), "--minutes=60", *flags])
        return status, *capsys.readouterr()

    return bench


def pretend(monkeypatch, platform, dtype, cudnn=0):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(backend, "default_dtype", lambda: jnp.dtype(dtype))
    monkeypatch.setattr(backend, "cudnn_head_limit", lambda: cudnn)


@pytest.mark.long
def test_every_case_is_checked_and_timed_and_the_fastest_flags_run(bench, folder):
    status, out, err = bench("--json")
    report = json.loads(out)
    assert status == 0 and report["passed"] and "of the limit" in err
    checks = [result for result in report["results"] if "error" in result]
    assert len(checks) == 3 and all(0 < each["error"] < each["tolerance"] for each in checks)
    timed = [result for result in report["results"] if "tokens_per_second" in result]
    assert len(timed) == 2 * len(report["fastest"]) == 10
    for case, flags in report["fastest"].items():
        rates = {each["flags"]: each["tokens_per_second"] for each in timed if each["name"] == case}
        assert rates[flags] == max(rates.values())
    command = ["generate", "Hi", "--model", str(folder), "--max-new-tokens=1"]
    assert main([*command, *flags.split()]) == 0


def test_what_there_is_no_time_for_is_named(bench, monkeypatch):
    status, out, _ = bench("--minutes=1e-9")
    assert status == 0 and out.count("passed") == 1 and "tokens/s" not in out
    assert "--quantize int8\n" in out and "skipped: out of time" in out and "--minutes" in out
    assert bench("--minutes=0")[0] == 1
    assert "CPU kernel: in use" in out
    monkeypatch.setattr(exactness, "check_probe", lambda *given: exactness.Check(0, 1))
    with cpu_kernel.enabled("0"):
        assert "run instead, since JAXSLIDE_CPU_KERNEL is 0" in bench("--minutes=1e-9")[1]


@pytest.mark.long
def test_trouble_in_one_variant_spares_the_others(bench, monkeypatch):
    def time_it(model, case, quantize_cache):
        if case.rows > 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room in hbm\nvmem used: 1M")
        if model.quantize and case.kind == "prefill":
            raise jax.errors.JaxRuntimeError("INTERNAL: a kernel did not compile")
        return 2.0 if model.quantize else 1.0

    monkeypatch.setattr(timing, "tokens_per_second", time_it)
    status, out, _ = bench()
    assert (
        status == 1
        and "FAILED: JaxRuntimeError: INTERNAL" in out
        and out.count("out of memory") == 4
    )
    assert "int8" not in out.partition("Fastest")[2] != ""


@pytest.mark.long
@pytest.mark.parametrize("variant", [Variant("float32"), Variant("bfloat16", "int8", "int8")])
def test_the_probe_catches_one_wrong_key_in_the_ring(model, variant, monkeypatch):
    assert exactness.check_probe(model.config, variant, None).passed
    true_positions = ring.slot_positions

    def losing_the_oldest(slots, length, capacity):
        positions = true_positions(slots, length, capacity)
        return jnp.where(positions == length - 15, -1, positions)

    monkeypatch.setattr(ring, "slot_positions", losing_the_oldest)
    with traced_apart(__name__):
        check = exactness.check_probe(model.config, variant, None)
    assert not check.passed


def test_each_device_tries_its_own_kernels_and_each_option_early(monkeypatch):
    pretend(monkeypatch, "tpu", "bfloat16")
    found = variants(SIZES["4b"], None)
    assert len(found) == 4 * 3 + 2 and found[0] == Variant("bfloat16")
    assert {each.attention for each in found[:6]} == {"portable", "ragged", "splash"}
    assert (
        Variant("bfloat16", "int8", "int8") in found[:6]
        and Variant("bfloat16", "int4") in found[:6]
    )

    pretend(monkeypatch, "gpu", "bfloat16", cudnn=128)
    assert {each.attention for each in variants(SIZES["4b"], None)} == {"portable"}
    assert {each.attention for each in variants(SIZES["27b"], None)} == {"portable", "cudnn"}
    pretend(monkeypatch, "gpu", "bfloat16", cudnn=256)  # for Gemma 4's local layers
    assert {each.attention for each in variants(SIZES["31b"], None)} == {"portable", "cudnn"}
    assert all(each.quantize == "int8" for each in variants(SIZES["4b"], "int8"))


def test_long_contexts_shrink_to_the_memory(monkeypatch):
    pretend(monkeypatch, "tpu", "bfloat16")
    free = backend.Memory("tpu", "v5e", 16.9e9, 16.9e9 - 7.8e9)
    monkeypatch.setattr(backend, "device_memory", lambda mesh: free)
    model = Gemma(abstract_params(SIZES["4b"], jnp.dtype("bfloat16")), SIZES["4b"])
    shapes = [(case.rows, case.context) for case in timing.cases(model)]
    assert shapes == [(1, 4096), (1, 128), (1, 32512), (32, 128), (32, 1792)]


def test_limits_count_the_weights_and_the_filled_cache():
    config, rates = SIZES["4b"], roofline.Limits(1e12, 1e14)
    model = Gemma(abstract_params(config, jnp.dtype("bfloat16")), config)
    case = timing.Case("decode", 1, 32768, 131072)
    assert timing.limit(model, case, None, rates) == pytest.approx(1e12 / (7.76e9 + 0.794e9), 1e-3)
    matrices = 3_880_263_168 - 262_208 * 2560  # the published count, less the embedding
    assert rates.prefill(config, 1) == pytest.approx(1e14 / (2 * matrices), 1e-3)


@pytest.mark.parametrize("size", ["e2b", "31b"])
def test_gemma_4s_limits_count_only_what_a_step_and_prefill_use(size):
    config, rates = SIZES[size], roofline.Limits(1e12, 1e14)
    params = abstract_params(config, jnp.dtype("bfloat16"))
    sizes = {
        name: sum(leaf.size for leaf in jax.tree.leaves(module) if leaf.ndim == 2)
        for name, module in params.items()
    }
    table = sizes.pop("embed_tokens_per_layer", 0)
    assert roofline.layer_weights(config) == sum(sizes.values()) - sizes["embed_tokens"]
    limit = timing.limit(Gemma(params, config), timing.Case("decode", 1, 1, 512), None, rates)
    assert limit == pytest.approx(1e12 / (2 * sum(sizes.values())), 1e-2)
    prefilled = sum(sizes[f"layers_{i}"] for i in range(15 if table else 60))
    assert rates.prefill(config, 1) == pytest.approx(1e14 / (2 * prefilled), 2e-2)


def test_the_26bs_limits_count_only_the_chosen_experts():
    config, rates = SIZES["26b"], roofline.Limits(1e12, 1e14)
    params = abstract_params(config, jnp.dtype("bfloat16"))
    shares = {1: 0, 2: 1, 3: 8 / 128}  # of vectors, matrices and stacks
    active = sum(leaf.size * shares[leaf.ndim] for leaf in jax.tree.leaves(params))
    assert roofline.layer_weights(config) == active - 262_144 * 2816
    limit = timing.limit(Gemma(params, config), timing.Case("decode", 1, 1, 512), None, rates)
    assert limit == pytest.approx(1e12 / (2 * active), 1e-2)


@pytest.mark.long
@pytest.mark.parametrize("flavour", ["e2b", "dense", "moe"])
@pytest.mark.parametrize("variant", [Variant("float32"), Variant("bfloat16", "int8", "int8")])
def test_the_probe_passes_gemma_4_and_catches_one_wrong_key(
    load_gemma4, flavour, variant, monkeypatch
):
    config = load_gemma4(flavour)[0].config.replace(final_logit_softcapping=30)
    test_the_probe_catches_one_wrong_key_in_the_ring(Gemma({}, config), variant, monkeypatch)


def test_random_weights_lie_on_the_mesh_in_their_precision(model):
    mesh = jax.sharding.Mesh([jax.devices()[:2]], ("data", "model"))
    model = random_model(model.config, Variant("bfloat16", "int8"), mesh)
    weight = model.params["layers_0"]["mlp"]["up_proj"]["weight"]
    assert weight.dtype == jnp.int8 and weight.sharding.shard_shape(weight.shape) == (24, 32)
    assert (weight != model.params["layers_1"]["mlp"]["up_proj"]["weight"]).any()
    assert jnp.isfinite(model([[2, 3]])[0]).all()


@pytest.fixture
def stubbed(monkeypatch):
    """Every part of the benchmark succeeds at once, until a test breaks one."""
    monkeypatch.setattr(exactness, "check_probe", lambda *given: exactness.Check(0, 1))
    monkeypatch.setattr(exactness, "check", lambda *given: exactness.Check(0, 1))
    monkeypatch.setattr(timing, "tokens_per_second", lambda *given: 1.0)

    def break_(owner, name, error):
        def fail(*arguments, **options):
            raise error

        monkeypatch.setattr(owner, name, fail)

    return break_


class MosaicError(Exception):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (roofline, "measure", RuntimeError("no cuBLAS")),
        (exactness, "check_probe", MosaicError("Unsupported version: expected <= 7 but got 8")),
        (suite, "load", CheckpointError("a shard is damaged")),
        (timing, "cases", KeyError("bytes_in_use")),
        (timing, "tokens_per_second", RuntimeError("RESOURCE_EXHAUSTED: in memory space vmem")),
        (exactness, "check", AssertionError()),
    ],
)
def test_any_failure_is_a_row_of_the_report(bench, stubbed, owner, name, error):
    stubbed(owner, name, error)
    status, out, err = bench("--json")
    report = json.loads(out)
    failures = {each["failure"] for each in report["results"] if "failure" in each}
    assert failures == {f"{type(error).__name__}: {error}"}
    assert status == 1 and not report["passed"] and f"FAILED: {type(error).__name__}" in err
    assert any("failure" not in each for each in report["results"])


def test_an_interrupted_run_reports_what_it_has(bench, stubbed):
    stubbed(exactness, "check", KeyboardInterrupt())
    status, out, _ = bench("--json")
    assert status == 130 and json.loads(out)["fastest"] and not json.loads(out)["passed"]


def test_without_pallas_its_kernels_fail_once_each_with_the_fix(bench, stubbed, monkeypatch):
    tried = [Variant("float32"), Variant("float32", attention="ragged")]
    monkeypatch.setattr(suite, "variants", lambda *given: tried)
    assert bench()[0] == 0
    stubbed(pallas, "pallas_call", MosaicError("Unsupported version"))
    status, out, _ = bench()
    assert status == 1 and out.count("FAILED") == 1 and "Fastest" in out
    assert f'"jax[tpu]=={jax.__version__}"' in out and "Unsupported version" in out
