"""`jaxslide chat`."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from jaxslide.cli.report import Report, summary
from jaxslide.cli.setup import prepare_decoding
from jaxslide.cli.terminal import notice, show
from jaxslide.model.vision.encoder import require_vision
from jaxslide.text.chat import Chat
from jaxslide.text.images import Picture, read_image

_HELP = (
    "/undo [N], /regenerate, /image FILE, /save DIR, /quit. Ctrl-C stops a reply. "
    "A line that ends in \\ continues; // starts a message with /."
)


def run(args: argparse.Namespace) -> None:
    if args.resume and args.system:
        raise ValueError("A resumed conversation keeps its own system prompt. Leave out --system.")
    model, tokenizer, options = prepare_decoding(args)
    if args.resume:
        chat = Chat.load(model, tokenizer, args.resume, **options)
        notice(f"Resumed after {len(chat.messages) // 2} turns.")
    else:
        chat = Chat(model, tokenizer, system=args.system, **options)
    notice(_HELP)

    failed = False
    for line in _entries():
        if line.strip() in ("/quit", "/exit"):
            break
        try:
            _handle_entry(chat, line, args.image, has_draft=args.draft is not None)
        except KeyboardInterrupt:
            show("\n")
            notice("Stopped.")
        except ValueError as error:
            notice(f"jaxslide: {error}")
            failed = True
    if failed and not sys.stdin.isatty():
        raise SystemExit(1)


def _handle_entry(chat: Chat, line: str, images: list[Picture], has_draft: bool) -> None:
    """Carry out a command, or send a message with the `images` that are waiting for one."""
    command, _, argument = line.strip().partition(" ")
    argument = argument.strip()
    report = Report()
    if not line.startswith("/") or line.startswith("//"):
        pieces = chat.stream(line.removeprefix("/"), images=images)
        images.clear()
        _show_reply(chat, pieces, report, has_draft)
    elif command == "/image" and argument:
        require_vision(chat.model.vision)
        images.append(read_image(argument.strip("'\"")))
        notice("The image goes with your next message.")
    elif command == "/regenerate":
        _show_reply(chat, chat.stream_again(), report, has_draft)
    elif command == "/undo" and (argument or "1").isdecimal():
        chat.undo(int(argument or 1))
        notice(f"Turns left: {len(chat.messages) // 2}.")
    elif command == "/save" and argument:
        chat.save(argument, overwrite=True)
        notice(f"Saved. Continue with --resume {argument}")
    else:
        notice(f"Commands: {_HELP}")


def _show_reply(chat: Chat, pieces: Iterator[str], report: Report, has_draft: bool) -> None:
    for piece in report.timed(pieces):
        show(piece)
    show("\n")
    assert chat.reply is not None
    notice(summary(report.figures(chat.reply, chat.cache.nbytes, has_draft)))


def _entries() -> Iterator[str]:
    """What the user enters, until the input ends."""
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  gives `input` editing and history
    entry = ""
    while True:
        prompt = "... " if entry else ">>> "
        try:
            entry += input(prompt if interactive else "")
        except EOFError:
            if entry.strip():
                yield entry
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            entry = ""
            notice("\nUse /quit or Ctrl-D to leave.")
        entry = entry.removeprefix("\ufeff").removesuffix("\r")
        if entry.endswith("\\"):
            entry = entry[:-1] + "\n"
        else:
            if entry.strip():
                yield entry
            entry = ""
