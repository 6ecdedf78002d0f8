"""Serve a model: OpenAI's audio and chat API, and a page to try it."""

import argparse
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from speechlm.bin.cli import Parser, at_least, run
from speechlm.errors import UserError
from speechlm.extras import needs_extra

if TYPE_CHECKING:
    from speechlm import SpeechLM
    from speechlm.serve.access import Access

logger = logging.getLogger("speechlm.serve")

KEY_VARIABLE = "SPEECHLM_API_KEY"


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser("serve", __doc__)
    parser.add_model_options()
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument("--max-upload-mb", type=at_least(1), default=25, help="default: 25")
    parser.add_argument(
        "--max-minutes", type=at_least(1), default=60, help="of audio in a request; default: 60"
    )
    parser.add_argument(
        "--max-requests", type=at_least(1), default=64, help="open at a time; default: 64"
    )
    parser.add_argument(
        "--max-streams", type=at_least(1), default=8, help="live ones at a time; default: 8"
    )
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument(
        "--api-key", metavar="KEY", help=f"what clients must send; default: ${KEY_VARIABLE}"
    )
    keys.add_argument(
        "--no-api-key", action="store_true", help="let whoever reaches the port use the model"
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name that the server is reached by, such as a proxy's; may be repeated",
    )
    arguments = parser.parse(argv)
    if not 0 <= arguments.port <= 65535:
        parser.error(f"--port is {arguments.port}; ports run from 0 to 65535.")
    return arguments


def _key(arguments: argparse.Namespace) -> str | None:
    source, key = "--api-key", arguments.api_key
    if key is None and not arguments.no_api_key:
        source, key = KEY_VARIABLE, os.environ.get(KEY_VARIABLE) or None
    if key is None:
        return None
    if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
        raise UserError(f"{source} must be printable ASCII, to travel in a header, and not empty.")
    return key


def access_for(arguments: argparse.Namespace, address: str) -> "Access":
    """For a server that is to listen on the IP address `address`."""
    from speechlm.serve.access import Access, Authority

    key, beyond_loopback = _key(arguments), not ipaddress.ip_address(address).is_loopback
    if beyond_loopback and key is None and not arguments.no_api_key:
        raise UserError(
            f"other machines can reach {address}, so the server needs a key: set {KEY_VARIABLE} or "
            "give --api-key. To let whoever reaches the port use the model, give --no-api-key."
        )
    allowed = []
    for name in arguments.allow_host:
        if (site := Authority.parse(name)) is None:
            raise UserError(
                f"--allow-host is {name!r}. Give one name, such as speech.example.org, with no "
                "scheme, path or wildcard. A port may follow it; an IPv6 address goes in brackets."
            )
        allowed.append(site)
    names = [arguments.host.lower()]
    if beyond_loopback:
        machine = socket.gethostname().lower()
        names += [machine, machine.partition(".")[0]]
    return Access(key=key, beyond_loopback=beyond_loopback, own_names=names, allowed=allowed)


def _listen(arguments: argparse.Namespace) -> tuple[socket.socket, "Access"]:
    host, port = arguments.host, arguments.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        access = access_for(arguments, str(address[0]))
        listener = socket.create_server(address, family=family)
        # Or an answer's body waits 40 ms for the client to acknowledge its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener, access
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


def public_name(model: str) -> str:
    """The experiment's tag, which says more than `model`, the name of every exported folder."""
    path = Path(os.path.abspath(model))
    is_tagged = path.name == "model" and path.parent not in (Path.home(), Path(path.anchor))
    return (path.parent if is_tagged else path).name.removesuffix(".tar.gz")


def _load(arguments: argparse.Namespace) -> "SpeechLM":
    from speechlm import SpeechLM

    model = SpeechLM.from_pretrained(arguments.model, precision=arguments.precision)
    model.load_tokenizers()  # The folder may be exported anew while the server runs.
    return model


def main() -> None:
    arguments = parse()
    with needs_extra("serve"):
        import python_multipart  # noqa: F401  FastAPI would miss it only once the model is loaded.
        import uvicorn
        import websockets  # noqa: F401  Without it, uvicorn would refuse each stream.

        from speechlm.serve.app import create_app
        from speechlm.serve.live import SERVER_OPTIONS

    # uvicorn raises the signal again once it has stopped; an unpacked archive must still go.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listener, access = _listen(arguments)
    with listener:
        # A thread that has computed keeps OpenMP workers, and a second set slows every step.
        with ThreadPoolExecutor(1) as loader:
            model = loader.submit(_load, arguments).result()
        name = public_name(arguments.model)
        most = arguments.max_requests, arguments.max_streams, arguments.max_minutes
        app = create_app(model, name, arguments.max_upload_mb, access, *most)
        gc.freeze()  # A collection that visits all of torch's objects stalls every request.
        host, port = listener.getsockname()[:2]
        print(f"http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        logger.info("Open that address, or give it with /v1 to an OpenAI client. Ctrl-C stops.")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", **SERVER_OPTIONS)).run([listener])


if __name__ == "__main__":
    run(main)
