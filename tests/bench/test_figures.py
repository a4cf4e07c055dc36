"""The arithmetic, on outcomes whose times are made up."""

import heapq
from itertools import pairwise
from statistics import mean, stdev

import pytest

from sapwood.bench import capacity
from sapwood.bench.arrivals import Load
from sapwood.bench.calls import CHAT, Call
from sapwood.bench.checks import judge
from sapwood.bench.client import Outcome
from sapwood.bench.events import Choice, Reply, ToolCall
from sapwood.bench.figures import summarise
from sapwood.bench.results import Run, Target

CALLS = [Call(CHAT, {})] * 400


def outcome(due, ttft, tpot, failure=None):
    """Eleven tokens, in three chunks."""
    times = [due + ttft + tokens * tpot for tokens in (0, 5, 10)]
    return Outcome(0, due, times[-1], times, Reply(output_tokens=11), failure=failure)


def test_figures_count_tokens_and_only_useful_work():
    outcomes = [outcome(0, ttft, 0.1) for ttft in range(1, 10)]
    outcomes += [outcome(0, 1, 0.1, "broken"), outcome(0, 5, 0.3)]
    found = summarise(outcomes, Target(limits_s={"ttft": 5.5, "tpot": 0.2}), must_be_steady=False)
    assert (found.completed, found.failed, found.good, found.output_tokens) == (10, 1, 5, 110)
    assert (found.goodput_per_s, found.good_tokens_per_s) == (0.5, 5.5)
    assert [x for _, x in found.ttft_s] == pytest.approx([5, 8.55, 8.91])
    assert (found.tpot_s.p50, found.chunk_gap_s.p50, found.e2e_s.p50) == pytest.approx(
        (0.1, 0.5, 6.5)
    )
    assert found.cached_tokens is None


def test_arrivals_have_their_rate_and_shape():
    gaps = [b - a for a, b in pairwise(Load("poisson", 20).offsets(CALLS, 0))]
    assert mean(gaps) == pytest.approx(0.05, rel=0.02)
    assert stdev(gaps) == pytest.approx(0.05, rel=0.15)
    assert Load("bursts", 2, 3).offsets(CALLS[:7], 0) == [0, 0, 0, 1.5, 1.5, 1.5, 3]
    turns = [Call(CHAT, {}, follows=bool(index % 2)) for index in range(6)]
    assert Load("bursts", 1).offsets(turns, 0) == [0, 2, 4]


def find_capacity(start, ttft_limit):
    """Of a queue with 4 slots that takes 0.2 s a request: 20 a second."""
    trials, target = [], Target(limits_s={"ttft": ttft_limit})

    def trial(rate):
        free, outcomes = [0.0] * 4, []
        for due in Load("poisson", rate).offsets(CALLS, 0):
            outcomes.append(outcome(due, max(0, heapq.heappop(free) - due) + 0.1, 0.01))
            heapq.heappush(free, outcomes[-1].ended)
        setting = {"server": "s", "cache": "cold", "load": rate, "offered_per_s": rate}
        figures = dict(summarise(outcomes, target, must_be_steady=True))
        trials.append(Run.model_construct(interrupted=False, **setting, **figures))
        return trials[-1]

    capacity.search(trial, start)
    return capacity.conclude(trials)


@pytest.mark.parametrize("start", [1, 300])
def test_capacity_is_what_the_server_can_keep_up_however_loose_the_target(start):
    loose, tight = find_capacity(start, 1000), find_capacity(start, 0.2)
    assert (loose.rate_per_s, loose.limit) == (pytest.approx(20, rel=0.1), "queue grew")
    assert 5 < tight.rate_per_s < 16
    assert tight.limit == "too slow"
    assert find_capacity(start, 0.05).rate_per_s is None


SCHEMA = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
ANSWER = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
TOOL = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]}


@pytest.mark.parametrize(
    ("body", "choice", "fault"),
    [
        (ANSWER, Choice('{"n": 1}'), None),
        (ANSWER, Choice('{"n": "1"}'), "the reply breaks its schema's 'type'"),
        (ANSWER, Choice('{"n": NaN}'), "the reply is not JSON"),
        (ANSWER, Choice("{", {}, "length"), "the reply is not JSON (cut by the token limit)"),
        (TOOL, Choice("prose"), None),
        (TOOL, Choice("", {0: ToolCall("f", "{}")}), "a tool call breaks its schema's 'required'"),
        (TOOL, Choice("", {0: ToolCall("g")}), "the reply calls a tool that was not offered"),
        (
            {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            Choice("[]"),
            "the reply breaks its schema's 'type'",
        ),
    ],
)
def test_replies_are_held_to_their_schemas(body, choice, fault):
    assert judge(body, Reply({0: choice}), None) == fault


def test_a_schema_cannot_reach_outside_itself(tmp_path):
    (path := tmp_path / "anything.json").write_text("{}")
    body = {"structured_outputs": {"json": {"$ref": path.as_uri()}}}
    assert "cannot be checked" in judge(body, Reply({0: Choice("1")}), None)
