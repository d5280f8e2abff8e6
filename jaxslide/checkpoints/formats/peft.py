"""LoRA adapters in PEFT's format."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxslide.checkpoints.checkpoint import VISION, StoredAdapter
from jaxslide.checkpoints.formats import hf
from jaxslide.checkpoints.sources import HubSource, Source, locate
from jaxslide.core.errors import CheckpointError
from jaxslide.storage.files import read_json, write_json
from jaxslide.storage.tensors import Tensor, Tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.(?P<factor>lora_[AB])(?:\.default)?\.weight")
_MERGE_FIRST = "Merge it with PEFT's merge_and_unload(), and load the saved model."

# Any other option that is switched on is refused, including those that PEFT has yet to add.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "init_lora_weights"),
}
_WITHOUT_EFFECT = {
    *("task_type", "peft_version", "auto_mapping", "inference_mode", "lora_dropout", "bias"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    "ensure_weight_tying",
}
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # these leave the base alone


def base_of(source: Source) -> Source:
    """The model that `source` adapts; `source` itself unless it is a bare adapter."""
    if source.gguf or not (path := source.file(CONFIG)):
        return source
    if source.file("config.json") and (source.file(hf.INDEX) or source.file(hf.SINGLE)):
        return source
    settings = read_json(path)
    name, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    # A relative path counts from where training ran: here, or a folder above the adapter.
    nearby = [folder / name for folder in (Path(), *path.parents) if name]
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


def read(source: Source, modules: list[str]) -> StoredAdapter:
    """`modules` are those of the base model that can be adapted."""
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
    for name, tensor in hf.read_safetensors(weights).items():
        match = _FACTOR.fullmatch(name.removeprefix(_PREFIX))
        module = hf.bare_name(match["module"]) if match else ""
        if match is None or not (module in modules or module.startswith(VISION)):
            raise CheckpointError(
                f"{source.name} has {name}, which is not LoRA on one of this model's attention or "
                f"MLP projections. Check the base model; or else: {_MERGE_FIRST}"
            )
        if match["factor"] == "lora_B":
            # One alpha serves all modules, so a module's own scale goes into its B.
            own = _positive(_lookup(settings.get("alpha_pattern"), match["module"], alpha), name)
            stabilized = math.sqrt(tensor.shape[-1]) if settings.get("use_rslora") else 1
            if (scale := own / alpha * stabilized) != 1:
                tensor = Tensor(tensor.shape, np.dtype(np.float32), partial(_scaled, tensor, scale))
        tensors[f"{module}.{match['factor']}"] = tensor

    targets = settings.get("target_modules")
    is_partial = settings.get("layers_to_transform") is not None or settings.get("exclude_modules")
    if isinstance(targets, list) and not is_partial:
        endings = tuple(f".{target}" for target in targets)
        for module in modules:
            if module.endswith(endings) and f"{module}.lora_A" not in tensors:
                raise CheckpointError(f"{source.name} is missing {module}.lora_A. Fetch it again.")
    return StoredAdapter(tensors, alpha, settings.get("base_model_name_or_path"))


def _refuse_unsupported(settings: dict[str, Any], where: str) -> None:
    refused = {key for key, value in settings.items() if value} - _UNDERSTOOD - _WITHOUT_EFFECT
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


def write(folder: Path, adapter: StoredAdapter, multimodal: bool) -> None:
    """PEFT names modules by their path in memory, which differs inside a multimodal model."""
    inside = "model.language_model." if multimodal else "model."
    ranks = {
        inside + name.removesuffix(".lora_A"): tensor.shape[0]
        for name, tensor in adapter.tensors.items()
        if name.endswith(".lora_A")
    }
    rank = max(ranks.values())
    named = {f"{_PREFIX}{inside}{name}.weight": each for name, each in adapter.tensors.items()}
    hf.write_safetensors(folder / WEIGHTS, named)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "r": rank,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "target_modules": sorted(ranks),
        "inference_mode": True,
    }
    write_json(folder / CONFIG, settings)
