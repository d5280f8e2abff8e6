"""One of two hosts that store arrays: `host_storage.py ADDRESS RANK MODEL OUT EXTENT`."""

import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import jaxslide
from jaxslide import CheckpointError
from jaxslide.storage import orbax

address, rank, folder, out, extent = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)
axes, devices = ("data", "model"), np.array(jax.devices())
two_ways = jax.sharding.Mesh(devices.reshape(2, 2).T, axes)  # each host has half of a weight, twice
four_ways = jax.sharding.Mesh(devices.reshape(1, 4), axes)
whole = jaxslide.load(folder, dtype="float32")
model = jaxslide.load(folder, dtype="float32", mesh=two_ways)


def has_the_weights(loaded, expected=whole):
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(expected), strict=True):
        for shard in ours.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(theirs)[shard.index], strict=True)


gather, restore = multihost_utils.process_allgather, orbax._restore


def gather_no_weight(value, **options):
    assert not isinstance(value, jax.Array)
    return gather(value, **options)


def restore_only_shards(path, placements):
    assert None not in placements.values()
    return restore(path, placements)


with pytest.MonkeyPatch.context() as patch:
    patch.setattr(multihost_utils, "process_allgather", gather_no_weight)
    patch.setattr(orbax, "_restore", restore_only_shards)
    jaxslide.save(model, f"{out}/model")
    has_the_weights(jaxslide.load(f"{out}/model", dtype="float32", mesh=four_ways))
if extent == "round trip":
    sys.exit()

narrow = jaxslide.load(f"{out}/model", dtype="bfloat16", mesh=two_ways)
has_the_weights(narrow, jaxslide.load(folder, dtype="bfloat16"))
small = jaxslide.load(f"{out}/model", dtype="float32", mesh=four_ways, quantize="int8")
has_the_weights(small, jaxslide.load(folder, dtype="float32", quantize="int8"))

# Without a shared folder, and for safetensors, the first host writes it all.
jaxslide.save(model, f"{out}/own disk {rank}")
jaxslide.save(model, f"{out}/hf", format="hf")
jaxslide.save(model, f"{out}/model", overwrite=True)
with pytest.raises(CheckpointError, match="--overwrite"):
    jaxslide.save(model, f"{out}/model")
with pytest.raises(CheckpointError, match="NaN"):
    jaxslide.save(jax.tree.map(lambda weight: weight / 0, model), f"{out}/diverged")

# Each host reads every weight from a copy of its own, and the second's has a flipped bit.
copy = shutil.copytree(f"{out}/own disk 0", Path(out, f"copy {rank}"))
row = np.asarray(whole.params["embed_tokens"]["weight"])[7].tobytes()
for path in copy.glob("arrays/**/d/*") if rank == "1" else ():
    path.write_bytes(path.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))
with pytest.raises(CheckpointError, match="embed_tokens.weight in .* is damaged"):
    jaxslide.load(copy, dtype="float32", mesh=jax.sharding.Mesh(devices.reshape(2, 2), axes))
