"""The user's process is as it was, after every kind of work that the library does."""

import platform
from pathlib import Path

import jax
import pytest

from tests.scripts import run_script

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="reads the state of Linux and glibc"
)

WORK = """
import jax, numpy

def work():
    import fusion_rules, jaxops, layouts

    def model(x):
        x = jax.nn.relu(jaxops.resize(x, (32, 32), axes=(2, 3)) - 1)
        return jax.lax.conv(x, numpy.ones((32, 32, 3, 3), "float32"), (1, 1), "SAME")

    x = numpy.random.default_rng(0).random((1, 32, 20, 20), "float32") * 4
    jaxops.add(x, x)
    jaxops.resize(layouts.pack(x, "b_fs_yx_fsv16", "bfyx"), (9, 9))
    fusion_rules.explain(model, x)
    jax.jit(fusion_rules.optimize(model))(x).block_until_ready()
    jax.jit(fusion_rules.to_int8(model, [x]))(x).block_until_ready()
    with jaxops.backend("xla"):  # logs why there is no kernel
        jaxops.resize(x, (5, 5), axes=(2, 3))
"""

SNAPSHOTS = """
import atexit, ctypes, faulthandler, gc, logging, os, signal, sys, threading, warnings
import jax.experimental.checkify, llvmlite.binding

libc = ctypes.CDLL(None)

def action(number):
    words = (ctypes.c_uint64 * 19)()
    libc.sigaction(number, None, words)
    return words[0], words[1], words[17] & 0xFFFFFFFF  # the handler, its mask and its flags

def snapshot():
    root = logging.getLogger()
    return {
        "actions": [action(number) for number in signal.valid_signals()],
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "logging": (root.level, list(root.handlers), logging.getLoggerClass()),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "environment": dict(os.environ),
        "jax": dict(jax.config.values),
        "numpy": (numpy.geterr(), numpy.get_printoptions(), numpy.random.get_state()[1].tolist()),
        "floats": (libc.fegetround(), (numpy.float32(1e-38) / 8).item()),
        "python": (sys.getrecursionlimit(), sys.excepthook, gc.get_threshold(), gc.isenabled()),
        "threads": threading.enumerate(),
        "imports": {"absl", "chex"} & set(sys.modules),
    }

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
signal.siginterrupt(signal.SIGINT, False)
faulthandler.register(signal.SIGINT)
jax.jit(jax.numpy.sin)(1.0)
before = snapshot()
work()
print(*(name for name, state in snapshot().items() if state != before[name]))

logging.basicConfig(filename="log")
logging.warning("written")
"""


def test_signals_logging_and_global_settings_stay_as_they_were(tmp_path):
    assert run_script(tmp_path, WORK + SNAPSHOTS) == []
    assert (tmp_path / "log").read_text() == "WARNING:root:written\n"


def test_glibc_still_gives_large_arrays_back_after_a_large_result(tmp_path):
    script = """
        import ctypes, jaxops, numpy

        def has_own_mapping(array):
            chunk_size = ctypes.c_size_t.from_address(array.ctypes.data - 8).value
            return bool(chunk_size & 2)

        jaxops.resize(numpy.ones((100, 100), "float32"), (3100, 3150)).block_until_ready()
        arrays = [numpy.empty(40 * 10**6, "uint8") for _ in range(8)]
        print(has_own_mapping(arrays[-1]))
    """
    assert run_script(tmp_path, script) == ["True"]


@pytest.mark.skipif(
    jax.default_backend() != "cpu" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="is about CPU kernels with huge pages",
)
@pytest.mark.parametrize(("switch", "is_advised"), [("0", "False"), ("1", "True")])
def test_huge_pages_are_asked_for_only_where_numpy_asks_too(tmp_path, switch, is_advised):
    script = """
        import pathlib, jaxops, numpy
        result = jaxops.resize(numpy.ones((9, 9), "float32"), (2000, 2000)).block_until_ready()
        print("hg" in pathlib.Path("/proc/self/smaps").read_text().split())
    """
    assert run_script(tmp_path, script, NUMPY_MADVISE_HUGEPAGE=switch) == [is_advised]
