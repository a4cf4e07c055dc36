"""Builds the Serve application: one deployment of replicas, with a router of its own."""

import hashlib
from typing import Any

from pydantic import ValidationError
from ray import serve
from ray.experimental import internal_kv
from ray.serve.config import AutoscalingConfig

from sapwood.cluster.connection import log_as
from sapwood.cluster.placement import Placement
from sapwood.cluster.replica import Replica
from sapwood.cluster.router import PrefixRouter
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import LoadError
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions

# Serve copies by value the module that this path names, so the path must not be the router's own.
ROUTER = f"{__name__}.{PrefixRouter.__name__}"
QUIET = {"log_level": "WARNING", "enable_access_log": False}
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # Each hop between threads delays a token.
}
# Serve's limit is out of reach: it counts calls, not choices, and would shut out a call to cancel.
MAX_REQUESTS = 1 << 16
HEALTH_PERIOD_S = 0.5
TARGET_REQUESTS = 16  # Serve's own default is 2, which would never let a batch form.
MIN_QUEUE = 256  # Serve counts a burst of requests as waiting, even if there is room for them.
CLOSING_S = 30  # For a replica to write the last of its cache, once it has drained.


class AdapterChanges:
    """A `SharedSet` of keys in the store of Ray's head, for one application of one model."""

    def __init__(self, app_name: str, engine: EngineOptions) -> None:
        scope = hashlib.sha256(repr((app_name, engine.model, engine.lora_dir)).encode())
        self._prefix = f"sapwood-adapters-{scope.hexdigest()[:16]}"

    def copy(self) -> set[str]:
        keys = internal_kv._internal_kv_list(self._prefix)
        return {key.decode().removeprefix(self._prefix) for key in keys}

    def add(self, entry: str) -> None:
        internal_kv._internal_kv_put(self._prefix + entry, b"1")

    def discard(self, entry: str) -> None:
        internal_kv._internal_kv_del(self._prefix + entry)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True)


class ServeReplica(Replica):
    """A replica that Serve starts, ranks, checks and stops."""

    def __init__(
        self,
        engine: EngineOptions,
        server: ServerOptions,
        cluster: ClusterOptions,
        placement: Placement,
    ) -> None:
        context = serve.get_replica_context()
        log_as(f"replica {(name := context.replica_tag)}")
        changes = AdapterChanges(context.app_name, engine)
        super().__init__(name, placement.fit(engine, context.rank.rank), server, cluster, changes)

    async def record_replica_metadata(self) -> dict[str, Any]:
        return self.settings

    async def reconfigure(self, user_config: None, rank: Any) -> None:
        self.rank = rank.rank

    def __del__(self) -> None:
        """Serve calls this once the requests have drained."""
        self.close()


def build(
    engine: EngineOptions,
    server: ServerOptions,
    cluster: ClusterOptions,
    placement: Placement,
    environment: dict[str, str],
) -> Any:
    settings = scaling(cluster) | placement.settings()
    settings["ray_actor_options"]["runtime_env"] = {"env_vars": ENVIRONMENT | environment}
    return serve.deployment(
        ServeReplica,
        name="Sapwood",
        max_ongoing_requests=MAX_REQUESTS,
        max_queued_requests=max(MIN_QUEUE, server.max_num_queued_reqs),
        max_constructor_retry_count=1,
        health_check_period_s=HEALTH_PERIOD_S,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=server.shutdown_timeout + CLOSING_S,
        request_router_config={"request_router_class": ROUTER},
        logging_config=QUIET,
        **settings,
    ).bind(engine, server, cluster, placement)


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
