"""What an optimized function reuses from call to call, and what it lets go of, and what threads share."""

import contextlib
import functools
import gc
import itertools
import os
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion_rules
import jaxops
from fusion_rules import explain, op, optimize, rule
from tests.fusion_rules.checks import (
    assert_close,
    floats,
    positive,
)
from tests.fusion_rules.programs import BODIES, SCALE, W, X, block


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


def test_a_rule_goes_when_its_last_user_does():
    def replacement(x):
        return jnp.cos(x)

    optimize(jnp.sin, rules=[rule("mine", op("sin", "x"))(replacement)])(X)
    replacement = weakref.ref(replacement)
    gc.collect()
    assert replacement() is None


@pytest.mark.parametrize("run", [jax.jit, jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())])
def test_nothing_outlives_jaxs_own_caches(run):
    def use():
        w = jnp.stack([W, -W])[0]
        doubled = jax.custom_jvp(lambda x: x + x)
        doubled.defjvps(lambda tangent, *_: 2 * tangent)

        def step(_, x):
            return jax.image.resize(doubled(block(x, w))[:, 1:], x.shape, "linear")

        fn = jax.jit(lambda x: jax.lax.fori_loop(0, 2, step, x.reshape(X.shape)))
        run(optimize(fn))(X[None])
        explain(fn, X)
        return [
            weakref.ref(each) for each in (w, step, doubled, jax.make_jaxpr(fn)(X).eqns[0].params["jaxpr"])
        ]

    references = use()
    jax.clear_caches()
    gc.collect()
    gc.collect()  # The first frees the keys of weak dictionaries, and this one their values.
    assert [each() for each in references] == [None] * 4


@jax.jit
def looped(x, w):
    return jax.lax.fori_loop(0, 2, lambda _, x: jax.image.resize(x @ w * SCALE, x.shape[::-1], "linear").T, x)


def test_threads_that_share_a_loop_keep_their_own_weights():
    x, barrier = floats(2, 3), threading.Barrier(16)

    def work(number):
        fn = functools.partial(looped, w=W[0, 0] * (1 + number % 2))
        barrier.wait()
        return fn, jax.vmap(optimize(fn))(x[None])[0], explain(fn, x).ops_after

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(work, range(16)))
    for fn, result, count in results:
        assert_close(result, fn(x))
        assert count == explain(fn, x).ops_after


def test_an_interrupt_at_any_point_leaves_nothing_broken():
    optimized, folder = optimize(BODIES["nested"]), os.path.dirname(fusion_rules.__file__)

    def interrupted(after):
        calls = itertools.count()

        def count(frame, event, _):
            is_ours = frame.f_code.co_filename.startswith(folder) and frame.f_code.co_name != "<genexpr>"
            if event == "call" and is_ours and next(calls) == after:
                raise KeyboardInterrupt

        sys.setprofile(count)
        try:
            jax.make_jaxpr(lambda x: optimized(x))(X)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return next(calls)

    expected = str(jax.make_jaxpr(optimized)(X))
    for after in np.linspace(0, interrupted(None), 20, dtype=int, endpoint=False):
        interrupted(after)
    assert str(jax.make_jaxpr(lambda x: optimized(x))(X)) == expected
    assert_close(optimized(X), BODIES["nested"](X))
