"""What each replica asks Ray for, and how replicas on one machine divide it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sapwood.backends import machine
from sapwood.backends.choice import resolve
from sapwood.backends.registry import all_backends
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import LoadError
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """The resources that each replica asks Ray for."""

    device: str
    num_cpus: int = 0
    num_gpus: int = 0
    num_sharing: int | None = 1  # Replicas on a machine. None: as many as have room for threads.
    is_alone: bool = False  # Ray must keep other replicas off its machine.
    num_bundles: int = 1  # Ranks that Ray places, each with the resources above.

    def settings(self) -> dict[str, Any]:
        """For `serve.deployment`."""
        actor = {"ray_actor_options": {"num_cpus": self.num_cpus, "num_gpus": self.num_gpus}}
        if self.num_bundles > 1:  # The replica's actor is rank 0, and starts the others.
            bundle = {k: x for k, x in {"CPU": self.num_cpus, "GPU": self.num_gpus}.items() if x}
            bundles = [bundle] * self.num_bundles
            return actor | {"placement_group_bundles": bundles, "placement_group_strategy": "PACK"}
        return actor | ({"max_replicas_per_node": 1} if self.is_alone else {})

    def fit(self, engine: EngineOptions, rank: int) -> EngineOptions:
        """The options of one replica, on the machine where it runs."""
        # With one seed, replicas would draw the same replies to the same prompts.
        seed = None if engine.seed is None else engine.seed + rank
        launcher = "ray" if self.num_bundles > 1 else "mp" if engine.num_ranks > 1 else None
        engine = replace(
            engine, device=self.device, seed=seed, distributed_executor_backend=launcher
        )
        num_cores = machine.default_threads()
        num_sharing = self.num_sharing or num_cores // self.num_cpus
        if self.device != "cpu" or num_sharing < 2:
            return engine
        # Memory is taken only as it is used, so each would otherwise count on the same half.
        share = machine.available_bytes() // 2 // num_sharing
        return replace(
            engine,
            threads=engine.threads or max(1, num_cores // num_sharing),
            kv_cache_memory_bytes=engine.kv_cache_memory_bytes or share,
        )


def place(
    engine: EngineOptions, cluster: ClusterOptions, offered: Mapping[str, float] | None
) -> Placement:
    """Chooses each replica's resources. `offered` is those of all Ray's machines, if known."""
    is_local, most, size = cluster.ray_address is None, cluster.bounds[2], engine.num_ranks
    num_gpus, device = int((offered or {}).get("GPU", 0)), engine.device
    if device == "tpu":
        raise LoadError("--device tpu has no replicas: run one server on each TPU host")
    if device == "auto" and (is_local or offered is None):
        device = resolve(EngineOptions(engine.model, backend=engine.backend)).device
    elif device == "auto":
        takes_gpu = engine.backend == "auto" or "cuda" in all_backends()[engine.backend].devices
        device = "cuda" if num_gpus and takes_gpu else "cpu"
    spans = size > 1 and not is_local and engine.distributed_executor_backend != "mp"
    if is_local and engine.distributed_executor_backend == "ray":
        logger.warning("--distributed-executor-backend ray has no effect without --ray-address")

    if device == "cuda":
        if is_local and most * size > num_gpus:
            flag = "--max-replicas" if cluster.max_replicas else "--data-parallel-size"
            raise LoadError(f"{flag} {most} needs {most * size} GPUs, and there are {num_gpus}")
        is_sized = engine.hicache_ratio or engine.hicache_size or engine.kv_offloading_size
        if engine.enable_hierarchical_cache and not is_sized:
            logger.warning("each replica's host tier may take half of memory: set --hicache-size")
        return Placement(device, num_gpus=1 if spans else size, num_bundles=size if spans else 1)
    if is_local:
        if most * (engine.threads or 1) > (num_cores := machine.default_threads()):
            logger.warning("%d replicas have more threads than the %d cores here", most, num_cores)
        return Placement(device, num_sharing=most)
    if spans and engine.backend == "torch":
        return Placement(device, engine.threads or 1, num_sharing=None, num_bundles=size)
    if engine.threads:
        return Placement(device, num_cpus=engine.threads, num_sharing=None)
    return Placement(device, num_cpus=1, is_alone=True)
