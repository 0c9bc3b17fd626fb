import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun
from jax.test_util import check_grads

import jaxops
import layouts
from jaxops import QParams, QTensor
from jaxops.core.post_ops import PostOps
from jaxops.runtime.fused import why_not_post_op
from tests.jaxops.elementwise.support import assert_same
from tests.jaxops.elementwise.test_activations import CASES
from tests.jaxops.elementwise.test_integers import FORMULAS, PREDICATES
from tests.layouts.oracle import POSITIONS, VOLUMES, physical, with_junk

FSV16 = "b_fs_yx_fsv16"
FLOAT_OPS = [*FORMULAS, "divide", "power"]
PARAMS = QParams(0.1, 3)
ONE_EQUATION = [
    *((getattr(jaxops, name), "float32", "float32") for name in (*FLOAT_OPS, *PREDICATES)),
    *((lambda x, case=case: jaxops.activation(x, *case), "float16") for case in CASES),
    (lambda x: jaxops.add(x, 300), "uint8"),
    (jaxops.divide, "int32", "int32"),
    (lambda a, b: jaxops.multiply(a, b, scale=0.3), "int32", "int16"),
    (lambda a, b: jaxops.add(QTensor(a, PARAMS), QTensor(b, PARAMS)).values, "int8", "int8"),
    (lambda x: jaxops.quantize(x, PARAMS).values, "float32"),
    (lambda q: jaxops.dequantize(QTensor(q, PARAMS)), "int8"),
    (lambda x: jaxops.fake_quantize(x, 0, 4, 0, 8, 5), "float32"),
]


def test_each_op_is_one_equation_and_a_post_op():
    for function, *dtypes in ONE_EQUATION:
        operands = [jnp.arange(1, 4, dtype=dtype) + index for index, dtype in enumerate(dtypes)]
        jaxpr = jax.make_jaxpr(function)(*operands)
        assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["elementwise"]
        post_ops = PostOps.from_jaxpr(jaxpr)
        assert why_not_post_op(post_ops) is None
        chex.assert_trees_all_close(*jax.jit(lambda *xs, f=function, g=post_ops: (f(*xs), g(*xs)))(*operands))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_blocked_and_quantized_operands(self):
        x = np.arange(-60, 60, dtype=np.int8).reshape(2, 5, 3, 4)
        q = QTensor(with_junk(x, FSV16, 99), QParams(np.arange(1, 6), axis=1))
        result = self.variant(lambda q: jaxops.activation(jaxops.add(q, q), "relu"))(q)
        chex.assert_trees_all_equal(result, QTensor(with_junk(np.maximum(2 * x, 0), FSV16, 0), q.params))


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_derivatives(name, rng):
    a, b = (jnp.asarray(rng.uniform(0.5, 2, shape), np.float32) for shape in ((3, 1), (4,)))
    check_grads(
        getattr(jaxops, name), (-a if name == "prelu" else a, b), order=2, eps=1e-3, atol=2e-2, rtol=2e-2
    )


def test_gradients_keep_each_operands_dtype_and_skip_integers():
    def total(a, b):
        return jaxops.multiply(jaxops.multiply(a, np.uint8([2, 3])), b).sum()

    gradients = jax.grad(total, (0, 1))(np.float16([1, 1]), np.float32(4))
    chex.assert_trees_all_equal(gradients, (np.float16([8, 12]), np.float32(5)), strict=True)


def test_linear_ops_transpose():
    x = np.float32([2, 4])
    assert_same(*jax.linear_transpose(lambda x: jaxops.divide(jaxops.add(x, x), 4.0), x)(x), x / 2)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 1), (1, 0)])
def test_vmap_keeps_broadcasting(in_axes, rng):
    a, b = rng.integers(0, 256, (3, 3), np.uint8), rng.integers(0, 256, (3, 3, 3), np.uint8)
    expected = jax.vmap(lambda a, b: jnp.maximum(a, b) - b, in_axes)(a, b)
    assert_same(jax.vmap(jaxops.subtract, in_axes)(a, b), expected)


@pytest.mark.parametrize("layout", POSITIONS)
def test_blocked_operands_broadcast_by_logical_shape(layout, rng, backend):
    shape = (3, 37, 5, 8, 9) if layout in VOLUMES else (3, 37, 17, 19)
    ones = (1,) * (len(shape) - 2)
    x = rng.standard_normal(shape, np.float32)
    others = [
        rng.standard_normal(s, np.float32) for s in (shape, (37, *ones), (3, 1, *shape[2:]), shape[-1:], ())
    ]

    def differences(blocked, traced, one_channel):
        results = [jaxops.subtract(blocked, other) for other in (*traced, *others[:2], one_channel)]
        return results, jaxops.subtract(one_channel, traced[1])

    results, spread = jax.jit(differences)(with_junk(x, layout), others, with_junk(others[2], layout))
    for result, other in zip(results, [*others, *others[:3]], strict=True):
        assert (result.layout, result.shape) == (layout, shape)
        assert_same(result.data, physical(x - other, layout))
    assert_same(spread.data, physical(others[2] - others[1], layout))


@pytest.mark.parametrize("layout", [FSV16, "bs_fs_yx_bsv16_fsv16"])
def test_junk_reaches_neither_values_nor_gradients(layout, rng):
    x, cotangent = rng.uniform(1, 2, (2, 2, 17, 4, 4)).astype(np.float32)
    channels = rng.uniform(1, 2, (17, 1, 1)).astype(np.float32)

    def model(x, channels, scalar):
        return jaxops.activation(jaxops.divide(jaxops.power(x, scalar), channels), "logistic")

    expected, plain_pull_back = jax.vjp(model, x, channels, 1.5)
    result, pull_back = jax.vjp(model, with_junk(x, layout), channels, 1.5)
    np.testing.assert_allclose(result.data, physical(np.asarray(expected), layout), 1e-6)
    (to_x, *to_others), (plain_to_x, *expected_others) = (
        pull_back(with_junk(cotangent, layout)),
        plain_pull_back(cotangent),
    )
    np.testing.assert_allclose(to_x.data, physical(np.asarray(plain_to_x), layout), 1e-5)
    chex.assert_trees_all_close(to_others, expected_others, rtol=1e-5)


