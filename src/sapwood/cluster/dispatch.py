"""Gets a request its reply, from another replica if one dies or is full before the reply begins."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

from sapwood.cluster.calls import Fleet, HttpRequest, ReplicaLostError, ResponseChunk
from sapwood.cluster.policy import RoutingPolicy
from sapwood.cluster.replica_set import POLL_S, ReplicaSet, ReplicaState
from sapwood.cluster.routing_key import RoutingKey

MAX_DEATHS = 3  # Of replicas under one request, which may itself be what kills them.
MAX_WAIT_S = 120  # How long a request waits for a replica to load, when none is left.
RESPONSE_ID = re.compile(rb'"id": ?"(resp_[^"]+)"')


class Dispatcher:
    """Sends each request to the replica that the policy chooses, and retries elsewhere."""

    def __init__(self, fleet: Fleet, replica_set: ReplicaSet, policy: RoutingPolicy) -> None:
        self._fleet, self._replica_set, self._policy = fleet, replica_set, policy
        self.num_routed: Counter[str] = Counter()
        self.num_retried = Counter({"lost": 0, "full": 0})

    async def reply(
        self, call: HttpRequest, routing_key: RoutingKey
    ) -> AsyncGenerator[ResponseChunk, None]:
        full: set[str] = set()
        num_deaths, has_begun = 0, False
        while True:
            replica, member = await self._choose(call, routing_key, full)
            member.num_requests += 1
            try:
                async with aclosing(self._fleet.ask(replica, call)) as chunks:
                    async for chunk in chunks:
                        if chunk.status == 503 and self._candidates(routing_key, full | {replica}):
                            full.add(replica)
                            self.num_retried["full"] += 1
                            break
                        if not has_begun and call.scope["path"] == "/v1/responses":
                            self._note_response(chunk, replica)
                        has_begun = True
                        yield chunk
                    else:
                        return
            except ReplicaLostError as error:
                self._replica_set.suspend(replica, error)
                if has_begun:
                    raise ReplicaLostError("the replica was lost partway through") from None
                if (num_deaths := num_deaths + 1) == MAX_DEATHS:
                    raise ReplicaLostError(f"{num_deaths} replicas were lost on it") from None
                self.num_retried["lost"] += 1
            finally:
                member.num_requests -= 1

    async def _choose(
        self, call: HttpRequest, routing_key: RoutingKey, full: set[str]
    ) -> tuple[str, ReplicaState]:
        deadline = time.monotonic() + MAX_WAIT_S
        while not (
            members := self._candidates(routing_key, full) or self._candidates(routing_key, ())
        ):
            if time.monotonic() > deadline:
                raise ReplicaLostError("no replica is ready")
            await asyncio.sleep(POLL_S)
        loads = {name: member.num_requests for name, member in members.items()}
        replica, reason = self._policy.choose(routing_key, loads)
        if call.scope["path"] != "/cache/explain":  # That route only asks what would happen.
            self._policy.note_sent(routing_key, replica)
            self.num_routed[reason] += 1
        return replica, members[replica]

    def _candidates(
        self, routing_key: RoutingKey, without: Collection[str]
    ) -> dict[str, ReplicaState]:
        members = self._replica_set.ready()
        if (owner := self._policy.owner(routing_key)) in self._fleet.members():
            members = {k: x for k, x in members.items() if k == owner}
        able = {
            k: x for k, x in members.items() if not self._replica_set.lacks(k, routing_key.adapter)
        }
        return {k: x for k, x in (able or members).items() if k not in without}

    def _note_response(self, first: ResponseChunk, replica: str) -> None:
        if first.status == 200 and (found := RESPONSE_ID.search(first.body)):
            self._policy.note_response(found[1].decode(), replica)
