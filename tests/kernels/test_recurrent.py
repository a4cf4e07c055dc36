"""The causal convolution and the gated delta rule, and the state that they carry in pages."""

from dataclasses import replace

import numpy as np
import pytest

from sapwood.backends.cpu import _native
from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.state import StateLayout
from tests.kernels.programs import build, poison

LENGTH = 150  # More than two of the delta rule's segments.
MAX_PENDING = StateLayout().max_pending
SHAPES = [  # key size, value size, the key head of each value head, taps
    (128, 128, [0], 4),
    (16, 40, [0, 0, 1, 1], 4),
    (5, 3, [0, 1, 0, 1], 2),
    (44, 70, [2, 1, 0], 1),
]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def convolve(x, weights):
    padded = np.pad(x, [(weights.shape[1] - 1, 0), (0, 0)])
    return sum(padded[tap : tap + len(x)] * column for tap, column in enumerate(weights.T))


class Layer:
    """Qwen3.5's mixer: a convolution, SiLU, a split and the delta rule."""

    def __init__(self, rng, key_dim, value_dim, key_heads, taps):
        self.dims, self.key_heads, heads = (key_dim, value_dim), key_heads, len(key_heads)
        self.widths = [(max(key_heads) + 1) * key_dim] * 2 + [heads * value_dim]
        self.x = rng.standard_normal((LENGTH, sum(self.widths)), np.float32)
        self.weights = rng.standard_normal((sum(self.widths), taps), np.float32)
        self.gates = 2 * rng.standard_normal((LENGTH, 2 * heads), np.float32)
        self.gates[[40, 90]] = [[300], [-300]]
        self.rate = -np.logspace(-2, 1, heads, dtype=np.float32)
        self.bias = rng.standard_normal(heads, np.float32)

    def program(self, isa, threads, num_states):
        """Returns it with the pages of that many states. Page 0 is left for the page table."""

        def body(program, x, gates):
            weights, silu = self.weights.ravel().tolist(), _native.Nonlinearity.silu
            mixed = program.causal_conv(x, weights, self.weights.shape[1], silu)
            inputs = program.split(mixed, self.widths) + program.split(gates, [len(self.rate)] * 2)
            return program.gated_delta_rule(
                *inputs, *self.dims, self.key_heads, self.rate.tolist(), self.bias.tolist()
            )

        program = build(isa, body, self.x, self.gates, threads=threads)
        count = num_states * program.state_pages()
        program.allocate_pages(1 + count)
        poison(program, range(1 + count))
        pages = 1 + np.random.default_rng(0).permutation(count)
        return program, pages.reshape(num_states, -1).tolist()

    def expected(self):
        mixed = convolve(self.x.astype(float), self.weights)
        q, k, v = np.split(mixed * sigmoid(mixed), np.cumsum(self.widths[:2]), axis=1)
        q, k = (x.reshape(LENGTH, -1, self.dims[0])[:, self.key_heads] for x in (q, k))
        q, k = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        v, (a, b) = v.reshape(LENGTH, -1, self.dims[1]), np.split(self.gates.astype(float), 2, 1)
        decay, beta = np.exp(self.rate * np.logaddexp(0, a + self.bias)), sigmoid(b)
        state, rows = np.zeros((len(self.rate), *self.dims)), []
        for t in range(LENGTH):
            state *= decay[t, :, None, None]
            delta = (v[t] - np.einsum("hk,hkv->hv", k[t], state)) * beta[t, :, None]
            state += k[t, :, :, None] * delta[:, None]
            rows.append(np.einsum("hk,hkv->hv", q[t] * self.dims[0] ** -0.5, state).ravel())
        return np.array(rows)


