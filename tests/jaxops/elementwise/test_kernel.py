import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.codegen.targets import host_targets
from jaxops.elementwise.kernel import elementwise_kernel
from tests.jaxops.resizing.kernels.problems import post_ops_of
from tests.jaxops.runtime.guarded import run_guarded

pytestmark = pytest.mark.skipif(not host_targets(), reason="no kernels run on this processor")


@given(st.data())
def test_any_broadcast_between_guard_pages(data):
    full = data.draw(st.lists(st.sampled_from([1, 2, 3, 16, 37]), max_size=4))
    shapes = [
        tuple(
            length if data.draw(st.integers(0, 3)) else 1 for length in full[data.draw(st.integers(0, 1)) :]
        )
        for _ in range(3)
    ]
    rng, dtypes = np.random.default_rng(0), list(map(np.dtype, ("float32", "uint8", "bool")))
    inputs = [rng.integers(0, 9, shape).astype(dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]

    def formula(a, b, mask):
        return (a * 10 + b) * mask

    target = data.draw(st.sampled_from(list(host_targets().values())))
    kernel = elementwise_kernel(post_ops_of(formula, *dtypes), shapes, target)
    expected = formula(*inputs)
    np.testing.assert_array_equal(run_guarded(kernel, expected.shape or (1,), np.float32, *inputs), expected)
