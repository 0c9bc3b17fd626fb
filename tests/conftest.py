import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 2)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers and subprocesses share a GPU
if jax.default_backend() == "gpu":
    jax.config.update("jax_default_matmul_precision", "highest")  # the tolerances leave no room for tf32

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
# pytest --hypothesis-profile=thorough --hypothesis-seed=N
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500, derandomize=False)
settings.load_profile("quick")


@pytest.fixture(params=["auto", "xla"])
def backend(request):
    """Runs a test on the generated kernels, and again on the plain JAX definitions."""
    import jaxops

    with jaxops.backend(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def drop_executables():
    """Thousands of live executables would run into the system's limit on memory mappings."""
    yield
    jax.clear_caches()
