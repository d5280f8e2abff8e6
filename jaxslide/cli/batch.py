"""`jaxslide batch`."""

import argparse
import dataclasses
from typing import Any

from tqdm.auto import tqdm

from jaxslide.checkpoints.identity import fingerprint
from jaxslide.cli.setup import make_engine, prepare_decoding
from jaxslide.core.terminal import notice
from jaxslide.model.sampler import OPTIONS
from jaxslide.storage.files import expand_path
from jaxslide.text.batch_files import Prompter, check_record, open_output
from jaxslide.text.settings import TextSettings
from jaxslide.training.files import read_records

# The flags that can change a reply, which a resumed run must repeat. The model and the schema are
# compared by their contents instead.
_FLAGS = [
    "raw",
    "system",
    "max_new_tokens",
    "min_new_tokens",
    "stop",
    "logit_bias",
    "seed",
    "tokenizer",
    "chat_template",
    "quantize_cache",
    "image",
    "pan_and_scan",
    *OPTIONS,
]


def run(args: argparse.Namespace) -> None:
    source, target = expand_path(args.input), expand_path(args.output)
    records = [check_record(f"{source}, {place}", each) for place, each in read_records(source)]
    if not any(record.keys() & {"prompt", "messages"} for record in records):
        raise ValueError(f"{source} has no record with a `prompt` or `messages`.")
    if target.exists() and target.samefile(source):
        raise ValueError("The output would replace the input. Name another file.")
    if args.raw and args.system:
        raise ValueError("--system needs the chat template, so it cannot go with --raw.")

    with open_output(target, records, args.overwrite) as output:
        settings: dict[str, Any] = {name: getattr(args, name) for name in _FLAGS}
        args.vision |= any(record.get("images") or record.get("image") for record in records)
        model, tokenizer, options = prepare_decoding(args, args.batch_size)
        engine = make_engine(args, model, tokenizer, options["draft"])
        defaults = dataclasses.replace(TextSettings().with_options(options), draft=None)
        settings["model"], settings["max_length"] = fingerprint(model), engine.max_length
        settings["json_schema"] = getattr(options["grammar"], "lark", None)
        if not (args.raw or tokenizer.chat_template):
            notice("This model has no chat template, so it continues each prompt, as with --raw.")
        is_raw = args.raw or not tokenizer.chat_template

        replies = output.write(
            Prompter(engine, defaults, args.system, is_raw, args.image), settings
        )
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
