"""Compares an optimized function with the function itself, and builds the small programs that tests share."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from fusion_rules import DEFAULT_RULES, explain, optimize
from fusion_rules.graph.equations import nested_equations
from jaxops.elementwise.anchor import Identity
from jaxops.resizing.anchor import Resize


def floats(*shape, dtype="float32", seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def positive(*shape, seed=0):
    return 0.5 + abs(floats(*shape, seed=seed))


def integers(*shape, dtype="int8", seed=0):
    limits = np.iinfo(dtype)
    return jnp.asarray(np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape, dtype))


def resized(x, size=(9, 11), **options):
    return jaxops.resize(x, size, axes=(1, 2), **options)


def conv(x, w, padding="SAME", **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=numbers, **options)


def max_pool(x, padding="VALID", window=(1, 2, 2, 1)):
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, padding)


def average_pool(x, padding="VALID", window=(1, 2, 2, 1)):
    return jax.lax.reduce_window(x, 0.0, jax.lax.add, window, window, padding) / np.prod(window).item()


def dequantized(q, scale=0.1, zero_point=None):
    real = q.astype("float32")
    return (real if zero_point is None else real - zero_point) * scale


def assert_close(actual, expected, tolerance=2e-5):
    """To within `tolerance` of the largest value. Integers and booleans must be equal."""
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(ours).weak_type == jax.typeof(theirs).weak_type
        if not jnp.issubdtype(theirs.dtype, jnp.inexact):
            np.testing.assert_array_equal(ours, theirs)
            continue
        ours, theirs = (np.asarray(x, np.result_type(np.float64, x.dtype)) for x in (ours, theirs))
        largest = np.max(abs(theirs), where=np.isfinite(theirs), initial=1e-30)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)


def gradient(fn, *args):
    """Of a fixed weighted sum of the float results, with respect to every float in `args`."""

    def loss(args):
        results = [y for y in jax.tree.leaves(fn(*args)) if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum(((y * floats(*y.shape, seed=7)).sum() for y in results), jnp.float32(0))

    leaves = jax.tree.leaves(jax.jit(jax.grad(loss, allow_int=True))(args))
    return [leaf for leaf in leaves if leaf.dtype != jax.dtypes.float0]


def check(fn, *args, tolerance=2e-5, rules=DEFAULT_RULES, **options):
    """Asserts that `optimize` keeps values and gradients, and returns its report."""
    optimized = optimize(fn, rules=rules, **options)
    report = explain(optimized, *args)
    assert not {"traces", "same-type"} & {each.guard for each in report.decisions}, report
    assert_close(jax.jit(optimized)(*args), jax.jit(fn)(*args), tolerance)
    if any(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(args)):
        assert_close(gradient(optimized, *args), gradient(fn, *args), tolerance)
    return report


def applied(report):
    return [each.rule for each in report.decisions if each.applied]


def refused(report):
    return [(each.rule, each.guard) for each in report.decisions if not each.applied]


def kind_of(eqn):
    """The primitive's name, with fused ops told apart by their anchors."""
    if eqn.primitive.name != "fused":
        return eqn.primitive.name
    return {Resize: "fused_resize", Identity: "fused_chain"}.get(type(eqn.params["op"].anchor), "layer")


def own_equations(jaxpr):
    """With a fused op taken out of the custom derivative around it."""
    for eqn in jaxpr.eqns:
        inner = (
            eqn.params["call_jaxpr"].eqns
            if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
            else []
        )
        yield from inner if any(each.primitive.name == "fused" for each in inner) else [eqn]


def equations(fn, *args, name=None, rules=DEFAULT_RULES):
    """Those of the optimized program, at any depth."""
    jaxpr = jax.make_jaxpr(optimize(fn, rules=rules))(*args).jaxpr
    return [eqn for eqn in nested_equations(jaxpr) if name in (None, kind_of(eqn))]


def primitives(fn, *args, rules=DEFAULT_RULES):
    """The optimized program's own equations, without the reshapes of its operands."""
    names = map(kind_of, own_equations(jax.make_jaxpr(optimize(fn, rules=rules))(*args)))
    return [name for name in names if name not in ("reshape", "broadcast_in_dim", "copy")]
