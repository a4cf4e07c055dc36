import numpy as np
import pytest

from sapwood.core.ops.attention import AttentionSpec
from tests.support.native import PAGE, chunk, forward, record, weight

LENGTH = 560  # Three spans.
SHAPES = [  # query heads, KV heads, head size, window
    (3, 1, 64, None),
    (2, 2, 128, None),
    (14, 2, 20, None),
    (4, 2, 80, 300),
    (2, 1, 16, 5),
    (50, 1, 8, 256),
    (3, 1, 64, None, True),  # In an 8-bit cache.
    (4, 2, 20, 300, True),
]
VARIANTS = {  # A shape, and what else the layer has.
    "sinks": ((4, 2, 24, 40), {"value_dim": 10, "has_sinks": True}),
    "odd-strips": ((100, 1, 40, 70), {"value_dim": 48}),
    "bias": ((3, 3, 16, None), {"radius": 20}),
    "latent": ((20, 1, 8, None), {"value_dim": 72, "is_latent": True}),
    "latent-int8": ((3, 1, 16, 300, True), {"value_dim": 32, "is_latent": True}),
}


class Case:
    def __init__(self, rng, heads, kv_heads, dim, window, int8=False, **extras):
        def random(*shape):
            return rng.standard_normal(shape, np.float32)

        self.heads, self.kv_heads, self.dim, self.window, self.int8 = (
            heads,
            kv_heads,
            dim,
            window,
            int8,
        )
        self.value_dim, radius = extras.get("value_dim", dim), extras.get("radius")
        self.q, self.k = 2 * random(LENGTH, heads * dim), random(LENGTH, kv_heads * dim)
        self.v = random(LENGTH, kv_heads * self.value_dim)
        self.value_q = [random(LENGTH, heads * self.value_dim) / 4] * extras.get("is_latent", 0)
        self.sinks = 4 + random(heads) if extras.get("has_sinks") else None
        self.bias = random(heads, 2 * radius + 1) if radius else None

    def program(self, isa, threads, num_pages):
        """With every page full of NaN."""
        sinks, bias = (None if x is None else weight(x) for x in (self.sinks, self.bias))
        spec = AttentionSpec(
            self.dim, self.dim**-0.5, self.window, None, self.value_dim, sinks, bias
        )

        def body(ops, q, k, v, *value_q):
            return ops.attention(q, k, v, spec, *value_q)

        options = {"threads": threads, "num_pages": num_pages, "int8_cache": self.int8}
        program = record(isa, body, self.q, self.k, self.v, *self.value_q, **options)
        for page_id in range(num_pages):
            program.write_page(page_id, b"\xff" * program.page_bytes())
        return program

    def expected(self):
        def by_head(x, count):
            x = x.astype(float).reshape(LENGTH, count, -1).transpose(1, 0, 2)
            return x.repeat(self.heads // count, axis=0)

        def stored(x):
            if not self.int8:
                return x.astype(np.float16)
            x = x.reshape(LENGTH * self.kv_heads, -1)
            limits = np.abs(x).max(axis=1, keepdims=True)
            return np.round(x * (127 / limits)) * (limits / 127)

        k, v = (by_head(stored(x), self.kv_heads) for x in (self.k, self.v))
        pairs = zip([self.q, *self.value_q], [k, v], strict=False)
        scores = sum(by_head(q, self.heads) @ x.transpose(0, 2, 1) for q, x in pairs)
        scores *= self.dim**-0.5
        distance = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
        if self.bias is not None:
            radius = self.bias.shape[1] // 2
            scores += self.bias[:, radius - distance.clip(-radius, radius)]
        weights = np.exp(scores) * ((distance >= 0) & (distance < (self.window or LENGTH)))
        sinks = 0 if self.sinks is None else np.exp(self.sinks)[:, None, None]
        mixed = weights / (weights.sum(axis=-1, keepdims=True) + sinks) @ v
        return mixed.transpose(1, 0, 2).reshape(LENGTH, -1)


@pytest.mark.parametrize("shape", [*SHAPES, *VARIANTS], ids=str)
@pytest.mark.sweep(2)
def test_attention_is_right_and_has_the_same_bits_however_it_is_cut(isa, rng, shape):
    shape, extras = VARIANTS.get(shape, (shape, {}))
    case, num_pages = Case(rng, *shape, **extras), LENGTH // PAGE
    whole = forward(case.program(isa, 1, num_pages), chunk(range(LENGTH), 0, [*range(num_pages)]))
    # On AMX, queries and weights keep 16 significant bits.
    np.testing.assert_allclose(whole, case.expected(), atol=2e-4 if isa == "amx" else 2e-5)

    # Two sequences, on shuffled pages, advance by uneven pieces: together, and one at a time.
    program = case.program(isa, 3, 2 * num_pages)
    tables = rng.permutation(2 * num_pages).reshape(2, -1).tolist()
    positions = [0, 0]
    while min(positions) < LENGTH:
        chunks = []
        for i, start in enumerate(positions):
            end = min(LENGTH, start + int(rng.choice([0, 1, 1, 1, 2, 7, 61])))
            chunks.append(chunk(range(start, end), start, tables[i]))
            positions[i] = end
        if rows := [token for each in chunks for token in each.token_ids]:
            np.testing.assert_array_equal(forward(program, *chunks), whole[rows])


@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[3], SHAPES[-1]], ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_sequences_that_share_spans_have_the_bits_that_they_have_alone(isa, rng, shape, threads):
    """A tree: each sequence leaves the first, or another branch, at some page."""
    num_pages, count = LENGTH // PAGE, 20
    program = Case(rng, *shape).program(isa, threads, (count + 1) * num_pages)
    branches, last_chunks = [([], [])], []
    for i in range(count):
        ids, pages = branches[rng.integers(len(branches))]
        kept = min(len(ids) // PAGE, int(rng.choice([3, 16, 20, 32, 33, 33])))
        ids = ids[: kept * PAGE] + rng.integers(LENGTH, size=LENGTH - kept * PAGE).tolist()
        pages = pages[:kept] + [i * num_pages + x for x in range(kept, num_pages)]
        forward(program, chunk(ids[kept * PAGE :], kept * PAGE, pages))
        branches.append((ids, pages))
        start = int(rng.integers(kept * PAGE, LENGTH - 4))
        last_chunks.append(chunk(ids[start : start + rng.choice([1, 1, 4])], start, pages))
    alone = np.concatenate([forward(program, each) for each in last_chunks])
    np.testing.assert_array_equal(forward(program, *last_chunks), alone)


def test_the_cache_rounds_to_nearest_and_saturates(isa, rng):
    values = rng.standard_normal((1, 4096)) * 10.0 ** rng.uniform(-9, 6, 4096)
    values[0, :4] = 1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3 * 2.0**-25  # Ties.
    values = values.astype(np.float32)

    def body(ops, zeros, v):  # With one key, attention returns its value as it was stored.
        return ops.attention(zeros, zeros, v, AttentionSpec(64, 1))

    got = forward(record(isa, body, 0 * values, values), chunk([0]))
    np.testing.assert_array_equal(got, values.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize("int8", [False, True])
def test_a_nan_value_reaches_only_the_tokens_that_see_it(isa, rng, int8):
    case, step = Case(rng, 4, 1, 32, None, int8), chunk(range(24), 0, [0, 1])
    clean = forward(case.program(isa, 1, 2), step)
    case.v[21, 5] = np.nan
    got = forward(case.program(isa, 1, 2), step)
    np.testing.assert_array_equal(got[:21], clean[:21])
    assert np.isnan(got[21:]).all()


def test_a_copied_page_stands_in_for_its_source(isa, rng):
    program = Case(rng, 3, 1, 64, None).program(isa, 2, 2)
    expected = forward(program, chunk(range(10), 0, [0]))
    program.copy_page(0, 1)
    np.testing.assert_array_equal(forward(program, chunk(range(6, 10), 6, [1])), expected[6:])
