"""No body leaves state that fails another, and what multiplies within a body is bounded."""

import json
import threading
from contextlib import closing

import pytest

from sapwood.engine import core
from sapwood.engine.inputs import group, processor
from sapwood.server import response_store as store
from sapwood.server.middleware import limits
from sapwood.server.replies import size_limits
from tests.support.http import begin, call, wait_until
from tests.support.server import Running

TEXT, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
HELLO = {"messages": [{"role": "user", "content": "hi"}]}
LONG_ARRAY = {"type": "array", "items": {"const": "x" * 99}, "minItems": 999}
SHORT = {"input": "hi", "max_output_tokens": 1}


@pytest.fixture(scope="module")
def shared(tiny):
    with Running(tiny) as running:
        yield running


def test_choices_that_are_refused_leave_the_queue_as_it_was(tiny):
    with Running(tiny, max_num_seqs=1, max_num_queued_reqs=2) as server:
        executor, may_run = server.engine.core.executor, threading.Event()
        launch = executor.launch
        executor.launch = lambda batch: may_run.wait(60) and launch(batch)
        body = json.dumps({"prompt": ["a", "b"], "n": 2}).encode()
        late = begin(server.port, TEXT, b"", headers={"Content-Length": str(len(body))})
        wait_until(lambda: server.service.queue_limit.num_inside == 1)
        with closing(late), closing(begin(server.port, TEXT, body)) as first:
            wait_until(lambda: server.service.queue_limit.num_inside == 5)
            late.send(body)
            assert late.getresponse().status == 503
            may_run.set()
            assert len(json.loads(first.getresponse().read())["choices"]) == 4
        assert call(server.port, "/health")[0] == 200


def test_a_lexer_error_stays_with_the_body_that_caused_it(server):
    body = {"prompt": "a", "regex": "(?s:.*[a-m].{60})b", "seed": 0}
    mild = body | {"max_tokens": 5, "allowed_token_ids": [106]}
    status, reply = call(server.port, TEXT, body | {"max_tokens": 50})
    assert (status, "the grammar" in reply["error"]["message"]) == (400, True)
    assert call(server.port, TEXT, mild)[1]["choices"][0]["text"] == "zzzzz"


def test_the_most_optional_properties_can_be_followed(shared):
    properties = {f"p{i}": {"type": "boolean"} for i in range(500)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    body = {"prompt": "a", "json_schema": schema, "max_tokens": 900, "n": 4, "seed": 1}
    status, reply = call(shared.port, TEXT, body)
    assert status == 200
    objects = [json.loads(choice["text"]) for choice in reply["choices"]]
    assert any(objects) and all(x.keys() <= properties.keys() for x in objects)


def test_masks_that_wait_for_a_later_step_change_no_reply(shared, monkeypatch):
    body = {"prompt": "a", "regex": "[a-z]{9}, then [0-9]{3}", "n": 5, "seed": 1, "max_tokens": 30}
    expected = call(shared.port, TEXT, body)[1]["choices"]
    monkeypatch.setattr(core, "GROUP_MASKS_S", 1e-9)
    executor, sizes = shared.engine.core.executor, []
    launch = executor.launch
    monkeypatch.setattr(executor, "launch", lambda batch: sizes.append(len(batch)) or launch(batch))
    assert call(shared.port, TEXT, body)[1]["choices"] == expected
    assert sizes.count(1) > 10


@pytest.mark.parametrize(("name", "limit"), [("MAX_BYTES", 50_000), ("MAX_RESPONSES", 4)])
def test_a_full_store_drops_the_responses_of_the_key_that_holds_most(
    tiny, monkeypatch, name, limit
):
    monkeypatch.setattr(store, name, limit)
    with Running(tiny, api_key=["a", "b"]) as server:

        def ask(key, path, body=None):
            return call(server.port, path, body, headers={"x-api-key": key})

        own = ask("a", RESPONSES, SHORT)[1]["id"]
        large = SHORT | {"metadata": {"x": "x" * 10_000}}
        first, *_, last = [ask("b", RESPONSES, large)[1]["id"] for _ in range(9)]
        asked = ("a", own), ("b", first), ("b", last), ("b", own)
        assert [ask(key, f"{RESPONSES}/{x}")[0] for key, x in asked] == [200, 404, 200, 404]


def test_stored_history_has_the_limits_of_a_body(shared):
    item, previous = {"role": "user", "content": "hi", "unused": [[]] * 150_000}, None
    statuses = []
    for _ in range(3):
        body = SHORT | {"input": [item], "previous_response_id": previous}
        status, reply = call(shared.port, RESPONSES, body)
        statuses, previous = [*statuses, status], reply.get("id")
    assert (statuses, reply["error"]["param"]) == ([200, 200, 400], "previous_response_id")


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
@pytest.mark.parametrize(
    ("param", "field"),
    [
        ("metadata", '"metadata": {"a": [%s]}'),
        ("tools", '"tools": [{"type": "function", "name": "f", "x": %s}]'),
        ("text", '"text": {"format": {"type": "text", "x": %s}}'),
    ],
)
def test_a_reply_never_repeats_a_number_that_json_lacks(shared, number, param, field):
    status, reply = call(shared.port, RESPONSES, f'{{"input": "a", {field % number}}}'.encode())
    assert (status, reply["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": ["a"] * 9, "logit_bias": {"5": 1}, "max_tokens": 1}),
        ("/generate", {"text": ["a"] * 9, "sampling_params": {"max_new_tokens": 1}}),
    ],
)
def test_what_prompts_share_is_built_once(shared, monkeypatch, path, body):
    build, built = processor.Sampling, []
    monkeypatch.setattr(processor, "Sampling", lambda *x: built.append(x) or build(*x))
    assert (call(shared.port, path, body)[0], len(built)) == (200, 1)


