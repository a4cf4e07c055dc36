"""What reads a model's graph: lowering, state groups and sharding."""

import threading
from functools import partial

import numpy as np
import pytest

from sapwood import LoadError
from sapwood.backends.cpu.pages import measure_pages
from sapwood.backends.rank_hosts import RankHost, RemoteRank
from sapwood.backends.sharding import plan_shards
from sapwood.backends.state_groups import assign_groups
from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.graph import MlpNode, Node
from sapwood.core.ops import trace
from sapwood.core.ops.attention import Attention, AttentionSpec
from sapwood.core.ops.recurrent import CausalConv, GatedDeltaRule
from tests.support import graphs
from tests.support.graphs import DIM, WIDTH, Stack, open_executor


def windowed(*windows):
    return Stack([partial(graphs.gated_attention, window=x) for x in windows])


def normed_across_heads(ops, w, x):
    """Under a layer norm, no query head can be computed without the others."""
    q, k, v = ops.linear(x, *w.linears(WIDTH, *[2 * DIM] * 3))
    q = ops.rope(ops.layer_norm(q, w(2 * DIM, mean=1), w(2 * DIM), 1e-6), graphs.ROPE)
    mixed = ops.attention(q, k, v, AttentionSpec(DIM, 0.25))
    return ops.linear(mixed, *w.linears(2 * DIM, WIDTH))[0]


def hybrid():
    tiled = partial(graphs.delta_net, key_heads=(0, 1, 2, 0, 1))
    attention = [partial(graphs.gated_attention, window=20), normed_across_heads]
    return Stack([graphs.delta_net, *attention, graphs.shared_and_routed_experts, tiled])


def logits_in_two_steps(executor):
    ids, count = [i * i % 50 for i in range(30)], executor.state_layout.state_pages
    state = list(range(4, 4 + count))
    tables = {"page_ids": [0, 1], "window_page_ids": [[2, 3]]}
    first = Chunk(ids[:20], 0, state_out=[(18, state)], samples=[SampleSpec()] * 20, **tables)
    rest = Chunk(ids[20:], 20, state_in=state, num_replayed=2, samples=[SampleSpec()], **tables)
    return np.concatenate([executor.logits([first]), executor.logits([rest])])


def test_the_cpu_and_two_ranks_agree_with_the_plain_definitions(caplog):
    plain = logits_in_two_steps(open_executor(hybrid(), backend="torch"))
    assert plain.std() > 0.3
    # The CPU keeps keys and values in FP16.
    np.testing.assert_allclose(logits_in_two_steps(open_executor(hybrid())), plain, atol=5e-3)
    # The second rank is reached over TCP, as on another machine, by whoever has its host's key.
    key, ip, port = (host := RankHost()).listen("127.0.0.1").split()
    (running := threading.Thread(target=host.run, args=[{}, "."], daemon=True)).start()
    with pytest.raises(LoadError, match="cannot reach a rank on 127"):
        RemoteRank(f"{'0' * len(key)} {ip} {port}")
    ranks = {"tensor_parallel_size": 2, "rank_hosts": ["", f"{key} {ip} {port}"]}
    executor = open_executor(hybrid(), hybrid, backend="torch", **ranks)
    try:
        np.testing.assert_allclose(logits_in_two_steps(executor), plain, atol=1e-4)
    finally:
        executor.close()
    running.join(10)
    assert not running.is_alive()
    assert "whole, with their inputs: Attention (1)" in caplog.text


def test_gates_convolutions_and_the_delta_rule_are_sharded_by_heads():
    source = trace(hybrid())
    plan = plan_shards(source, 2, lambda _: 1)[1]
    [gated, whole], rule = source.of_type(Attention), source.of_type(GatedDeltaRule)[0]
    assert plan.replicated == [whole]
    assert plan.held(source.users[gated][0].inputs[1]) == range(2 * DIM, 4 * DIM)
    assert [len(plan.held(x)) for x in rule.inputs] == [12, 12, 80, 2, 2]
    channels = plan.held(source.of_type(CausalConv)[0])
    assert channels == (*range(12, 24), *range(36, 48), *range(128, 208))
    assert [plan.weight_rows[x] for x in source.of_type(MlpNode)] == [range(24, 48)] * 2


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_backend_refuses_an_op_that_it_lacks_by_name(backend):
    class Scan(Node):
        pass

    def scan(ops, _, x):
        ops.nodes.append(Scan((x,), x.width))
        return ops.nodes[-1]

    with pytest.raises(LoadError, match="backend lacks these ops: Scan"):
        open_executor(Stack([scan]), backend=backend)


@pytest.mark.parametrize(
    ("windows", "groups", "group_windows"),
    [
        ([None, 1024], [0, 0], ()),
        ([9, 9, None, 9, 9, None, 9], [1, 1, 0, 2, 2, 0, 3], (9, 9, 9)),
        ([40, None, 9, None, 40], [2, 0, 1, 0, 2], (9, 40)),
        ([9], [0], ()),
        ([9] * 16, [i // 2 for i in range(16)], (9,) * 7),
    ],
)
def test_window_groups_are_as_large_as_the_full_group(windows, groups, group_windows):
    source = trace(windowed(*windows))
    assigned = assign_groups(source, 1024)
    assert [assigned.group(x) for x in source.of_type(Attention)] == groups
    assert assigned.windows == group_windows


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_pages_are_measured_without_loading_a_model(kv_cache_dtype):
    for model in (hybrid(), windowed(9, 9, None)):
        executor = open_executor(model, kv_cache_dtype=kv_cache_dtype)
        measured = measure_pages(model, is_int8=kv_cache_dtype == "int8")
        assert measured == (executor.page_bytes, executor.state_layout)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_ungrouped_page_can_be_cut_into_the_groups_pages(backend):
    model, ids = windowed(9, None, 9), list(range(17))
    ungrouped = open_executor(model, window_groups=False, backend=backend)
    grouped = open_executor(model, backend=backend)
    last = Chunk(ids[16:], 16, [0, 3], [SampleSpec()])
    ungrouped.logits([Chunk(ids[:16], 0, [0])])
    expected, [page] = ungrouped.logits([last]).copy(), ungrouped.read_pages([0])()
    grouped.write_pages([0, 1, 2], grouped.ungrouped_page.cut(page, grouped.page_bytes))
    last.window_page_ids = [[1, 4], [2, 5]]
    np.testing.assert_array_equal(grouped.logits([last]), expected)
