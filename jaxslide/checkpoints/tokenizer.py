"""Loading a tokenizer. transformers is imported only when one is loaded."""

import codecs
import logging
import tempfile
from pathlib import Path
from typing import Any

from jaxslide.checkpoints.formats import gguf, peft
from jaxslide.checkpoints.formats.gguf_tokenizer import tokenizer_arguments
from jaxslide.checkpoints.sources import HubSource, Source, locate, refuse_deepmind
from jaxslide.core.chat_format import GEMMA_4, chat_format_of
from jaxslide.core.errors import CheckpointError
from jaxslide.storage.paths import (
    PathLike,
    check_not_lfs_pointer,
    read_json,
    stored_path,
    write_json,
)

Tokenizer = Any
"""A fast tokenizer from transformers."""

SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = {"gemma3": Path(__file__).with_name("gemma3.jinja")}


def load_tokenizer(source: PathLike, *, chat_template: PathLike | None = None) -> Tokenizer:
    """transformers' tokenizer, with its chat template, from any source that `load` takes.

    Args:
        source: A model, or a folder that has only a tokenizer.
        chat_template: To use in place of the source's own: "gemma3", or a Jinja file.
    """
    template = None if chat_template is None else _read_template(chat_template)
    tokenizer = read_tokenizer(locate(source))
    if str(chat_template) in _TEMPLATES and GEMMA_4.end_of_turn in tokenizer.get_added_vocab():
        raise CheckpointError(
            "The template gemma3 is not in this tokenizer's format, which is Gemma 4's. Give the "
            "chat_template.jinja of an instruction-tuned Gemma 4, or use that model's tokenizer."
        )
    if template is not None:
        tokenizer.chat_template = template
    return tokenizer


def _read_template(name: PathLike) -> str:
    path = _TEMPLATES.get(str(name)) or stored_path(name)
    try:
        template = path.read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(
            f"Cannot read the chat template ({error}). Give gemma3, or a Jinja file in UTF-8."
        ) from None
    if "messages" not in template:
        raise CheckpointError(
            f"{path} is no chat template, since it does not use `messages`. Give gemma3, or a "
            "Jinja file such as a model's chat_template.jinja."
        )
    return template


def read_tokenizer(location: Source) -> Tokenizer:
    if not location.gguf and not location.file("tokenizer.json"):
        location = peft.base_of(location)
    if location.gguf:
        metadata, _ = gguf.read(location.gguf_file())
        return tokenizer_class()(**tokenizer_arguments(metadata))
    if not (vocabulary := location.file("tokenizer.json")):
        refuse_deepmind(location)
        raise CheckpointError(
            f"{location.name} has no tokenizer.json. Copy the tokenizer's files there from the "
            "base model, or name that model with --tokenizer."
        )
    check_not_lfs_pointer(vocabulary)
    # transformers gets a clean copy: it refuses a byte-order mark, and needs no model config.
    with tempfile.TemporaryDirectory() as name:
        clean = Path(name)
        for path in (vocabulary, location.file("chat_template.jinja")):
            if path:
                (clean / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        for path in filter(None, map(location.file, SETTINGS)):
            write_json(clean / path.name, read_json(path))
        try:
            tokenizer = tokenizer_class().from_pretrained(clean)
        except Exception as error:  # the Rust library raises plain Exceptions
            raise CheckpointError(
                f"Cannot read the tokenizer of {location.name} ({error}). Fetch it again."
            ) from error
    revision = location.revision if isinstance(location, HubSource) else None
    tokenizer.name_or_path = f"{location.name}@{revision}" if revision else location.name
    _flag_markers_as_special(tokenizer)
    if not tokenizer.chat_template and (path := location.file("chat_template.json")):
        tokenizer.chat_template = read_json(path).get("chat_template")
    return tokenizer


def _flag_markers_as_special(tokenizer: Tokenizer) -> None:
    """Only special tokens can be kept out of users' text, and some files do not flag markers."""
    added = tokenizer.added_tokens_decoder.values()
    markers = chat_format_of({token.content for token in added}).turn_and_image_markers
    unflagged = [token.content for token in added if token.content in markers and not token.special]
    tokenizer.backend_tokenizer.add_special_tokens(unflagged)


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
