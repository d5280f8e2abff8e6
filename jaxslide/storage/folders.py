"""`claim`: a destination that is checked and held before any work is done for it."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from jaxslide.core.errors import CheckpointError
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.locks import BusyError, locked
from jaxslide.storage.paths import (
    PathLike,
    StoredPath,
    files_under,
    flush,
    full_path,
    holds_files,
    is_link,
    local_folder,
    make_folder,
    move_file,
    read_json,
    remove_file,
    remove_if_empty,
    remove_tree,
    write_json,
)

WORK = ".jaxslide.partial"
STAGED, LOCK, JOURNAL = f"{WORK}/new", f"{WORK}/lock", f"{WORK}/journal.json"
VERSION = 1


Check = Callable[[StoredPath], None]
_PROBE = f"{WORK}/probe"


@dataclasses.dataclass(frozen=True)
class Destination:
    """A folder that nobody else is writing. Nothing in it changes before `commit`.

    Attributes:
        folder: Its full path.
        hosts: The hosts that write it. The first one does whatever has to be done only once.
        is_shared: Whether every one of them sees it.
        check_lock: Raises if another process has taken the folder over.
    """

    folder: StoredPath
    hosts: Hosts
    is_shared: bool
    check_lock: Callable[[], None]

    @property
    def staged(self) -> StoredPath:
        return self.folder / STAGED

    def add(self, write: Callable[[Path], Any]) -> None:
        """Stage the files that `write` puts in a local folder."""

        def stage() -> None:
            with local_folder(self.staged) as folder:
                write(folder)

        self.on_first_host(stage)

    def commit(self, owned: Sequence[str], last: str) -> None:
        """Put the staged files in place; see `_write_journal`."""
        self.check_held()
        self.on_first_host(lambda: _write_journal(self.folder, owned, last))
        self.hosts.on_first(lambda: _replay(self.folder))

    def check_held(self) -> None:
        self.on_first_host(self.check_lock)

    def on_first_host(self, action: Callable[[], None]) -> None:
        with explained(self.folder):
            self.hosts.on_first(action)


@contextlib.contextmanager
def claim(path: PathLike, check: Check, hosts: Hosts) -> Iterator[Destination]:
    """Hold the folder at `path`, if it passes `check`. What is not committed is then removed."""
    folder = full_path(path)
    with contextlib.ExitStack() as held:
        lock_checks = []

        def take() -> str:
            with explained(folder):
                if folder.is_file():
                    check(folder)
                lock_checks.append(held.enter_context(_holding(folder)))
                check(folder)
                return _probe(folder)

        def sees(token: str) -> bool:
            with contextlib.suppress(OSError):
                return (folder / _PROBE).read_text() == token
            return False

        token = hosts.on_first(take)
        is_shared = all(hosts.on_each(lambda: sees(token)))
        yield Destination(folder, hosts, is_shared, lambda: lock_checks[0]())
        hosts.on_first(held.close)  # so that no host goes on before the folder is free


def check_replaceable(
    folder: StoredPath, kind: str, overwrite: bool, is_kind: Callable[[StoredPath], bool]
) -> None:
    """Raise unless `folder` is new, or empty, or an earlier `kind` that may be overwritten."""
    if not folder.is_file() and not holds_files(folder, except_in=".partial"):
        return
    if not is_kind(folder):
        raise CheckpointError(
            f"{folder} exists and is not a {kind}, so it is never overwritten. Choose a new folder."
        )
    if not overwrite:
        raise CheckpointError(
            f"{folder} already holds a {kind}. Choose a new folder, or replace it with "
            "overwrite=True (--overwrite)."
        )


def finish_writing(folder: StoredPath) -> None:
    """Before reading `folder`: complete a write that was killed while it moved its files."""
    if _has_journal(folder):
        with explained(folder), _holding(folder):
            pass


@contextlib.contextmanager
def explained(folder: StoredPath) -> Iterator[None]:
    try:
        yield
    except BusyError:
        raise CheckpointError(
            f"Another process is writing {folder}. Wait for it to end, or use another folder."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Cannot write {folder}, so it is unchanged: {error}") from error


@contextlib.contextmanager
def _holding(folder: StoredPath) -> Iterator[Callable[[], None]]:
    """The lock, with whatever an earlier writer left either finished or cleared away."""
    work, is_new = folder / WORK, not folder.exists()
    if is_link(work):
        raise CheckpointError(f"{work} is a link, which jaxslide did not make. Remove it.")
    make_folder(work)
    with locked(folder / LOCK) as check_lock:
        try:
            if _has_journal(folder):
                _replay(folder)
            remove_tree(folder / STAGED)
            yield check_lock
        finally:
            with contextlib.suppress(OSError):
                check_lock()
                if not _has_journal(folder):
                    remove_tree(folder / STAGED)  # first, since the lock goes next
                    remove_tree(work)
                if is_new:
                    remove_if_empty(folder)


def _replay(folder: StoredPath) -> None:
    try:
        _follow_journal(folder)
    except OSError as error:
        raise CheckpointError(
            f"The new files of {folder} are whole, but not all in place: {error}. Put that right, "
            "and opening the folder will finish the job."
        ) from error


def _probe(folder: StoredPath) -> str:
    """Try what a commit needs, and leave a token by which other hosts know the same folder."""
    token, draft = secrets.token_hex(), folder / f"{_PROBE}.draft"
    draft.write_text(token)
    move_file(draft, folder / _PROBE)
    make_folder(folder / STAGED)
    return token


def _write_journal(folder: StoredPath, owned: Sequence[str], last: str) -> None:
    """Commit to the staged files.

    Args:
        folder: The destination.
        owned: Patterns for the entries of `folder` that go, even if nothing takes their place.
        last: The file without which the folder does not load. It goes first and comes last, so
            that other programs never load a mixture.
    """
    new = set(files_under(folder / STAGED))
    dropped = [
        name
        for name in files_under(folder)
        if name not in new and any(fnmatchcase(name.partition("/")[0], each) for each in owned)
    ]
    draft = folder / f"{JOURNAL}.draft"
    write_json(draft, {"version": VERSION, "drop": dropped, "last": last})
    for path in (*(folder / STAGED / name for name in new), draft):
        flush(path)
    move_file(draft, folder / JOURNAL)


def _has_journal(folder: StoredPath) -> bool:
    return (folder / JOURNAL).is_file()


def _follow_journal(folder: StoredPath) -> None:
    """Carry out the journal, however much of that has been done before. Needs the lock."""
    journal = read_json(folder / JOURNAL)
    dropped, last = journal.get("drop"), journal.get("last")
    if journal.get("version") != VERSION or not isinstance(dropped, list):
        raise CheckpointError(f"{folder / JOURNAL} is damaged, or is from a newer jaxslide.")
    new = sorted(files_under(folder / STAGED), key=lambda name: name == last)
    for name in [last, *dropped] if last in new else dropped:
        path = _inside(folder, name)
        remove_file(path)
        for parent in path.relative_to(folder).parents[:-1]:
            remove_if_empty(folder / parent)
    for name in new:
        move_file(_inside(folder, f"{STAGED}/{name}"), _inside(folder, name))
    remove_file(folder / JOURNAL)


def _inside(folder: StoredPath, name: object) -> StoredPath:
    """A folder may come from a stranger, so its journal gets to touch nothing outside it."""
    path = folder / str(name)
    if path.name == ".." or not full_path(path.parent).is_relative_to(full_path(folder)):
        raise CheckpointError(f"{path} leads out of {folder}, so it is left alone.")
    return path
