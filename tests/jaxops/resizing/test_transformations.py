import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxops
from tests.jaxops.resizing import oracle

pytestmark = pytest.mark.usefixtures("backend")

X = np.random.default_rng(0).standard_normal((4, 9, 12, 3)).astype(np.float32)
EXPECTED = oracle.resize(X, (14, 7), (1, 2), mode="cubic")
GRADIENT = oracle.resize_transposed(2 * EXPECTED, X.shape, (1, 2), mode="cubic")
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute")

resize = functools.partial(jaxops.resize, size=(14, 7), axes=(-3, -2), mode="cubic")


def gradient_of(function):
    return jax.grad(lambda x: (function(x) ** 2).sum())


def has_kernel(function, *args):
    return "custom_call @jaxops_" in jax.jit(function).lower(*args).as_text()


def test_is_one_equation_and_one_kernel_each_way(backend):
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(resize)(X).eqns] == ["resize"]
    assert has_kernel(resize, X) == (backend == "auto")
    assert has_kernel(jax.linear_transpose(resize, X), resize(X)) == (backend == "auto")


def test_the_definition_has_no_scatter_and_no_matrix():
    with jaxops.backend("xla"):
        text = jax.jit(gradient_of(resize)).lower(X).as_text()
    assert "scatter" not in text and "dot_general" not in text


def test_the_backend_is_part_of_the_cache_key():
    jitted = jax.jit(resize)
    for name in ("auto", "XLA", "auto"):
        with jaxops.backend(name):
            assert ("jaxops_" in jitted.lower(X).as_text()) == (name == "auto")


@pytest.mark.parametrize("mode", ["nearest", "cubic"])
def test_derivatives_to_the_third_order(mode):
    with jax.enable_x64(True):
        check_grads(lambda x: jnp.sin(resize(x, mode=mode)), (jnp.asarray(X[0], jnp.float64),), order=3)


def test_hessian():
    weights = oracle.matrix(5, 8)
    hessian = jax.hessian(lambda x: (jaxops.resize(x, 8) ** 2).sum())(jnp.ones(5))
    oracle.assert_rounded(hessian, 2 * weights.T @ weights)


def test_gradient_has_the_dtype_of_the_input():
    x = X.astype(jnp.bfloat16)
    gradient = jax.grad(lambda x: resize(x, dtype="float32").sum())(x)
    assert gradient.dtype == x.dtype
    oracle.assert_rounded(gradient, oracle.resize_transposed(EXPECTED * 0 + 1, X.shape, (1, 2), mode="cubic"))


def test_an_integer_result_has_no_gradient():
    assert not jax.grad(lambda x: resize(x, dtype="int8").astype(float).sum())(X).any()


def test_a_nan_cotangent_reaches_only_the_inputs_that_were_read():
    _, backward = jax.vjp(lambda x: jaxops.resize(x, (4, 20), mode="nearest"), jnp.zeros((12, 60)))
    assert jnp.isnan(backward(jnp.full((4, 20), np.nan))[0]).sum() == 4 * 20


@pytest.mark.parametrize("axis", range(4))
def test_vmap_over_any_axis(axis):
    oracle.assert_rounded(jax.vmap(resize, in_axes=axis)(np.moveaxis(X, 0, axis)), EXPECTED)


@pytest.mark.parametrize(
    "wrap",
    [jax.checkpoint, lambda f: lambda xs: jax.lax.scan(lambda _, x: (None, f(x)), None, xs)[1], jax.vmap],
    ids=["checkpoint", "scan", "vmap"],
)
def test_values_and_gradients_inside(wrap):
    function = wrap(lambda x: resize(x))
    oracle.assert_rounded(jax.jit(function)(X), EXPECTED)
    oracle.assert_rounded(jax.jit(gradient_of(function))(X), GRADIENT)


def test_with_jit_disabled():
    with jax.disable_jit():
        oracle.assert_rounded(resize(X), EXPECTED)


def test_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        oracle.assert_rounded(resize(X), EXPECTED)


def two_devices(axis_type):
    return jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("manual", [False, True])
def test_a_sharded_batch_causes_no_collective(backend, axis_type, manual):
    mesh = two_devices(axis_type)
    x = jax.device_put(X, NamedSharding(mesh, P("batch")))
    function = jax.shard_map(lambda x: resize(x), mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    function = function if manual else resize
    with jax.set_mesh(mesh):
        for each, expected in ((function, EXPECTED), (gradient_of(function), GRADIENT)):
            text = jax.jit(each).lower(x).compile().as_text()
            assert not any(name in text for name in COLLECTIVES)
            assert has_kernel(each, x) == (manual and backend == "auto")
            result = jax.jit(each)(x)
            assert result.sharding.is_equivalent_to(x.sharding, x.ndim)
            oracle.assert_rounded(result, expected)
    oracle.assert_rounded(function(x), EXPECTED)


def test_a_sharded_resized_axis():
    auto, explicit = (
        jax.device_put(X, NamedSharding(two_devices(each), P(None, None, "batch")))
        for each in (AxisType.Auto, AxisType.Explicit)
    )
    oracle.assert_rounded(resize(auto), EXPECTED)
    with pytest.raises(ValueError, match=r"axis 2 is sharded.*reshard"):
        resize(explicit)


def exported(function, shape, dtype=np.float32):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), dtype)
    return jax.export.export(jax.jit(function))(spec).call


@pytest.mark.parametrize("shape", ["4, 9, 12, 3", "n, 9, 12, 3", "n, h, w, 3"])
def test_export(shape):
    oracle.assert_rounded(exported(resize, shape)(X), EXPECTED)
    oracle.assert_rounded(exported(gradient_of(resize), shape)(X), GRADIENT)


@pytest.mark.parametrize("mode", ["nearest", "linear", "area"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_export_with_a_symbolic_size(mode, align_corners):
    options = {"mode": mode, "align_corners": align_corners}
    doubled = exported(lambda x: jaxops.resize(x, (2 * x.shape[1], 2 * x.shape[2]), **options), "1, h, w, 3")
    for x in (X[:1], X[:1, :1, :5]):
        size = (2 * x.shape[1], 2 * x.shape[2])
        oracle.assert_rounded(doubled(x), oracle.resize(x, size, (1, 2), **options))


def test_export_with_a_scale():
    halved = exported(lambda x: jaxops.resize(x, scale=0.5), "1, h, w, 3")
    oracle.assert_rounded(halved(X[:1]), oracle.resize(X[:1], (4, 6), (1, 2)))


def test_export_serializes_for_several_platforms():
    pytest.importorskip("flatbuffers")
    program = jax.export.export(jax.jit(resize), platforms=("cpu", "cuda", "tpu"))(X)
    oracle.assert_rounded(jax.export.deserialize(program.serialize()).call(X), EXPECTED)