def each_its_own(settings):
    return {"text": ["a"] * len(settings), "sampling_params": settings}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (TEXT, {"stop_regex": "(?:" + "[ab]c" * 200 + "){9999}"}, "written out"),
        (TEXT, {"stop_regex": [f"(?:[ab]c{i}){{9999}}" for i in range(4)]}, "written out"),
        (TEXT, {"stop_regex": r"(?fi)[\w]{9999}"}, "written out"),
        (TEXT, {"stop_regex": "(?x)a{9#\n99999}"}, "repeats over"),
        ("/generate", each_its_own([{"stop_regex": f"a{i}{{9999}}"} for i in range(9)]), "written"),
        (TEXT, {"regex": "(a{1000}){1000}"}, "forces over"),
        (TEXT, {"json_schema": LONG_ARRAY}, "forces over"),
        (TEXT, {"regex": "[ab](xyz ){20000}"}, "forces over"),
        (TEXT, {"bad_words": ["1" * i for i in range(1, 300)]}, "different lengths"),
        (TEXT, {"prompt": [[5] * 1000] * 8, "n": 8, "prompt_logprobs": 20}, "logprobs"),
        (TEXT, {"prompt": [5] * 1000, "n": 99, "logprobs": 20, "echo": True}, "logprobs"),
        ("/generate", {"text": ["a", "b"], "rid": "x" * 2000}, "rid"),
        ("/detokenize", {"tokens": [5] * 300_000}, "limit"),
        (TEXT, {"x": [0] * 1_210_000}, "values"),
        (TEXT, {"x": dict.fromkeys(map(str, range(410_000)), 0)}, "keys"),
        (TEXT, {"x": [0.5] * 310_000}, "fractions"),
        (TEXT, {"x": [10**4000] * 200}, "digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_past_a_limit_is_refused_with_the_cause(shared, path, body, cause):
    status, reply = call(shared.port, path, {"prompt": "a"} | body)
    assert (status, cause in reply["error"]["message"]) == (400, True), reply


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("prompt tokens", {"prompt": [[5] * 40] * 3}),
        ("prompt tokens, counted for each choice", {"prompt": [5] * 40, "n": 3}),
        ("characters of bad_words", {"prompt": "a", "bad_words": ["word"] * 26}),
    ],
)
def test_an_allowance_is_for_the_whole_body(shared, monkeypatch, name, body):
    assert call(shared.port, TEXT, body)[0] == 200
    monkeypatch.setitem(group.LIMITS, name, 100)
    status, reply = call(shared.port, TEXT, body)
    assert (status, reply["error"]["message"].endswith(f"100 {name}")) == (400, True)


