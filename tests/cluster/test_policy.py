"""Routing, on strings and counts alone."""

import json
import random
from collections import Counter, OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapwood.cluster import prefixes
from sapwood.cluster.policy import MAX_SLACK, RoutingPolicy
from sapwood.cluster.routing_key import PROMPT_ROUTES, RoutingKey, read_routing_key
from sapwood.server.fields.prompt_outline import PROMPT_FIELDS

IDLE = {"a": 0, "b": 0}


def prose(seed, length=4000):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def key_for(text, partition="", adapter=None):
    return RoutingKey(list(prefixes.blocks_of(text, partition, adapter)), adapter)


def send(policy, routing_key, loads=IDLE):
    routing_key = key_for(routing_key) if isinstance(routing_key, str) else routing_key
    choice = policy.choose(routing_key, loads)
    policy.note_sent(routing_key.blocks, choice.replica)
    return choice


def key_of(body, path="/v1/chat/completions", tenant=""):
    return read_routing_key(path, json.dumps(body).encode(), tenant, ["m", "org/m:Q4"])


def hit_rate(policy, seed, opening, document_chars, num_clients):
    """Eight documents, and two caches that each keep the last five."""
    rng, caches = random.Random(seed), {name: OrderedDict() for name in IDLE}
    documents = [opening + prose(i, document_chars) for i in range(8)]
    hits, running = [], []
    for _ in range(240):
        index = rng.randrange(8)
        text = documents[index] + prose(rng.random(), 150)
        replica = send(policy, text, IDLE | Counter(running)).replica
        running.append(replica)
        if len(running) == num_clients:
            running.pop(rng.randrange(num_clients))
        hits.append(caches[replica].pop(index, False))
        caches[replica][index] = True
        if len(caches[replica]) > 5:
            caches[replica].popitem(last=False)
    return sum(hits[80:]) / len(hits[80:])


@pytest.mark.parametrize(
    ("opening_chars", "document_chars", "num_clients"),
    [(0, 4000, 1), (0, 4000, 8), (600, 4000, 4), (6000, 4000, 1), (0, 22_600, 1)],
)
def test_documents_are_divided_between_caches(opening_chars, document_chars, num_clients):
    for seed in range(3):
        workload = seed, prose("system", opening_chars), document_chars, num_clients
        assert hit_rate(RoutingPolicy(), *workload) > 0.9
        assert hit_rate(RoutingPolicy(follows_prefixes=False), *workload) < 0.75


def test_a_conversation_stays_however_much_each_turn_adds():
    policy, text = RoutingPolicy(), prose(0, 600)
    first = send(policy, text).replica
    for turn in range(1, 6):
        text += prose(turn, 2 * len(text))
        assert send(policy, text) == (first, "prefix")


def test_the_longest_beginning_wins():
    policy, opening = RoutingPolicy(), prose(0)
    policy.note_sent(key_for(opening + prose(1)).blocks, "b")
    policy.note_sent(key_for(opening + prose(2)).blocks, "a")
    assert send(policy, opening + prose(1) + "?").replica == "b"


@pytest.mark.parametrize(
    ("length", "loads", "replica"),
    [
        (4000, {"a": MAX_SLACK, "b": 0}, "a"),
        (4000, {"a": MAX_SLACK + 1, "b": 0}, "b"),
        (4000, {"a": 140, "b": 100}, "a"),
        (4000, {"a": 170, "b": 100}, "b"),
        (300, {"a": 2, "b": 0}, "b"),
    ],
)
def test_a_holder_is_passed_over_when_the_wait_outweighs_the_saving(length, loads, replica):
    policy = RoutingPolicy()
    policy.note_sent(key_for(prose(0, length)).blocks, "a")
    assert send(policy, prose(0, length), loads).replica == replica


def test_a_prompt_that_all_share_spreads_evenly():
    policy, opening, loads = RoutingPolicy(), prose(0), Counter(a=0, b=0, c=0)
    for index in range(90):
        loads[send(policy, f"{opening}{index}", loads).replica] += 1
    assert max(loads.values()) - min(loads.values()) <= 2 * MAX_SLACK
    assert send(policy, opening, {"a": 1, "b": 0, "c": 1}) == ("b", "prefix")


def test_a_document_that_moved_is_not_kept_warm_in_two_places():
    policy = RoutingPolicy()
    policy.note_sent(key_for(prose(0)).blocks, "a")
    assert send(policy, prose(0), {"a": 20, "b": 0}) == ("b", "overload")
    for seed in range(1, 1 + prefixes.FRESH_REQUESTS):
        policy.note_sent(key_for(prose(seed)).blocks, "a")
    assert send(policy, prose(0), {"a": 0, "b": 1}).replica == "b"


