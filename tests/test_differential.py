"""Keeps the long comparison of kernels with their definitions in working order."""

import jax
import pytest

from jaxops.codegen.targets import host_targets
from tests.differential.families import FAMILIES, run_case


@pytest.mark.skipif(not host_targets(), reason="no kernels run on this processor")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_few_cases(family):
    if jax.default_backend() != "cpu" and family not in ("resize", "cuda", "program"):
        pytest.skip("is about CPU kernels")
    for number in range(3):
        run_case(family, 1, number)
