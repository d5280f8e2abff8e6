"""Where a checkpoint's files come from: a folder or the Hugging Face Hub."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxslide.core.errors import CheckpointError
from jaxslide.storage.files import PathLike, expand_path

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<gguf>[^@]+\.gguf))?(?:@(?P<revision>\S+))?"
)
DEMO = Path(__file__).parents[1] / "demo"
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@dataclass
class Source:
    """A local folder, or the GGUF file `gguf` in one."""

    name: str
    gguf: str | None = None

    def file(self, name: str) -> Path | None:
        """The path of a file of the checkpoint, or None if it has no such file."""
        path = Path(self.name) / name
        return path if path.is_file() else None

    def folder(self, name: str) -> Path:
        return Path(self.name) / name

    def gguf_file(self) -> Path:
        if not (path := self.file(str(self.gguf))):
            raise CheckpointError(f"{self.name} has no file {self.gguf}. Check the spelling.")
        return path


@dataclass
class HubSource(Source):
    """A repository on the Hub. Files are downloaded one by one, when they are asked for."""

    revision: str | None = None

    def file(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        with self._explained():
            try:
                path = Path(hf_hub_download(self.name, name, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                # Offline, what the cache lacks of a cached repository counts as absent.
                if self._is_cached() and not isinstance(error.__cause__, errors.HfHubHTTPError):
                    return None
                raise
        # The cache names a snapshot by its commit. Staying on it means no mixture of revisions.
        self.revision = path.parents[name.count("/")].name
        return path

    def folder(self, name: str) -> Path:
        from huggingface_hub import snapshot_download

        with self._explained():
            root = snapshot_download(self.name, revision=self.revision, allow_patterns=f"{name}/*")
        return Path(root) / name

    def _is_cached(self) -> bool:
        from huggingface_hub import try_to_load_from_cache

        names = ("config.json", "adapter_config.json", "tokenizer.json")
        found = (try_to_load_from_cache(self.name, name, revision=self.revision) for name in names)
        return any(isinstance(path, str) for path in found)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        accept = f"accept its licence at https://huggingface.co/{self.name}, then {_LOG_IN}"
        try:
            yield
        except errors.GatedRepoError as error:
            raise CheckpointError(f"{self.name} is gated: {accept}.") from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.name} has no revision {self.revision!r}.") from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a repository on the Hugging Face Hub. "
                f"Check the spelling; if it is private, {_LOG_IN}."
            ) from error
        except (OSError, errors.HFValidationError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise CheckpointError(
                f"{self.name} is not a folder, is not in the Hub cache, and cannot be downloaded "
                f"({cause}). Check the connection and HF_HUB_OFFLINE; if it is gated, {accept}."
            ) from error


def locate(source: PathLike) -> Source:
    """An existing path is local; any other `owner/name[/file.gguf][@revision]` is on the Hub."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise CheckpointError(f"Expected a hub id or a path, not {source!r}.")
    path = expand_path(source)
    if source == "demo" and not any(path.glob("*config.json")):
        return Source(str(DEMO))
    if path.is_dir():
        return Source(str(path.resolve()))
    if path.is_file():
        with path.open("rb") as file:  # Ollama's files have no suffix
            if file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf":
                return Source(str(path.parent.resolve()), path.name)
        raise CheckpointError(f"{path} is a file, and not GGUF. Give the folder with config.json.")
    match = isinstance(source, str) and _HUB_ID.fullmatch(source)
    if match and not match["repo"].endswith(".gguf"):
        return HubSource(match["repo"], match["gguf"], match["revision"])
    raise CheckpointError(
        f"{source} does not exist. Give a folder, or a hub id such as google/gemma-3-1b-it."
    )
