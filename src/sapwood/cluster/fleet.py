"""The replicas, as one application of Ray Serve. Serve's own HTTP proxy is not used."""

import logging
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from pydantic import ValidationError
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import AutoscalingConfig
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import RequestRouter

from sapwood.cluster.calls import HttpRequest, ReplicaLostError, ResponseChunk, to_the_end
from sapwood.cluster.placement import Placement
from sapwood.cluster.replica import Replica
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import LoadError, first_line

ROUTER = "sapwood.cluster.router.AddressedRouter"
QUIET = {"log_level": "WARNING", "enable_access_log": False}
TARGET_REQUESTS = 16  # Serve's own default is 2, which would never let a batch form.
MAX_REQUESTS = 1 << 16  # Serve's limit is set out of reach, since a replica bounds its own queue.
HEALTH_PERIOD_S = 1
CLOSING_S = 30  # For a replica to write the last of its cache, once it has drained.

routers: dict[str, RequestRouter] = {}  # By application. Each has Serve's latest list of replicas.


class RayFleet:
    """The `Fleet` whose replicas Ray Serve runs."""

    def __init__(self, name: str, handle: Any) -> None:
        self._name, self._handle = name, handle.options(method_name="answer", stream=True)

    def members(self) -> list[str]:
        router = routers.get(self._name)
        return [x.unique_id for x in list(router.curr_replicas)] if router else []

    async def ask(self, replica: str, call: HttpRequest) -> AsyncGenerator[ResponseChunk, None]:
        reply, is_open = self._handle.remote(replica, call), True
        try:
            async for chunk in to_the_end(reply):
                yield chunk
            is_open = False
        except (RayError, RayServeException) as error:
            raise ReplicaLostError(first_line(error)) from None
        finally:
            if is_open:
                reply.cancel()

    def close(self) -> None:
        self._handle.shutdown()


def scaling(cluster: ClusterOptions) -> dict[str, Any]:
    fewest, initial, most = cluster.bounds
    if fewest == most:
        return {"num_replicas": initial}
    given = dict(cluster.autoscaling_config or {})
    given.setdefault("target_ongoing_requests", TARGET_REQUESTS)
    bounds = {"min_replicas": fewest, "initial_replicas": initial, "max_replicas": most}
    if own := given.keys() & bounds:
        raise LoadError(f"--autoscaling-config cannot set {min(own)}, which has its own flag")
    if unknown := given.keys() - AutoscalingConfig.model_fields.keys():
        raise LoadError(f"--autoscaling-config has no setting {min(unknown)!r}")
    try:
        return {"autoscaling_config": AutoscalingConfig.model_validate(given | bounds)}
    except ValidationError as error:
        problem = " ".join([*map(str, error.errors()[0]["loc"]), error.errors()[0]["msg"]])
        raise LoadError(f"--autoscaling-config is not valid: {problem}") from None


@contextmanager
def deploy(
    name: str, settings: dict[str, Any], placement: Placement, drain_s: float, *arguments: Any
) -> Iterator[RayFleet]:
    """Returns once all the first replicas have loaded. `arguments` are `Replica`'s."""
    if placement.is_alone:
        settings = settings | {"max_replicas_per_node": 1}
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": placement.num_cpus, "num_gpus": placement.num_gpus},
        max_ongoing_requests=MAX_REQUESTS,
        max_constructor_retry_count=1,
        health_check_period_s=HEALTH_PERIOD_S,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=drain_s + CLOSING_S,
        request_router_config={"request_router_class": ROUTER},
        logging_config=QUIET,
        **settings,
    )
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=QUIET)
    try:
        try:
            handle = serve.run(deployment.bind(*arguments), name=name, route_prefix=None)
        except RuntimeError as error:
            raise LoadError(_cause(name, error)) from None
        with closing(RayFleet(name, handle)) as fleet:
            yield fleet
    finally:
        serve.delete(name)


def _cause(name: str, error: RuntimeError) -> str:
    """Finds a replica's own error, which is the last in its deployment's traceback."""
    status = serve.status().applications.get(name)
    text = "\n".join(x.message for x in status.deployments.values()) if status else ""
    errors = re.findall(r"^[\w.]+(?:Error|Exception): .+", text, re.MULTILINE)
    last = errors[-1] if errors else first_line(text.strip().rpartition("\n")[2] or error)
    kind, _, message = last.partition(": ")
    return message if kind.endswith(LoadError.__name__) else f"a replica failed to start: {last}"
