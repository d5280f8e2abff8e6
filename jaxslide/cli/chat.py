"""`jaxslide chat`."""

import argparse
import contextlib
import shlex
import sys
from collections.abc import Iterator

from jaxslide.cli.main import explain
from jaxslide.cli.report import Report, final_reply, printed, summary
from jaxslide.cli.setup import prepare_decoding
from jaxslide.core.terminal import notice, show
from jaxslide.engine import conversation
from jaxslide.engine.chat import Chat
from jaxslide.engine.request import Event
from jaxslide.model.vision import require_vision
from jaxslide.storage.folders import holds
from jaxslide.storage.paths import StoredPath, full_path, stored_path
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
        notice(f"Resumed after {_count_turns(chat)} turns.")
    else:
        chat = Chat(model, tokenizer, system=args.system, **options)
    notice(_HELP)

    own_folders = {full_path(args.resume)} if args.resume else set()
    failed = False
    for line in _entries():
        if line.strip() in ("/quit", "/exit"):
            break
        try:
            _handle_entry(chat, line, args.image, own_folders, has_draft=args.draft is not None)
        except KeyboardInterrupt:
            show("\n")
            notice("Stopped.")
        except Exception as error:
            notice(f"jaxslide: {explain(error, 'chat')}")
            failed = True
    if failed and not sys.stdin.isatty():
        raise SystemExit(1)


def _handle_entry(
    chat: Chat, line: str, images: list[Picture], own_folders: set[StoredPath], has_draft: bool
) -> None:
    """Carry out a command, or send a message with the `images` that are waiting for one."""
    command, _, argument = line.strip().partition(" ")
    argument = argument.strip()
    report = Report()
    if not line.startswith("/") or line.startswith("//"):
        events = chat.stream(line.removeprefix("/"), images=images, details=True)
        images.clear()
        _show_reply(chat, events, report, has_draft)
    elif command == "/image" and argument:
        require_vision(chat.model.vision)
        images.append(read_image(_unquoted(argument)))
        notice("The image goes with your next message.")
    elif command == "/regenerate":
        _show_reply(chat, chat.stream_again(details=True), report, has_draft)
    elif command == "/undo" and (argument or "1").isdecimal():
        chat.undo(int(argument or 1))
        notice(f"Turns left: {_count_turns(chat)}.")
    elif command == "/save" and argument:
        _save(chat, _unquoted(argument), own_folders)
    else:
        notice(f"Commands: {_HELP}")


def _save(chat: Chat, name: str, own_folders: set[StoredPath]) -> None:
    """Only a folder that this chat has saved to, or was resumed from, is replaced."""
    folder = full_path(name)
    if folder not in own_folders and holds(folder, conversation.KIND):
        raise ValueError(f"{name} already holds another conversation. Choose a new folder.")
    chat.save(folder, overwrite=folder in own_folders)
    own_folders.add(folder)
    notice(f"Saved. Continue with --resume {shlex.quote(str(stored_path(name)))}")


def _unquoted(path: str) -> str:
    """Terminals quote a path that is dragged in, and people do from habit."""
    is_quoted = len(path) > 2 and path[0] == path[-1] and path[0] in "'\""
    return path[1:-1] if is_quoted else path


def _count_turns(chat: Chat) -> int:
    return sum(message["role"] == "user" for message in chat.messages)


def _show_reply(chat: Chat, events: Iterator[Event], report: Report, has_draft: bool) -> None:
    reply = final_reply(printed(report.timed(events)))
    show("\n")
    notice(summary(report.figures(reply, chat.cache.nbytes, has_draft)))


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
