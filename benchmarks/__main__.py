"""Runs the named benchmarks, or all of them. Each gets a process of its own, with a fresh heap."""

import importlib
import subprocess
import sys

from absl import app, logging

from benchmarks import workloads

NAMES = (
    "resize",
    "settings",
    "photos",
    "backward",
    "interfaces",
    "conventions",
    "blocked",
    "elementwise",
    "rules",
    "layers",
    "networks",
    "int8",
    "scaling",
    "devices",
    "long_runs",
    "gpu",
)


def main(argv):
    names = argv[1:] or NAMES
    if unknown := set(names) - set(NAMES):
        raise app.UsageError(f"unknown benchmarks {sorted(unknown)}; choose from {', '.join(NAMES)}")
    if len(names) == 1:
        importlib.import_module(f"benchmarks.{names[0]}").main()
        return
    plot = [f"--plot={workloads.PLOT.value}"] if workloads.PLOT.value else []
    for name in names:
        subprocess.run([sys.executable, "-m", "benchmarks", name, *workloads.options(), *plot], check=True)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
