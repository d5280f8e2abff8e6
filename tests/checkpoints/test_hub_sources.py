"""The real Hub client, against a small server on loopback that plays the Hub."""

import hashlib
import http.server
import json
import shutil
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints.convert import convert
from tests.support.checks import same_tree
from tests.support.tiny import Spec

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SAMPLING = {"do_sample": True, "top_k": 3}


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves two revisions of `owner/tiny`. `fails` maps part of a URL to a status or "drop".

    The next requests that match a key of `hiccups` get its statuses, one each.
    """
    main = shutil.copytree(folder, tmp_path / "main")
    (main / "pytorch_model.bin").write_text("never needed")
    (main / "generation_config.json").write_text(json.dumps(SAMPLING))
    commits = {"a" * 40: main, "b" * 40: Spec.create(seed=1).write(tmp_path / "v1")}
    state = SimpleNamespace(main=main, requests=[], downloaded=[], fails={}, hiccups={})
    state.cache = tmp_path / "cache" / "models--owner--tiny"

    def answer(path):
        is_api = path.startswith("/api/")
        _, _, repo, kind, revision, *name = path.removeprefix("/api/models").split("/", 5)
        commit = {"main": "a" * 40, "v1": "b" * 40}.get(revision, revision)
        if repo != "tiny":
            return (403, "GatedRepo") if repo == "gated" else (404, "RepoNotFound")
        if commit not in commits:
            return 404, "RevisionNotFound"
        if kind == "tree":
            files = (path for path in commits[commit].rglob("*") if path.is_file())
            entries = [
                {"type": "file", "path": str(path.relative_to(commits[commit])), "oid": "0" * 40}
                | {"size": path.stat().st_size}
                for path in files
            ]
            return 200, "", commit, json.dumps(entries).encode()
        if is_api:
            return 200, "", commit, json.dumps({"id": "owner/tiny", "sha": commit}).encode()
        if not (commits[commit] / name[0]).exists():
            return 404, "EntryNotFound", commit
        return 200, "", commit, (commits[commit] / name[0]).read_bytes()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            state.requests.append(path)
            failure = next((how for part, how in state.fails.items() if part in path), None)
            pending = [each for part, each in state.hiccups.items() if part in path and each]
            failure = pending[0].pop() if pending else failure
            if isinstance(failure, int):
                self.reply(failure, "GatedRepo" if failure == 401 else "")
            elif failure is None or (self.command == "HEAD" and "/" not in state.fails):
                self.reply(*answer(path))

        do_GET = do_HEAD

        def reply(self, status, error, commit="", body=b""):
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            if status == 403:
                self.send_header("X-Error-Message", "Please enable access to gated repositories.")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                if "/resolve/" in self.path:
                    state.downloaded.append(self.path.split("/", 5)[5])
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        yield state
        server.shutdown()


def is_whole(model, tokenizer):
    expected = model.replace(sampler=jaxslide.Sampler(top_k=3))
    same_tree(jaxslide.load("owner/tiny", dtype="float32"), expected)
    assert jaxslide.load_tokenizer("owner/tiny").chat_template == tokenizer.chat_template


def test_only_the_needed_files_are_downloaded(hub, model, tokenizer):
    jaxslide.load_tokenizer("owner/tiny")
    assert "model.safetensors" not in hub.downloaded
    hub.downloaded.clear()
    is_whole(model, tokenizer)
    assert hub.downloaded == ["model.safetensors"]


@pytest.mark.parametrize("format", ["hf", "orbax"])
def test_shards_and_parts(hub, model, tokenizer, tmp_path, monkeypatch, format):
    monkeypatch.setattr("jaxslide.checkpoints.formats.hf.SHARD_BYTES", 50_000)
    convert(shutil.move(hub.main, tmp_path / "whole"), hub.main, format=format)
    model = model.replace(stop_tokens=(1, 106) if format == "hf" else (1,))
    is_whole(model, tokenizer)
    hub.fails["/"] = 503
    is_whole(model, tokenizer)


@pytest.mark.parametrize("part", ["/", "/api/", "/resolve/"])
@pytest.mark.parametrize("failure", [503, 429, 401, "drop"])
def test_a_cached_model_loads_whatever_state_the_hub_is_in(hub, model, tokenizer, part, failure):
    is_whole(model, tokenizer)
    hub.fails[part] = failure
    hub.requests.clear()
    is_whole(model, tokenizer)
    assert len(hub.requests) <= 4  # two loads, and no retries


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja", ".safetensors"])
def test_a_file_that_did_not_arrive_is_not_taken_to_be_absent(hub, model, tokenizer, file):
    for hub.fails in ({file: "drop"}, {"/": 503}):
        with pytest.raises(CheckpointError, match="cannot be downloaded.*try again"):
            is_whole(model, tokenizer)
    hub.fails = {}
    is_whole(model, tokenizer)
    assert len(hub.downloaded) == len(set(hub.downloaded))


def test_revisions_online_offline_and_through_the_caches_links(hub, other, monkeypatch):
    same_tree(jaxslide.load("owner/tiny@v1", dtype="float32"), other)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    same_tree(jaxslide.load("owner/tiny@v1", dtype="float32"), other)

    snapshot = hub.cache / "snapshots" / ("b" * 40)
    assert (snapshot / "model.safetensors").is_symlink()
    same_tree(jaxslide.load(snapshot, dtype="float32"), other)
    with pytest.raises(CheckpointError, match="not in the Hub cache.*HF_HUB_OFFLINE"):
        jaxslide.load("owner/tiny")


def test_a_cache_that_was_filled_file_by_file(hub, other):
    from huggingface_hub import errors, hf_hub_download

    for name in ("config.json", "model.safetensors"):
        hf_hub_download("owner/tiny", name, revision="v1")
    hub.fails["/"] = 503
    with pytest.warns(UserWarning, match="does not say whether .* generation_config.json"):
        same_tree(jaxslide.load("owner/tiny@v1", dtype="float32"), other)

    hub.fails = {}
    with pytest.raises(errors.RemoteEntryNotFoundError):  # of which the cache keeps a record
        hf_hub_download("owner/tiny", "generation_config.json", revision="v1")
    hub.fails["/"] = 503
    same_tree(jaxslide.load("owner/tiny@v1", dtype="float32"), other)


@pytest.mark.parametrize("load", [jaxslide.load, jaxslide.load_tokenizer])
@pytest.mark.parametrize(
    "source, cause",
    [
        ("owner/gated", "is gated: accept its licence at .*owner/gated.*hf auth login"),
        ("owner/typo", "Check the spelling"),
        ("owner/tiny@v9", "no revision 'v9'"),
        ("owner/tiny/absent.gguf", "no file absent.gguf"),
    ],
)
def test_a_named_model_never_falls_back(hub, load, source, cause):
    with pytest.raises(CheckpointError, match=cause):
        load(source)


def test_a_token_without_access_gets_the_hubs_own_words(hub):
    hub.fails["/resolve/"] = 403
    with pytest.raises(CheckpointError, match='"Please enable access .*settings/tokens'):
        jaxslide.load("owner/tiny")
    assert len(hub.requests) == 1


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("part", ["config.json", "/revision/", "/tree/", ".safetensors"])
def test_a_first_download_outlasts_a_busy_hub(hub, model, tokenizer, part, status):
    hub.hiccups[part] = [status] * 2
    is_whole(model, tokenizer)
    assert not hub.hiccups[part]


def test_weights_are_downloaded_after_a_hiccup_although_the_settings_are_cached(hub, model):
    jaxslide.load_tokenizer("owner/tiny")
    hub.hiccups["config.json"] = [503]
    same_tree(jaxslide.load("owner/tiny").params, model.params)
