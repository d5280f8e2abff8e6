"""One commit of a repository on the Hugging Face Hub, in huggingface_hub's cache."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxslide.core.errors import CheckpointError

# A model loads without these, but behaves differently.
_OPTIONAL = (
    *("generation_config.json", "preprocessor_config.json"),
    *("tokenizer_config.json", "chat_template.jinja"),
)
# Small, so they are all fetched at once, and are there when the Hub is not.
_SETTINGS = (
    *_OPTIONAL,
    *("config.json", "adapter_config.json", "jaxslide.json", "model.safetensors.index.json"),
    *("processor_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.json", ".gitattributes"),  # the client complains if nothing matches
)
_BUSY = (429, 500, 502, 503, 504)
_WAITS = (0, 1, 2, 4, 8, 16)  # seconds before each attempt
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Snapshot:
    """Asks the Hub once. If that fails in any way, it works from the cache.

    A Hub that is only busy is asked again, but just for what the cache lacks.

    Attributes:
        root: The commit's folder in the cache. Staying in it means no mixture of revisions.
    """

    def __init__(self, repository: str, revision: str | None) -> None:
        import huggingface_hub as hub

        self._repository, self._revision = repository, revision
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
        """None only for a file that the repository does not have, or else with a warning."""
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
        if (response := _response_to(error)) is not None and response.status_code in (401, 403):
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
