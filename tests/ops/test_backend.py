from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxslide.cli.main import main
from jaxslide.ops import backend, products
from jaxslide.ops.backend import forced_forms
from tests.support.checks import python


@pytest.mark.parametrize(
    "platform, capability, expected",
    [
        ("cpu", "", "float32"),
        ("tpu", "", "bfloat16"),
        ("gpu", "7.5", "float32"),
        ("gpu", "9.0", "bfloat16"),
    ],
)
def test_the_default_dtype_suits_the_device(monkeypatch, platform, capability, expected):
    from types import SimpleNamespace

    from jaxslide.ops.backend import default_dtype

    device = SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "devices", lambda: [device])
    assert default_dtype() == expected


@pytest.mark.parametrize(
    ("capability", "version", "limit"),
    [
        ("7.5", (0, 12, 1), 0),
        ("8.9", (0, 12, 1), 128),
        ("9.0", (0, 7, 2), 256),
        ("10.0", (0, 7, 2), 128),
        ("12.0", (0, 8, 1), 128),
        ("10.0", (0, 8, 2), 256),
    ],
)
def test_cudnn_gets_only_the_heads_that_this_jax_allows(monkeypatch, capability, version, limit):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(compute_capability=capability)])
    monkeypatch.setattr(jax, "__version_info__", version)
    assert backend.cudnn_head_limit() == limit


def test_free_memory_is_that_of_the_fullest_device():
    class Card:
        platform, device_kind = "gpu", "Card"

        def __init__(self, used):
            self.memory_stats = lambda: {"bytes_limit": 100, "bytes_in_use": used}

    class Cards:
        local_devices = (Card(10), Card(30))

    assert backend.device_memory(Cards) == ("gpu", "Card", 100, 70)
    assert backend.device_memory(None) is None  # a CPU states no limit


def test_forcing_chooses_the_same_form_as_lowering_does():
    def sizes_multiplied(platform):
        x, weight = np.ones((1, 24), "f"), np.ones((5, 24), "f")
        traced = products.project.trace(x, weight, jnp.dtype("float32"))
        return traced.lower(lowering_platforms=(platform,)).as_text().count("8x24xf32")

    with forced_forms("tpu"):
        forced = sizes_multiplied("cpu")
    assert forced == sizes_multiplied("tpu") > sizes_multiplied("cpu") == 0


def test_the_variable_forces_forms_and_a_wrong_value_is_named(monkeypatch, capsys):
    monkeypatch.setenv("JAXSLIDE_FORMS", "tpu")
    shown = python("-c", "from jaxslide.ops import backend; print(backend.forms_in_use())")
    assert shown.stdout == "tpu\n"
    with forced_forms("cuda"):
        assert main(["generate", "Hello"]) == 1
    assert "JAXSLIDE_FORMS must be one of" in capsys.readouterr().err
