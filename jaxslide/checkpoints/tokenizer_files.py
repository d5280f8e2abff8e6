"""The tokenizer's and the processor's files, which lie beside the weights.

They are written so that transformers 4 and 5, llama.cpp and Ollama all read them.
"""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxslide.checkpoints.formats import hf_config
from jaxslide.checkpoints.sources import Source, locate
from jaxslide.checkpoints.tokenizer import SETTINGS, Tokenizer
from jaxslide.core.chat_format import chat_format_of
from jaxslide.core.errors import CheckpointError
from jaxslide.storage.paths import check_not_lfs_pointer, read_json, write_json

SENTENCEPIECE = "tokenizer.model"  # llama.cpp's and Ollama's converters read the vocabulary here
PROCESSOR_FILES = (hf_config.PREPROCESSOR, hf_config.PROCESSOR)
TOKENIZER_FILES = (
    "tokenizer.json",
    SENTENCEPIECE,
    "chat_template.jinja",
    "chat_template.json",
    *SETTINGS,
)
FILES = (*TOKENIZER_FILES, *PROCESSOR_FILES)
_CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS = SETTINGS
_FROM_THE_VOCABULARY = ("added_tokens_decoder", "add_bos_token", "add_eos_token")
_ABOUT_LOADING = ("backend", "is_local", "local_files_only")


def copy_files(source: Source, names: Sequence[str], folder: Path) -> None:
    """Copy those of the named files that `source` has."""
    for name in names:
        try:
            path = source.file(name)
            if path:
                check_not_lfs_pointer(path)
                (folder / name).write_bytes(path.read_bytes())
        except CheckpointError as error:
            if name != SENTENCEPIECE:
                raise
            warnings.warn(
                f"{name} is left out, which only GGUF converters need. {error}", stacklevel=2
            )


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Write the files that `tokenizer` was loaded from, with whatever has changed in it since."""
    try:
        source = locate(tokenizer.name_or_path) if tokenizer.name_or_path else None
        if source and not source.gguf:
            copy_files(source, (SENTENCEPIECE, _CONFIG, _SPECIAL_TOKENS), folder)
        original = _read(folder / _CONFIG)
        special = _read(folder / _SPECIAL_TOKENS)
    except CheckpointError as error:
        warnings.warn(
            f"The tokenizer is saved without its source's {SENTENCEPIECE}, which only GGUF "
            f"converters need. {error}",
            stacklevel=2,
        )
        original = {}
        special = {}

    template = tokenizer.chat_template
    # `load_tokenizer` finds several named templates only in the config.
    try:
        tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(template, dict))
    except Exception as error:  # the Rust library raises a plain Exception at a full disk
        raise OSError(str(error)) from error
    saved = _read(folder / _CONFIG)
    outdated = ("chat_template", "additional_special_tokens", *_FROM_THE_VOCABULARY)
    settings = {key: value for key, value in original.items() if key not in outdated} | saved
    settings["tokenizer_class"] = original.get("tokenizer_class", saved["tokenizer_class"])
    if isinstance(template, str):  # Ollama does not read chat_template.jinja
        settings["chat_template"] = template
    write_json(folder / _CONFIG, settings)

    if special:
        changed = {
            name: saved[name]
            for name, token in special.items()
            if name.endswith("_token") and saved.get(name) and saved[name] != _content(token)
        }
        write_json(folder / _SPECIAL_TOKENS, special | changed)


def make_portable(folder: Path) -> None:
    """Add what transformers 5 leaves out of a tokenizer's config, and undo what only it reads."""
    if not (folder / "tokenizer.json").is_file():
        return
    original = _read(folder / _CONFIG)
    # auto_map names code that is not copied.
    settings = {k: v for k, v in original.items() if k not in ("auto_map", *_ABOUT_LOADING)}
    if settings.get("tokenizer_class") == "TokenizersBackend":
        # That class would also give `token_type_ids`, which `generate` refuses.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    if not settings.keys() >= set(_FROM_THE_VOCABULARY):
        vocabulary = read_json(folder / "tokenizer.json")
        settings = _settings_from(vocabulary) | settings
        if (folder / SENTENCEPIECE).is_file():
            _write_added_tokens(vocabulary, folder)
    if settings != original:
        write_json(folder / _CONFIG, settings)


def _settings_from(vocabulary: dict[str, Any]) -> dict[str, Any]:
    """The settings of tokenizer_config.json that a tokenizer.json has under other names."""
    processor = vocabulary.get("post_processor") or {}
    steps = processor.get("processors", [processor])
    template = [item for step in steps for item in step.get("single", [])]
    return {
        "add_bos_token": bool(template) and "SpecialToken" in template[0],
        "add_eos_token": bool(template) and "SpecialToken" in template[-1],
        "added_tokens_decoder": {
            str(token["id"]): {key: value for key, value in token.items() if key != "id"}
            for token in vocabulary.get("added_tokens", [])
        },
    }


def _write_added_tokens(vocabulary: dict[str, Any], folder: Path) -> None:
    """Write the tokens that tokenizer.model lacks, where Ollama looks for them."""
    added = vocabulary.get("added_tokens", [])
    size = len(vocabulary["model"]["vocab"])
    if beyond := {token["content"]: token["id"] for token in added if token["id"] >= size}:
        write_json(folder / _ADDED_TOKENS, beyond)


def end_of_text(tokenizer: Tokenizer) -> list[int]:
    """The token that training ends a plain text with, if there is one."""
    added = tokenizer.get_added_vocab()
    token = added.get(chat_format_of(added).eos, tokenizer.eos_token_id)
    return [] if token is None else [token]


def end_of_turn(tokenizer: Tokenizer) -> list[int]:
    """The token with which the chat template ends a reply, if there is one."""
    reply = "739104826"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}]
    try:
        after = tokenizer.apply_chat_template(messages, tokenize=False).partition(reply)[2]
    except Exception:  # there is no template, or it takes other messages
        return []
    marker = re.match(r"\s*(<[^<>]+>|\[[^\[\]]+])", after)
    added = tokenizer.get_added_vocab()
    return [added[marker[1]]] if marker and marker[1] in added else []


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
