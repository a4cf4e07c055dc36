"""The replicas that may be sent requests, and how busy each is."""

import asyncio
import itertools
import logging
from contextlib import suppress
from dataclasses import dataclass

from sapwood.cluster.adapters import AdapterSync
from sapwood.cluster.calls import Fleet, HttpRequest, ReplicaLostError, ask_whole
from sapwood.cluster.policy import RoutingPolicy

logger = logging.getLogger(__name__)

POLL_S = 0.05
PROBE_TIMEOUT_S = 10
PROBE_PAUSE_S = 1


@dataclass
class ReplicaState:
    """What the gateway knows of one replica."""

    # The `engine` label: the lowest number that was free, so that labels do not pile up.
    index: int
    is_ready: bool = False
    num_requests: int = 0
    joining: asyncio.Task[None] | None = None


class ReplicaSet:
    """Tracks replicas as they join, fail and leave."""

    def __init__(self, fleet: Fleet, policy: RoutingPolicy, adapters: AdapterSync) -> None:
        self._fleet, self._policy, self._adapters = fleet, policy, adapters
        self._members: dict[str, ReplicaState] = {}

    def ready(self) -> dict[str, ReplicaState]:
        running = self._fleet.members()
        return {k: x for k, x in self._members.items() if x.is_ready and k in running}

    def lacks(self, replica: str, adapter: str | None) -> bool:
        return adapter in self._adapters.lacking.get(replica, ())

    def suspend(self, replica: str, why: object) -> None:
        """Sends a replica nothing until it has passed a health check and caught up."""
        if (member := self._members.get(replica)) and member.is_ready:
            member.is_ready = False
            logger.warning("lost replica %s: %s", replica, why)

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                running = self._fleet.members()
                for replica in self._members.keys() - running:
                    self._remove(replica)
                for replica in running:
                    member = self._members.get(replica) or self._add(replica)
                    if not member.is_ready and (not member.joining or member.joining.done()):
                        member.joining = tasks.create_task(self._join(replica, member))
                await asyncio.sleep(POLL_S)

    def _add(self, replica: str) -> ReplicaState:
        taken = {member.index for member in self._members.values()}
        self._members[replica] = ReplicaState(next(i for i in itertools.count() if i not in taken))
        self._policy.welcome(replica)
        return self._members[replica]

    def _remove(self, replica: str) -> None:
        if joining := self._members.pop(replica).joining:
            joining.cancel()
        self._policy.forget(replica)
        self._adapters.lacking.pop(replica, None)
        logger.info("replica %s has left; %d ready", replica, len(self.ready()))

    async def _join(self, replica: str, member: ReplicaState) -> None:
        with suppress(ReplicaLostError):
            health = await ask_whole(
                self._fleet, replica, HttpRequest.get("/health"), PROBE_TIMEOUT_S
            )
            if health.status == 200:
                async with self._adapters.lock:
                    await self._adapters.catch_up(replica)
                    member.is_ready = True
                logger.info("replica %s has joined; %d ready", replica, len(self.ready()))
                return
        await asyncio.sleep(PROBE_PAUSE_S)
