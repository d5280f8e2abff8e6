"""`jaxslide batch`."""

import argparse
import json
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxslide.checkpoints.fingerprints import identity_of, identity_of_tower
from jaxslide.cli.setup import check_raw, make_engine, plain_options, prepare_decoding
from jaxslide.core.config import GEMMA_4
from jaxslide.core.terminal import notice
from jaxslide.engine.batch import (
    Record,
    RequestMaker,
    check_record,
    from_cells,
    open_output,
    passed_through,
)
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

    with open_output(target, records, args.overwrite) as output:
        flags = dict(vars(args))
        args.vision |= any(record.get("images") or record.get("image") for record in records)
        model, tokenizer, options = prepare_decoding(args, args.batch_size)
        engine = make_engine(args, model, tokenizer, options["draft"])
        (defaults,) = split_keywords(read_keywords(options), 1)
        output.begin(_identity(args, engine, defaults), flags)
        if not (args.raw or tokenizer.chat_template):
            notice("This model has no chat template, so it continues each prompt, as with --raw.")
        is_raw = args.raw or not tokenizer.chat_template

        replies = output.write(RequestMaker(engine, defaults, args.system, is_raw, args.image))
        with tqdm(total=len(records), initial=output.num_done, unit="record", smoothing=0) as bar:
            for _ in replies:
                bar.set_postfix(tokens=engine.stats.generated_tokens, refresh=False)
                bar.update()
    if output.num_failed:
        raise ValueError(
            f"{output.num_failed} of {len(records)} records failed. In {target}, the `reply` of "
            "each has the `error`. The others are answered."
        )
    notice(f"{target} has the replies to all {len(records)} records.")


def _read(source: Path) -> list[Record]:
    records = [
        check_record(f"{source}, {place}", from_cells(each) if isinstance(each, Row) else each)
        for place, each in read_records(source, PROMPTS)
    ]
    if not any(record.keys() & {"prompt", "messages"} for record in records):
        raise ValueError(f"{source} has no record with a `prompt` or `messages`.")
    copied = dict.fromkeys(name for record in records for name in passed_through(record))
    if copied:
        notice(f"These fields are only copied to the output: {list_names(list(copied))}.")
    return records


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
