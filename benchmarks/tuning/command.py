"""The command line of the `fit_*` scripts."""

import argparse
from collections.abc import Sequence

import numpy as np

from benchmarks import workloads
from benchmarks.timing import Table
from benchmarks.tuning.fitting import Fit
from benchmarks.tuning.model import Model
from benchmarks.tuning.timings import FOLDER, Timings, measure


def main(model: Model, arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=f"Fits the prices of the {model.platform} resize planner.")
    commands = parser.add_subparsers(dest="command", required=True)
    timing = commands.add_parser("time", help="time plans on this machine, and store the timings")
    timing.add_argument("name", help="for the timings, such as the processor's")
    timing.add_argument("--seed", type=int, required=True, help="draws the problems; use a new one each time")
    timing.add_argument("--seconds", type=float, default=120)
    timing.add_argument("--photos", type=float, default=0.2, help="the share that shrink uint8 photos")
    fitting = commands.add_parser("fit", help="fit the prices to stored timings, on any machine")
    fitting.add_argument("names", nargs="*", default=["*"], help="of the timings; all by default")
    fitting.add_argument("--problems", type=int, help="use only so many from each")
    options = parser.parse_args(arguments)

    if options.command == "time":
        if options.seed == workloads.SEED.default:
            parser.error(f"the benchmarks report seed {options.seed}; fit on any other")
        timings = measure(model, options.seed, options.seconds, options.photos)
        path = FOLDER / _file_name(model, options.name)
        timings.save(path)
        print(f"Timed {len(timings.records)} problems into {path}")
        return
    paths = sorted(path for name in options.names for path in FOLDER.glob(_file_name(model, name)))
    if not paths:
        parser.error(f"{FOLDER} has no {model.platform} timings named {' or '.join(options.names)}")
    all_timings = {}
    for path in paths:
        timings = Timings.load(path)
        all_timings[path.name] = timings._replace(records=timings.records[: options.problems])
    _report(model, all_timings)


def _report(model: Model, all_timings: dict[str, Timings]) -> None:
    fit = Fit(model, list(all_timings.values()))
    present, held_out, prices = fit.present_regrets(), fit.held_out_regrets(), fit.prices()
    table = Table("Regret", ["Timings", "Hardware", "Problems", "Present prices", "Refitted, held out"])
    for source, (name, (machine, _, records)) in enumerate(all_timings.items()):
        regrets = (_percent(each[fit.sources == source]) for each in (present, held_out))
        table.row(name, machine["hardware"], len(records), *regrets)
    table = Table("Terms", ["Term", "Present price", "Refitted", "Dropping it adds, held out"])
    for name, price in prices.items():
        table.row(name, model.prices[name], price, _percent(fit.held_out_regrets(without=name) - held_out))
    print(f"\n## Refitted prices\n\n{model.as_source(prices)}")


def _percent(regrets: np.ndarray) -> str:
    """The geometric mean and its standard error."""
    return f"{np.expm1(regrets.mean()):.1%} ± {regrets.std() / len(regrets) ** 0.5:.1%}"


def _file_name(model: Model, name: str) -> str:
    return f"{model.platform}-{name}.json.xz"
