"""`load`: from any source to a model on its devices."""

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxslide.checkpoints.adapter_base import checking_base
from jaxslide.checkpoints.adapters import with_tower_merged
from jaxslide.checkpoints.fit import check_fit, choose_quantize
from jaxslide.checkpoints.formats import hf_generation
from jaxslide.checkpoints.quantization import in_precision, warn_of_int8
from jaxslide.checkpoints.reading import open_checkpoint
from jaxslide.checkpoints.sources import locate
from jaxslide.core.quantization import SCHEMES, check_quantize
from jaxslide.core.sharding import check_mesh
from jaxslide.model.gemma import Gemma
from jaxslide.model.lora import Adapter
from jaxslide.model.vision import Vision
from jaxslide.model.weights import resolve_dtype
from jaxslide.ops.kernels import check_kernel
from jaxslide.storage.paths import PathLike
from jaxslide.storage.trees import as_tree, on_devices


def load(
    source: PathLike,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    quantize: str | None = None,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    vision: bool = False,
    attention: str = "portable",
) -> Gemma:
    """Load a Gemma 3 model.

    Args:
        source: A hub id (`owner/name[@revision]`), a Hugging Face folder, an Orbax folder that
            jaxslide wrote (not DeepMind's), a GGUF file, a PEFT adapter that names its base, or
            "demo". A path may begin with gs://.
        dtype: "float32" or "bfloat16". None picks bfloat16 where the device multiplies it natively.
        mesh: Devices with the axes "data" and "model". Each gets only its part of a weight.
        quantize: "int8" or "int4" rounds the decoder's matrices as they are read, and "int4" keeps
            a Q4_0 GGUF's values. What was saved quantized loads so without the option. "auto"
            takes the first of None, "int8" and "int4" that leaves a quarter of the device free,
            and says which. It is None on a CPU, which reports no limit.
        adapter: LoRA weights to apply: a PEFT adapter, or an Orbax folder that holds some.
        force_adapter: Apply an adapter even if it records that it was trained on other weights.
        vision: Also load the tower and the projector, so that the model takes images.
        attention: "splash" (TPU) or "cudnn" (GPU) fuses attention in prefill and training, and
            "ragged" (TPU) reads the cache with a kernel that skips each row's empty slots.

    Raises:
        CheckpointError: The source cannot be read, its weights do not fit the accelerator, or they
            are not those that the adapter was trained on.
    """
    dtype, quantize = resolve_dtype(dtype), check_quantize(quantize, among=(*SCHEMES, "auto"))
    mesh, attention = check_mesh(mesh), check_kernel(attention)
    checkpoint = open_checkpoint(locate(source), adapter, bool(vision), force_adapter)
    checkpoint = with_tower_merged(checkpoint)
    if quantize == "auto":
        quantize = choose_quantize(checkpoint, dtype, mesh, str(source))
    check_fit(checkpoint, dtype, quantize, mesh, str(source))
    settings = checkpoint.source_settings
    hf_generation.warn_of_unused(settings.generation, checkpoint.config, str(source))
    warn_of_int8(checkpoint, quantize, str(source))
    checkpoint = in_precision(checkpoint, dtype, quantize)
    if quantize:  # the scales can be compared only now
        checkpoint = checking_base(checkpoint, str(source))
    params = as_tree(on_devices(checkpoint.tensors, mesh))
    model = Gemma(params, checkpoint.config, checkpoint.stop_tokens, checkpoint.sampler)
    if stored := checkpoint.adapter:
        factors = {name: each.astype(np.dtype("float32")) for name, each in stored.tensors.items()}
        lora = Adapter(as_tree(on_devices(factors, mesh)), stored.alpha, stored.replaced)
        model = model.replace(adapter=lora)
    if tower := checkpoint.vision:
        model = model.replace(vision=Vision(as_tree(on_devices(tower.tensors, mesh)), tower.config))
    return model.replace(mesh=mesh, attention=attention, source_settings=settings)
