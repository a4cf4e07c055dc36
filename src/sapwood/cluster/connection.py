"""Joins a Ray cluster, or starts one that serves only this process."""

import logging
import os
import secrets
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from sapwood.core.errors import LoadError, first_line

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S, NODE_CHECK_S = 10, 5
OBJECT_STORE_BYTES = 1 << 30  # Only large bodies pass through it. Ray would take 30% of memory.


def prepare(address: str | None) -> None:
    """Sets Ray's environment variables. Call it before importing Ray, which reads them then."""
    if find_spec("ray") is None:
        raise LoadError('replicas need Ray: run `pip install ".[cluster]"` in Sapwood\'s folder')
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray would take different replicas' status lines for repeats.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    # Serve's threads would otherwise start Ray again at the exit.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    if address is None:
        # Despite its name, on Linux this keeps Ray's own services on loopback. Serve's replicas
        # still listen on every interface, hence the token.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Ray would run replicas and proxies at niceness 15, behind all else on the machine.
        os.environ.setdefault("RAY_worker_niceness", "0")
        # Ray warns about its own use of its deprecated parts.
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")


@contextmanager
def connect(address: str | None) -> Iterator[tuple[dict[str, float], dict[str, str]]]:
    """Yields the cluster's resources, and variables that replicas must set."""
    import ray

    with ExitStack() as stack:
        environment = {}
        try:
            if address is None:
                environment["HOME"] = str(Path.home())
                with _home_in(stack.enter_context(tempfile.TemporaryDirectory())):
                    # With no CPUs to offer, Ray starts no idle workers. Replicas ask for no CPUs.
                    ray.init(
                        "local",
                        num_cpus=0,
                        object_store_memory=OBJECT_STORE_BYTES,
                        include_dashboard=False,
                        logging_level=logging.ERROR,
                    )
            else:
                _knock(address)
                ray.init(address, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises many kinds of error, plain Exception included.
            what = f"join Ray at {address}" if address else "start Ray"
            raise LoadError(f"cannot {what}: {first_line(error)}") from None
        stack.callback(ray.shutdown)
        stack.callback((is_over := threading.Event()).set)
        threading.Thread(target=_exit_with_node, args=[is_over], daemon=True).start()
        yield ray.cluster_resources(), environment


def log_as(name: str) -> None:
    """Sets up logging in one of Ray's processes, whose standard error Ray relays."""
    handler, own = logging.StreamHandler(), logging.getLogger("sapwood")
    layout = f"%(asctime)s %(levelname)s {name}: %(message)s"
    handler.setFormatter(logging.Formatter(layout, "%H:%M:%S"))
    own.handlers, own.propagate = [handler], False
    own.setLevel(logging.INFO)


def _exit_with_node(is_over: threading.Event) -> None:
    """Exits at once if Ray's node dies, since a tidy exit would wait on Ray for ever."""
    import ray

    own = ray.get_runtime_context().get_node_id()
    while not is_over.wait(NODE_CHECK_S):
        with suppress(Exception):  # If the head is lost, Ray ends this process itself.
            nodes = ray.nodes()  # type: ignore[no-untyped-call]
            if not any(x["NodeID"] == own and x["Alive"] for x in nodes):
                logger.error("exiting: this machine's Ray node has died")
                os._exit(1)


def _knock(address: str) -> None:
    """Checks that an address accepts connections, since Ray would try it for many minutes."""
    host, _, port = address.rpartition(":")
    if port.isdigit():
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()


@contextmanager
def _home_in(folder: str) -> Iterator[None]:
    """Ray asks cloud metadata addresses where it is running, unless it finds this file."""
    (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": folder}
    try:
        yield
    finally:
        os.environ["HOME"] = home
