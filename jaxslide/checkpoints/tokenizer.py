"""The tokenizer's files. transformers is imported only when one is loaded."""

import codecs
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jaxslide.checkpoints.formats import gguf, peft
from jaxslide.checkpoints.formats.gguf_tokenizer import tokenizer_arguments
from jaxslide.checkpoints.sources import Source, locate
from jaxslide.core.errors import CheckpointError
from jaxslide.storage.files import PathLike, check_not_lfs_pointer, read_json, write_json

Tokenizer = Any
"""A fast tokenizer from transformers."""

MARKERS = (
    "<start_of_turn>",
    "<end_of_turn>",
    "<start_of_image>",
    "<end_of_image>",
    "<image_soft_token>",
)
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    *_SETTINGS,
)


def load_tokenizer(source: PathLike) -> Tokenizer:
    """transformers' tokenizer, with its chat template, from any source that `load` takes."""
    return read_tokenizer(locate(source))


def read_tokenizer(location: Source) -> Tokenizer:
    if not location.gguf and not location.file("tokenizer.json"):
        location = peft.base_of(location)
    if location.gguf:
        metadata, _ = gguf.read(location.gguf_file())
        return tokenizer_class()(**tokenizer_arguments(metadata))
    if not (vocabulary := location.file("tokenizer.json")):
        raise CheckpointError(
            f"{location.name} has no tokenizer.json. Copy the tokenizer's files there from the "
            "base model, or write them with tokenizer.save_pretrained."
        )
    check_not_lfs_pointer(vocabulary)
    # transformers gets a clean copy: it refuses a byte-order mark, and needs no model config.
    with tempfile.TemporaryDirectory() as name:
        clean = Path(name)
        for path in (vocabulary, location.file("chat_template.jinja")):
            if path:
                (clean / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        for path in filter(None, map(location.file, _SETTINGS)):
            write_json(clean / path.name, read_json(path))
        try:
            tokenizer = tokenizer_class().from_pretrained(clean)
        except Exception as error:  # the Rust library raises plain Exceptions
            raise CheckpointError(
                f"Cannot read the tokenizer of {location.name} ({error}). Fetch it again."
            ) from error
    tokenizer.name_or_path = location.name
    # Only special tokens can be kept out of users' text, and some files do not flag the markers.
    added = tokenizer.added_tokens_decoder.values()
    unflagged = [token.content for token in added if token.content in MARKERS and not token.special]
    tokenizer.backend_tokenizer.add_special_tokens(unflagged)
    if not tokenizer.chat_template and (path := location.file("chat_template.json")):
        tokenizer.chat_template = read_json(path).get("chat_template")
    return tokenizer


def tokenizer_class() -> Any:
    """The class for any tokenizer.json. `AutoTokenizer` would import torch wherever it can."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logging.getLogger("transformers").addFilter(is_wanted)
    try:
        from transformers import PreTrainedTokenizerFast
    finally:
        logging.getLogger("transformers").removeFilter(is_wanted)
    return PreTrainedTokenizerFast


def copy_files(source: Source, names: tuple[str, ...], folder: Path) -> None:
    for path in filter(None, map(source.file, names)):
        check_not_lfs_pointer(path)
        shutil.copyfile(path, folder / path.name)