def test_requests_follow_their_adapter_across_keys():
    policy = RoutingPolicy()
    homes = {x: send(policy, key_for("hi", adapter=x)).replica for x in ("x", "y")}
    assert set(homes.values()) == {"a", "b"}
    for name in "yyxxy":
        assert send(policy, key_for("other", "another key", name)) == (homes[name], "adapter")


@pytest.mark.parametrize("other", [{"partition": "salted"}, {"adapter": "x"}])
def test_what_a_cache_keeps_apart_is_no_match(other):
    policy = RoutingPolicy()
    send(policy, prose(0))
    assert send(policy, key_for(prose(0), **other)).reason == "new"


@pytest.mark.parametrize("follows_prefixes", [True, False])
def test_a_stored_response_is_followed_however_busy_its_replica(follows_prefixes):
    policy = RoutingPolicy(follows_prefixes=follows_prefixes)
    assert send(policy, RoutingKey(owner="b"), {"a": 0, "b": 999}) == ("b", "response")
    assert send(policy, RoutingKey(owner="b"), {"a": 0}).replica == "a"


def test_a_late_replica_takes_its_share_of_new_text_and_no_more():
    policy = RoutingPolicy()
    for seed in range(20):
        send(policy, prose(seed))
    policy.welcome("c")
    chosen = [send(policy, prose(seed), IDLE | {"c": 0}).replica for seed in range(20, 29)]
    assert Counter(chosen) == {"a": 3, "b": 3, "c": 3}


def test_the_table_forgets_its_oldest(monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_BLOCKS", 1)
    monkeypatch.setattr(prefixes, "BLOCKS_PER_REPLICA", 20)
    policy = RoutingPolicy()
    for seed in range(4):
        send(policy, prose(seed))
    assert [policy.choose(key_for(prose(x)), IDLE).reason for x in (0, 3)] == ["new", "prefix"]


def test_a_later_turn_begins_with_the_earlier_however_it_is_written():
    part = {"type": "text", "text": prose(1), "cache_control": {"type": "ephemeral"}}
    first = key_of({"messages": [{"role": "user", "content": [part]}], "system": "be brief"})
    turns = [{"role": "user", "content": prose(1)}, {"role": "assistant", "content": prose(2)}]
    later = key_of({"system": "be brief", "seed": 1, "messages": turns})
    assert first.blocks and later.blocks[: len(first.blocks)] == first.blocks


@pytest.mark.parametrize(
    ("body", "adapter"),
    [
        ({"model": "org/m:Q4"}, None),
        ({"model": "x"}, "x"),
        ({"model": "org/m:Q4:x"}, "x"),
        ({"model": "m", "lora_path": "x"}, "x"),
    ],
)
def test_each_way_to_name_an_adapter(body, adapter):
    assert key_of(body).adapter == adapter


def test_keys_and_salts_are_partitions():
    pairs = [
        (key, {"cache_salt": salt, "prompt": prose(0)}) for key in ("", "k") for salt in (None, "s")
    ]
    assert len({key_of(body, tenant=key).blocks[0] for key, body in pairs}) == 4


ANY_JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(st.characters()),
    lambda x: st.lists(x) | st.dictionaries(st.sampled_from(["type", "id", "text"]), x),
    max_leaves=6,
)
FIELDS = [*PROMPT_FIELDS, "model", "lora_path", "cache_salt", "previous_response_id"]


@given(
    st.sampled_from(PROMPT_ROUTES), ANY_JSON | st.dictionaries(st.sampled_from(FIELDS), ANY_JSON)
)
def test_any_body_can_be_routed(path, body):
    assert send(RoutingPolicy(), key_of(body, path)).replica in IDLE


def test_loading_a_deferred_tool_keeps_the_route():
    body = {"tools": [{"name": "find"}], "messages": [{"role": "user", "content": prose(0)}]}
    loaded = body | {"tools": [{"name": "edit", "defer_loading": True}, *body["tools"]]}
    assert key_of(loaded, "/v1/messages") == key_of(body, "/v1/messages")


def test_half_a_surrogate_pair_can_be_routed():
    routing_key = key_of({"prompt": "\ud800" * 300, "model": "\ud800", "cache_salt": "\ud800"})
    assert send(RoutingPolicy(), routing_key).reason == "new"
