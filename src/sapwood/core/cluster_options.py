"""The options of several replicas behind one endpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sapwood.core.errors import LoadError
from sapwood.core.options import Options, count, json_object, option


@dataclass
class ClusterOptions(Options):
    data_parallel_size: int | None = option(
        None,
        "how many replicas to start (default: --min-replicas, or 1)",
        parse=count,
        aliases=("dp-size", "dp"),
    )
    ray_address: str | None = option(
        None, "HOST:PORT or auto: a Ray cluster to run them on (default: this machine alone)"
    )
    min_replicas: int | None = option(
        None, "fewest to scale down to (default: as many as start)", parse=count
    )
    max_replicas: int | None = option(
        None, "most to scale up to (default: as many as start)", parse=count
    )
    autoscaling_config: Mapping[str, Any] | None = option(
        None,
        "JSON object of Ray Serve's other autoscaling settings, such as target_ongoing_requests",
        parse=json_object,
    )
    routing: str = option(
        "prefix",
        "prefix sends a request where its beginning is cached",
        choices=("prefix", "round_robin"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        fewest, initial, most = self.bounds
        if self.max_replicas and self.min_replicas and fewest > most:
            raise LoadError(f"--min-replicas {fewest} is above --max-replicas {most}")
        if not fewest <= initial <= most:
            side = f"below --min-replicas {fewest}" if initial < fewest else None
            raise LoadError(
                f"--data-parallel-size {initial} is {side or f'above --max-replicas {most}'}"
            )
        if self.autoscaling_config is not None and fewest == most:
            raise LoadError("--autoscaling-config needs --max-replicas above --min-replicas")
        if self.routing != ClusterOptions.routing and not self.is_wanted:
            raise LoadError("--routing needs several replicas: set --data-parallel-size")
        if self.ray_address is not None and (not self.ray_address or "://" in self.ray_address):
            raise LoadError(
                "--ray-address must be auto, or the head's HOST:PORT; ray:// cannot stream, "
                "so run this on one of the cluster's machines"
            )

    @property
    def bounds(self) -> tuple[int, int, int]:
        """The fewest replicas, how many start, and the most."""
        initial = self.data_parallel_size or self.min_replicas or 1
        return self.min_replicas or initial, initial, self.max_replicas or initial

    @property
    def is_wanted(self) -> bool:
        return self.bounds[2] > 1 or self.ray_address is not None
