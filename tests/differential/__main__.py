"""A long, seeded comparison of the generated kernels with their definitions.

    python -m tests.differential --seed 1 --minutes 30 [family ...]
    python -m tests.differential --seed 1 --case 1234 resize        # repeats one case

A case depends only on its family, the seed and its number. Cases run in child processes, so that one
which touches a guard page is reported like any other failure. The children take turns at this processor's
instruction sets.
"""

import argparse
import collections
import multiprocessing
import os
import sys

from tests.differential.families import FAMILIES, run_turn, target_of

_TURN_SECONDS = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=30, help="of processor time")
    parser.add_argument("--case", type=int)
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"unknown families {sorted(unknown)}; choose from {', '.join(FAMILIES)}")

    context = multiprocessing.get_context("spawn")
    first, stop = (0, sys.maxsize) if options.case is None else (options.case, options.case + 1)
    numbers = {family: context.Value("q", first, lock=False) for family in options.families}
    spent, failures = dict.fromkeys(numbers, 0.0), collections.Counter()
    while sum(spent.values()) < 60 * options.minutes and (
        unfinished := [family for family in numbers if numbers[family].value < stop]
    ):
        family = min(unfinished, key=lambda each: spent[each] / FAMILIES[each].share)
        number = numbers[family]
        child = context.Process(target=run_turn, args=(family, options.seed, number, stop, _TURN_SECONDS))
        child.start()
        child.join()
        spent[family] += os.times().children_user + os.times().children_system - sum(spent.values())
        if child.exitcode:
            case = f"--seed {options.seed} --case {number.value} {family}"
            print(f"FAILED on {target_of(number.value)} with status {child.exitcode}: {case}\n", flush=True)
            failures[family] += 1
            number.value += 1
    for family, number in numbers.items():
        print(
            f"{family:12} {number.value - first:6} cases {failures[family]:4} failed {spent[family]:6.0f} s"
        )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
