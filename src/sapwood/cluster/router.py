"""Has Serve send each call to the replica that the gateway chose."""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from sapwood.cluster import fleet


class AddressedRouter(RequestRouter):
    """Routes a call to the replica that its first argument names.

    Serve copies this module by value, so shared state must live in another.
    """

    def initialize_state(self, **_: Any) -> None:
        fleet.routers[self.app_name] = self

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        named = (x for x in candidate_replicas if x.replica_id.unique_id == pending_request.args[0])
        # If that replica has just left, another declines the call, and the gateway chooses again.
        chosen = next(named, candidate_replicas[0])
        # Serve would otherwise ask for the load, and one stuck replica would hold up all routing.
        self.replica_queue_len_cache.update(chosen.replica_id, 0)
        return [[chosen]]
