"""Google Cloud Storage's JSON API on loopback, as far as gcsfs and TensorStore use it.

Cloud clients look for credentials at a metadata address. So `run_isolated` starts a program in a
network namespace that has nothing but loopback, and `serve` refuses to work anywhere else.
"""

import base64
import email
import fcntl
import hashlib
import http.server
import itertools
import json
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

BUCKETS = ("bucket", "read-only")
objects, uploads, generations, turn = {}, {}, itertools.count(1), threading.Lock()


def run_isolated(*arguments, kind="--net"):
    """Run Python with a network, or with `--mount` a table of mounts, of its own."""
    command = ["unshare", "--map-root-user", kind]
    try:
        subprocess.run([*command, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("This system does not let a user make a namespace.")
    variables = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    done = subprocess.run(
        [*command, sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=variables,
        cwd=Path(__file__).parents[2],
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def serve():
    """Start the emulator, and point this process and its children at it, with no credentials."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as any_socket:  # SIOCSIFFLAGS with IFF_UP: `ip link set lo up`
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))
    http.server.ThreadingHTTPServer.request_queue_size = 256
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"127.0.0.1:{server.server_port}"
    os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    os.environ.update(
        STORAGE_EMULATOR_HOST=f"http://{address}",
        TENSORSTORE_GCS_HTTP_URL=f"http://{address}",
        TENSORSTORE_GCS_HTTP_VERSION="v1",
        TENSORSTORE_GCS_BACKEND="gcs",
        GCE_METADATA_ROOT=address,  # which answers 404
        GCE_METADATA_HOST=address,
        NO_GCE_CHECK="true",
        CLOUDSDK_CONFIG=tempfile.gettempdir() + "/no-such-folder",
        FSSPEC_GCS='{"token": "anon"}',
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    )


def described(bucket, name):
    data, generation = objects[bucket, name]
    return {
        "kind": "storage#object",
        "bucket": bucket,
        "name": name,
        "size": str(len(data)),
        "generation": str(generation),
        "metageneration": "1",
        "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
        **dict.fromkeys(["timeCreated", "updated"], "2026-01-01T00:00:00.000Z"),
    }


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with turn:
            status, body, *headers = self.answer(url.path)
        if status >= 400:
            body = {"error": {"code": status, "message": body}}
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in dict(*headers, **{"Content-Length": len(data)}).items():
            self.send_header(name, value)
        if not isinstance(body, bytes):
            self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_DELETE = do_GET

    def answer(self, path):
        route = r".*?/b/([^/]+)(/o)?/?([^/]*)(?:/rewriteTo/b/([^/]+)/o/(.+))?"
        match = re.fullmatch(route, path)
        if not match or match[1] not in BUCKETS:
            return 404, "The specified bucket does not exist."
        bucket, name = match[1], unquote(match[3])
        if self.command != "GET" and bucket == "read-only":
            return 403, "Access denied."
        if not match[2]:
            return 200, {"kind": "storage#bucket", "name": bucket}
        if not name:
            return self.listing(bucket) if self.command == "GET" else self.upload(bucket)
        if (bucket, name) not in objects:
            return 404, "No such object."
        if refusal := self.unmet_condition(bucket, name):
            return refusal
        if match[4]:
            _, resource = self.store(match[4], unquote(match[5]), objects[bucket, name][0])
            return 200, {"done": True, "resource": resource}
        if self.command == "DELETE":
            del objects[bucket, name]
            return 204, b""
        if self.query.get("alt") == "media":
            return self.download(*objects[bucket, name])
        return 200, described(bucket, name)

    def unmet_condition(self, bucket, name):
        generation = str(objects.get((bucket, name), (b"", 0))[1])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, "Precondition failed."
        if self.query.get("ifGenerationNotMatch") == generation:
            return 304, b""

    def listing(self, bucket):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        names = sorted(n for b, n in objects if b == bucket and n.startswith(prefix))
        folders = {n: n.find(delimiter, len(prefix)) + 1 if delimiter else 0 for n in names}
        return 200, {
            "kind": "storage#objects",
            "items": [described(bucket, name) for name in names if not folders[name]],
            "prefixes": sorted({name[:end] for name, end in folders.items() if end}),
        }

    def download(self, data, generation):
        headers = {"x-goog-generation": generation, "x-goog-stored-content-length": len(data)}
        if not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start = int(wanted[1]) if wanted[1] else max(len(data) - int(wanted[2]), 0)
        part = data[start : int(wanted[2]) + 1 if wanted[1] and wanted[2] else None]
        if not part:
            return 416, "Range not satisfiable."
        span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return 206, part, headers | {"Content-Range": span}

    def upload(self, bucket):
        kind = self.query.get("uploadType")
        if name := self.query.get("upload_id"):
            uploads[name] += self.body
            if self.headers["Content-Range"].rpartition("/")[2] != str(len(uploads[name])):
                return 308, b"", {"Range": f"bytes=0-{len(uploads[name]) - 1}"}
            return self.store(bucket, name, uploads.pop(name))
        if kind == "resumable":
            name = self.query.get("name") or json.loads(self.body)["name"]
            uploads[name] = b""
            url = f"http://{self.headers['Host']}/upload/storage/v1/b/{bucket}/o"
            return 200, b"", {"Location": f"{url}?upload_id={quote(name, safe='')}"}
        if kind == "multipart":
            boundary = email.message_from_string(str(self.headers)).get_boundary().encode()
            _, *parts, _ = re.split(rb"(?:^|\r?\n)--" + re.escape(boundary), self.body)
            settings, data = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in parts)
            return self.store(bucket, json.loads(settings)["name"], data)
        return self.store(bucket, self.query["name"], self.body)

    def store(self, bucket, name, data):
        if refusal := self.unmet_condition(bucket, name):
            return refusal
        objects[bucket, name] = data, next(generations)
        return 200, described(bucket, name)

    def log_message(self, *arguments):
        pass
