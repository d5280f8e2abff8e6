"""`jaxslide serve`."""

import argparse
import gc
import ipaddress
import os
import re
import signal
import socket
import sys

from jaxslide.cli.setup import chosen_draft, load_model, make_engine
from jaxslide.core.checks import check_count
from jaxslide.core.terminal import notice

_HOST = r"([\w.-]+|\[[\da-fA-F:]+])(:\d+)?"


def run(args: argparse.Namespace) -> None:
    try:
        import uvicorn

        from jaxslide.server.app import create_app
        from jaxslide.server.connections import Connection
    except ImportError as error:
        raise ValueError(
            f"The server needs {error.name}. Install jaxslide with its `serve` extra."
        ) from None
    check_count("--max-queue", args.max_queue, 0)
    keys, origins = _keys(args.api_key), [_origin(each) for each in args.allow_origin]
    for name in args.allow_host:
        if not re.fullmatch(_HOST, name):
            raise ValueError(f"--allow-host takes a name such as llm.example.com, not {name!r}.")

    with _listen(args.host, args.port) as listener:  # first, since loading can take minutes
        host, port = listener.getsockname()[:2]
        is_on_loopback = ipaddress.ip_address(host).is_loopback
        if not keys and not is_on_loopback:
            notice("Anyone who can reach this machine can use the server. Set --api-key.")
        model, tokenizer = load_model(
            args, rows=args.batch_size, vision=args.vision, think=args.think
        )
        engine = make_engine(args, model, tokenizer, chosen_draft(args, model, tokenizer))
        notice("Compiling, so that no request has to wait for that.")
        engine.warm_up()
        app = create_app(
            engine,
            args.name or args.model or "demo",
            api_key=keys,
            allow_origins=origins,
            allow_hosts=[args.host, *args.allow_host],
            is_on_loopback=is_on_loopback,
            max_queue=args.max_queue,
            pan_and_scan=args.pan_and_scan,
            think=args.think,
        )
        # While one thread reads a large call, the others wait for it at every turn, and a full
        # collection of JAX's objects would stop them all.
        sys.setswitchinterval(0.0005)
        gc.freeze()

        # With proxy_headers, any client on this machine could pass for another by naming it.
        config = uvicorn.Config(
            app, http=Connection, ws="none", proxy_headers=False, log_level="warning"
        )
        server = uvicorn.Server(config)
        # uvicorn finishes what is running, and then raises the signal again for these handlers.
        for ending in (signal.SIGTERM, signal.SIGINT):
            signal.signal(ending, server.handle_exit)
        notice(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run([listener])


def _keys(flags: list[str] | None) -> list[str]:
    variable = os.environ.get("JAXSLIDE_API_KEY")
    keys = flags or ([] if variable is None else [line for line in variable.splitlines() if line])
    if (not keys and variable is not None) or not all(key.strip() for key in keys):
        raise ValueError("The API key is empty. Give one, or leave it out to serve without.")
    return keys


def _origin(text: str) -> str:
    """As a browser sends it."""
    if not re.fullmatch(rf"[A-Za-z][\w+.-]*://{_HOST}/?", text):
        raise ValueError(
            f"--allow-origin takes one such as https://chat.example.com, not {text!r}."
        )
    return text.lower().removesuffix("/")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, check_count("--port", port, 0, 65535)), family=family
        )
    except OSError as error:
        raise ValueError(f"Cannot listen: {error}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # send each token at once
    # The system would buffer megabytes, behind which a slow reader looks like one that has stopped.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
    return listener
