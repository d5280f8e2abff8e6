"""`jaxslide batch`."""

import argparse
import json
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxslide.checkpoints.fingerprints import identity_of, identity_of_tower
from jaxslide.cli import values
from jaxslide.cli.setup import check_raw, make_engine, plain_options, prepare_decoding
from jaxslide.core.config import GEMMA_4
from jaxslide.core.terminal import notice
from jaxslide.engine import batch, openai_batch
from jaxslide.engine.batch_output import Record, open_output
from jaxslide.engine.engine import Engine
from jaxslide.engine.options import read_keywords, split_keywords
from jaxslide.model.sampler import OPTIONS
from jaxslide.storage.identity import Identity, digest
from jaxslide.storage.paths import expand_path
from jaxslide.text.files import PROMPTS, read_records
from jaxslide.text.tables import Row
from jaxslide.text.thoughts import can_think
from jaxslide.text.values import list_names
from jaxslide.text.vocabulary import vocabulary_of

# With the plain options, those that can change a reply and say in themselves how. The others name
# files, or have defaults that come from files.
_FLAGS = ("raw", "system", "seed", "quantize_cache")


def run(args: argparse.Namespace) -> None:
    source, target = expand_path(args.input), expand_path(args.output)
    records = _read(source)
    if target.exists() and target.samefile(source):
        raise ValueError("The output would replace the input. Name another file.")
    check_raw(args)
    are_calls = openai_batch.is_call(records[0])
    if are_calls:
        _check_flags_for_calls(args)
    has_failed = openai_batch.has_failed if are_calls else batch.has_failed

    with open_output(target, records, has_failed, args.overwrite) as output:
        flags = dict(vars(args))
        args.vision |= any(record.get("images") or record.get("image") for record in records)
        model, tokenizer, options = prepare_decoding(args, args.batch_size)
        engine = make_engine(args, model, tokenizer, options["draft"])
        (defaults,) = split_keywords(read_keywords(options), 1)
        identity = _identity(args, engine, defaults)
        if are_calls and isinstance(flags["max_new_tokens"], values.Default):
            del defaults["max_new_tokens"]  # a call then has the server's limit
            identity["max_new_tokens"] = None
        output.begin(identity, flags, [batch.digest_of_images(record) for record in records])

        lines = _answerer(args, engine, defaults, are_calls).lines(records, output.num_done)
        with tqdm(total=len(records), initial=output.num_done, unit="record", smoothing=0) as bar:
            for _ in output.write(lines):
                bar.set_postfix(tokens=engine.stats.generated_tokens, refresh=False)
                bar.update()
    if output.num_failed:
        raise ValueError(
            f"{output.num_failed} of {len(records)} records failed. In {target}, the "
            f"`{'response' if are_calls else 'reply'}` of each has the `error`. The others are "
            "answered."
        )
    notice(f"{target} has the replies to all {len(records)} records.")


def _read(source: Path) -> list[Record]:
    placed = [
        (f"{source}, {place}", batch.from_cells(each) if isinstance(each, Row) else each)
        for place, each in read_records(source, PROMPTS)
    ]
    if placed and openai_batch.is_call(placed[0][1]):
        return openai_batch.check_calls(placed)
    records = [batch.check_record(place, each) for place, each in placed]
    if not any(record.keys() & {"prompt", "messages"} for record in records):
        raise ValueError(f"{source} has no record with a `prompt` or `messages`.")
    copied = dict.fromkeys(name for record in records for name in batch.passed_through(record))
    if copied:
        notice(f"These fields are only copied to the output: {list_names(list(copied))}.")
    return records


def _check_flags_for_calls(args: argparse.Namespace) -> None:
    for name in ("raw", "system", "image"):
        if getattr(args, name):
            raise ValueError(
                f"--{name} cannot go with an OpenAI Batch file, in which each `body` has its whole "
                "prompt. Leave it out."
            )


def _answerer(
    args: argparse.Namespace, engine: Engine, defaults: dict[str, Any], are_calls: bool
) -> batch.Answerer | openai_batch.Answerer:
    if are_calls:
        return openai_batch.Answerer(engine, defaults, args.model or "demo")
    has_template = bool(engine.tokenizer.chat_template)
    if not (args.raw or has_template):
        notice("This model has no chat template, so it continues each prompt, as with --raw.")
    return batch.Answerer(engine, defaults, args.system, args.raw or not has_template, args.image)


def _identity(args: argparse.Namespace, engine: Engine, defaults: dict[str, Any]) -> Identity:
    """All that decides a reply, apart from its record."""
    model, tokenizer, sampler = engine.model, engine.tokenizer, defaults["sampler"]
    is_gemma_4 = model.config.model_type == GEMMA_4
    pictures = [f"{image.size} {digest(image.tobytes())}" for image in args.image]
    return {
        **identity_of(model, engine.batch_size, engine.max_length),
        **(identity_of_tower(model.vision) if model.vision else {}),
        **{name: getattr(args, name) for name in _FLAGS},
        **({"think": args.think} if can_think(vocabulary_of(tokenizer)) else {}),
        **plain_options(args),
        **{f"{name} in the sampler": getattr(sampler, name) for name in OPTIONS},
        "logit_bias in the sampler": sorted((sampler.logit_bias or {}).items()),
        "list of stop tokens": model.stop_tokens,
        **({"list of suppressed tokens": model.suppress_tokens} if is_gemma_4 else {}),
        "vocabulary": digest(tokenizer.backend_tokenizer.to_str()),
        "set of special tokens": sorted(map(str, tokenizer.special_tokens_map.items())),
        "chat template": digest(json.dumps(tokenizer.chat_template)),
        "picture for --image": pictures,
        "max_length": engine.max_length,
        "json_schema": getattr(defaults["grammar"], "lark", None),
    }
