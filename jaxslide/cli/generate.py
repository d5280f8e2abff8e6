"""`jaxslide generate`."""

import argparse
import json
import sys

from jaxslide.cli.report import Report
from jaxslide.cli.setup import prepare_decoding
from jaxslide.cli.terminal import notice, show
from jaxslide.text.completion import Replies
from jaxslide.text.files import decode_text
from jaxslide.text.messages import TextPrompt


def run(args: argparse.Namespace) -> None:
    text = _read_prompt(args.prompt)
    if args.raw and args.system:
        raise ValueError("--system needs the chat template, so it cannot go with --raw.")
    model, tokenizer, options = prepare_decoding(args)
    prompt: TextPrompt = text
    if not (args.raw or args.system or tokenizer.chat_template):
        notice("This model has no chat template, so it continues the text, as with --raw.")
    elif not args.raw:
        system = [{"role": "system", "content": args.system}] if args.system else []
        prompt = [*system, {"role": "user", "content": text}]

    report = Report()
    replies = Replies.to_prompts(model, tokenizer, [prompt], [args.image], options)
    reply = ""
    for (piece,) in report.timed(replies.pieces()):
        reply += piece
        if not args.json:
            show(piece)
    out = replies.run.result()
    if args.json:
        length = int(out.lengths[0])
        tokens = {name: getattr(out, name).tolist()[0][:length] for name in ("tokens", "logprobs")}
        show(json.dumps({"text": reply, **tokens, "seed": args.seed, **report.figures(out)}))
    show("\n")
    notice(report.summary(out))


def _read_prompt(argument: str | None) -> str:
    text = argument or ""
    if argument == "-" or (argument is None and not sys.stdin.isatty()):
        text = decode_text(sys.stdin.buffer.read(), "Standard input")
    if not text.strip():
        raise ValueError("The prompt is empty. Give it as an argument or on standard input.")
    return text
