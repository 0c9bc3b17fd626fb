import functools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from fusion_rules import optimize
from jaxops.runtime import platforms
from layouts import pack, reorder, unpack
from tests.layouts.oracle import with_junk

FSV16 = "b_fs_yx_fsv16"
X = np.random.default_rng(0).integers(-99, 99, (2, 20, 32, 33)).astype(np.float32)
BLOCKED = with_junk(X, FSV16)

pytestmark = pytest.mark.skipif(
    bool(platforms.why_unavailable(jax.default_backend())) or jax.default_backend() != "cpu",
    reason="needs CPU kernels",
)


def relu(x):
    return jaxops.activation(x, "relu")


def packed(x):
    return pack(x, FSV16, "bfyx")


def compiled(function, backend, *args):
    with jaxops.backend(backend):
        return jax.jit(lambda *args: function(*args)).lower(*args).compile()


def check(function, *args):
    """Returns how many kernels the program runs."""
    ours, plain = (compiled(function, backend, *args) for backend in ("auto", "xla"))
    chex.assert_trees_all_equal(ours(*args), plain(*args))
    assert 'custom_call_target="jaxops' not in plain.as_text()
    return ours.as_text().count('custom_call_target="jaxops')


PROGRAMS = {
    "a reorder": (lambda x, b: packed(x), 1),
    "an op on blocks": (lambda x, b: relu(b), 1),
    "a chain shares one kernel": (lambda x, b: jaxops.add(relu(jaxops.multiply(b, X[0, :, :1, :1])), b), 1),
    "an intermediate that is an output": (lambda x, b: (y := relu(b), jaxops.add(y, y)), 2),
    "two passes": (lambda x, b: unpack(relu(b)), 2),
    "around a resize": (lambda x, b: unpack(jaxops.resize(packed(x), scale=2, mode="nearest")), 2),
    "reorders that cancel": (lambda x, b: unpack(packed(x)), 0),
    "three passes": (lambda x, b: unpack(relu(packed(x))), 0),
    "two reordered operands": (
        lambda x, b: jaxops.add(packed(x), pack(x.reshape(2, 32, 33, 20), FSV16, "byxf")),
        0,
    ),
    "a producer that XLA can fuse": (lambda x, b: relu(packed(x * 2)), 0),
    "no element moves": (lambda x, b: pack(x, "bfyx", "bfyx"), 0),
    "plain data": (lambda x, b: relu(x), 0),
    "quantizing plain data": (lambda x, b: jaxops.quantize(x, jaxops.QParams(2.0)), 1),
    "a round trip": (lambda x, b: jaxops.dequantize(jaxops.quantize(x, jaxops.QParams(2.0))), 1),
    "few channels last": (
        lambda x, b: jaxops.quantize(x.reshape(-1, 3), jaxops.QParams([1, 2, 3], axis=1)),
        0,
    ),
    "a backward pass": (lambda x, b: jax.vjp(lambda b: relu(jaxops.add(b, 1.5)), b)[1](b), 1),
    "a very long chain": (lambda x, b: functools.reduce(jaxops.add, range(120), b), 0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_never_take_more_passes_than_pay(name):
    function, kernels = PROGRAMS[name]
    assert check(optimize(function), X, BLOCKED) == kernels


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x, b: jaxops.quantize(x, jaxops.QParams(2.0)), 1),
        (lambda x, b: jaxops.quantize(relu(x * 2), jaxops.QParams(2.0)), 0),
        (lambda x, b: relu(packed(x * 2)), 0),
        (lambda x, b: unpack(relu(b)), 2),
        (lambda x, b: [jaxops.quantize(x, jaxops.QParams(1.0 + n)) for n in range(52)], 52),
    ],
)
def test_under_plain_jit_an_op_gets_a_kernel_if_its_data_is_in_memory(function, kernels):
    assert check(function, X, BLOCKED) == kernels


def test_small_arrays_compile_no_kernel():
    assert check(lambda x: relu(packed(x)), X[:, :, :2, :2]) == 0


def test_the_backend_can_change_inside_jit():
    def function(x):
        with jaxops.backend("xla"):
            return relu(x), unpack(x)

    assert check(function, BLOCKED) == 0


@jax.custom_jvp
def with_custom_rule(x):
    return jaxops.subtract(relu(x), 3)


with_custom_rule.defjvp(lambda primals, tangents: (with_custom_rule(*primals), *tangents))
STEPS = [
    jaxops.add,
    jaxops.maximum,
    lambda a, b: jaxops.subtract(a, X[0, :, :1, :1]),
    lambda a, b: reorder(relu(reorder(a, "fs_b_yx_fsv32")), FSV16),
    lambda a, b: jaxops.dequantize(jaxops.quantize(a, jaxops.QParams(2.0))),
    lambda a, b: with_custom_rule(a),
    jax.jit(jaxops.subtract),
    lambda a, b: jax.lax.cond(b.data[0, 0, 0, 0, 0] > 0, relu, lambda a: jaxops.add(a, b), a),
    lambda a, b: jax.lax.fori_loop(0, 2, lambda _, a: jaxops.subtract(relu(a), b), a),
]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.integers(1, 3)), min_size=2, max_size=6)
)
def test_random_programs_equal_their_definitions(steps):
    def program(x, blocked):
        values = [blocked, packed(x), relu(blocked)]
        for step, first, second in steps:
            values.append(step(values[-first], values[-second]))
        return unpack(values[-1]), values[-2]

    check(program, X[::-1], BLOCKED)
    check(optimize(program), X[::-1], BLOCKED)
