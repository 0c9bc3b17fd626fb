import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusion_rules import DEFAULT_RULES, explain, guard, op, optimize, rule
from tests.fusion_rules.checks import applied, check, floats, primitives, refused

X = floats(3, 4)


@guard
def is_float32(x):
    return None if x.dtype == "float32" else f"x is {x.dtype}"


@rule("use-log1p", op("log", op("add", "x", 1)), requires=[is_float32])
def use_log1p(x):
    """log(1 + x) is log1p(x)"""
    return jnp.log1p(x)


@pytest.mark.parametrize("fn", [lambda x: jnp.log(x + 1), lambda x: jnp.log(jnp.ones_like(x) + x)])
def test_a_rule_matches_either_order_of_operands(fn):
    report = check(fn, abs(X), rules=DEFAULT_RULES + [use_log1p])  # noqa: RUF005
    assert [(each.rule, each.reason) for each in report.decisions] == [
        ("use-log1p", "log(1 + x) is log1p(x)")
    ]
    assert optimize(fn, rules=[use_log1p])(jnp.float32(1e-10)) == np.float32(1e-10)


def test_a_guard_refuses_with_its_sentence():
    (decision,) = explain(lambda x: jnp.log(x + 1), X.astype("float16"), rules=[use_log1p]).decisions
    assert (decision.applied, decision.guard, decision.reason) == (False, "is-float32", "x is float16")


def test_what_does_not_match_is_not_reported():
    assert not explain(lambda x: jnp.log(x + 2), X, rules=[use_log1p]).decisions


def test_a_rule_that_matches_nowhere_gets_a_hint():
    rules = [use_log1p, rule("misspelt", op("Log", "x"))(lambda x: x)] + DEFAULT_RULES  # noqa: RUF005
    report = explain(lambda x: jnp.log(x + 1), X, rules=rules)
    (hint,) = report.hints
    assert hint.startswith("misspelt matched nowhere") and "add/2, log/1" in hint and hint in str(report)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_number_matches_in_the_dtype_of_the_program(dtype):
    tenth = rule("tenth", op("mul", "x", 0.1), requires=guard(lambda: None))(lambda x, by=10: x / by)
    assert applied(explain(lambda x: x * 0.1 * 0.11, X.astype(dtype), rules=[tenth])) == ["tenth"]


def test_the_engine_keeps_an_intermediate():
    def fn(x):
        y = x + 1
        return jnp.log(y), y

    assert refused(check(fn, abs(X), rules=[use_log1p])) == [("use-log1p", "single-consumer")]


def test_a_repeated_name_is_the_same_value_and_nodes_can_be_captured():
    @rule(
        "square",
        op("mul", "x", "x", node="product"),
        describe=lambda product: f"gives {product.output.shape}",
    )
    def square(x):
        return jnp.square(x)

    (decision,) = check(lambda x: x * x + x * (x + 1), X, rules=[square]).decisions
    assert decision.reason == "gives (3, 4)"


def test_derivatives_stay_the_originals_unless_a_rule_vouches_for_its_own():
    def slope(**options):
        plain_relu = rule("plain-relu", op("relu", "x"), **options)(lambda x: jnp.maximum(x, 0))
        return jax.grad(optimize(jax.nn.relu, rules=[plain_relu]))(0.0)

    assert (slope(), slope(keeps_derivatives=True)) == (0.0, 0.5)


@pytest.mark.parametrize(
    ("replacement", "refusal"),
    [
        (lambda x: x[0], "same-type"),
        (lambda x: x.astype(int), "same-type"),
        (lambda x: x @ x, "traces"),
        (lambda x: None, "traces"),
    ],
)
def test_a_faulty_replacement_leaves_the_program_alone(replacement, refusal):
    rules = [rule("faulty", op("sin", "x"))(replacement)]
    assert refused(explain(jnp.sin, X, rules=rules)) == [("faulty", refusal)]
    np.testing.assert_allclose(optimize(jnp.sin, rules=rules)(X), np.sin(X), rtol=1e-6)


def test_a_replacement_is_seen_by_the_other_rules():
    expand = rule("expand", op("expm1", "x"))(lambda x: jnp.exp(x) - 1)
    assert applied(check(jnp.expm1, X, rules=[expand, *DEFAULT_RULES])) == ["expand", "fuse-scale"]
    assert primitives(jnp.expm1, X) == ["expm1"]


def test_mistakes_in_a_rule_are_named():
    with pytest.raises(ValueError, match="'again' keeps matching"):
        optimize(jnp.sin, rules=[rule("again", op("sin", "x"))(lambda x: jnp.sin(x))])(X)
    with pytest.raises(TypeError, match=r"takes 'y', but its pattern captures only \['x'\]"):
        optimize(jnp.sin, rules=[rule("typo", op("sin", "x"))(lambda y: y)])(X)
    with pytest.raises(TypeError, match="return a sentence or None"):
        optimize(
            jnp.sin, rules=[rule("bool", op("sin", "x"), requires=[guard(lambda x: True)])(lambda x: x)]
        )(X)
    with pytest.raises(TypeError, match="decorate it with @guard"):
        rule("bare", op("sin", "x"), requires=[lambda x: None])
    with pytest.raises(TypeError, match=r"use \.shape, \.dtype and \.constant"):
        explain(jnp.sin, X, rules=[rule("a", op("sin", "x"), requires=guard(lambda x: x > 0))(lambda x: x)])
    with pytest.raises(TypeError, match="without arguments"):
        guard("name")
    with pytest.raises(TypeError, match="decorate it with @rule"):
        optimize(jnp.sin, rules=[jnp.cos])
    with pytest.raises(TypeError, match="make one with op"):
        rule("text", "sin")
    with pytest.raises(TypeError, match="a pattern, a name or a number"):
        op("sin", X)
