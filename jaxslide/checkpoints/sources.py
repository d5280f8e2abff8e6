"""Where a checkpoint's files come from: a folder, a bucket or the Hugging Face Hub."""

import contextlib
import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxslide.core.errors import CheckpointError
from jaxslide.storage.folders import finish_writing
from jaxslide.storage.paths import PathLike, StoredPath, full_path, read_json, stored_path

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<gguf>[^@]+\.gguf))?(?:@(?P<revision>\S+))?"
)
DEMO = Path(__file__).parents[1] / "demo"
_ORBAX_LISTING = "_METADATA"  # where Orbax lists the names of the arrays
_DEEPMIND_EMBEDDING = "input_embedding"  # in all layouts of DeepMind's library, flat or nested

# A model loads without these, but behaves differently.
_OPTIONAL = (
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
# Small, so they are all fetched at once, and are there when the Hub is not.
_SETTINGS = (
    *_OPTIONAL,
    "config.json",
    "adapter_config.json",
    "jaxslide.json",
    "model.safetensors.index.json",
    "processor_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    ".gitattributes",  # the client complains if nothing matches
)
_BUSY = (429, 500, 502, 503, 504)
_WAITS = (0, 1, 2, 4, 8, 16)  # seconds before each attempt
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@dataclass
class Source:
    """A folder, here or in a bucket, or the GGUF file `gguf` in one."""

    name: str
    gguf: str | None = None

    @property
    def full_name(self) -> str:
        """What `locate` finds this source by."""
        return f"{self.name}/{self.gguf}" if self.gguf else self.name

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

    @property
    def full_name(self) -> str:
        return super().full_name + (f"@{self.revision}" if self.revision else "")

    @cached_property
    def _snapshot(self) -> "Snapshot":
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
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if match and not match["repo"].endswith(".gguf"):
        return HubSource(match["repo"], match["gguf"], match["revision"])
    raise CheckpointError(
        f"{source} does not exist. Give a folder, or a hub id such as google/gemma-3-1b-it."
    )


def refuse_deepmind(source: Source) -> None:
    """Raise if `source` is DeepMind's kind of checkpoint, or holds one as Kaggle's do."""
    listings = filter(None, [source.file(_ORBAX_LISTING), *source.nested_files(_ORBAX_LISTING)])
    if any(_DEEPMIND_EMBEDDING in str(read_json(path).get("tree_metadata")) for path in listings):
        raise CheckpointError(
            f"{source.name} is a checkpoint of DeepMind's `gemma` library (Kaggle's Flax format). "
            "jaxslide also uses Orbax, but with other names and shapes, and does not read this "
            "one. Use the same model's Hugging Face release, such as google/gemma-3-1b-it, or "
            "Kaggle's Transformers format. For an Orbax folder that jaxslide opens, run: "
            "jaxslide convert google/gemma-3-1b-it FOLDER"
        )


class Snapshot:
    """One commit of a repository on the Hub, in huggingface_hub's cache.

    It asks the Hub once, and works from the cache if that fails in any way. A Hub that is only busy
    is asked again, but just for what the cache lacks.

    Attributes:
        root: The commit's folder in the cache. Staying in it means no mixture of revisions.
    """

    def __init__(self, repository: str, revision: str | None) -> None:
        import huggingface_hub as hub

        self._repository = repository
        self._revision = revision
        self._outage: Exception | None = None
        with self._explained():
            self.root = Path(self._download_settings())
        self._listing: set[str] | None = None  # a cache that older clients filled has none
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            files = hub.get_cached_repo_tree(repository, revision=self.root.name)
            self._listing = {file.path for file in files}

    def _download_settings(self) -> str:
        import huggingface_hub as hub

        download = partial(hub.snapshot_download, self._repository, revision=self._revision)
        for wait in _WAITS:  # the client retries a file, but not the listing of a repository
            time.sleep(wait)
            self._outage = _try_the_hub(self._repository, self._revision)
            if not self._outage:
                try:
                    return download(allow_patterns=list(_SETTINGS), tqdm_class=_SilentBar)
                except Exception as error:
                    self._outage = error
            with contextlib.suppress(hub.errors.LocalEntryNotFoundError):
                return download(allow_patterns=[], local_files_only=True)
            if self._is_offline:
                break
        assert self._outage is not None
        raise self._outage

    @property
    def _is_offline(self) -> bool:
        """Whether the Hub failed in a way that asking again would not mend."""
        response = _response_to(self._outage)
        is_busy = response is not None and response.status_code in _BUSY
        return self._outage is not None and not is_busy

    def file(self, name: str) -> Path | None:
        """Download a file. It is None if the repository lacks it, or with a warning if unknown."""
        import huggingface_hub as hub

        if (self.root / name).is_file():
            return self.root / name
        if self._listing is not None and name not in self._listing:
            return None
        if self._listing is None and self._outage:
            self._warn_if_unknown(name)
            return None
        with self._explained(name), contextlib.suppress(hub.errors.RemoteEntryNotFoundError):
            path = hub.hf_hub_download(
                self._repository, name, revision=self.root.name, local_files_only=self._is_offline
            )
            return Path(path)
        return None

    def fetch(self, patterns: Sequence[str]) -> None:
        import huggingface_hub as hub

        download = partial(
            hub.snapshot_download,
            self._repository,
            revision=self.root.name,
            allow_patterns=list(patterns),
        )
        with self._explained("its weights"):
            if self._listing is not None:
                with contextlib.suppress(hub.errors.LocalEntryNotFoundError):
                    download(local_files_only=True)  # which shows no progress bars
                    return
            download(local_files_only=self._is_offline)

    def _warn_if_unknown(self, name: str) -> None:
        from huggingface_hub import try_to_load_from_cache

        # The cache has a record of some files that were asked for and found absent.
        if name in _OPTIONAL and not try_to_load_from_cache(
            self._repository, name, revision=self.root.name
        ):
            warnings.warn(
                f"The cache does not say whether {self._repository} has a {name}, and the Hub "
                f"cannot be asked ({_first_line(self._outage)}). If it has, those settings are "
                "missing: load it once while the Hub answers.",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def _explained(self, wanted: str = "its files") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the clients for HTTP and Xet have no common error
            raise CheckpointError(self._explain(self._outage or error, wanted)) from error

    def _explain(self, error: Exception, wanted: str) -> str:
        from huggingface_hub import errors

        name = self._repository
        accept = f"accept its licence at https://huggingface.co/{name}, then {_LOG_IN}"
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated: {accept}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {self._revision!r}."
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{name} is neither a folder nor a repository on the Hugging Face Hub. "
                f"Check the spelling; if it is private, {_LOG_IN}."
            )
        response = _response_to(error)
        if response is not None and response.status_code in (401, 403):
            said = response.headers.get("X-Error-Message") or response.reason_phrase
            return (
                f'The Hub refuses access to {name}: "{said}" A fine-grained token needs access '
                "to gated repositories. Change it at https://huggingface.co/settings/tokens, or "
                f"with another token {_LOG_IN}."
            )
        return (
            f"{name} is not a folder, is not in the Hub cache whole, and {wanted} cannot be "
            f"downloaded ({_first_line(error.__cause__ or error)}). Check the connection, the disk "
            "and HF_HUB_OFFLINE, and try again: the files that have arrived are kept."
        )


def _try_the_hub(repository: str, revision: str | None) -> Exception | None:
    """Why no file can be downloaded, if none can. A download would retry for minutes."""
    import huggingface_hub as hub

    try:
        url = hub.hf_hub_url(repository, "config.json", revision=revision)
        hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError) as error:
        return error
    except hub.errors.HfHubHTTPError as error:
        return None if error.response.status_code == 404 else error  # adapters have no such file
    except Exception as error:
        return error
    return None


def _response_to(error: BaseException | None) -> Any:
    """The HTTP response behind an error, if there was one. The client wraps some errors."""
    while error is not None and not hasattr(error, "response"):
        error = error.__cause__
    return getattr(error, "response", None)


def _first_line(error: BaseException | None) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


class _SilentBar(tqdm):
    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options | {"disable": True})