def chunk(token_ids, start=0, **state):
    samples = [SampleSpec()] * len(token_ids)
    return Chunk(list(token_ids), start, [0] * (LENGTH // 8), samples, **state)


@pytest.mark.parametrize(("channels", "taps"), [(3, 1), (45, 4), (300, 7)])
def test_causal_conv(isa, rng, channels, taps):
    x, weights = rng.standard_normal((20, channels)), rng.standard_normal((channels, taps))
    program = build(isa, lambda p, x: p.causal_conv(x, weights.ravel().tolist(), taps, None), x)
    program.allocate_pages(1)
    np.testing.assert_allclose(program.forward([chunk(range(20))]), convolve(x, weights), atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_delta_rule_is_right(isa, rng, shape):
    layer = Layer(rng, *shape)
    program, _ = layer.program(isa, 2, 1)
    np.testing.assert_allclose(program.forward([chunk(range(LENGTH))]), layer.expected(), atol=1e-5)


class Walk:
    """A sequence that advances by uneven pieces, drafts wrongly, and goes back to snapshots."""

    def __init__(self, rng, states):
        self.rng, self.states = rng, states
        self.position, self.state, self.num_replayed = 0, [], 0

    def step(self):
        """Returns a chunk, and how many of its tokens are the sequence's true ones."""
        rng, start = self.rng, self.position
        committed = min(LENGTH, start + int(rng.choice([0, 1, 1, 2, 9, 70])))
        num_drafts = int(rng.choice([0, 0, 3, MAX_PENDING]))
        num_accepted = min(LENGTH - committed, int(rng.choice([0, num_drafts // 2, num_drafts])))
        true = range(start, committed + num_accepted)
        wrong = rng.integers(LENGTH, size=num_drafts - num_accepted).tolist()
        positions = [
            *sorted(rng.integers(start, committed + 1, rng.integers(3)).tolist()),
            committed,
        ]
        outs = list(zip(positions, [x for x in self.states if x != self.state], strict=False))
        state = {"state_in": self.state, "num_replayed": self.num_replayed, "state_out": outs}
        if len(outs) > 1 and rng.random() < 0.5:
            (self.position, self.state), self.num_replayed = outs[0], 0
        else:
            self.position, self.state, self.num_replayed = true.stop, outs[-1][1], num_accepted
        return chunk([*true, *wrong], start, **state), len(true)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("threads", "crowd"), [(3, 1), (2, 3)])
def test_the_bits_are_the_same_however_tokens_are_cut_or_replayed(isa, rng, shape, threads, crowd):
    layer = Layer(rng, *shape)
    whole = layer.program(isa, 1, 1)[0].forward([chunk(range(LENGTH))])
    program, states = layer.program(isa, threads, 4 * crowd)
    walks = [Walk(rng, states[i::crowd]) for i in range(crowd)]
    while steps := [walk.step() for walk in walks if walk.position < LENGTH]:
        batch = [each for each, _ in steps]
        before = {page: program.read_page(page) for each in batch for page in each.state_in}
        poison(program, [page for x in batch for _, pages in x.state_out for page in pages])
        rows = program.forward(batch)
        for each, num_true in steps:
            np.testing.assert_array_equal(rows[:num_true], whole[each.token_ids[:num_true]])
            rows = rows[len(each.token_ids) :]
        assert all(program.read_page(page) == data for page, data in before.items())


def test_a_bad_state_is_refused(rng):
    program, (a, b, c) = Layer(rng, *SHAPES[1]).program("portable", 1, 3)
    good = chunk(range(20), 5, state_in=a, state_out=[(25, b)])
    assert _native.MAX_PENDING == MAX_PENDING
    for change, cause in [
        ({"state_in": a[1:]}, "number of pages"),
        ({"state_out": [(25, [])]}, "number of pages"),
        ({"state_in": [-1, *a[1:]]}, "outside the cache"),
        ({"state_out": [(25, [10**6, *b[1:]])]}, "outside the cache"),
        ({"num_replayed": -1}, "replays"),
        ({"num_replayed": MAX_PENDING + 1}, "replays"),
        ({"num_replayed": 1, "state_in": []}, "replays"),
        ({"state_out": [(4, b), (25, c)]}, "position"),
        ({"state_out": [(26, b)]}, "position"),
        ({"state_out": [(25, b), (24, c)]}, "position"),
        ({"state_out": [(24 - MAX_PENDING, b)]}, "pending"),
        ({"state_out": [(25, [a[-1], *b[1:]])]}, "overwrite"),
        ({"state_out": [(9, b), (25, b)]}, "overwrite"),
        ({"state_out": [25]}, "state_out"),
    ]:
        with pytest.raises(ValueError, match=cause):
            program.forward([replace(good, **change)])
    with pytest.raises(ValueError, match="overwrite"):
        program.forward([good, replace(good, state_in=b, state_out=[(25, c)])])
    assert len(program.forward([good, replace(good, state_out=[(25, c)])])) == 40
