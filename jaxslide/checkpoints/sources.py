"""Where a checkpoint's files come from: a folder, a bucket or the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxslide.checkpoints.hub import Snapshot
from jaxslide.core.errors import CheckpointError
from jaxslide.storage.folders import finish_writing
from jaxslide.storage.paths import PathLike, StoredPath, full_path, stored_path

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<gguf>[^@]+\.gguf))?(?:@(?P<revision>\S+))?"
)
DEMO = Path(__file__).parents[1] / "demo"


@dataclass
class Source:
    """A folder, here or in a bucket, or the GGUF file `gguf` in one."""

    name: str
    gguf: str | None = None

    def file(self, name: str) -> StoredPath | None:
        """The path of a file of the checkpoint, or None if it has no such file."""
        path = stored_path(self.name) / name
        return path if path.is_file() else None

    def nested_files(self, name: str) -> list[StoredPath]:
        """The files of that name that lie one folder down."""
        return list(stored_path(self.name).glob(f"*/{name}"))

    def folder(self, name: str) -> StoredPath:
        return stored_path(self.name) / name

    def fetch(self, patterns: Sequence[str]) -> None:
        """Say that these files will be asked for, so that they can be downloaded together."""

    def gguf_file(self) -> StoredPath:
        if not (path := self.file(str(self.gguf))):
            raise CheckpointError(f"{self.name} has no file {self.gguf}. Check the spelling.")
        return path


@dataclass
class HubSource(Source):
    """A repository on the Hub. Its large files are downloaded when they are asked for."""

    revision: str | None = None

    @cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.name, self.revision)

    def file(self, name: str) -> Path | None:
        return self._snapshot.file(name)

    def nested_files(self, name: str) -> list[StoredPath]:
        return []

    def folder(self, name: str) -> Path:
        self.fetch([f"{name}/*"])
        return self._snapshot.root / name

    def fetch(self, patterns: Sequence[str]) -> None:
        self._snapshot.fetch(patterns)


def locate(source: PathLike) -> Source:
    """An existing path is local; any other `owner/name[/file.gguf][@revision]` is on the Hub."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise CheckpointError(f"Expected a hub id or a path, not {source!r}.")
    path = stored_path(source)
    if source == "demo" and not any(Path(source).glob("*config.json")):
        return Source(str(DEMO))
    if path.is_dir():
        finish_writing(full_path(path))
        return Source(str(full_path(path)))
    if path.is_file():
        with path.open("rb") as file:  # Ollama's files have no suffix
            if file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf":
                return Source(str(full_path(path.parent)), path.name)
        raise CheckpointError(f"{path} is a file, and not GGUF. Give the folder with config.json.")
    match = isinstance(source, str) and _HUB_ID.fullmatch(source)
    if match and not match["repo"].endswith(".gguf"):
        return HubSource(match["repo"], match["gguf"], match["revision"])
    raise CheckpointError(
        f"{source} does not exist. Give a folder, or a hub id such as google/gemma-3-1b-it."
    )
