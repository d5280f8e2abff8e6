"""The real programs at full size, from shapes alone, for devices that need not exist."""

import re
from collections import namedtuple
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import jaxslide
from jaxslide.core import sharding
from jaxslide.core.sampling import Chooser
from jaxslide.decoding import loop, prefill
from jaxslide.model.gemma import abstract_params
from jaxslide.model.inputs import Padded
from jaxslide.ops import backend
from jaxslide.training import step

CHUNK = backend.ACCELERATOR_CHUNK


Result = namedtuple("Result", "dtype shape on_chip")


class Program(namedtuple("Program", "function arguments settings")):
    def lower(self, *platforms):
        traced = self.function.trace(*self.arguments, **self.settings)
        return traced.lower(lowering_platforms=platforms or None)

    def export(self, platform):
        return jax.export.export(self.function, platforms=[platform])(
            *self.arguments, **self.settings
        )


class Target:
    """One device, or a mesh of `shape`. Each method returns a `Program`."""

    def __init__(self, devices, shape=(1, 1)):
        grid = np.array(devices[: np.prod(shape)]).reshape(shape)
        self.devices = Mesh(grid, ("data", "model"))
        self.mesh = self.devices if grid.size > 1 else None

    def placed(self, tree):
        places = sharding.shardings(tree, self.devices)
        return jax.tree.map(
            lambda leaf, at: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=at), tree, places
        )

    def model(self, config, quantize=None, **fields):
        params = abstract_params(config, jnp.dtype("bfloat16"), quantize)
        return jaxslide.Gemma(params, config, mesh=self.mesh, **fields)

    def prefill(self, model, cache):
        return Program(
            prefill.prefill, self.placed((model, cache, cache.lengths)), {"chunk": CHUNK}
        )

    def prefill_with_image(self, model, cache):
        """The tower, the projector and prefill as one program, which a caller's `jit` gives."""

        def read(model, cache, ids, pixels):
            inputs = {"images": pixels, "cache": cache, "donate": True}
            with mock.patch.object(backend, "prefill_chunk", lambda: CHUNK):
                return jaxslide.generate(model, ids, max_new_tokens=0, **inputs).cache

        ids, pixels = np.zeros((1, CHUNK), np.int32), np.zeros((1, 3, 896, 896), np.float32)
        return Program(
            jax.jit(read, donate_argnums=1), self.placed((model, cache, ids, pixels)), {}
        )

    def decode(self, model, cache, draft=None):
        sampler = jaxslide.Sampler(top_k=64, top_p=0.95)
        choose = jax.eval_shape(lambda: Chooser.create(sampler, None))
        draft_cache = None
        if isinstance(draft, jaxslide.ModelDraft):
            draft_cache = cache_of(draft.model, cache.batch_size, cache.max_length)
            draft = draft.replace(min_confidence=np.float32(0.4))
        rules = loop.Rules(model, choose, np.zeros(8, np.int32), draft)
        rows, logprobs = cache.lengths, cache.tokens.update(dtype=jnp.float32)
        state = loop.State(cache, draft_cache, rows, rows, logprobs, rows, rows)
        return Program(loop.decode, self.placed((rules, state, np.int32(0))), {})

    def train(self, model, rows, length):
        def create(model):
            return jaxslide.TrainState.create(model.with_lora(8), optax.adam(1e-4))

        state = jax.eval_shape(create, model.replace(mesh=None))
        flags = np.zeros((rows, length), bool)
        changing, frozen = state.replace(frozen=None), state.frozen.replace(mesh=self.mesh)
        inputs = changing, frozen, Padded(flags.astype(np.int32), flags), flags
        return Program(step._donating_step, self.placed(inputs), {"microbatches": 1, "remat": True})


def tpu(topology="v5e:2x4", shape=(1, 1)):
    from jax.experimental import topologies

    return Target(topologies.get_topology_desc(topology, "tpu").devices, shape)


def cache_of(model, rows, length, quantize=None):
    return jax.eval_shape(partial(model.init_cache, rows, length, quantize=quantize))


def memory(compiled):
    """The bytes that one device needs, by the compiler's own count."""
    m = compiled.memory_analysis()
    arrays = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return arrays + m.temp_size_in_bytes + m.generated_code_size_in_bytes


def results_of(compiled, operations):
    """What these operations make, outside fusions."""
    found = []
    for computation in compiled.as_text().split("\n\n"):
        if not re.match(r"%\S*fus(ed|ion)", computation.lstrip()):
            made = re.findall(rf"= (.*?) (?:{operations})\(", computation)
            arrays = re.findall(r"(\w+)\[([\d,]+)\](\S*)", " ".join(made))
            found += [
                (dtype, tuple(map(int, shape.split(","))), "S(1)" in layout)
                for dtype, shape, layout in arrays
            ]
    return [Result(*each) for each in found]
