"""Low-rank adapters: a projection W acts as W + (alpha / rank) B A. New tokens train beside."""

import numbers
from collections.abc import Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, PyTree

from jaxslide.core.config import Config
from jaxslide.core.quantization import Shape, matrix_shape
from jaxslide.core.roles import ROLES, roles_of
from jaxslide.model.new_tokens import Rows
from jaxslide.model.weights import abstract_params
from jaxslide.ops.products import dot

Path = tuple[str, ...]
ROWS = "lora_rows"
PROJECTIONS = tuple(role.module.rpartition(".")[2] for role in ROLES if role.takes_lora)
_OF_ATTENTION_AND_MLP = tuple(name for name in PROJECTIONS if name.endswith("_proj"))


class Targets(NamedTuple):
    """The modules to adapt: these projections of these layers, as far as a layer has them."""

    layers: list[int]
    projections: list[str]

    @classmethod
    def create(
        cls, config: Config, layers: Iterable[int] | None, names: Iterable[str] | None
    ) -> "Targets":
        count = config.num_hidden_layers
        indices = range(count) if layers is None else _as_list(layers)
        are_integers = all(isinstance(i, numbers.Integral) for i in indices)
        if not (indices and are_integers and all(-count <= i < count for i in indices)):
            raise ValueError(
                f"LoRA's layers must be some of 0 to {count - 1}, or negative to count from "
                f"the end, not {indices!r:.80}."
            )
        chosen = sorted({int(i) % count for i in indices})
        if names is None:
            return cls(chosen, sorted(_OF_ATTENTION_AND_MLP))

        shapes = abstract_params(config, jnp.dtype("float32"))
        in_layers = {f"layers_{i}": shapes[f"layers_{i}"] for i in chosen}
        present = {path[-1] for path in projections(in_layers)}
        available = [name for name in PROJECTIONS if name in present]
        names = _as_list(names)
        if not names or not all(name in available for name in names):
            raise ValueError(
                f"LoRA's projections must be some of {', '.join(available)}, which these layers "
                f"have, not {names!r:.80}."
            )
        return cls(chosen, sorted(set(names)))

    def include(self, path: Path) -> bool:
        return path[0] in (f"layers_{i}" for i in self.layers) and path[-1] in self.projections


def _as_list(values: Iterable) -> list:
    return [values] if isinstance(values, str | int) else np.asarray(list(values)).tolist()


class Adapter(struct.PyTreeNode):
    """LoRA weights: `lora_A` [rank, inputs] and `lora_B` [outputs, rank] in each adapted module.

    If the model has new tokens, each of its tables has `lora_rows` [new tokens, width], which act
    in place of that table's last rows.

    `replaced` names the weights of the base model that the adapter came with its own values for,
    such as "embed_tokens.weight". Those are in the model's `params`, and are exported with it.
    """

    params: PyTree = struct.field(repr=False)
    alpha: float = struct.field(pytree_node=False)
    replaced: tuple[str, ...] = struct.field(pytree_node=False, default=())

    @classmethod
    def create(
        cls, params: PyTree, rank: int, alpha: float, key: Array, targets: Targets
    ) -> "Adapter":
        """An adapter that changes nothing yet."""
        weights = {}
        for i, (path, (outputs, inputs)) in enumerate(projections(params).items()):
            if not targets.include(path):
                continue
            bound = inputs**-0.5  # as PEFT draws it
            own_key = jax.random.fold_in(key, i)
            weights[path] = {
                "lora_A": jax.random.uniform(own_key, (rank, inputs), jnp.float32, -bound, bound),
                "lora_B": jnp.zeros((outputs, rank), jnp.float32),
            }
        return cls(unflatten_dict(weights), alpha)

    def factors(self) -> dict[Path, tuple[Array, Array]]:
        """A and the scaled B of each adapted module."""
        flat = flatten_dict(self.params)
        return {
            path[:-1]: (a, flat[(*path[:-1], "lora_B")] * (self.alpha / len(a)))
            for path, a in flat.items()
            if path[-1] == "lora_A"
        }

    def rows(self) -> Rows:
        return {name: module[ROWS] for name, module in self.params.items() if ROWS in module}

    @property
    def num_new_tokens(self) -> int:
        return max(map(len, self.rows().values()), default=0)

    def with_rows(self, rows: Rows) -> Self:
        """The adapter with these rows for new tokens. For the first of them, it keeps its own."""
        kept = {name: rows[name].at[: len(own)].set(own) for name, own in self.rows().items()}
        return self.replace(params=self.params | _as_params(rows | kept))

    def for_table(self, name: str) -> "Adapter | None":
        """Just the part that acts on one table, if any does."""
        rows = self.rows()
        return Adapter(_as_params({name: rows[name]}), self.alpha) if name in rows else None

    def on_top_of(self, earlier: "Adapter") -> "StackedAdapter":
        """This fresh adapter beside a frozen `earlier` one, whose new tokens it trains further."""
        params = self.params | _as_params(earlier.rows())
        return StackedAdapter(params, self.alpha, earlier.replaced, earlier)

    @property
    def beneath(self) -> "Adapter | None":
        """What is left when it is switched off."""
        return None

    def flattened(self) -> "Adapter":
        """The same function, as one plain adapter."""
        return self

    def variables(self) -> PyTree:
        """The Flax collection that `Linear` looks in."""
        factors = {(*path, "factors"): pair for path, pair in self.factors().items()}
        return unflatten_dict(factors) | _as_params(self.rows())


def _as_params(rows: Rows) -> PyTree:
    return {name: {ROWS: values} for name, values in rows.items()}


class StackedAdapter(Adapter):
    """An adapter that is trained on top of an `earlier` one, which stays frozen.

    Merging that one into the weights would round it, and leave it out of an export of the adapter.
    """

    earlier: Adapter | None = None

    def factors(self) -> dict[Path, tuple[Array, Array]]:
        """Side by side, two pairs of factors give the sum of their products."""
        factors = self.earlier.factors() if self.earlier else {}
        for path, (a, b) in super().factors().items():
            if path in factors:
                earlier_a, earlier_b = factors[path]
                a = jnp.concatenate([earlier_a, a])
                b = jnp.concatenate([earlier_b, b], axis=1)
            factors[path] = a, b
        return factors

    @property
    def beneath(self) -> Adapter | None:
        return self.earlier

    def flattened(self) -> Adapter:
        weights = {
            path: {"lora_A": a, "lora_B": b * (len(a) / self.alpha)}
            for path, (a, b) in self.factors().items()
        }
        return Adapter(unflatten_dict(weights) | _as_params(self.rows()), self.alpha, self.replaced)


def projections(params: PyTree) -> dict[Path, Shape]:
    """The outputs and inputs of each module that can be adapted, in the order of their paths."""
    weights = flatten_dict(params, sep=".")
    shapes = {
        tuple(name.split(".")[:-1]): matrix_shape(weights[name])
        for name, role in roles_of(weights).items()
        if role.takes_lora
    }
    return dict(sorted(shapes.items()))


@jax.jit
def merge(
    weight: Float[Array, "outputs inputs"],
    a: Float[Array, "rank inputs"],
    scaled_b: Float[Array, "outputs rank"],
) -> Float[Array, "outputs inputs"]:
    return (weight + dot(scaled_b, a, jnp.dtype("float32"), axes=(1, 0))).astype(weight.dtype)
