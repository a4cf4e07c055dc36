"""The ranks' processes, on this machine or on others, and the sockets to each.

Every rank is a process of its own, and this one joins no collective. So when a rank dies and leaves
the others waiting in one, they can simply be killed.
"""

import ipaddress
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch._C._distributed_c10d import TCPStore

from sapwood.backends.gpu.parallel.rank_messages import Command
from sapwood.backends.rank_hosts import NUM_SOCKETS, RemoteRank, start_rank
from sapwood.core.channel import Channel, encode
from sapwood.core.errors import BackendError, LoadError
from sapwood.core.processes import describe_exit, in_background


class Rendezvous(NamedTuple):
    """Where the ranks find each other: a file on this machine, or a host's port."""

    place: str
    port: int = 0

    @property
    def is_local(self) -> bool:
        return not self.port or ipaddress.ip_address(self.place).is_loopback


class _LocalRank:
    """A child of this process, with the methods of a `RemoteRank`."""

    def __init__(self) -> None:
        self.sockets, theirs = zip(*(socket.socketpair() for _ in range(NUM_SOCKETS)), strict=True)
        self.process = start_rank(theirs)

    def wait(self) -> str:
        return describe_exit(self.process.wait())

    def kill(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # A stuck driver can outlast a kill.
            self.process.wait(timeout=10)


class RankProcesses:
    """Start-up sends the options by pickle. Steps and pages go through channels."""

    def __init__(self, hosts: Sequence[str], kind: str) -> None:
        """A rank whose host is empty starts here. `kind` is what an error calls them."""
        self.died = threading.Event()
        self._ranks: list[_LocalRank | RemoteRank] = []
        self._connections: list[Connection] = []
        self._commands: list[Channel[NDArray[Any]]] = []
        self._pages: list[Channel[list[bytes]]] = []
        self._kind, self._cause = kind, "a rank stopped answering"
        self._first_death = threading.Lock()
        with ExitStack() as stack:
            for host in hosts:
                self._ranks.append(rank := RemoteRank(host) if host else _LocalRank())
                start, commands, pages = rank.sockets
                self._connections.append(Connection(start.dup().detach()))
                self._commands.append(Channel(commands, np.ndarray))
                self._pages.append(Channel(pages, list[bytes]))
                for each in (self._connections[-1], *rank.sockets, rank):
                    stack.callback(each.close)
            self.rendezvous = self._open_rendezvous(stack)
            self._stack = stack.pop_all()
        for index in range(len(hosts)):
            in_background(partial(self._watch, index))

    @property
    def processes(self) -> list[subprocess.Popen[bytes]]:
        """Of the ranks on this machine."""
        return [x.process for x in self._ranks if isinstance(x, _LocalRank)]

    def start_with(self, messages: Sequence[object]) -> None:
        """Sends each rank its own."""
        with self._alive():
            for connection, message in zip(self._connections, messages, strict=True):
                connection.send(message)

    def gather(self) -> list[Any]:
        """A message from each rank, as they come: one rank's refusal can hold up the others."""
        messages: dict[Connection, Any] = {}
        while pending := [x for x in self._connections if x not in messages]:
            ready = wait(pending)
            for connection in (x for x in pending if x in ready):
                with self._alive():
                    messages[connection] = message = connection.recv()
                if isinstance(message, LoadError):
                    raise message
        return [messages[connection] for connection in self._connections]

    def send(self, command: Command, to: Sequence[int] | None = None) -> None:
        encoded = encode(command)
        with self._alive():
            for channel in self._commands if to is None else [self._commands[x] for x in to]:
                channel.send(encoded)

    def receive_result(self, rank: int) -> NDArray[Any]:
        with self._alive():
            return self._commands[rank].receive()

    def receive_pages(self) -> list[memoryview]:
        with self._alive():
            parts = [channel.receive() for channel in self._pages]
        return [memoryview(b"".join(page)) for page in zip(*parts, strict=True)]

    def failure(self) -> BackendError:
        self.died.wait(5)
        return BackendError(self._cause)

    def stop(self) -> None:
        self._kill()
        self._stack.close()

    def _open_rendezvous(self, stack: ExitStack) -> Rendezvous:
        remote = next((x for x in self._ranks if isinstance(x, RemoteRank)), None)
        if remote is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sapwood-"))
            return Rendezvous(f"{folder}/ranks")
        # PyTorch would listen on every interface. This is the one that reaches the other machines.
        family, host = remote.sockets[0].family, remote.sockets[0].getsockname()[0]
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        stack.callback(delattr, self, "_store")
        return Rendezvous(host, port)

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError):
            raise self.failure() from None

    def _watch(self, index: int) -> None:
        ending = self._ranks[index].wait()
        if self._first_death.acquire(blocking=False):
            self._cause = f"{self._kind} rank {index} {ending}"
            self.died.set()
            self._kill()

    def _kill(self) -> None:
        for rank in self._ranks:
            rank.kill()
