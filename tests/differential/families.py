"""The kinds of case, and each one's share of the time."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from jaxops.codegen.targets import host_targets
from tests.differential import elementwise, layers, resizes
from tests.differential.draws import Draws
from tests.fusion_rules.fusing import test_regions
from tests.fusion_rules.optimizing import test_random_programs

_CASES_PER_TARGET = 100
_SLOW_SECONDS = 10


class Family(NamedTuple):
    check: Callable[[Draws], None]
    share: int


def random_program(draw):
    test_random_programs.test_a_random_program(draw.integer(0, 2**31))


def random_network(draw):
    steps = [draw.one_of(*test_regions.STEPS) for _ in range(draw.integer(2, 6))]
    shape = draw.one_of(1, 2), draw.length(50), draw.length(50), draw.length(50)
    arguments = steps, draw.one_of("NHWC", "NCHW"), draw.one_of(None, *test_regions.LAYOUTS), shape
    draw.note(network=arguments)
    test_regions.test_any_network.hypothesis.inner_test(*arguments, draw.integer(0, 7))


FAMILIES = {
    "resize": Family(resizes.as_users_call_it, 4),
    "pipeline": Family(resizes.any_cpu_pipeline, 4),
    "cuda": Family(resizes.any_cuda_pipeline, 4),
    "elementwise": Family(elementwise.any_chain, 2),
    "reorder": Family(elementwise.any_reorder, 1),
    "float-layer": Family(layers.any_float_layer, 2),
    "int8-layer": Family(layers.any_integer_layer, 2),
    "layer-chain": Family(layers.any_post_ops, 2),
    "network": Family(random_network, 1),
    "program": Family(random_program, 1),
}


def run_case(family, seed, number):
    draw, start = Draws(family, seed, number), time.process_time()
    try:
        FAMILIES[family].check(draw)
    except Exception as error:
        error.add_note("\n".join(draw.notes))
        raise
    if (seconds := time.process_time() - start) > _SLOW_SECONDS:
        print(
            f"SLOW, {seconds:.0f} s: --seed {seed} --case {number} {family}",
            *draw.notes,
            sep="\n",
            flush=True,
        )


def target_of(number):
    names = list(host_targets())
    return names[number // _CASES_PER_TARGET % len(names)]


def run_turn(family, seed, number, stop, seconds):
    """Advances the shared `number` past each case that passes, and exits with an error at one that fails."""
    os.environ["JAXOPS_CPU_TARGET"] = target = target_of(number.value)
    deadline = time.process_time() + seconds
    while number.value < stop and time.process_time() < deadline and target_of(number.value) == target:
        try:
            run_case(family, seed, number.value)
        except Exception:
            sys.exit(traceback.format_exc(limit=-4))
        number.value += 1
