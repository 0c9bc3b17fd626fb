"""Runs the named benchmarks, or all of them. Each gets a process of its own, with a fresh heap."""

import importlib
import subprocess
import sys

from absl import app, flags, logging

NAMES = (
    "resize",
    "photos",
    "backward",
    "interfaces",
    "conventions",
    "blocked",
    "elementwise",
    "rules",
    "gpu",
)


def main(argv):
    names = argv[1:] or NAMES
    if unknown := set(names) - set(NAMES):
        raise app.UsageError(f"unknown benchmarks {sorted(unknown)}; choose from {', '.join(NAMES)}")
    if len(names) == 1:
        importlib.import_module(f"benchmarks.{names[0]}").main()
        return
    options = [each.serialize() for each in flags.FLAGS.flags_by_module_dict()["benchmarks.workloads"]]
    for name in names:
        subprocess.run([sys.executable, "-m", "benchmarks", name, *options], check=True)


if __name__ == "__main__":
    importlib.import_module("benchmarks.workloads")  # defines the flags
    logging.set_verbosity(logging.WARNING)
    app.run(main)
