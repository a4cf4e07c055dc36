"""Starting a rank's process, and reaching one that another machine's host has started.

    engine  == three sockets ==================================  rank
            -- a lifeline ----  host, whose child the rank is

The host kills its rank when the lifeline closes, and says on the lifeline how the rank ended.
"""

import os
import secrets
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hmac import compare_digest

from sapwood.core.errors import LoadError, first_line
from sapwood.core.processes import describe_exit, in_background, module_command, spawn

RANK_MODULE = "sapwood.backends.gpu.parallel.rank"
NUM_SOCKETS = 3  # For the start, for steps and for pages.
CONNECT_S, KEY_S = 10, 2
KEY_BYTES = 32
# A machine that vanishes closes no socket. The kernel gives it up after about 6 s of silence.
KEEPALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}


def start_rank(sockets: Sequence[socket.socket]) -> subprocess.Popen[bytes]:
    """Gives the sockets to a new child process, and closes them here."""
    try:
        process, [link] = spawn(module_command(RANK_MODULE), 1)
        with link:
            socket.send_fds(link, [b"!"], [x.fileno() for x in sockets])
    finally:
        for each in sockets:
            each.close()
    return process


class RankHost:
    """Runs one rank for an engine on any machine. It serves only connections that bring its key."""

    def listen(self, ip: str) -> str:
        """Returns the argument of `RemoteRank`."""
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self._listener = socket.create_server((ip, 0), family=family)
        self._key = secrets.token_bytes(KEY_BYTES)
        return f"{self._key.hex()} {ip} {self._listener.getsockname()[1]}"

    def run(self, variables: Mapping[str, str], folder: str) -> None:
        """Returns once the rank has ended. It works in `folder`, if this machine has one."""
        os.environ.update(variables)
        with suppress(OSError):
            os.chdir(folder)
        with self._listener:
            lifeline, *sockets = (self._accept() for _ in range(1 + NUM_SOCKETS))
        process = start_rank(sockets)

        def kill_when_alone() -> None:
            with suppress(OSError):
                lifeline.recv(1)
            process.kill()

        _keep_alive(lifeline)
        in_background(kill_when_alone)
        ending = describe_exit(process.wait())
        with suppress(OSError):
            lifeline.sendall(ending.encode())

    def _accept(self) -> socket.socket:
        while True:
            connection = self._listener.accept()[0]
            with suppress(OSError):
                connection.settimeout(KEY_S)
                if compare_digest(connection.recv(KEY_BYTES, socket.MSG_WAITALL), self._key):
                    connection.sendall(b"!")
                    return _for_messages(connection)
            connection.close()


class RemoteRank:
    """The engine's end of a rank that a `RankHost` runs."""

    def __init__(self, host: str) -> None:
        key, self._ip, port = host.split()
        connections = []
        try:
            for _ in range(1 + NUM_SOCKETS):
                connections.append(
                    new := socket.create_connection((self._ip, int(port)), CONNECT_S)
                )
                new.sendall(bytes.fromhex(key))
                if not new.recv(1):
                    raise ConnectionError("it closed the connection")
        except OSError as error:
            for each in connections:
                each.close()
            raise LoadError(f"cannot reach a rank on {self._ip}: {first_line(error)}") from None
        self._lifeline, *self.sockets = map(_for_messages, connections)
        _keep_alive(self._lifeline)

    def wait(self) -> str:
        """Waits for its end, and says what that was."""
        ending = b""
        with suppress(OSError):
            ending = self._lifeline.recv(200)
        return f"on {self._ip} {ending.decode() or 'was lost with its actor or its machine'}"

    def kill(self) -> None:
        """Also wakes each thread that waits for it here, even if its machine has vanished."""
        for each in (self._lifeline, *self.sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.kill()
        self._lifeline.close()


def _for_messages(connection: socket.socket) -> socket.socket:
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
