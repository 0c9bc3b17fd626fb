import copy
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layouts
from layouts import Blocked, Layout, pack, reorder, unpack
from tests.layouts.oracle import FLAT, POSITIONS, VOLUMES, numbered, physical, with_junk
from tests.meshes import split

FSV16 = "b_fs_yx_fsv16"


def test_the_oracle_covers_every_layout():
    assert set(layouts.LAYOUTS) == set(POSITIONS)


@pytest.mark.parametrize("layout", POSITIONS)
def test_every_element_lands_in_its_place(layout, backend):
    source, shape = ("bfzyx", (18, 37, 3, 4, 5)) if layout in VOLUMES else ("bfyx", (18, 37, 7, 9))
    x = numbered(shape)
    blocked = pack(x, layout, source)
    assert (blocked.shape, blocked.layout, blocked.dtype) == (shape, layout, x.dtype)
    np.testing.assert_array_equal(blocked.data, physical(x, layout), strict=True)
    np.testing.assert_array_equal(np.asarray(blocked.data)[blocked.layout.position(np.indices(shape))], x)
    np.testing.assert_array_equal(unpack(with_junk(x, layout)), x, strict=True)


@given(st.data())
def test_any_reorder_drops_junk_and_zeroes_spare_lanes(data):
    names = data.draw(st.sampled_from([FLAT, VOLUMES]))
    source, target = data.draw(st.tuples(*[st.sampled_from(names)] * 2))
    shape = data.draw(
        st.tuples(st.integers(1, 34), st.integers(1, 70), *[st.integers(1, 6)] * (2 + (names is VOLUMES)))
    )
    x = numbered(shape, data.draw(st.sampled_from(["float32", "int8", jnp.bfloat16, "complex64"])))
    np.testing.assert_array_equal(
        reorder(with_junk(x, source, 99), target).data, physical(x, target), strict=True
    )


@pytest.mark.parametrize(
    ("source", "axes"), [("NHWC", (0, 2, 3, 1)), ("nchw", (0, 1, 2, 3)), ("yxfb", (2, 3, 1, 0))]
)
def test_unpack_returns_to_the_order_that_was_packed(source, axes):
    x = numbered((2, 5, 3, 4))
    blocked = reorder(pack(x.transpose(axes), "nChw8c", source), FSV16)
    assert blocked.shape == x.shape
    np.testing.assert_array_equal(unpack(blocked), x.transpose(axes))
    np.testing.assert_array_equal(unpack(blocked, "NCHW"), x)


def test_aliases_and_copies_are_the_same_layout():
    layout = Layout("nChw16c")
    assert layout is Layout("B_FS_YX_FSV16") is pickle.loads(pickle.dumps(layout)) is copy.deepcopy(layout)


@pytest.mark.parametrize("shape", [(0, 5, 2, 2), (2, 0, 2, 2), (2, 5, 0, 2)])
def test_empty_arrays(shape):
    assert unpack(pack(np.zeros(shape), "bs_fs_yx_bsv16_fsv16", "bfyx")).shape == shape


def test_lists_views_and_booleans():
    x = numbered((2, 3, 4, 6))[..., ::-2]
    x.flags.writeable = False
    for given_as in (x, x.tolist(), x > 20):
        np.testing.assert_array_equal(unpack(pack(given_as, FSV16, "bfyx")), given_as)


def test_repr():
    blocked = pack(np.zeros((2, 17, 4, 5)), FSV16, "bfyx")
    assert repr(blocked) == "Blocked(float32[2,17,4,5] in b_fs_yx_fsv16, stored as [2,2,4,5,16])"
    assert repr(jax.tree.map(lambda _: 0, blocked)) == "Blocked(0, b_fs_yx_fsv16)"


def test_each_call_is_one_equation():
    jaxpr = jax.make_jaxpr(lambda x: unpack(reorder(pack(x, FSV16, "NHWC"), "yxfb")))(numbered((2, 3, 4, 5)))
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["reorder"] * 3


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_blocked_passes_in_and_out(self):
        x = numbered((2, 35, 3, 2))
        result = self.variant(lambda blocked: reorder(blocked, "fs_b_yx_fsv32"))(with_junk(x, FSV16))
        chex.assert_trees_all_equal(result, with_junk(x, "fs_b_yx_fsv32", 0))


