"""The Orbax checkpoints of DeepMind's `gemma` library, which are recognised and not read."""

from jaxslide.checkpoints.sources import Source
from jaxslide.core.errors import CheckpointError
from jaxslide.storage.paths import read_json

_TREE = "_METADATA"  # where Orbax lists the names of the arrays
_EMBEDDING = "input_embedding"  # in all of that library's layouts, flat or nested


def refuse(source: Source) -> None:
    """Raise if `source` is one, or holds one as Kaggle's archives do, beside tokenizer.model."""
    listings = filter(None, [source.file(_TREE), *source.nested_files(_TREE)])
    if any(_EMBEDDING in str(read_json(path).get("tree_metadata")) for path in listings):
        raise CheckpointError(
            f"{source.name} is a checkpoint of DeepMind's `gemma` library (Kaggle's Flax format). "
            "jaxslide also uses Orbax, but with other names and shapes, and does not read this "
            "one. Use the same model's Hugging Face release, such as google/gemma-3-1b-it, or "
            "Kaggle's Transformers format. For an Orbax folder that jaxslide opens, run: "
            "jaxslide convert google/gemma-3-1b-it FOLDER"
        )
