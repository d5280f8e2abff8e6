"""The real Hub client, against a small server on loopback that plays the Hub."""

import hashlib
import http.server
import shutil
import threading

import pytest
from huggingface_hub import constants

import jaxslide
from jaxslide import CheckpointError
from tests.support.checks import same_tree
from tests.support.tiny import Spec


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves two revisions of `owner/tiny`, and returns the list of files downloaded."""
    main = shutil.copytree(folder, tmp_path / "main")
    (main / "pytorch_model.bin").write_text("never needed")
    commits = {"a" * 40: main, "b" * 40: Spec.create(seed=1).write(tmp_path / "v1")}
    downloaded = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, repo, _, revision, name = self.path.split("/", 5)
            commit = {"main": "a" * 40, "v1": "b" * 40}.get(revision, revision)
            status, error, body = 200, "", b""
            if repo != "tiny":
                status, error = (403, "GatedRepo") if repo == "gated" else (404, "RepoNotFound")
            elif commit not in commits:
                status, error = 404, "RevisionNotFound"
            elif not (commits[commit] / name).exists():
                status, error = 404, "EntryNotFound"
            else:
                body = (commits[commit] / name).read_bytes()
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                downloaded.append(name)
                self.wfile.write(body)

        do_GET = do_HEAD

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
        yield downloaded
        server.shutdown()


def test_only_the_needed_files_are_downloaded(hub, model, tokenizer):
    assert jaxslide.load_tokenizer("owner/tiny").chat_template == tokenizer.chat_template
    assert "model.safetensors" not in hub
    hub.clear()
    same_tree(jaxslide.load("owner/tiny", dtype="float32"), model)
    assert hub == ["config.json", "model.safetensors"]


def test_revisions_online_offline_and_through_the_caches_links(hub, other, tmp_path, monkeypatch):
    same_tree(jaxslide.load("owner/tiny@v1", dtype="float32"), other)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--owner--tiny"
    shutil.rmtree(repository / ".no_exist")  # as when another tool filled the cache
    same_tree(jaxslide.load("owner/tiny@v1", dtype="float32"), other)

    snapshot = repository / "snapshots" / ("b" * 40)
    assert (snapshot / "model.safetensors").is_symlink()
    same_tree(jaxslide.load(snapshot, dtype="float32"), other)
    with pytest.raises(CheckpointError, match="not in the Hub cache.*HF_HUB_OFFLINE"):
        jaxslide.load("owner/tiny")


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