def on_blocks(function):
    def blocked(a, b):
        return layouts.unpack(function(layouts.pack(a, FSV16, "bfyx"), layouts.pack(b, FSV16, "bfyx")))

    return blocked


def test_backward_passes_on_blocks_equal_plain_ones(rng, backend):
    a, b, cotangent = rng.uniform(0.5, 2, (3, 2, 20, 24, 24)).astype(np.float32)
    cotangent = cotangent.astype(np.float16).astype(np.float32)  # on a GPU, XLA may skip this rounding
    functions = [getattr(jaxops, name) for name in FLOAT_OPS]
    functions += [lambda a, b, case=case: jaxops.activation(a, *case) for case in CASES]
    functions += [
        lambda a, b: jaxops.fake_quantize(a, 0.7, b, 0, 1, 4),
        lambda a, b: jaxops.multiply(a, b, dtype="float16"),
    ]

    @jax.jit
    def gradients(a, b, cotangent):
        results = (jax.vjp(function, a, b) for function in functions)
        return [
            pull_back(jax.tree.map(lambda x, y=y: x.astype(y.dtype), cotangent)) for y, pull_back in results
        ]

    results = gradients(*(with_junk(x, FSV16) for x in (a, b, cotangent)))
    expected = jax.tree.map(lambda x: with_junk(np.asarray(x), FSV16, 0), gradients(a, b, cotangent))
    chex.assert_trees_all_close(results, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_on_blocks(outer, rng):
    a, b = rng.uniform(0.5, 2, (2, 1, 3, 1, 2)).astype(np.float32)

    def hessian(function):
        return jax.jit(outer(jax.jacrev(function, (0, 1)), (0, 1)))(a, b[..., :1])

    chex.assert_trees_all_close(hessian(on_blocks(jaxops.power)), hessian(jnp.power), rtol=1e-4, atol=1e-5)


def test_blocked_data_under_scan_and_vmap(rng, backend):
    xs = rng.integers(0, 100, (3, 2, 20, 24, 24), np.uint8)
    stack, start = jax.vmap(lambda x: layouts.pack(x, FSV16, "bfyx"))(xs), with_junk(xs[0], FSV16, 9)
    total, _ = jax.lax.scan(lambda total, x: (jaxops.add(total, x), None), start, stack)
    assert_same(layouts.unpack(total), np.uint8(np.minimum(xs.sum(0) + xs[0], 255)))
    assert_same(layouts.unpack(jax.vmap(jaxops.add, (0, None))(stack, start)), xs + xs[0])


def test_export_with_a_symbolic_batch():
    def model(x):
        return layouts.unpack(
            jaxops.add(layouts.pack(x, "bs_fs_yx_bsv16_fsv16", "bfyx"), np.uint8([[[200]], [[1]]]))
        )

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2, h, 3"), np.uint8)
    x = np.full((17, 2, 4, 3), 100, np.uint8)
    assert_same(jax.export.export(jax.jit(model))(spec).call(x), model(x))


def test_sharding_and_varying_axes_are_kept(backend):
    x, batch = np.ones((4, 20, 24, 24), np.float32), jax.P("batch")

    def model(x, slope):
        return layouts.unpack(jaxops.multiply(layouts.pack(x, FSV16, "bfyx"), slope))

    with jax.set_mesh(jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu"))):
        sharded = jax.device_put(x, batch)
        for function in (model, jax.shard_map(model, in_specs=(batch, jax.P()), out_specs=batch)):
            result = jax.jit(function)(sharded, 2.0)
            assert result.sharding.spec[0] == "batch"
            assert_same(np.asarray(result), 2 * x)
            assert jax.jit(jax.grad(lambda x, s, f=function: f(x, s).sum(), 1))(sharded, 2.0) == x.size
            assert_same(np.asarray(jax.jit(jax.grad(lambda x, f=function: f(x, 2.0).sum()))(sharded)), 2 * x)


def test_transforming_an_equation_whose_operands_are_literals():
    x = np.float32([0.3, 2])
    jaxpr = jax.make_jaxpr(lambda x: jaxops.fake_quantize(jaxops.multiply(x, 0.5), 0.0, 0.5, 0, 1.0))(x)
    assert_same(*jax.jacfwd(jaxpr_as_fun(jaxpr))(x), np.float32([[1, 0], [0, 0]]))


def test_disable_jit():
    with jax.disable_jit():
        assert_same(jaxops.add(np.uint8([200]), 100), np.uint8([255]))


def test_blocked_errors():
    x = np.zeros((2, 3, 4, 5), np.float32)
    blocked = layouts.pack(x, FSV16, "bfyx")
    with pytest.raises(ValueError, match=r"a is in layout b_fs_yx_fsv16 and b is in byxf.*layouts.reorder"):
        jaxops.add(blocked, layouts.pack(x, "NHWC", "bfyx"))
    for other in (np.zeros(3), x[None]):
        with pytest.raises(ValueError, match=r"shapes are logical: \(b, f, y, x\)"):
            jaxops.add(blocked, other)
    with pytest.raises(ValueError, match=r"a is a stack.*jax.vmap"):
        jaxops.add(jax.tree.map(lambda data: data[None], blocked), 1)
