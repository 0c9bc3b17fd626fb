import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusion_rules import (
    Match,
    constant,
    either,
    explain,
    guard,
    maybe,
    op,
    optimize,
    pattern,
    recognised,
    reduced,
    rule,
    through_views,
)
from tests.fusion_rules.checks import applied, assert_close, check, floats, refused

X = floats(3, 3)


def matches(where, fn, *args):
    """How many places the pattern fits."""
    probe = rule("probe", where, requires=guard(lambda: "only counted"))(lambda: None)
    return len(explain(fn, *args, rules=[probe]).decisions)


@pattern("sin")
def sine(node):
    yield Match([node], {"x": node.inputs[0]})


CASES = {
    "names": (op(("sin", "cos"), "x"), lambda x: jnp.sin(x) + jnp.cos(x) + jnp.tan(x), 2),
    "either": (either(op("sin", "x"), op("add", "x", 1)), lambda x: jnp.sin(x + 1) + 2, 2),
    "either, as an operand": (op("add", "x", either(1, 2)), lambda x: x + 1 + 2 + 3, 2),
    "maybe": (op("exp", maybe("neg", op("sin", "x"))), lambda x: jnp.exp(-jnp.sin(jnp.exp(jnp.sin(x)))), 2),
    "maybe, at the root": (maybe("neg", "x"), lambda x: -jnp.sin(x), 1),
    "params": (op("integer_pow", "x", params={"y": 2}), lambda x: x**2 + x**3, 1),
    "remaining operands": (op("concatenate", "x", "*more"), lambda x: jnp.concatenate([x, x, x]), 1),
    "too few operands": (op("sin", "x", "y", "*more"), jnp.sin, 0),
    "constant": (op("mul", "x", constant("by")), lambda x: x * x * np.arange(3.0), 1),
    "one constant twice": (
        op("mul", op("add", "x", constant("c")), constant("c")),
        lambda x: ((x + 2) * 2 + 2) * 3,
        1,
    ),
    "recognised": (
        op("exp", recognised("rank", lambda x: x.ndim or None)),
        lambda x: jnp.exp(x) * jnp.exp(x[0, 0]),
        1,
    ),
    "where": (op("sin", "x").where(lambda x: x.ndim == 1), lambda x: jnp.sin(jnp.sin(x)[0]), 1),
    "where, on a search": (op("exp", sine.where(lambda x: x.ndim == 1)), lambda x: jnp.exp(jnp.sin(x)), 0),
    "deriving": (sine.deriving(lambda x: {"n": x.ndim}).where(lambda n: n == 2), jnp.sin, 1),
    "deriving nothing": (sine.deriving(lambda: None), jnp.sin, 0),
    "no views unless asked": (op("exp", op("sin", "x")), lambda x: jnp.exp(jnp.sin(x)[None]), 0),
    "no copies unless asked": (op("mul", "x", "x"), lambda x: x[None] * x[None], 0),
    "views": (through_views(op("exp", sine)), lambda x: jnp.exp(jnp.sin(x)[None]), 1),
    "two views of a value": (through_views(op("mul", "x", "x")), lambda x: x[None] * x.reshape(1, 3, 3), 1),
    "an outer product": (through_views(op("mul", "x", "x")), lambda x: (v := x[0])[:, None] * v, 0),
    "a transpose": (through_views(op("mul", "x", "x")), lambda x: x * x.T, 0),
    "a real reshape": (through_views(op("exp", sine)), lambda x: jnp.exp(jnp.sin(x).ravel()), 0),
    "a widening cast": (
        through_views(op("exp", sine)),
        lambda x: jnp.exp(jnp.sin(x.astype("float16")).astype("float32")),
        1,
    ),
    "a lossy cast": (through_views(op("exp", sine)), lambda x: jnp.exp(jnp.sin(x).astype("float16")), 0),
    "a cast of integers": (through_views(op("exp", op("neg", "x"))), lambda x: jnp.exp(-x.astype("int8")), 0),
    "a product as a column": (
        through_views(op("add", "x", op("dot_general", "a", "b"))),
        lambda x: x + (x @ x[0])[:, None],
        0,
    ),
    "a product as a row": (
        through_views(op("add", "x", op("dot_general", "a", "b"))),
        lambda x: x + x @ x[0],
        1,
    ),
    "a sum of repeats": (
        through_views(op("sub", "y", reduced("sum", sine))),
        lambda x: x - jnp.broadcast_to(jnp.sin(x[:, :1]), (3, 3)).sum(1, keepdims=True),
        0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_where_a_pattern_fits(name):
    where, fn, count = CASES[name]
    assert matches(where, fn, X) == count


def test_a_view_that_is_read_elsewhere_is_kept():
    def fn(x):
        y = jnp.exp(x)[None]
        return jnp.log(y), y

    cancel = rule("cancel", through_views(op("log", op("exp", "x"))))(lambda x: x)
    assert applied(check(lambda x: fn(x)[0], X, rules=[cancel])) == ["cancel"]
    assert refused(check(fn, X, rules=[cancel])) == [("cancel", "single-consumer")]


@rule("outer", through_views(op("mul", op("exp", "x"), maybe("mul", op("exp", "y"), constant("by")))))
def outer(x, y, by=1):
    return jnp.exp(x + y) * by


def test_captures_arrive_along_the_axes_that_they_had():
    def fn(x, y):
        return jnp.exp(x) * (jnp.exp(y) * np.float32([1, 2, 3]))[:, None]

    assert applied(check(fn, X[0], X[1], rules=[outer])) == ["outer"]


@rule("centre", through_views(op("sub", "x", reduced("mean", "x"))))
def centre(x, axes):
    return x + (-x).mean(axes, keepdims=True)


@settings(max_examples=150)
@given(st.lists(st.sampled_from([1, 2, 2, 2]), min_size=1, max_size=4), st.booleans(), st.data())
def test_a_reduction_matches_only_where_it_returns_along_its_own_axes(shape, repeats, data):
    axes = list(range(len(shape)))
    kept = sorted(data.draw(st.sets(st.sampled_from(axes), max_size=len(shape) - 1)))
    orders = st.permutations(axes).filter(lambda order: [shape[axis] for axis in order] == shape)
    order = data.draw(orders)
    places = [order[axis] for axis in kept]
    spread = [length if repeats or axis in places else 1 for axis, length in enumerate(shape)]

    def fn(x):
        means = x.mean([axis for axis in axes if axis not in kept])
        return x - jax.lax.broadcast_in_dim(means, spread, places)

    x, is_right = floats(*shape), all(order[axis] == axis for axis in kept if shape[axis] > 1)
    assert applied(explain(fn, x, rules=[centre])) == ["centre"] * is_right
    if is_right:
        assert_close(optimize(fn, rules=[centre])(x), fn(x))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: op((), "x"), TypeError, r"name=\(\) must be a string"),
        (lambda: op(("sin", 3), "x"), TypeError, "as a jaxpr prints it"),
        (lambda: op("sin", "x", params=len), TypeError, "params=.* must be a dict"),
        (either, TypeError, "no choices"),
        (lambda: either(None), TypeError, "None of 'either' must be a pattern"),
        (lambda: constant(2), TypeError, "constant got 2"),
        (lambda: recognised("x", 3), TypeError, "recognise=3"),
        (lambda: through_views("x"), TypeError, "inner='x' is not a pattern"),
        (lambda: reduced("median", "x"), ValueError, "kind='median'"),
        (lambda: reduced("sum", "x", axes=1), TypeError, "pass a string"),
        (lambda: sine.where(True), TypeError, "True is not callable"),
        (lambda: matches(sine.where(lambda y: y), jnp.sin, X), TypeError, r"takes 'y', but .* \['x'\]"),
        (lambda: matches(sine.deriving(lambda: 1), jnp.sin, X), TypeError, "return a dict or None"),
        (lambda: matches(reduced("sum", "x"), jnp.sum, X), TypeError, "outside through_views"),
    ],
)
def test_mistakes_in_a_pattern_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
