"""`sapwood serve`."""

import gc
import signal
import socket
import sys
from contextlib import closing

from sapwood.chat.turn import Chat
from sapwood.core.errors import LoadError
from sapwood.core.options import EngineOptions, ServerOptions
from sapwood.engine.engine import Engine
from sapwood.engine.loading import load
from sapwood.server import app
from sapwood.server.capture import capturing
from sapwood.server.service import Service


def serve(options: EngineOptions, server: ServerOptions) -> None:
    with _bind(server.host, server.port) as bound, capturing(server.capture) as capture:
        intake, stepper = load(options)
        chat = Chat(intake.tokenizer, options)
        names = server.served_model_name or [options.model]
        # The server passes SIGTERM on once it has stopped, and the engine must still close.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        gc.freeze()  # What exists now lives for good; scanning it again would stall a step.
        with closing(Engine(intake, stepper)) as engine:
            app.serve(Service(engine, chat, options.model, names, capture=capture), bound)


def _bind(host: str, port: int) -> socket.socket:
    """Claims the port before the model loads. Connections are refused until it can answer."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise LoadError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return bound