def test_gradients_ignore_junk_in_cotangents(backend):
    x, weights = numbered((3, 21, 24, 25)), -numbered((3, 21, 24, 25))
    _, pull_back = jax.vjp(lambda blocked: reorder(blocked, "nChw8c"), with_junk(x, FSV16))
    chex.assert_trees_all_equal(*pull_back(with_junk(weights, "b_fs_yx_fsv8")), with_junk(weights, FSV16, 0))


def test_second_derivatives():
    x = numbered((1, 2, 1, 2))
    hessian = jax.hessian(lambda x: jnp.sum(pack(x, FSV16, "bfyx").data ** 3))(x)
    np.testing.assert_allclose(hessian.reshape(4, 4), np.diag(6 * x.ravel()))


def test_vmap_and_scan_work_on_stacks(backend):
    xs = numbered((2, 3, 19, 20, 21))
    stack = jax.vmap(lambda x: pack(x, FSV16, "bfyx"), in_axes=1)(xs)
    assert stack.shape == (2, 19, 20, 21)
    np.testing.assert_array_equal(stack.data, [physical(xs[:, i], FSV16) for i in range(3)])
    np.testing.assert_array_equal(unpack(stack), xs.swapaxes(0, 1))
    last, unpacked = jax.lax.scan(lambda _, each: (each, unpack(each)), pack(xs[:, 0], FSV16, "bfyx"), stack)
    np.testing.assert_array_equal(unpacked, xs.swapaxes(0, 1))
    np.testing.assert_array_equal(unpack(last), xs[:, 2])


@pytest.mark.parametrize("layout", [FSV16, "bs_fs_yx_bsv16_fsv16"])
def test_export_with_symbolic_shapes(layout):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, h, 3"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: pack(x, layout, "bfyx").data))(spec)
    x = numbered((17, 5, 2, 3))
    np.testing.assert_array_equal(exported.call(x), physical(x, layout))


def test_a_sharded_batch_stays_sharded(backend):
    x, batch = numbered((4, 19, 30, 31)), jax.P("batch")
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu"))):
        blocked = pack(jax.device_put(x, batch), FSV16, "bfyx")
        assert blocked.data.sharding.spec[0] == "batch"
        np.testing.assert_array_equal(
            jax.jit(jax.shard_map(unpack, in_specs=batch, out_specs=batch))(blocked), x
        )


X = np.zeros((2, 3, 4, 5), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: pack(X, "fsv16", "bfyx"),
            ValueError,
            "layout='fsv16' is unknown.*'b_fs_yx_fsv16'.*'nChw8c'",
        ),
        (lambda: pack(X, FSV16, None), ValueError, "source=None is unknown.*'NHWC'"),
        (lambda: pack(X, FSV16, FSV16), ValueError, "source=.* is blocked.*'bfyx'"),
        (lambda: pack(X, "bfzyx", "bfyx"), ValueError, "has 5 logical axes, but the data has 4"),
        (lambda: pack(X[0], FSV16, "bfyx"), ValueError, r"x has shape \(3, 4, 5\).*add axes"),
        (lambda: pack(pack(X, FSV16, "bfyx"), FSV16, "bfyx"), TypeError, "use layouts.reorder"),
        (lambda: unpack(X), TypeError, "must be a Blocked.*layouts.pack"),
        (lambda: unpack(pack(X, FSV16, "bfyx"), "nChw8c"), ValueError, "target=.* is blocked"),
        (lambda: Blocked(X, FSV16, X.shape), ValueError, r"needs \(2, 1, 4, 5, 16\)"),
        (lambda: Blocked(X, "bfyx", (2, 3, 4.0, 5)), TypeError, "sequence of integers"),
        (lambda: Blocked(X, "bfyx", (2, -3, 4, 5)), ValueError, "negative length"),
        (lambda: Layout(FSV16).physical_shape((1, 2, 3, 4, 5)), ValueError, r"each of \(b, f, y, x\)"),
        (lambda: jax.vmap(unpack)(pack(X, FSV16, "bfyx")), ValueError, "only map over a stack"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_batch_can_be_blocked(rng, kind):
    x, layout = rng.random((64, 20, 4, 4), np.float32), "bs_fs_yx_bsv16_fsv16"
    blocked = pack(split(kind, x), layout, "bfyx")
    np.testing.assert_array_equal(blocked.data, layouts.pack(x, layout, "bfyx").data)
    np.testing.assert_array_equal(layouts.unpack(blocked), x)
