import pytest

import jaxslide
from jaxslide import CheckpointError
from tests.support.checks import python, same_tree

pytestmark = pytest.mark.medium
SHARDED = """
import sys, jax, numpy as np, jaxslide
source, out, count = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(count))
mesh = jax.sharding.Mesh(np.array(jax.devices()), ["model"])
rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("model"))
model = jax.device_put(jaxslide.load(source, dtype="float32"), rows)
assert len(model.params["norm"]["weight"].devices()) == int(count)
jaxslide.save(model, out)
"""


def test_a_damaged_or_newer_orbax_folder(model, tmp_path):
    jaxslide.save(model, tmp_path)
    largest = max(tmp_path.glob("arrays/**/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(CheckpointError, match="truncated"):
        jaxslide.load(tmp_path, dtype="float32")
    (tmp_path / "jaxslide.json").write_text('{"format": "checkpoint", "version": 2}')
    with pytest.raises(CheckpointError, match="version 2.*Upgrade"):
        jaxslide.load(tmp_path, dtype="float32")


def test_saved_from_eight_devices_it_opens_on_two_and_on_one(folder, model, tmp_path):
    python("-c", SHARDED, folder, tmp_path / "eight", 8)
    python("-c", SHARDED, tmp_path / "eight", tmp_path / "two", 2)
    for name in ("eight", "two"):
        same_tree(jaxslide.load(tmp_path / name, dtype="float32"), model)
