"""`claim`: a destination that is checked and held before any work is done for it."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxslide.core.errors import CheckpointError
from jaxslide.storage import journal
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.locks import BusyError, locked
from jaxslide.storage.paths import (
    PathLike,
    StoredPath,
    full_path,
    holds_files,
    is_link,
    local_folder,
    make_folder,
    move_file,
    remove_if_empty,
    remove_tree,
)

Check = Callable[[StoredPath], None]
_PROBE = f"{journal.WORK}/probe"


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
        return self.folder / journal.STAGED

    def add(self, write: Callable[[Path], Any]) -> None:
        """Stage the files that `write` puts in a local folder."""

        def stage() -> None:
            with local_folder(self.staged) as folder:
                write(folder)

        self.on_first_host(stage)

    def commit(self, owned: Sequence[str], last: str) -> None:
        """Put the staged files in place; see `journal.record`."""
        self.check_held()
        self.on_first_host(lambda: journal.record(self.folder, owned, last))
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
    if journal.is_pending(folder):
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
    work, is_new = folder / journal.WORK, not folder.exists()
    if is_link(work):
        raise CheckpointError(f"{work} is a link, which jaxslide did not make. Remove it.")
    make_folder(work)
    with locked(folder / journal.LOCK) as check_lock:
        try:
            if journal.is_pending(folder):
                _replay(folder)
            remove_tree(folder / journal.STAGED)
            yield check_lock
        finally:
            with contextlib.suppress(OSError):
                check_lock()
                if not journal.is_pending(folder):
                    remove_tree(folder / journal.STAGED)  # first, since the lock goes next
                    remove_tree(work)
                if is_new:
                    remove_if_empty(folder)


def _replay(folder: StoredPath) -> None:
    try:
        journal.replay(folder)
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
    make_folder(folder / journal.STAGED)
    return token
