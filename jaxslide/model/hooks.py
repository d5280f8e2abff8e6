"""Sites: the named activations inside the model, which a hook changes and a capture keeps."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxslide.core import axes
from jaxslide.core.checks import as_pytree
from jaxslide.core.config import Config, layer_configs

HookFunction = Callable[
    [Float[Array, "batch time width"], Int[Array, "batch time"]], Float[Array, "batch time width"]
]
"""From the activations at a site and their positions, to new activations."""
Captured = dict[str, Array]

ATTENTION = "attention"  # the one site that is only read: no kernel holds its probabilities
PER_LAYER_OUT = "per_layer_out"  # only in a model with per-layer embeddings
ROUTER = "router"  # only in a model with experts: each one's score, of which the highest are chosen
TRIAL_TIMES = (1, 16)  # a step of decoding and a chunk, which a hook might treat differently


class Hook(struct.PyTreeNode):
    """A function, and the sites at which it is applied."""

    function: HookFunction
    sites: tuple[str, ...] = struct.field(pytree_node=False)


class Sites(struct.PyTreeNode):
    """What is to happen at each site during one pass through the model, or through one layer.

    Attributes:
        hooks: The hooks, in the order in which they apply.
        wanted: The names of the sites to capture.
        prefix: What the names of this layer's sites begin with.
    """

    hooks: tuple[Hook, ...] = ()
    wanted: tuple[str, ...] = struct.field(pytree_node=False, default=())
    prefix: str = struct.field(pytree_node=False, default="")

    def in_layer(self, index: int) -> "Sites":
        prefix = f"layers.{index}."
        names = [*self.wanted, *(site for hook in self.hooks for site in hook.sites)]
        if not any(name.startswith(prefix) for name in names):
            return Sites()  # the same for every untouched layer, so those are traced once
        return self.replace(prefix=prefix)

    def wants(self, site: str) -> bool:
        return self.prefix + site in self.wanted

    def visit(
        self, site: str, x: Float[Array, "batch time *rest"], positions: Array, captured: Captured
    ) -> Float[Array, "batch time *rest"]:
        """`x` after the site's hooks. If it is wanted, it is also put in `captured`."""
        name = self.prefix + site
        for hook in self.hooks:
            if name in hook.sites:
                x = _checked(axes.call_back(hook.function, x, positions), x, name)
        if name in self.wanted:
            captured[name] = x
        return x


def _checked(result: Any, x: Array, site: str) -> Array:
    if getattr(result, "shape", None) != x.shape:
        found = f"shape {list(result.shape)}" if hasattr(result, "shape") else repr(result)[:40]
        raise ValueError(
            f"The hook at {site} returned {found}. It must return an array of the shape that it is "
            f"given, [batch, time, width], which here is {list(x.shape)}. The batch and the time "
            "differ from call to call; to single out tokens, use `positions`."
        )
    return jnp.asarray(result, x.dtype)


def make_hooks(config: Config, functions: Mapping[str, HookFunction]) -> tuple[Hook, ...]:
    if not isinstance(functions, Mapping):
        raise ValueError('with_hooks takes a dict, such as {"layers.3.residual": function}.')
    hooks = []
    for pattern, function in functions.items():
        sites = match_sites(config, [pattern])
        if read_only := [site for site in sites if site.endswith(ATTENTION)]:
            raise ValueError(
                f"{read_only[0]} can only be read, with `activations`. A hook can change "
                f"{_listed(config, _layer_sites(config)[1:])}."
            )
        hooks.append(Hook(as_pytree(function, f"The hook at {pattern}"), sites))
    return tuple(hooks)


def match_sites(config: Config, patterns: Iterable[str]) -> tuple[str, ...]:
    """The sites that the patterns name, in the order in which a token passes them."""
    layers = range(config.num_hidden_layers)
    layer_sites = _layer_sites(config)
    every = ["embed", *(f"layers.{i}.{site}" for i in layers for site in layer_sites), "final"]
    matched = set()
    for pattern in patterns:
        if not (found := fnmatch.filter(every, str(pattern))):
            raise ValueError(
                f"There is no site {pattern!r}. There are {_listed(config, layer_sites)}."
            )
        matched.update(found)
    return tuple(site for site in every if site in matched)


def _layer_sites(config: Config) -> list[str]:
    per_layer = [PER_LAYER_OUT] if config.hidden_size_per_layer_input else []
    router = [ROUTER] if config.num_experts else []
    return [ATTENTION, "heads", "attn_out", "mlp_in", *router, "mlp_out", *per_layer, "residual"]


def _listed(config: Config, layer_sites: Iterable[str]) -> str:
    in_layers = ", ".join(f"layers.N.{site}" for site in layer_sites)
    last = config.num_hidden_layers - 1
    return f"embed, {in_layers} and final, where N is from 0 to {last}, or * for every layer"


def check_hooks(config: Config, hooks: tuple[Hook, ...], batch_size: int) -> None:
    """Trace the hooks now, so that a mistake in one is raised before any cache is donated."""
    if not hooks:
        return
    names = {site for hook in hooks for site in hook.sites}
    for time in TRIAL_TIMES:
        inputs = {site: input_of(config, site, batch_size, time) for site in names}
        _visit_each.eval_shape(Sites(hooks), inputs)


@jax.jit
def _visit_each(sites: Sites, inputs: dict[str, tuple[Array, Array]]) -> list[Array]:
    return [sites.visit(site, x, positions, {}) for site, (x, positions) in inputs.items()]


def input_of(config: Config, site: str, batch: int, time: int) -> tuple[Any, Any]:
    """The shapes of the two arguments that a hook at `site` gets."""
    width = config.hidden_size
    if site.endswith(".heads"):
        layer = layer_configs(config)[int(site.split(".")[1])]
        width = layer.num_attention_heads * layer.head_dim
    if site.endswith(ROUTER):
        width = config.num_experts
    x = jax.ShapeDtypeStruct((batch, time, width), jnp.float32)
    return x, jax.ShapeDtypeStruct((batch, time), jnp.int32)
