"""Follows each submitted group of requests, and hands its updates to its listener."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from sapwood.core.errors import EngineError
from sapwood.core.outputs import Update
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.inputs.spec import RequestId
from sapwood.engine.messages import AbortRequests, AddRequests, EngineOutput
from sapwood.engine.outputs.processor import OutputProcessor

Listener = Callable[[Update], None]


@dataclass
class _Submission:
    """A group that has been submitted, and has requests that are not finished."""

    group: RequestGroup
    listener: Listener
    held_back: deque[int]  # Positions in the group that the engine has not been given yet.
    in_engine: dict[RequestId, OutputProcessor] = field(default_factory=dict)


class RequestTracker:
    """Gives each submitted request exactly one last update. Any thread may call it.

    A client's group enters the engine at most `max_in_engine` requests at a time. So a long list
    of prompts leaves room for other clients, and takes turns with them in the queue.
    """

    def __init__(
        self, post: Callable[[AddRequests | AbortRequests], None], max_in_engine: int
    ) -> None:
        self.num_held_back = 0
        self._post, self._max_in_engine = post, max_in_engine
        self._submissions: dict[int, _Submission] = {}
        self._lock = threading.RLock()  # A listener may abort.

    def submit(self, group: RequestGroup, listener: Listener) -> None:
        with self._lock:
            if group.id in self._submissions:
                raise ValueError("these requests are already running")
            submission = _Submission(group, listener, deque(range(len(group.specs))))
            self._submissions[group.id] = submission
            self.num_held_back += len(group.specs)
            self._advance(submission)

    def abort(self, group: RequestGroup) -> None:
        """Harmless for a group that has finished, or was never submitted."""
        with self._lock:
            group.has_ended = True
            if submission := self._submissions.get(group.id):
                self._post(AbortRequests(list(submission.in_engine)))
                self._end(submission, self._take_held_back(submission), "abort")

    def deliver(self, outputs: Iterable[EngineOutput]) -> None:
        for output in outputs:
            request_id = output.request_id
            submission = self._submissions.get(request_id.group)
            # A request that a stop string has ended may still have a step in flight.
            if not (submission and (processor := submission.in_engine.get(request_id))):
                continue
            if (update := processor.process(output)).finish_reason:
                with self._lock:
                    if not output.finish_reason:
                        self._post(AbortRequests([request_id]))
                    del submission.in_engine[request_id]
                    self._advance(submission)
            submission.listener(update)

    def fail_all(self, message: str) -> None:
        with self._lock:
            for submission in list(self._submissions.values()):
                positions = [request_id.position for request_id in submission.in_engine]
                submission.in_engine.clear()
                positions += self._take_held_back(submission)
                self._end(submission, positions, "error", EngineError(message))

    def _advance(self, submission: _Submission) -> None:
        """Fills the group's room in the engine, and forgets the group once nothing is left."""
        group, added = submission.group, []
        most = self._max_in_engine if group.is_limited else len(group.specs)
        while submission.held_back and len(submission.in_engine) < most:
            spec = group.specs[position := submission.held_back.popleft()]
            submission.in_engine[spec.request_id] = OutputProcessor(spec, group.texts[position])
            added.append((spec, group.take_matcher(position)))
        if added:
            self.num_held_back -= len(added)
            self._post(AddRequests(added))
        elif not submission.in_engine:
            del self._submissions[group.id]
            group.has_ended = True

    def _take_held_back(self, submission: _Submission) -> list[int]:
        positions, submission.held_back = list(submission.held_back), deque()
        self.num_held_back -= len(positions)
        return positions

    def _end(
        self,
        submission: _Submission,
        positions: list[int],
        reason: str,
        error: EngineError | None = None,
    ) -> None:
        self._advance(submission)
        for position in positions:
            submission.listener(Update(position, finish_reason=reason, error=error))
