"""LoRA adapters in PEFT's format."""

import contextlib
import json
import math
import re
import shlex
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxslide.checkpoints.checkpoint import EMBEDDING, HEAD, VISION, StoredAdapter, TrainedRows
from jaxslide.checkpoints.formats import hf
from jaxslide.checkpoints.new_tokens import rows_in
from jaxslide.checkpoints.sources import HubSource, Source, locate
from jaxslide.core.config import Config
from jaxslide.core.errors import CheckpointError
from jaxslide.model.lora import ROWS
from jaxslide.storage.folders import Destination
from jaxslide.storage.identity import Identity
from jaxslide.storage.paths import StoredPath, read_json, write_json
from jaxslide.storage.tensors import Tensor, Tensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# In the metadata of the weights, since PEFT warns of a key in its config that it does not know.
_BASE_IDENTITY = "jaxslide.base"
_IDENTITY_VERSION = 1
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.(?P<factor>lora_[AB])(?:\.default)?\.weight")
_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_ROWS = re.compile(rf"(?P<module>.+){re.escape(_ROWS_SUFFIX)}(?:\.default)?")
_WRAPPERS = re.compile(r"\.(?:token_adapter|base_layer|modules_to_save|default)(?=\.)")
_BITSANDBYTES = re.compile(r"(?:-unsloth)?-bnb-[48]bit$")
_MERGE_FIRST = "Merge it with PEFT's merge_and_unload(), and load the saved model."

# Any other option that is switched on is refused, including those that PEFT has yet to add.
_UNDERSTOOD = {
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "base_model_name_or_path",
    "revision",
    "init_lora_weights",
    "modules_to_save",
    "trainable_token_indices",
}
_WITHOUT_EFFECT = {
    "task_type",
    "peft_version",
    "auto_mapping",
    "inference_mode",
    "lora_dropout",
    "bias",
    "fan_in_fan_out",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
    "ensure_weight_tying",
}
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # these leave the base alone


class Contents(NamedTuple):
    """LoRA's factors, and what else was trained: whole weights, and single rows of weights."""

    adapter: StoredAdapter
    weights: Tensors
    rows: dict[str, TrainedRows]


def base_of(source: Source) -> Source:
    """The model that `source` adapts; `source` itself unless it is a bare adapter."""
    path = None if source.gguf else source.file(CONFIG)
    if not path:
        return source
    if source.file("config.json") and (source.file(hf.INDEX) or source.file(hf.SINGLE)):
        return source
    settings = read_json(path)
    name = str(settings.get("base_model_name_or_path") or "")
    revision = settings.get("revision")
    if _BITSANDBYTES.search(name):
        raise CheckpointError(
            f"{source.name} is an adapter of {name}, whose bitsandbytes weights jaxslide does not "
            "read. Put it on the same model unquantized, with load(base, adapter=...) or: "
            f"jaxslide generate PROMPT --model {shlex.quote(_BITSANDBYTES.sub('', name))} "
            f"--adapter {shlex.quote(source.name)}"
        )
    # A relative path counts from where training ran: here, or a folder above the adapter.
    above = path.parents if isinstance(path, Path) else ()
    nearby = [folder / name for folder in (Path(), *above) if name]
    try:
        base = locate(next((each for each in nearby if (each / "config.json").exists()), name))
    except CheckpointError:
        raise CheckpointError(
            f"{source.name} is an adapter, and its base model {name!r} is not here. Name both: "
            "load(base, adapter=...), or --model BASE --adapter ADAPTER."
        ) from None
    if isinstance(base, HubSource) and revision:
        base.revision = revision
    return base


