"""Serve a model: OpenAI's audio API, and a page to try it."""

import ipaddress
import logging
import signal
import socket
import sys
from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.errors import UserError
from speechlm.extras import needs_extra

logger = logging.getLogger("speechlm.serve")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(
            f"cannot listen on {host}, port {port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None


def _name(model: str) -> str:
    """The experiment's tag, which says more than `model`, the name of every exported folder."""
    path = Path(model).absolute()
    return (path.parent if path.name == "model" else path).name.removesuffix(".tar.gz")


def main() -> None:
    parser = Parser("serve", __doc__)
    parser.add_argument("model", help="exp/<tag>/model, stage 9's archive, or a Whisper")
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument("--max-upload-mb", type=int, default=25, metavar="N", help="default: 25")
    arguments = parser.parse()
    if not 0 <= arguments.port <= 65535:
        parser.error(f"--port is {arguments.port}; ports run from 0 to 65535.")
    if arguments.max_upload_mb < 1:
        parser.error(f"--max-upload-mb is {arguments.max_upload_mb}; set it to 1 or more.")
    with needs_extra("serve"):
        import python_multipart  # noqa: F401  FastAPI would miss it only once the model is loaded.
        import uvicorn

        from speechlm.serve.app import create_app

    # uvicorn raises the signal again once it has stopped; an unpacked archive must still go.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _listen(arguments.host, arguments.port) as listener:
        from speechlm import SpeechLM

        model = SpeechLM.from_pretrained(arguments.model)
        app = create_app(model, _name(arguments.model), arguments.max_upload_mb)
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            logger.warning("there is no password: whoever can reach this port can use the model.")
        print(f"http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        logger.info("Open that address, or give it with /v1 to an OpenAI client. Ctrl-C stops.")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    run(main)
