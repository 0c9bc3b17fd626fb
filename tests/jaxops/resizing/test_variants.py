import chex
import jax
import numpy as np
from absl.testing import parameterized

import jaxops
from tests.jaxops.resizing import oracle


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    @parameterized.parameters("auto", "xla")
    def test_values_and_gradients(self, backend):
        x = oracle.noise(np.random.default_rng(0), (9, 12, 3), "float32")
        expected = oracle.resize(x, (14, 7), (0, 1))
        gradient = jax.grad(lambda x: (jaxops.resize(x, (14, 7)) ** 2).sum())
        with jaxops.backend(backend):
            oracle.assert_rounded(self.variant(lambda x: jaxops.resize(x, (14, 7)))(x), expected)
            oracle.assert_rounded(
                self.variant(gradient)(x), oracle.resize_transposed(2 * expected, x.shape, (0, 1))
            )
