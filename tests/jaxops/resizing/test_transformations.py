import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxops
from tests.jaxops.resizing import oracle
from tests.meshes import KINDS, collectives, kernel_count, mesh_of, shared, split

pytestmark = pytest.mark.usefixtures("backend")

X = np.random.default_rng(0).standard_normal((4, 9, 12, 3)).astype(np.float32)
EXPECTED = oracle.resize(X, (14, 7), (1, 2), mode="cubic")
GRADIENT = oracle.resize_transposed(2 * EXPECTED, X.shape, (1, 2), mode="cubic")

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


@pytest.mark.parametrize("kind", KINDS)
def test_each_device_resizes_its_part_of_the_batch(backend, kind):
    x, function = split(kind, X), shared(kind, resize)
    with jax.set_mesh(mesh_of(kind)):
        for each, expected in ((function, EXPECTED), (gradient_of(function), GRADIENT)):
            compiled = jax.jit(each).lower(x).compile()
            assert not collectives(compiled)
            assert bool(kernel_count(compiled)) == (backend == "auto")
            assert compiled(x).sharding.is_equivalent_to(x.sharding, x.ndim)
            oracle.assert_rounded(compiled(x), expected)
    oracle.assert_rounded(function(x), EXPECTED)


def test_in_shardings_alone_show_the_split(backend):
    compiled = jax.jit(resize, in_shardings=split("auto", X).sharding).lower(X).compile()
    assert kernel_count(compiled) == (backend == "auto") and not collectives(compiled)
    oracle.assert_rounded(compiled(X), EXPECTED)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("shape", "axis", "before", "is_shown"),
    [
        ((4, 9, 12, 6), 3, lambda x: x, False),
        ((4, 9, 12, 4), 3, lambda x: x, False),
        ((4, 9, 12, 3), None, lambda x: x, False),
        ((3, 4, 9, 12, 3), 1, lambda x: x, False),
        ((4, 4, 9, 12, 3), 0, lambda x: x.swapaxes(0, 1), False),
        ((2, 3, 9, 12, 3), 0, lambda x: x.reshape(6, 9, 12, 3), False),
        ((3, 4, 9, 12, 3), 1, lambda x: x.swapaxes(0, 1), True),
    ],
)
def test_no_other_split_causes_a_collective(backend, rng, kind, shape, axis, before, is_shown):
    def function(x):
        return jaxops.resize(before(x), (7, 15), axes=(-3, -2))

    x = oracle.noise(rng, shape, "float32")
    compiled = jax.jit(function).lower(split(kind, x, axis)).compile()
    assert not collectives(compiled) and kernel_count(compiled) == (
        backend == "auto" and (is_shown or kind == "explicit")
    )
    rank = before(x).ndim
    oracle.assert_rounded(
        compiled(split(kind, x, axis)), oracle.resize(before(x), (7, 15), (rank - 3, rank - 2))
    )


def test_partial_sums_are_refused():
    def function(x, w):
        partial = jax.numpy.einsum("nk,kw->nw", x, w, out_sharding=P(None, None, unreduced={"batch"}))
        return jax.sharding.reshard(jaxops.resize(partial, (7,), axes=(1,)), P())

    x, w = X[:, 0, :, 0], X[0, :, :, 1].T
    with jax.set_mesh(mesh_of("explicit")), pytest.raises(ValueError, match=r"unreduced.*reshard"):
        jax.jit(function)(split("explicit", x, 1), split("explicit", w))


def test_a_sharded_resized_axis():
    oracle.assert_rounded(resize(split("auto", X, 2)), EXPECTED)
    with pytest.raises(ValueError, match=r"axis 2 is sharded.*reshard"):
        resize(split("explicit", X, 2))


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
