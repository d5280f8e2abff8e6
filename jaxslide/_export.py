"""Registers the public pytrees with `jax.export`, so that functions of them can be serialized.

Their static fields are stored as JSON, and never pickled: opening a file must not run code.
"""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.export
import numpy as np
from jax.sharding import Mesh

from jaxslide.core.config import Config, SourceSettings, VisionConfig, stored_fields
from jaxslide.core.sharding import check_mesh
from jaxslide.decoding.drafts import AssistantDraft, LookupDraft, ModelDraft
from jaxslide.decoding.generate import Generation
from jaxslide.model.assistant import Assistant, AssistantConfig
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma
from jaxslide.model.logprobs import Scores
from jaxslide.model.lora import Adapter
from jaxslide.model.sampler import Sampler
from jaxslide.model.vision import Vision
from jaxslide.ops.kv import KV
from jaxslide.training.losses import Batch

VERSION = 2  # which gave `Batch` its segments and images
PYTREES = (
    Gemma,
    Adapter,
    Vision,
    Assistant,
    KVCache,
    Sampler,
    LookupDraft,
    ModelDraft,
    AssistantDraft,
    Generation,
    Scores,
    Batch,
)
_STATIC_TYPES = {
    kind.__name__: kind for kind in (Config, VisionConfig, AssistantConfig, Sampler, SourceSettings)
}


def _to_json(value: Any) -> Any:
    """What `json.dumps` cannot write by itself."""
    if isinstance(value, Mesh):
        return {"type": "Mesh", "ids": value.device_ids.tolist(), "axes": value.axis_names}
    if isinstance(value, Config):
        return {"type": "Config"} | stored_fields(value)
    if dataclasses.is_dataclass(value):
        compared = [field.name for field in dataclasses.fields(value) if field.compare]
        return {"type": type(value).__name__} | {name: getattr(value, name) for name in compared}
    return dict(value) if isinstance(value, Mapping) else np.asarray(value).item()


def _from_json(fields: dict[str, Any]) -> Any:
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    kind = fields.pop("type", None)
    if kind == "Mesh":
        return _mesh(np.array(fields["ids"]), fields["axes"])
    return fields if kind is None else _STATIC_TYPES[kind](**fields)


def _mesh(ids: np.ndarray, axes: tuple[str, ...]) -> Mesh | None:
    devices = {device.id: device for device in jax.devices()}
    if not devices.keys() >= set(ids.flat):
        raise ValueError(
            f"This function was exported for a mesh of the devices {ids.tolist()}, and this "
            f"process has {list(devices)}. Export it again, with a model loaded for those."
        )
    return check_mesh(Mesh(np.vectorize(devices.get, otypes=[object])(ids), axes))


def _register(kind: type) -> None:
    fields = dataclasses.fields(kind)
    static = [field.name for field in fields if not field.metadata.get("pytree_node", True)]
    dynamic = [field.name for field in fields if field.name not in static]

    def serialize(values: Sequence[Any]) -> bytes:
        named = dict(zip(static, values, strict=True))
        return json.dumps([VERSION, named], default=_to_json).encode()

    def deserialize(stored: bytes) -> dict[str, Any]:
        version, named = json.loads(stored, object_hook=_from_json)
        if version > VERSION:
            raise ValueError("A newer jaxslide exported this function. Upgrade jaxslide to run it.")
        return named

    def from_children(aux_data: dict[str, Any], children: Sequence[Any]) -> Any:
        node: Any = object.__new__(kind)  # the children are placeholders, which would fail checks
        # A child that was added after the function was exported comes last, and is None.
        vars(node).update(aux_data, **dict(itertools.zip_longest(dynamic, children)))
        return node

    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=_serialized_name(kind),
        serialize_auxdata=serialize,
        deserialize_auxdata=deserialize,
        from_children=from_children,
    )


def _serialized_name(kind: type) -> str:
    # `import jaxslide` is lazy and registers nothing. JAX's error then quotes this name.
    return f"jaxslide.{kind.__name__} (first run: from jaxslide import Gemma)"


for pytree in PYTREES:
    _register(pytree)
jax.export.register_namedtuple_serialization(KV, serialized_name=_serialized_name(KV))
