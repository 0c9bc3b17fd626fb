import functools
import inspect
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest

import fusion_rules
import jaxops
from fusion_rules import DEFAULT_RULES, op, optimize, rule
from tests.fusion_rules.checks import conv, floats, resized
from tests.fusion_rules.without_layers import explain

X, W = floats(2, 6, 7, 3), floats(3, 3, 3, 3)


def model(x):
    y = resized(x) + 1
    z = jax.nn.relu(y)  # refused
    return conv(z, W), jnp.pad(y, 1)


def line_with(text):
    lines, start = inspect.getsourcelines(model)
    return f"{__file__}:{start + next(index for index, line in enumerate(lines) if text in line)}"


def test_decisions_name_the_users_lines():
    fused, refusal = explain(model, X).decisions
    assert (fused.rule, fused.applied, fused.source) == ("fuse-scale", True, line_with("+ 1"))
    assert (refusal.rule, refusal.applied, refusal.source) == (
        "fuse-activation",
        False,
        line_with("# refused"),
    )
    assert "also read by pad at test_explain.py" in refusal.reason


def test_each_call_of_a_cached_function_has_its_own_line():
    def fn(x):
        first = jax.image.resize(x, (2, 4, 4, 3), "linear")
        return first, jax.image.resize(x, (2, 4, 4, 3), "linear")

    assert len({each.source for each in explain(fn, X).decisions}) == 2


def test_shapes_are_enough_and_nothing_runs():
    def fn(x):
        jax.debug.callback(pytest.fail, "it ran")
        return model(x)

    assert explain(fn, jax.ShapeDtypeStruct((4096, 6, 7000, 3), "float32")).ops_after == 4


def test_weights_constants_and_reshapes_are_not_counted():
    def fn(w, bias, x):
        return (conv(x, jnp.tanh(w) * 2) + jnp.exp(bias) * 3).reshape(2, -1)

    report = explain(fn, W, floats(3), x=X)
    assert (report.ops_before, report.ops_after, len(report.decisions)) == (2, 1, 1)


def test_the_text_is_a_table():
    lines = str(explain(model, X)).splitlines()
    assert lines[0] == "5 ops before, 4 after; 1 applied, 1 refused"
    assert lines[2].split() == ["rule", "outcome", "source", "reason"]
    assert lines[4].index("REFUSED") == lines[3].index("applied") == lines[2].index("outcome")
    assert lines[-1].startswith("resize + add")


def test_a_long_group_wraps_within_its_column():
    def fn(x):
        return functools.reduce(lambda y, _: jnp.tanh(y), range(12), resized(x))

    header, first, second = str(explain(fn, X)).splitlines()[-3:]
    assert first.index("float32") == header.index("result") and second.endswith("tanh")


def test_a_line_that_repeats_has_one_row():
    def fn(x):
        for _ in range(20):
            x = jnp.tanh(conv(x, W))
        return x

    assert str(explain(fn, X)).count("(20 times)") == 2


def test_it_says_whether_the_kernel_or_the_definition_runs(backend):
    runs_as = explain(resized, X).ops[-1].runs_as
    has_kernel = "custom_call" in jax.jit(resized).lower(X).as_text()
    assert (runs_as == "a generated kernel") == has_kernel
    assert backend == "auto" or runs_as == 'plain JAX, since the backend is set to "xla"'


def test_the_picture_boxes_groups_and_marks_refusals():
    page = ElementTree.fromstring(explain(model, X)._repr_html_())
    assert len(page.findall(".//*[@class='group']")) == 1
    assert [mark.text for mark in page.findall(".//*[@class='refusal']")] == ["✗ fuse-activation"]
    assert len(page.findall(".//{*}path")) == 4


def test_users_names_stay_text():
    name = '<script>alert("&")</script>'

    def activation(y):
        return jnp.tanh(y)

    activation.__name__ = activation.__qualname__ = name
    custom = jax.custom_jvp(activation)
    custom.defjvp(lambda primals, tangents: (activation(*primals), *tangents))
    scope = {"jaxops": jaxops, "custom": custom, "jnp": jnp}
    exec(compile("fn = lambda x: jnp.sin(custom(jaxops.resize(x, (4, 4))))", "<b>&.py", "exec"), scope)
    report = explain(scope["fn"], X, rules=[rule(name, op("sin", "x"))(lambda x: x[0]), *DEFAULT_RULES])
    page = ElementTree.fromstring(report._repr_html_())
    assert not page.findall(".//{*}script") and len(page.findall(".//{*}b")) == 1
    assert name in "".join(page.itertext()) and "<b>&.py:1" in "".join(page.itertext())


def test_a_jitted_result_of_optimize_is_explained_with_its_settings():
    x, fast = (
        floats(1, 5, 5, 3),
        optimize(lambda x: jax.nn.relu(resized(x) * 2), rules=DEFAULT_RULES.only("fuse-scale")),
    )
    assert str(fusion_rules.explain(jax.jit(fast), x)) == str(fusion_rules.explain(fast, x))
    assert fusion_rules.explain(jax.jit(fast), x).ops_after == 2
