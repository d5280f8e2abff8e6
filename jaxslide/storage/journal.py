"""Replacing what a folder holds, whole or not at all, without renaming any folder.

A mount point cannot be renamed, and neither can a folder in a bucket. So the new files are staged
inside the folder, and then moved into place one by one. The journal is written between the two: a
write that is killed before it has changed nothing, and whoever comes next finishes one that is
killed after it.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from jaxslide.core.errors import CheckpointError
from jaxslide.storage.paths import (
    StoredPath,
    files_under,
    flush,
    full_path,
    move_file,
    read_json,
    remove_file,
    remove_if_empty,
    write_json,
)

WORK = ".jaxslide.partial"
STAGED, LOCK, JOURNAL = f"{WORK}/new", f"{WORK}/lock", f"{WORK}/journal.json"
VERSION = 1


def record(folder: StoredPath, owned: Sequence[str], last: str) -> None:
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


def is_pending(folder: StoredPath) -> bool:
    return (folder / JOURNAL).is_file()


def replay(folder: StoredPath) -> None:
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