def read(source: Source, config: Config, modules: list[str]) -> Contents:
    """Open an adapter for a model of this `config`, whose `modules` can be adapted.

    What it has for the model's `unused_modules` changes no text, and is left behind with them.
    """
    if not (path := source.file(CONFIG)):
        raise CheckpointError(f"{source.name} is not an adapter: it has no {CONFIG}.")
    settings = read_json(path)
    _refuse_unsupported(settings, source.name)
    if not (weights := source.file(WEIGHTS)):
        raise CheckpointError(
            f"{source.name} has no {WEIGHTS}. Pickled weights (.bin) are never opened: save the "
            "adapter again with safe_serialization=True."
        )
    alpha = _positive(settings.get("lora_alpha", 8), source.name)
    tensors: Tensors = {}
    whole: Tensors = {}
    rows = {}
    unused = hf.unused_modules(config)
    for full_name, tensor in hf.read_safetensors(weights).items():
        name = full_name.removeprefix(_PREFIX)
        if hf.bare_name(name).startswith(unused):
            continue
        if match := _ROWS.fullmatch(name):
            indices = _token_indices(settings, match["module"], tensor, source.name)
            rows[f"{hf.bare_name(match['module'])}.weight"] = TrainedRows(indices, tensor)
        elif ".lora_" not in name:
            if ".original_module." not in name:  # the copy that training leaves alone
                whole[hf.bare_name(_WRAPPERS.sub("", name))] = tensor
        else:
            match = _FACTOR.fullmatch(name)
            module = hf.bare_name(match["module"]) if match else ""
            if match is None or not (module in modules or module.startswith(VISION)):
                raise CheckpointError(
                    f"{source.name} has {full_name}, which is not LoRA on one of this model's "
                    f"attention or MLP projections. Check the base model; or else: {_MERGE_FIRST}"
                )
            if match["factor"] == "lora_B":
                tensor = _with_own_scale(tensor, settings, match["module"], alpha)
            tensors[f"{module}.{match['factor']}"] = tensor

    _check_complete(settings, modules, [*tensors, *whole], bool(rows), source.name)
    base = settings.get("base_model_name_or_path")
    adapter = StoredAdapter(tensors, alpha, base, base_identity=_base_identity(weights))
    if rows and adapter.base_identity:  # jaxslide wrote it, so these are the rows of new tokens
        return Contents(_with_new_tokens(adapter, rows, source.name), whole, rows={})
    return Contents(adapter, whole, rows)


def _with_new_tokens(
    adapter: StoredAdapter, rows: dict[str, TrainedRows], where: str
) -> StoredAdapter:
    """In the adapter, the rows stay exact whatever the base's precision, and can be trained on."""
    indices = next(iter(rows.values())).indices
    size = max(indices, default=0) + 1
    if any(each.indices != list(range(size - len(indices), size)) for each in rows.values()):
        raise CheckpointError(f"{where}: trainable_token_indices has been changed. Fetch it again.")
    tensors = {name.replace(".weight", f".{ROWS}"): each.values for name, each in rows.items()}
    return adapter._replace(tensors=adapter.tensors | tensors, vocab_size=size)


def _base_identity(weights: StoredPath) -> Identity | None:
    if (text := hf.read_metadata(weights).get(_BASE_IDENTITY)) is None:
        return None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if (stored := json.loads(text))["version"] == _IDENTITY_VERSION:
            return dict(stored["identity"])
    raise CheckpointError(f"{weights} is damaged, or from a later jaxslide. Upgrade, or fetch it.")


def _check_complete(
    settings: dict[str, Any], modules: list[str], names: list[str], has_rows: bool, where: str
) -> None:
    """Raise unless the weights have all that the config says was trained."""
    targets = settings.get("target_modules")
    is_partial = settings.get("layers_to_transform") is not None or settings.get("exclude_modules")
    missing = []
    if isinstance(targets, list) and not is_partial:
        endings = tuple(f".{target}" for target in targets)
        wanted = (f"{module}.lora_A" for module in modules if module.endswith(endings))
        missing += [name for name in wanted if name not in names]
    # PEFT passes over a module that the model lacks, so only these two are sure to be there.
    saved = (f"{hf.bare_name(str(each))}.weight" for each in settings.get("modules_to_save") or ())
    missing += [name for name in saved if name in (EMBEDDING, HEAD) and name not in names]
    if settings.get("trainable_token_indices") and not has_rows:
        missing.append("the rows of its trainable_token_indices")
    if missing:
        raise CheckpointError(f"{where} is missing {missing[0]}. Fetch it again.")


