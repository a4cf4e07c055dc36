"""Places ranks in the bundles of a Ray placement group, with an actor to host each.

Ray only starts them. Steps go over sockets of their own, so the engine's process needs no Ray.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sapwood.backends.rank_hosts import RankHost
from sapwood.core.errors import LoadError, first_line
from sapwood.core.options import EngineOptions
from sapwood.core.processes import in_background

logger = logging.getLogger(__name__)

QUICK_PLACEMENT_S, PLACEMENT_S = 10, 900  # An autoscaler takes minutes to add a machine.
# The prefixes of the variables that every rank gets, and of those for this machine's ranks.
SHARED_VARIABLES = ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_ENDPOINT", "NCCL_", "TORCH_NCCL_", "GLOO_")
LOCAL_VARIABLES = ("HF_", "HOME", "XDG_CACHE_HOME", "TRITON_")


def choose_launcher(options: EngineOptions) -> str:
    """Resolves --distributed-executor-backend. Ray is joined if need be, but never started."""
    if options.rank_hosts:
        return "ray"
    if options.distributed_executor_backend is None:
        group = _current_group() if "ray" in sys.modules else None
        return "ray" if group and group.bundle_count >= options.num_ranks else "mp"
    if options.distributed_executor_backend == "ray" and (problem := _join()):
        logger.warning("starting the ranks on this machine, without Ray: %s", problem)
        return "mp"
    return options.distributed_executor_backend


@contextmanager
def placed(options: EngineOptions) -> Iterator[EngineOptions]:
    """Yields the options with their `rank_hosts`, to which an engine must connect meanwhile.

    The actors then last as long as their ranks do.
    """
    is_for_ray = options.distributed_executor_backend == "ray" and options.num_ranks > 1
    if options.rank_hosts or not is_for_ray:
        yield options
        return
    from ray.exceptions import RayError

    with ExitStack() as stack:
        try:
            hosts, runs = _start_hosts(options, stack)
        except RayError as error:
            raise LoadError(f"Ray cannot start the ranks: {first_line(error)}") from None
        yield replace(options, rank_hosts=hosts)
        in_background(partial(_close_after, runs, stack.pop_all()))


def _start_hosts(options: EngineOptions, stack: ExitStack) -> tuple[list[str], list[Any]]:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    is_inside = (group := _current_group()) is not None
    group = group or _make_group(options, stack)
    if group.bundle_count < options.num_ranks:
        counts = f"{group.bundle_count} bundles, and {options.num_ranks} ranks need one each"
        raise LoadError(f"the placement group has {counts}")
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    ips = {x["NodeID"]: x["NodeManagerAddress"] for x in ray.nodes()}  # type: ignore[no-untyped-call]
    # Neighbouring ranks exchange the most, so those of one machine are numbered together.
    order = sorted(range(options.num_ranks), key=lambda i: (nodes[i] != nodes[0], nodes[i]))
    own_node, addresses, runs = ray.get_runtime_context().get_node_id(), [], []
    for index in order[is_inside:]:  # An actor in the group has bundle 0, and starts that rank.
        bundle = group.bundle_specs[index]
        if options.device == "cuda" and not bundle.get("GPU"):
            raise LoadError(f"bundle {index} of the placement group has no GPU")
        actor: Any = (
            ray.remote(RankHost)
            .options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            )
            .remote()
        )
        stack.callback(ray.kill, actor)
        names = SHARED_VARIABLES + LOCAL_VARIABLES * (nodes[index] == own_node)
        variables = {name: x for name, x in os.environ.items() if name.startswith(names)}
        addresses.append(actor.listen.remote(ips[nodes[index]]))
        runs.append(actor.run.remote(variables, str(Path.cwd())))
    machines = [ips[nodes[index]] for index in order]
    logger.info("Ray places the ranks on %s", ", ".join(machines))
    return [""] * is_inside + ray.get(addresses), runs


def _make_group(options: EngineOptions, stack: ExitStack) -> Any:
    import ray

    resource = "GPU" if options.device == "cuda" else "CPU"
    bundles = [{resource: 1.0} for _ in range(options.num_ranks)]
    ip = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    bundles[0][f"node:{ip}"] = 0.001  # The first is on the engine's machine.
    group = ray.util.placement_group(bundles, strategy="PACK")
    stack.callback(ray.util.remove_placement_group, group)
    if not group.wait(QUICK_PLACEMENT_S):
        wanted = f"{len(bundles)} free {resource}s, one of them on this machine"
        logger.warning("waiting for Ray to have %s", wanted)
        if not group.wait(PLACEMENT_S):
            raise LoadError(f"after {PLACEMENT_S} s, Ray still lacks {wanted}")
    return group


def _close_after(runs: list[Any], stack: ExitStack) -> None:
    import ray

    with suppress(Exception):  # If Ray has shut down, it has done this itself.
        while ray.is_initialized() and ray.wait(runs, num_returns=len(runs), timeout=1)[1]:
            pass
        if ray.is_initialized():
            stack.close()


def _current_group() -> Any:
    import ray

    return ray.util.get_current_placement_group() if ray.is_initialized() else None


def _join() -> str | None:
    """Returns why it cannot, if it cannot."""
    if find_spec("ray") is None:
        return "it is not installed"
    import ray

    if ray.is_initialized():
        return None
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR)
    except ConnectionError:
        return "no cluster is running here; see `ray start`"
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would not let requests drain.
    return None