def test_a_body_has_as_many_grammars_as_compile_in_its_time(shared, monkeypatch):
    body = each_its_own([{"regex": f"(yes|no) {i}"} for i in range(40)])
    texts = [x["text"] for x in call(shared.port, "/generate", body)[1]]
    assert [text.split()[1] for text in texts] == list(map(str, range(40)))
    monkeypatch.setitem(group.LIMITS, "milliseconds of compiling, past the first grammar", -1)
    assert "of compiling" in call(shared.port, "/generate", body)[1]["error"]["message"]


def test_a_running_response_is_cancelled_before_it_is_deleted(shared, monkeypatch):
    executor, may_run = shared.engine.core.executor, threading.Event()
    launch = executor.launch
    monkeypatch.setattr(executor, "launch", lambda batch: may_run.wait(60) and launch(batch))
    path = f"{RESPONSES}/{call(shared.port, RESPONSES, SHORT | {'background': True})[1]['id']}"
    assert "cancel it first" in call(shared.port, path, method="DELETE")[1]["error"]["message"]
    assert call(shared.port, f"{path}/cancel", {})[1]["status"] == "cancelled"
    may_run.set()
    wait_until(lambda: call(shared.port, path, method="DELETE")[0] == 200)


def test_a_reply_that_outgrows_its_limit_fails_unless_it_is_streamed(shared, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_HELD_LOGPROBS", 100)
    body = HELLO | {"max_tokens": 30, "ignore_eos": True, "logprobs": True, "top_logprobs": 5}
    status, reply = call(shared.port, CHAT, body)
    assert (status, "over 100 logprobs" in reply["error"]["message"]) == (400, True)
    assert '"finish_reason":"length"' in call(shared.port, CHAT, body | {"stream": True})[1]
    wait_until(lambda: not shared.engine.stats().is_busy)


def test_every_streamed_choice_has_the_scores_of_its_prompt(shared):
    body = {"input_ids": list(range(5, 300)), "return_logprob": True, "logprob_start_len": 0}
    body |= {"sampling_params": {"n": 3, "max_new_tokens": 3, "sampling_seed": 1}}
    expected = call(shared.port, "/generate", body)[1][0]["meta_info"]["input_token_logprobs"]
    *events, _, _ = call(shared.port, "/generate", body | {"stream": True})[1].split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert {x["index"] for x in chunks if x["meta_info"]["finish_reason"]} == {0, 1, 2}
    assert len(expected) == 295
    assert all(x["meta_info"]["input_token_logprobs"] == expected for x in chunks)


def test_large_bodies_in_flight_shut_out_neither_small_ones_nor_another_key(tiny, monkeypatch):
    for name, value in (("MAX_HELD_BYTES", 1 << 20), ("KEY_BYTES", 2 << 20)):
        monkeypatch.setattr(limits, name, value)
    large = SHORT | {"background": True, "unused": ["ab"] * 20_000}  # 120 kB, and 1.4 MB parsed.
    with Running(tiny, api_key=["a", "b"]) as server:
        executor, may_run = server.engine.core.executor, threading.Event()
        launch = executor.launch
        executor.launch = lambda batch: may_run.wait(60) and launch(batch)
        asked = ("a", large), ("a", large), ("a", large | {"unused": 0}), ("b", large)
        statuses = [call(server.port, RESPONSES, x, headers={"x-api-key": k})[0] for k, x in asked]
        may_run.set()
        assert statuses == [200, 503, 200, 200]
        wait_until(lambda: not server.service.queue_limit.num_inside)
        assert call(server.port, RESPONSES, large, headers={"x-api-key": "a"})[0] == 200
