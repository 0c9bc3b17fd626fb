"""Kernels stay while a program needs them, and no longer. A failure here may crash the process."""

import gc
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxops
from fusion_rules import optimize
from jaxops.codegen import compiler
from jaxops.runtime import cache

X = np.float32([0, 4])


@pytest.fixture(autouse=True)
def no_spare_kernels(monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_MB", "0")
    sweep()


def scaled(factor):
    """The factor is part of the code, so each has a kernel of its own."""
    return jax.jit(optimize(lambda x: jaxops.resize(x, 4) * factor))


def expected(factor):
    return [0, factor, 3 * factor, 4 * factor]


def sweep():
    """Drops what JAX holds, and returns how many kernels are loaded once another is asked for."""
    jax.clear_caches()
    gc.collect()
    scaled(-1.5).lower(X)
    return len(cache._loaded)


def test_kernels_go_with_their_executables_and_can_come_back():
    before = sweep()
    for _ in range(2):
        functions = {factor: scaled(factor) for factor in range(2, 8)}
        assert all(function(X).tolist() == expected(factor) for factor, function in functions.items())
        assert len(cache._loaded) >= len(functions)
        assert sweep() == before


def test_the_most_recent_ones_stay_within_the_budget(monkeypatch):
    needed = set(cache._loaded)
    monkeypatch.setenv("JAXOPS_CACHE_MB", "1")
    for factor in range(2, 14):
        scaled(factor)(X)
    latest = next(reversed(cache._loaded))
    sweep()
    spare = {key: code.size for key, (code, _) in cache._loaded.items() if key not in needed}
    assert latest in spare and 10**6 - max(spare.values()) < sum(spare.values()) <= 10**6


def test_a_lowered_program_compiles_later():
    lowered = scaled(3).lower(X)
    sweep()
    assert lowered.compile()(X).tolist() == expected(3)


def test_an_executable_alone_holds_its_kernel():
    before = sweep()
    loaded = serialize_executable.deserialize_and_load(
        *serialize_executable.serialize(scaled(3).lower(X).compile()), execution_devices=jax.devices()[:1]
    )
    assert sweep() == before + 1
    assert loaded(X).tolist() == expected(3)
    del loaded
    assert sweep() == before


def test_work_in_flight_holds_its_kernel():
    def repeated(x):
        return jax.lax.fori_loop(0, 200, lambda _, x: jaxops.resize(jaxops.resize(x, (611, 613)), x.shape), x)

    result = jax.jit(repeated)(np.ones((500, 500), np.float32))
    sweep()
    np.testing.assert_allclose(result, 1, atol=1e-3)


def test_an_executable_from_another_process_names_what_it_lacks():
    script = """
import pickle, sys, jax, jaxops, numpy
from jax.experimental.serialize_executable import deserialize_and_load
jax.jit(lambda x: jaxops.resize(x, 3)).lower(numpy.uint8([1, 2]))
deserialize_and_load(*pickle.load(sys.stdin.buffer))(numpy.float32([0, 4])).block_until_ready()
"""
    stored = pickle.dumps(serialize_executable.serialize(scaled(3).lower(X).compile()))
    run = subprocess.run([sys.executable, "-c", script], input=stored, capture_output=True)
    assert run.returncode == 1 and b"lower the same function" in run.stderr


@pytest.mark.parametrize(("number", "times"), [(signal.SIGINT, 1), (signal.SIGINT, 3), (signal.SIGUSR1, 1)])
def test_what_a_signal_handler_raises_waits_until_the_kernel_is_loaded(number, times):
    key, handled = 100 * number + times, queue.SimpleQueue()

    def interrupt(*_):
        handled.put(True)
        raise KeyboardInterrupt

    def load():
        for _ in range(times):
            time.sleep(0.05)  # lets the caller get back to waiting
            signal.pthread_kill(threading.main_thread().ident, number)
            handled.get(timeout=60)
        return compiler.Library("define void @kernel() { ret void }", compiler.host_machine(), "kernel")

    original = signal.signal(number, interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.lease(key, load)
    assert signal.signal(number, original) is interrupt
    assert key in cache._loaded


def test_a_bad_budget_is_named(monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_MB", "1 GB")
    with pytest.raises(ValueError, match=r"JAXOPS_CACHE_MB='1 GB'.*such as 32"):
        scaled(3)(X)
