"""Spends each step's token budget on the requests' backlogs, running requests first."""

import itertools
from bisect import bisect_left, insort
from operator import attrgetter

from sapwood.cache.prefix_cache import PrefixCache
from sapwood.cache.tiers import MAX_FETCHES, Tiers
from sapwood.core.batch import MAX_SCORED_TOKENS
from sapwood.engine.scheduling import admission
from sapwood.engine.scheduling.sequence import Request

Grant = tuple[Request, int]  # A request, and how many tokens of its backlog to compute.

_by_rank = attrgetter("rank")


class Scheduler:
    def __init__(self, cache: PrefixCache, max_running: int) -> None:
        self.cache = cache
        self.tiers: Tiers | None = None
        self.running: list[Request] = []  # Both are sorted by rank.
        self.waiting: list[Request] = []
        self.num_preemptions = 0
        self._max_running = max_running
        self._arrivals = itertools.count()

    def add(self, request: Request) -> None:
        request.rank = (request.priority, next(self._arrivals))
        insort(self.waiting, request, key=_by_rank)

    def remove(self, request: Request) -> None:
        queue = self.waiting if request.page_table is None else self.running
        del queue[bisect_left(queue, request.rank, key=_by_rank)]
        if request.page_table is not None:
            self.save(request)
            self.cache.release(request.page_table)
            request.page_table = None

    def plan(self, budget: int) -> list[Grant]:
        if self.tiers:
            self.tiers.advance()
        has_room = self._reserve_pages()
        # Every running request gets one token, so that a long prompt cannot starve the streams.
        ready = [request for request in self.running if request.backlog]
        step = _Step(spare=budget - len(ready))
        for request in ready:
            step.spare += 1
            step.grant(request)
        if has_room:
            self._admit(step)
        for request in self.waiting[:MAX_FETCHES] if self.tiers else ():
            if request.has_adapter:
                admission.look_up(request, self.cache)
                admission.is_being_fetched(request, self.cache, self.tiers)
        return step.grants

    def confirm(self, request: Request, end: int) -> None:
        """Only tokens whose step has come back enter the cache."""
        if request.page_table is None:  # It was preempted while that step ran.
            return
        start, request.num_confirmed = request.num_confirmed, end
        self.cache.publish(request.page_table, request.tokens, end)
        if start < (num_prompt := len(request.prompt.token_ids)):
            if request.prompt_logprobs:
                depth = request.sampling.params.prompt_logprobs or 0
                self.cache.annotate(request.page_table, request.prompt_logprobs, start, depth)
            if end >= num_prompt:
                self.save(request)

    def save(self, request: Request) -> None:
        if self.tiers and request.page_table:
            self.tiers.save(request.page_table)

    def audit(self) -> None:
        self.cache.audit(request.page_table for request in self.running if request.page_table)

    def _reserve_pages(self) -> bool:
        """Makes room for each running request's tokens. False if some had to give way."""
        before = self.num_preemptions
        for request in list(self.running):
            num_tokens = request.num_computed + request.backlog
            while request.page_table and not self.cache.grow(request.page_table, num_tokens):
                # What the victim computed stays cached for as long as its pages are not needed.
                victim = self.running[-1]
                self.remove(victim)
                victim.num_overtaken = admission.MAX_OVERTAKEN
                insort(self.waiting, victim, key=_by_rank)
                self.num_preemptions += 1
        return self.num_preemptions == before

    def _admit(self, step: "_Step") -> None:
        def is_full() -> bool:
            return step.spare <= 0 or len(self.running) >= self._max_running

        cache = self.cache
        prefilling = [request for request in self.running if request.is_prefilling]
        for request in () if is_full() else admission.in_order(self.waiting, cache):
            if is_full():
                return
            admission.look_up(request, cache)  # Again: an admission can evict.
            if admission.is_being_computed(request, prefilling, cache):
                continue
            if admission.is_being_fetched(request, cache, self.tiers):
                continue
            # A page to spare for each running request, or this one would soon be preempted.
            spare = len(self.running)
            page_table = cache.acquire(request.partition, request.hit, len(request.tokens), spare)
            if page_table is None:
                return
            for earlier in self.waiting[: bisect_left(self.waiting, request.rank, key=_by_rank)]:
                earlier.num_overtaken += 1
            self.remove(request)
            request.admit(page_table)
            insort(self.running, request, key=_by_rank)
            prefilling.append(request)
            step.grant(request)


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
        if request.prompt.image_spans:
            start = request.num_computed
            may_pass = min(self.spare, self._spare_outputs) >= 0
            num_tokens = (
                request.prompt.chunk_end(start, start + num_tokens, may_pass=may_pass) - start
            )
        self.spare -= num_tokens
        self._spare_outputs -= max(0, num_tokens - num_unscored - 1)
        self.grants += [(request, num_tokens)] if num_tokens else []