def _token_indices(settings: dict[str, Any], module: str, values: Tensor, where: str) -> list[int]:
    """The rows of `module` that were trained.

    The config has one list, or a list for each module. A tied head has the embedding's.
    """
    indices = settings.get("trainable_token_indices")
    if isinstance(indices, dict):
        first = next(iter(indices.values()), None)
        indices = next((each for name, each in indices.items() if module.endswith(name)), first)
    if isinstance(indices, list):
        are_ids = all(type(index) is int and index >= 0 for index in indices)
        if are_ids and values.shape[:1] == (len(indices),):
            return indices
    raise CheckpointError(
        f"{where}: trainable_token_indices does not list the {values.shape[0]} trained rows of "
        f"{module}. Fetch it again."
    )


def _with_own_scale(b: Tensor, settings: dict[str, Any], module: str, alpha: float) -> Tensor:
    """One alpha serves all modules, so a module's own scale goes into its B."""
    own = _positive(_lookup(settings.get("alpha_pattern"), module, alpha), module)
    stabilized = math.sqrt(b.shape[-1]) if settings.get("use_rslora") else 1
    scale = own / alpha * stabilized
    return b if scale == 1 else Tensor(b.shape, np.dtype(np.float32), partial(_scaled, b, scale))


def _refuse_unsupported(settings: dict[str, Any], where: str) -> None:
    refused = {key for key, value in settings.items() if value} - _UNDERSTOOD - _WITHOUT_EFFECT
    refused = {key for key in refused if not key.startswith("unsloth_")}  # notes on the training
    if settings.get("peft_type", "LORA") != "LORA":
        refused = {"peft_type"}
    if settings.get("init_lora_weights") not in _PLAIN_STARTS:
        refused.add("init_lora_weights")
    if refused:
        listed = ", ".join(f"{key}={settings[key]}" for key in sorted(refused))
        raise CheckpointError(f"{where} is not plain LoRA: it sets {listed}. {_MERGE_FIRST}")


def _lookup(patterns: dict[str, Any] | None, module: str, default: float) -> Any:
    """PEFT's rule: the first pattern that matches the end of the module's path."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _positive(alpha: Any, where: str) -> float:
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise CheckpointError(f"{where}: lora_alpha must be a positive number, not {alpha!r}.")
    return float(alpha)


def _scaled(tensor: Tensor, scale: float) -> np.ndarray:
    return tensor.read().astype(np.float32) * np.float32(scale)


def write(destination: Destination, adapter: StoredAdapter, weights: Tensors) -> None:
    """Write an adapter. `weights` replace the base model's, and become its `modules_to_save`."""
    # PEFT names modules by their path in memory, which differs inside a multimodal model.
    inside = "model.language_model." if adapter.base_is_multimodal else "model."

    def by_path(tensors: Tensors) -> Tensors:
        return {_path_in_memory(name, inside): each for name, each in tensors.items()}

    whole = by_path(weights)
    rows = by_path(rows_in(adapter.tensors))
    factors = by_path({n: each for n, each in adapter.tensors.items() if not n.endswith(ROWS)})
    ranks = {
        name.removesuffix(".lora_A"): tensor.shape[0]
        for name, tensor in factors.items()
        if name.endswith(".lora_A")
    }
    rank = max(ranks.values())
    named = {f"{_PREFIX}{name}.weight": each for name, each in factors.items()}
    named |= {_PREFIX + name: each for name, each in whole.items()}
    named |= {_PREFIX + table + _ROWS_SUFFIX: each for table, each in rows.items()}
    identity = json.dumps({"version": _IDENTITY_VERSION, "identity": adapter.base_identity})
    hf.write_safetensors(destination, WEIGHTS, named, **{_BASE_IDENTITY: identity})
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "r": rank,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "target_modules": sorted(ranks),
        "modules_to_save": sorted(name.removesuffix(".weight") for name in whole) or None,
        "inference_mode": True,
    }
    if rows and (size := adapter.vocab_size):
        indices = {table: list(range(size - each.shape[0], size)) for table, each in rows.items()}
        settings["trainable_token_indices"] = indices
    destination.add(lambda folder: write_json(folder / CONFIG, settings))


def _path_in_memory(name: str, decoder: str) -> str:
    if name.startswith("lm_head"):
        return name
    return ("model." if name.startswith(VISION) else decoder) + name
