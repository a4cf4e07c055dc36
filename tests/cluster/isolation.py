"""A network with only loopback, for programs that would otherwise reach out.

Ray looks up cloud metadata addresses and listens on every interface. Run as a script, this holds
the namespace open and hands out sockets: a socket stays in the network where it was made.
"""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class NoNamespaceError(Exception):
    pass


class Island:
    def __init__(self):
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            raise NoNamespaceError("a network namespace needs Linux's unshare and nsenter")
        is_root = os.geteuid() == 0
        self._link, theirs = socket.socketpair()
        with theirs:
            command = ["unshare", "-n" if is_root else "-rn", sys.executable, "-I", __file__]
            command.append(str(Path("/proc/self/ns/net").stat().st_ino))
            self._holder = subprocess.Popen(
                command, stdin=theirs, stderr=subprocess.PIPE, start_new_session=True
            )
        with self._holder.stderr as errors:
            if not self._link.recv(1):
                self._link.close()
                self._holder.wait()
                raise NoNamespaceError(f"cannot make a network namespace: {errors.read().decode()}")
        self._enter = ["nsenter", "-t", str(self._holder.pid), "-n"]
        self._enter += [] if is_root else ["-U", "--preserve-credentials"]
        self._lock = threading.Lock()
        self._started = []

        # Short, since Ray puts Unix sockets below it.
        self.home = Path(tempfile.mkdtemp(prefix="island", dir="/tmp"))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        inherited = {k: x for k, x in os.environ.items() if not k.startswith(("RAY_", "RUNPOD_"))}
        self.environment = inherited | {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }

    def start(self, command, env=(), **options):
        command = [*self._enter, *map(str, command)]
        process = subprocess.Popen(command, env=self.environment | dict(env), **options)
        self._started.append(process)
        return process

    def connect(self, port):
        with self._lock:
            self._link.send(b"?")
            _, [descriptor], _, _ = socket.recv_fds(self._link, 1, 1)
        connection = HTTPConnection("127.0.0.1", port)
        connection.sock = socket.socket(fileno=descriptor)
        connection.sock.settimeout(600)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # As `connect` does.
        try:
            connection.sock.connect(("127.0.0.1", port))
        except OSError:
            connection.close()
            raise
        return connection

    def processes(self):
        """The command line of each process in it, by id."""
        return _beside(self._holder.pid)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._link.close()
        for process in (self._holder, *self._started):
            process.wait()
        shutil.rmtree(self.home, ignore_errors=True)


def _beside(holder):
    found, network = {}, _network_of(holder)
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if _network_of(folder.name) == network and int(folder.name) != holder:
                found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
    return found


def _network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


def _hold():
    """Until its maker closes the link or dies. Then it ends all that was started inside."""
    if int(sys.argv[1]) == Path("/proc/self/ns/net").stat().st_ino:
        sys.exit("it is still in its maker's network")
    if (names := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        sys.exit(f"it has more than loopback: {names}")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    link = socket.socket(fileno=0)
    link.send(b"!")
    while link.recv(1):
        with socket.socket() as made:
            socket.send_fds(link, [b"!"], [made.fileno()])
    while left := _beside(os.getpid()):
        for pid in left:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _hold()
