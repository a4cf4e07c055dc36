"""The options of several replicas behind one endpoint."""

from dataclasses import dataclass

from sapwood.core.options import Options, count, option


@dataclass
class ClusterOptions(Options):
    data_parallel_size: int = option(1, "how many replicas", parse=count, aliases=("dp-size", "dp"))
    ray_address: str | None = option(None, "a Ray cluster to run them on")

    @property
    def is_wanted(self) -> bool:
        return self.data_parallel_size > 1 or self.ray_address is not None
