"""Hugging Face's generation_config.json: the stop tokens, the sampler, and suppressed tokens."""

import re
import warnings

from jaxslide.checkpoints.checkpoint import Checkpoint
from jaxslide.checkpoints.formats.hf_config import GEMMA_4_VOCAB_SIZE, Json, parse_config, section
from jaxslide.core.config import GEMMA_4, Config
from jaxslide.core.errors import CheckpointError
from jaxslide.model.sampler import OPTIONS, Sampler

GENERATION = "generation_config.json"

_DEFAULT_TOP_K = 50
_END_OF_TURN = 106
_START_OF_RESULT = 50
# Keys that are honoured or change no token. Any other is reported, even one yet to be invented.
_NO_NEED_TO_REPORT = re.compile(
    r"do_sample|logit_bias|(bos|eos|pad|decoder_start)_token_id|transformers_version|_.*|output_.*"
    r"|return_.*|.*cache.*|.*compile.*|.*assistant.*|.*lookup.*|.*lookbehind|prefill_chunk_size"
    r"|low_memory|.*\.(penalty_last_n|mirostat_(tau|eta)|xtc_threshold)"
)
_OFF_AT_ONE = re.compile(r"num_.*|.*_penalty|typical_p|guidance_scale|.*\.penalty_repeat")


def parse_stop_tokens(top: Json, generation: Json) -> tuple[int, ...]:
    for place in (generation, top, section(top, "text_config")):
        if place.get("eos_token_id") is not None:
            ids = _token_ids(place, "eos_token_id")
            return ids if place is generation else _with_omitted_stop(ids, top)
    return (1,)


def _with_omitted_stop(ids: tuple[int, ...], top: Json) -> tuple[int, ...]:
    """The config.json of Gemma 4's chat models omits the stop that follows a tool call."""
    if _END_OF_TURN not in ids or _START_OF_RESULT in ids:
        return ids
    config = parse_config(top)
    has_googles_ids = config.model_type == GEMMA_4 and config.vocab_size >= GEMMA_4_VOCAB_SIZE
    return (*ids, _START_OF_RESULT) if has_googles_ids else ids


def parse_suppress_tokens(generation: Json, config: Config) -> tuple[int, ...]:
    """The ids that a reply never has. For Gemma 3 the setting is only reported."""
    if config.model_type != GEMMA_4 or not generation.get("suppress_tokens"):
        return ()
    return _token_ids(generation, "suppress_tokens")


def _token_ids(settings: Json, key: str) -> tuple[int, ...]:
    ids = settings[key] if isinstance(settings[key], list) else [settings[key]]
    if not all(type(each) is int and 0 <= each < 2**30 for each in ids):
        raise CheckpointError(f"{key} must be token ids, not {ids}.")
    return tuple(ids)


def parse_sampler(generation: Json) -> Sampler:
    """The file has `Sampler`'s names, and switches an option off with 0 or null."""
    samples = bool(generation.get("do_sample"))
    generation = {"top_k": _DEFAULT_TOP_K} | generation
    options: Json = {
        name: generation.get(name) or None
        for name, option in OPTIONS.items()
        if samples or option.affects_greedy
    }
    temperature = generation.get("temperature") if samples else 0.0
    options["temperature"] = 1.0 if temperature is None else temperature
    return Sampler(**options, logit_bias=generation.get("logit_bias") or None)


def warn_of_unused(generation: Json, config: Config, where: str) -> None:
    """Name the settings that would make another library's replies differ from jaxslide's."""

    def is_off(key: str, value: object) -> bool:
        if key == "max_length" and isinstance(value, int):  # 20 is the default, written out
            return value == 20 or value >= config.max_position_embeddings
        if key.endswith("_id"):  # which may be 0
            return value is None
        return not value or (value == 1 and _OFF_AT_ONE.match(key) is not None)

    applied = (
        [*OPTIONS, "suppress_tokens"] if parse_suppress_tokens(generation, config) else OPTIONS
    )
    unused = [
        f"{key}={value!r:.40}"
        for key, value in generation.items()
        if key not in applied and not _NO_NEED_TO_REPORT.fullmatch(key) and not is_off(key, value)
    ]
    if unused:
        warnings.warn(
            f"{where} has generation settings that jaxslide does not apply: {', '.join(unused)}. "
            "Replies follow its sampler and stop tokens, and the options that you pass.",
            stacklevel=3,
        )


def generation_json(checkpoint: Checkpoint, stop_tokens: tuple[int, ...]) -> Json:
    """The source's settings, with the checkpoint's own and these stop tokens."""
    source = checkpoint.source_settings.generation
    # With that flag, transformers 4 may replace the file's settings by those of config.json.
    settings = {key: value for key, value in source.items() if key != "_from_model_config"}
    if parse_sampler(source) != checkpoint.sampler:
        replaced = ("do_sample", "logit_bias", *OPTIONS)
        kept = {key: value for key, value in settings.items() if key not in replaced}
        settings = kept | _sampler_json(checkpoint.sampler)
    if parse_suppress_tokens(source, checkpoint.config) != checkpoint.suppress_tokens:
        settings["suppress_tokens"] = list(checkpoint.suppress_tokens) or None
    return settings | {"eos_token_id": list(stop_tokens)}


def _sampler_json(sampler: Sampler) -> Json:
    settings = {name: getattr(sampler, name) for name in OPTIONS if OPTIONS[name].affects_greedy}
    if sampler.temperature > 0:
        settings |= {"do_sample": True, **vars(sampler), "top_k": sampler.top_k or 0}
    biases = {str(token): bias for token, bias in (sampler.logit_bias or {}).items()}
    settings["logit_bias"] = biases or None
    return {name: value for name, value in settings.items() if value is not None}
