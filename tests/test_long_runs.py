"""What a pipeline does around the ops: threads, worker processes, caches, interrupts and exits."""

import gc
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxops
import layouts
from fusion_rules import optimize
from jaxops.codegen.targets import host_targets
from tests.fusion_rules.checks import assert_close, conv, floats
from tests.jaxops.resizing import oracle
from tests.scripts import run_script

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about CPU kernels")


def test_sixteen_threads_compile_call_and_unload_at_once(monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_MB", "0")
    weights = np.asarray(floats(3, 3, 3, 16))

    def work(number):
        size = (300 + number % 4, 400)
        x = oracle.noise(np.random.default_rng(number), (1, 200, 250, 3), "float32")

        def model(x):
            return jax.nn.relu(conv(jaxops.resize(x, (20, 30)) * (number % 8 + 2.0), weights))

        results = [jaxops.resize(x, size) for _ in range(20)]
        oracle.assert_rounded(results[0], oracle.resize(x, size, (1, 2)))
        assert_close(jax.jit(optimize(model))(x), jax.jit(model)(x))
        return all(np.array_equal(result, results[0]) for result in results)

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(16), timeout=300))


def test_clearing_jaxs_caches_frees_what_was_built_for_each_shape():
    x, scales = np.ones((1, 3, 8, 8), np.float32), np.float32([1, 2, 3])
    blocked, params = layouts.pack(x, "b_fs_yx_fsv16", "bfyx"), jaxops.QParams(scales, axis=1)
    jaxops.resize(blocked, (5, 11))
    optimize(lambda x: jaxops.resize(x, (5, 12), axes=(2, 3)) + 1)(x)
    jaxops.dequantize(jaxops.quantize(x, params))
    resampling = (
        jax.make_jaxpr(lambda x: jaxops.resize(x, (5, 12), axes=(2, 3)))(x).eqns[0].params["resampling"]
    )
    references = weakref.ref(resampling), weakref.ref(params)
    del resampling, params
    jax.clear_caches()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_donated_buffers(backend, rng):
    """Each result could take the memory of its argument, which a kernel is still reading."""
    x, weights = oracle.noise(rng, (2, 96, 96, 16), "float32"), np.asarray(floats(3, 3, 16, 16))
    functions = (
        lambda x: jaxops.interpolate(x, mode="cubic", sizes=(96, 96), axes=(1, 2), pads_begin=(0, 9, 9, 0)),
        lambda x: jaxops.resize(x[:, :48, :48], (96, 96), axes=(1, 2)) + x,
        lambda x: conv(x, weights) + x,
        lambda x: layouts.unpack(layouts.pack(x, "b_fs_yx_fsv16", "bfyx"), "byxf").reshape(x.shape),
    )
    for function in functions:
        donated = jax.numpy.array(x)
        assert_close(jax.jit(optimize(function), donate_argnums=0)(donated), function(x))
        assert donated.is_deleted()


CACHED = """
    import jax, jaxops, numpy
    from fusion_rules import optimize
    jax.config.update("jax_compilation_cache_dir", "cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    def model(x):
        x = jax.nn.relu(jaxops.resize(x, (40, 40), dtype="float32") - numpy.float32([1, 2, 3]))
        return jax.lax.conv(x.transpose(0, 3, 1, 2), numpy.ones((16, 3, 3, 3), "float32"), (1, 1), "VALID")

    result = numpy.asarray(jax.jit(optimize(model))(numpy.full((1, 90, 70, 3), 5, "uint8")))
    print(numpy.allclose(result, 81), any("cache_hits" in event for event in events))
"""


def test_the_persistent_cache_serves_a_new_process_but_not_another_processor(tmp_path):
    assert run_script(tmp_path, CACHED, PYTHONHASHSEED="1") == ["True", "False"]
    assert run_script(tmp_path, CACHED, PYTHONHASHSEED="2") == ["True", "True"]
    *better, narrowest = host_targets()
    if better and jax.default_backend() == "cpu":
        assert run_script(tmp_path, CACHED, JAXOPS_CPU_TARGET=narrowest) == ["True", "False"]


@on_cpu
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_worker_processes(tmp_path, method):
    """Forking is safe only before JAX starts, and importing jaxops must not start it."""
    script = f"""
        import multiprocessing, numpy, jaxops, fusion_rules

        def load(value):
            return jaxops.resize(numpy.full((300 + value, 400, 3), value, "uint8"), (224, 224))

        if __name__ == "__main__":
            if {method!r} == "spawn":
                load(0)
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                print(*(numpy.unique(image).item() for image in pool.map(load, range(4))))
    """
    assert run_script(tmp_path, script) == ["0", "1", "2", "3"]


def test_exit_with_work_in_flight(tmp_path):
    script = """
        import atexit, jax, jaxops

        x = jax.numpy.full((900, 900), 3.0)
        atexit.register(lambda: print(jaxops.resize(x, (7, 7), mode="cubic").mean().round(2)))
        pending = [jaxops.resize(x, (2000, 2000)) for _ in range(30)]
    """
    assert run_script(tmp_path, script) == ["3.0"]


def interrupted(function, step):
    """Interrupts where Python checks for signals, as a kernel loads. Returns whether it came to that."""
    calls = itertools.count()

    def interrupt(frame, event, _):
        caller = frame.f_back if event == "call" else frame
        files = (
            "runtime/cache",
            "runtime/slots",
            "runtime/ffi_target",
            "codegen/compiler",
            "codegen/interrupts",
        )
        is_ours = caller.f_code.co_filename.endswith(tuple(f"jaxops/{each}.py" for each in files))
        is_ours &= frame.f_code.co_name not in ("__del__", "remove")
        if is_ours and event in ("call", "c_return") and next(calls) == step:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_an_interrupt_at_any_step_of_loading_a_kernel_leaves_everything_usable(monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_MB", "0")
    x = np.float32([0, 4])
    for step in itertools.count():
        function = jax.jit(optimize(lambda x, step=step: jaxops.resize(x, 4) + (step + 0.5)))
        if not interrupted(lambda: function(x), step):  # noqa: B023
            break
        assert (function(x) - np.float32(step + 0.5)).tolist() == [0, 1, 3, 4]
        jax.clear_caches()
    assert step > 15


def test_a_storm_of_interrupts_leaves_no_lock_held(tmp_path):
    """Real signals also land inside the standard library, while a thread starts or is waited for."""
    script = """
        import random, signal, jaxops, numpy
        from jaxops.codegen.interrupts import uninterrupted

        def interrupt(*_):
            # A signal that another thread takes can arrive late, outside the try block.
            global is_expected
            if is_expected:
                is_expected = False
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(10_000):
            try:
                is_expected = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4))
                uninterrupted(int)()
                is_expected = False
            except KeyboardInterrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(*jaxops.resize(numpy.uint8([0, 4]), 4))
    """
    assert run_script(tmp_path, script) == ["0", "1", "3", "4"]
