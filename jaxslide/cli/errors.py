"""What the command line says about an error or a warning."""

from jaxslide.cli import compilations
from jaxslide.core.errors import is_out_of_memory
from jaxslide.core.terminal import notice

_TO_DECODE = "Shorten the prompt, lower --max-new-tokens, or add --quantize-cache or --quantize."
_TO_BATCH = "Lower --batch-size, --max-length or --prefix-memory, or add --quantize-cache."
_TO_SAVE_MEMORY = {
    "generate": _TO_DECODE,
    "chat": _TO_DECODE,
    "batch": _TO_BATCH,
    "serve": _TO_BATCH,
    "finetune": "Lower --batch-size, --max-length or --lora-rank, or raise --microbatches.",
    "compare_hf": "Add --quantize int8 for jaxslide, or --torch-dtype bfloat16 for transformers.",
}


def explain(error: Exception, command: str) -> str:
    """One message for what a user can put right. Anything else is a bug, and is raised again."""
    if is_out_of_memory(error):
        cause = str(error).partition("\n")[0] or "the system refused an allocation"
        advice = _TO_SAVE_MEMORY.get(command, "Use a smaller --model, or free some memory.")
        return f"Out of memory ({cause}). {advice}"
    if isinstance(error, ValueError | OSError) and not isinstance(error, BrokenPipeError):
        return str(error)
    raise error


def report_warning(message: Warning | str, *place: object, **more: object) -> None:
    """In place of `warnings.showwarning`, which would show a line of source code."""
    if not compilations.repair(str(message)):
        notice(f"jaxslide: {message}")
