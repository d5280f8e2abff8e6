import gc
import os
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

# Set before JAX is imported. The tests compile many tiny programs, so optimising them is a waste.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0"
    # A third quicker again, in the version that has this flag.
    + " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10."),
)
os.environ["HF_HUB_OFFLINE"] = "1"
# With these, libtpu compiles for TPUs without looking for one or asking a metadata service.
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
    os.environ["TPU_ACCELERATOR_TYPE"] = "v5litepod-4"

import jax
import jaxtyping
import pytest
from hypothesis import settings

from tests.support import shapes

jaxtyping.install_import_hook("jaxslide", f"{shapes.__name__}.check_shapes")

import jaxslide
from tests.support import tiny
from tests.support.checks import multimodal

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if not any(map(item.get_closest_marker, ("medium", "long", "slow", "trained"))):
        item.add_marker("quick")


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Workers and subprocesses share their programs and the CPU kernel, outside ~/.cache."""
    root = tmp_path_factory.getbasetemp()
    folder = str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "compiled")
    os.environ["XDG_CACHE_HOME"] = f"{folder}-others"
    for name, value in (
        ("compilation_cache_dir", folder),
        ("persistent_cache_min_compile_time_secs", 0),
    ):
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture(scope="module", autouse=True)
def commands_on_one_device(request):
    """The command line would spread over all eight devices, which only one file is about."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.stem != "test_meshes":
            patch.setattr("jaxslide.cli.setup.suggested_shape", lambda *sizes: (1, 1))
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_more_programs():
    """Each program maps hundreds of pieces of memory, and at Linux's limit of 65,530 XLA aborts."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 25_000:
        jax.clear_caches()
        gc.collect()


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


@pytest.fixture(scope="session")
def shallow(tmp_path_factory):
    """A two-layer model, its reference and its folder, for tests that compile many programs."""
    spec = tiny.Spec.create(layer_types=tiny.SHALLOW)
    folder = spec.write(tmp_path_factory.mktemp("shallow"))
    tiny.tokenizer().save_pretrained(folder)
    return SimpleNamespace(spec=spec, folder=folder, model=jaxslide.load(folder, dtype="float32"))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A model with vision, its folder and transformers' model of it. An image is four tokens."""
    theirs, folder = (
        multimodal(tiny.Spec.create(layer_types=tiny.SHALLOW)),
        tmp_path_factory.mktemp("seeing"),
    )
    theirs.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return SimpleNamespace(theirs=theirs, folder=folder, model=jaxslide.load(folder, vision=True))


@pytest.fixture
def build(tmp_path_factory):
    """Makes a tiny model with some settings changed, and its reference."""

    def build(dtype="float32", **changes):
        spec = tiny.Spec.create(**changes)
        return jaxslide.load(spec.write(tmp_path_factory.mktemp("built")), dtype=dtype), spec

    return build
