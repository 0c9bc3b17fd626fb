import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.codegen import compiler
from jaxops.codegen.targets import TARGETS, host_targets
from jaxops.reordering.boxes import boxes
from jaxops.reordering.kernel import reorder_kernel
from layouts import Layout
from tests.jaxops.runtime.guarded import run_guarded
from tests.layouts.oracle import FLAT, VOLUMES, physical

pytestmark = pytest.mark.skipif(not host_targets(), reason="no kernels run on this processor")


def check(source, target, shape, stack, itemsize, machine):
    xs = np.random.default_rng(0).integers(1, 2 ** (8 * itemsize), (stack, *shape), f"u{itemsize}")
    data, expected = (np.stack([physical(x, *how) for x in xs]) for how in ((source, 77), (target, 0)))
    kernel = reorder_kernel(boxes(Layout(source), Layout(target), shape, stack), itemsize, machine)
    np.testing.assert_array_equal(run_guarded(kernel, expected.shape, xs.dtype, data), expected)


@pytest.mark.parametrize("source", FLAT)
def test_every_pair_of_layouts_between_guard_pages(source):
    machines, sizes = itertools.cycle(host_targets().values()), itertools.cycle((4, 1, 2, 4, 8))
    for target in FLAT:
        check(source, target, (17, 45, 3, 7), 1, next(sizes), next(machines))


@given(st.data())
def test_any_shape_between_guard_pages(data):
    names = data.draw(st.sampled_from([FLAT, FLAT, VOLUMES]))
    source, target = data.draw(st.tuples(*[st.sampled_from(names)] * 2))
    space = [st.integers(1, 3)] * (names is VOLUMES) + [st.integers(1, 5), st.integers(1, 70)]
    shape = data.draw(st.tuples(st.sampled_from([1, 2, 3, 16, 33]), st.integers(1, 80), *space))
    stack, itemsize = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([1, 2, 4, 8]))
    check(source, target, shape, stack, itemsize, data.draw(st.sampled_from(list(host_targets().values()))))


def test_compiles_for_arm():
    kernel = reorder_kernel(boxes(Layout("bfyx"), Layout("nChw16c"), (2, 20, 9, 9), 1), 4, TARGETS["neon"])
    assert "zip" in compiler.assembly(kernel.source, kernel.target.machine)
