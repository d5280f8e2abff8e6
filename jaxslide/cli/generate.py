"""`jaxslide generate`."""

import argparse
import json
import sys

from jaxslide.cli.report import Report, summary
from jaxslide.cli.setup import prepare_decoding
from jaxslide.cli.terminal import notice, show
from jaxslide.text.completion import start_replies
from jaxslide.text.files import decode_text
from jaxslide.text.messages import TextPrompt
from jaxslide.text.settings import TextSettings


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
    settings = TextSettings().with_options(options)
    replies = start_replies(model, tokenizer, [prompt], [args.image], settings)
    for (piece,) in report.timed(replies.pieces()):
        if not args.json:
            show(piece)
    (reply,), generation = replies.finish()
    figures = report.figures(reply, generation.cache.nbytes, has_draft=args.draft is not None)
    if args.json:
        content = {"text": reply.text, "tokens": reply.tokens, "logprobs": reply.logprobs}
        show(json.dumps({**content, "seed": args.seed, **figures}))
    show("\n")
    notice(summary(figures))


def _read_prompt(argument: str | None) -> str:
    text = argument or ""
    if argument == "-" or (argument is None and not sys.stdin.isatty()):
        text = decode_text(sys.stdin.buffer.read(), "Standard input")
    if not text.strip():
        raise ValueError("The prompt is empty. Give it as an argument or on standard input.")
    return text
