"""Spends each step's token budget on the requests' backlogs, running requests first."""

import itertools
from bisect import bisect_left, insort
from operator import attrgetter

from sapwood.cache.prefix_cache import PrefixCache
from sapwood.core.batch import MAX_SCORED_TOKENS
from sapwood.engine.request import Request

Grant = tuple[Request, int]  # A request, and how many tokens of its backlog to compute.

_by_rank = attrgetter("rank")


class Scheduler:
    def __init__(self, cache: PrefixCache, max_running: int) -> None:
        self.cache = cache
        self.running: list[Request] = []  # Both are sorted by rank.
        self.waiting: list[Request] = []
        self.num_preemptions = 0
        self._max_running = max_running
        self._arrivals = itertools.count()

    def add(self, request: Request) -> None:
        request.rank = (request.priority, next(self._arrivals))
        insort(self.waiting, request, key=_by_rank)

    def remove(self, request: Request) -> None:
        queue = self.waiting if request.lease is None else self.running
        del queue[bisect_left(queue, request.rank, key=_by_rank)]
        if request.lease is not None:
            self.cache.release(request.lease)
            request.lease = None

    def plan(self, budget: int) -> list[Grant]:
        has_room = self._reserve_pages()
        # Every running request gets one token, so that a long prompt cannot starve the streams.
        ready = [request for request in self.running if request.backlog]
        step = _Step(spare=budget - len(ready))
        for request in ready:
            step.spare += 1
            step.grant(request)
        if has_room:
            self._admit(step)
        return step.grants

    def confirm(self, request: Request, end: int) -> None:
        """Only tokens whose step has come back enter the cache."""
        if request.lease is not None:  # It may have been preempted while that step ran.
            request.num_confirmed = end
            self.cache.publish(request.lease, request.tokens, end)

    def audit(self) -> None:
        self.cache.audit(request.lease for request in self.running if request.lease)

    def _reserve_pages(self) -> bool:
        """Makes room for each running request's tokens. False if some had to give way."""
        before = self.num_preemptions
        for request in list(self.running):
            num_tokens = request.num_computed + request.backlog
            while request.lease and not self.cache.grow(request.lease, num_tokens):
                # What the victim computed stays cached for as long as its pages are not needed.
                victim = self.running[-1]
                self.remove(victim)
                insort(self.waiting, victim, key=_by_rank)
                self.num_preemptions += 1
        return self.num_preemptions == before

    def _admit(self, step: "_Step") -> None:
        for request in self.waiting[: self._max_running - len(self.running)]:
            if step.spare <= 0:
                return
            hit = self.cache.match(request.cache_salt, request.tokens, request.first_output)
            if self._is_being_computed(request, hit.num_tokens):
                continue
            # A page to spare for each running request, or this one would soon be preempted.
            spare = len(self.running)
            lease = self.cache.acquire(request.cache_salt, hit, len(request.tokens), spare)
            if lease is None:
                return
            self.remove(request)
            request.lease = lease
            request.num_computed = request.num_confirmed = hit.num_tokens
            if request.num_cached_tokens is None:
                request.num_cached_tokens = hit.num_tokens
            insort(self.running, request, key=_by_rank)
            step.grant(request)

    def _is_being_computed(self, request: Request, num_cached: int) -> bool:
        """Whether waiting for a running request would add a page or more to this one's hit."""
        end = num_cached + self.cache.page_tokens
        if not self.cache.enabled or end > request.first_output:
            return False
        return any(
            other.num_confirmed < end
            and other.cache_salt == request.cache_salt
            and other.tokens[num_cached:end] == request.tokens[num_cached:end]
            and other.tokens[:num_cached] == request.tokens[:num_cached]
            for other in self.running
        )


class _Step:
    def __init__(self, spare: int) -> None:
        self.grants: list[Grant] = []
        self.spare = spare
        self._spare_outputs = MAX_SCORED_TOKENS

    def grant(self, request: Request) -> None:
        num_unscored = max(0, request.first_output - request.num_computed)
        num_tokens = max(
            1, min(request.backlog, self.spare, num_unscored + self._spare_outputs + 1)
        )
        self.spare -= num_tokens
        self._spare_outputs -= max(0, num_tokens - num_unscored - 1)
        self.grants.append((request, num_tokens))
