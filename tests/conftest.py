import os

# Set before JAX is imported. The tests compile many tiny programs, so optimising them is a waste.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["HF_HUB_OFFLINE"] = "1"

import jax
import pytest
from hypothesis import settings

import jaxslide
from tests.support import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Workers and subprocesses compile each program once between them, and not into ~/.cache."""
    root = tmp_path_factory.getbasetemp()
    folder = str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "compiled")
    for name, value in (
        ("compilation_cache_dir", folder),
        ("persistent_cache_min_compile_time_secs", 0),
    ):
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture(scope="session")
def spec():
    return tiny.Spec.create()


@pytest.fixture(scope="session")
def folder(spec, tmp_path_factory):
    """A Hugging Face folder of the tiny model, with a tokenizer."""
    path = spec.write(tmp_path_factory.mktemp("tiny"))
    tiny.tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def model(folder):
    return jaxslide.load(folder, dtype="float32")


@pytest.fixture(scope="session")
def tokenizer(folder):
    return jaxslide.load_tokenizer(folder)


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """The same architecture with other weights."""
    path = tiny.Spec.create(seed=1).write(tmp_path_factory.mktemp("other"))
    return jaxslide.load(path, dtype="float32")


@pytest.fixture
def build(tmp_path_factory):
    """Makes a tiny model with some settings changed, and its reference."""

    def build(dtype="float32", **changes):
        spec = tiny.Spec.create(**changes)
        return jaxslide.load(spec.write(tmp_path_factory.mktemp("built")), dtype=dtype), spec

    return build
