"""What an optimized function reuses from call to call, and what it lets go of."""

import contextlib
import functools
import gc
import tracemalloc
import weakref

import jax
import numpy as np
import pytest

import jaxops
from fusion_rules import optimize
from tests.fusion_rules.checks import (
    assert_close,
    floats,
    positive,
)
from tests.fusion_rules.programs import BODIES, W, X, block


@contextlib.contextmanager
def no_compilation():
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "backend_compile" in event]


@pytest.mark.parametrize("name", ["jit", "scan", "cond", "checkpoint", "nested"])
def test_repeated_eager_calls_do_not_compile(name):
    optimize(BODIES[name])(X)
    with no_compilation():
        optimize(BODIES[name])(X)


def test_nor_do_those_that_check_for_nan():
    optimized = optimize(lambda x: jaxops.fake_quantize(x, 0.0, 1.0, 0.0, 1.0).T)
    optimized(X)
    with no_compilation():
        optimized(X)


@pytest.mark.parametrize("name", ["jit", "scan"])
@pytest.mark.parametrize("transform", [jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_repeated_eager_transformations_do_not_compile(name, transform):
    inner = optimize(jax.jit(BODIES[name]))
    run = transform(lambda x: jax.tree.leaves(inner(x))[0].sum())
    run(X)
    with no_compilation():
        run(X)


def test_each_call_sees_the_weights_as_they_are_now():
    state = {"w": np.array(W), "offset": 1.0}

    def fn(x):
        return (
            jax.lax.fori_loop(0, 1, lambda _, x: block(x, state["w"]), block(x, state["w"])) + state["offset"]
        )

    optimized = optimize(fn)
    for change in ({}, {"w": -state["w"]}, {"offset": 2.0}):
        state.update(change)
        assert_close(optimized(X), fn(X))
    state["w"] *= 2
    assert_close(optimized(X), fn(X))


def test_new_weights_reuse_the_executable_and_are_not_kept_alive():
    optimize(functools.partial(block, w=W))(X)
    w = W * 2
    with no_compilation():
        optimize(functools.partial(block, w=w))(X)
    w = weakref.ref(w)
    gc.collect()
    assert w() is None


def test_folded_weights_do_not_wait_for_the_garbage_collector():
    w, scale = floats(512, 512), positive(512)
    optimized = optimize(lambda x: x @ w * scale)
    optimized(w[:1])
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(8):
            optimized(w[:1]).block_until_ready()
        assert tracemalloc.get_traced_memory()[0] < 3 * w.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()
