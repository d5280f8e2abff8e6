"""`jaxslide serve`."""

import argparse
import ipaddress
import os
import signal
import socket

from jaxslide.cli.setup import load_draft, load_model, make_engine
from jaxslide.core.checks import check_count
from jaxslide.core.terminal import notice


def run(args: argparse.Namespace) -> None:
    try:
        import uvicorn

        from jaxslide.server.app import create_app
    except ImportError as error:
        raise ValueError(
            f"The server needs {error.name}. Install jaxslide with its `serve` extra."
        ) from None
    check_count("--max-queue", args.max_queue, 0)
    api_key = os.environ.get("JAXSLIDE_API_KEY") if args.api_key is None else args.api_key
    if api_key is not None and not api_key.strip():
        raise ValueError("The API key is empty. Give one, or leave it out to serve without.")

    with _listen(args.host, args.port) as listener:  # first, since loading can take minutes
        host, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(host).is_loopback:
            notice("Anyone who can reach this machine can use the server. Set --api-key.")
        model, tokenizer = load_model(args, rows=args.batch_size, vision=args.vision)
        engine = make_engine(args, model, tokenizer, load_draft(args, model, tokenizer))
        notice("Compiling, so that no request has to wait for that.")
        engine.warm_up()
        options = {"max_queue": args.max_queue, "pan_and_scan": args.pan_and_scan}
        app = create_app(engine, args.name or args.model or "demo", api_key=api_key, **options)

        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        # uvicorn finishes what is running, and then raises the signal again for these handlers.
        for ending in (signal.SIGTERM, signal.SIGINT):
            signal.signal(ending, server.handle_exit)
        notice(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, check_count("--port", port, 0, 65535)), family=family
        )
    except OSError as error:
        raise ValueError(f"Cannot listen: {error}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # send each token at once
    return listener
