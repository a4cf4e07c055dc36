import numpy as np
import pytest

from sapwood.backends.cpu import _native
from tests.kernels.programs import build
from tests.support.native import chunk


def apply(isa, body, *inputs):
    program = build(isa, body, *inputs)
    program.allocate_pages(1)
    return program.forward([chunk(range(len(inputs[0])))])


@pytest.mark.parametrize("width", [45, 1])
def test_multiply(isa, rng, width):
    a, b = (rng.standard_normal((11, n), np.float32) for n in (45, width))
    np.testing.assert_array_equal(apply(isa, _native.Program.multiply, a, b), a * b)


@pytest.mark.parametrize("kind", ["sigmoid", "silu"])
def test_activation(isa, kind):
    x = np.concatenate([np.linspace(-20, 20, 41), [-1e4, -90, 90, 1e4]])[None]
    got = apply(isa, lambda program, x: program.activation(x, _native.Nonlinearity[kind]), x)
    expected = np.exp(-np.logaddexp(0, -x)) * (x if kind == "silu" else 1)
    np.testing.assert_allclose(got, expected, rtol=4e-6, atol=1e-20)


def test_the_parts_of_a_split_outlive_other_uses_of_their_input(isa, rng):
    def body(program, x):
        first, rest = program.split(program.scale(x, 2), [3, 42])
        second, third = program.split(rest, [40, 2])
        other = program.scale(program.scale(x, 3), 4)  # Would take a dead input's memory.
        return program.concatenate([third, other, second, first])

    x = rng.standard_normal((11, 45), np.float32)
    expected = np.hstack([2 * x[:, 43:], 3 * x * 4, 2 * x[:, 3:43], 2 * x[:, :3]])
    np.testing.assert_array_equal(apply(isa, body, x), expected)


def test_attention_takes_the_parts_of_a_split(isa, rng):
    def attend(program, q, k, v):
        return program.attention(q, k, v, 8, 0.3, 0, 0)

    x = rng.standard_normal((11, 32))
    got = apply(isa, lambda program, x: attend(program, *program.split(x, [16, 8, 8])), x)
    np.testing.assert_array_equal(got, apply(isa, attend, *np.split(x, [16, 24], axis=1)))


@pytest.mark.parametrize("renormalizes", [False, True])
def test_route(rng, renormalizes):
    logits = rng.standard_normal((9, 12))
    got = apply("portable", lambda program, x: program.route(x, 3, renormalizes), logits)
    ids = np.argsort(-logits)[:, :3]
    chosen = np.exp(np.take_along_axis(logits, ids, 1))
    total = (chosen if renormalizes else np.exp(logits)).sum(1, keepdims=True)
    np.testing.assert_allclose(got, np.hstack([ids, chosen / total]), rtol=1e-6)
