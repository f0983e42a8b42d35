"""What pg_trickle costs pgbench's standard workload. Run it with `make bench`, or `make gate` for the short form.

docs/benchmarks.md gives the method. Fails if a figure lies beyond its budget in bench/budgets.toml, or if a stream
table does not reach its query's result.
"""

import argparse
import json
import os
import platform
import re
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

from common import connect
from harness import bulk, duet, fan_out, instructions, visibility
from harness.budgets import BUDGETS, Verdict, judge
from harness.estimate import FEWEST_SAMPLES, Estimate, estimate
from harness.half_load import HalfLoad
from harness.servers import ABSENT, CAPTURE_ONLY, CONTROL, DEFAULTS, INSTALLED, ON_TIME, Configuration, Templates
from harness.side import Figures, Load

RESULTS_FORMAT = 1
MOST_ROUNDS = 15

Round = Callable[[int], dict[str, Figures]]


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.samples: dict[str, list[float]] = defaultdict(list)
        self._began = time.time()
        self.progress(f"preparing clusters at scale {options.scale}")
        self.templates = Templates(options.scale)

    def progress(self, text: str) -> None:
        print(f"[{time.time() - self._began:4.0f} s] {text}", flush=True)

    def figures(self) -> dict[str, Estimate]:
        return {name: estimate(samples) for name, samples in self.samples.items()}

    def repeat(self, experiment: str, play: Round, rounds: int, most_rounds: int = 0) -> None:
        """Plays `rounds`, and then more while the noise leaves a budget undecided."""
        for number in range(1, max(rounds, most_rounds) + 1):
            self.progress(
                f"{experiment}: round {number}" + (f" of {rounds}" if number <= rounds else ", for less noise")
            )
            for configuration, figures in play(number).items():
                for name, value in figures.items():
                    self.samples[f"{experiment}.{configuration}.{name}"].append(value)
            verdicts = [verdict for name, verdict in judge(self.figures()).items() if name.startswith(experiment)]
            if number >= rounds and (Verdict.FAIL in verdicts or Verdict.INCONCLUSIVE not in verdicts):
                return

    def duets(self, configurations: list[Configuration], load: Load, number: int) -> dict[str, Figures]:
        return {each.name: duet.play(self.templates, each, load, number) for each in configurations}

    def at_half_load(self, experiment: str, configurations: list[Configuration], clients: int, rounds: int) -> None:
        with ExitStack() as stack:
            half_load = HalfLoad(stack, self.templates, configurations, Load(clients, lead_in=1, seconds=1))
            self.repeat(experiment, half_load.play, rounds, MOST_ROUNDS)

    def count_instructions(self) -> None:
        self.progress("counting instructions")
        with ThreadPoolExecutor() as pool:
            count = partial(instructions.per_transaction, self.templates)
            absent, installed, capture_only = pool.map(count, (ABSENT, INSTALLED, CAPTURE_ONLY))
        self.samples["instructions.absent.per_transaction"] = [absent]
        self.samples["instructions.installed.ratio"] = [installed / absent]
        self.samples["instructions.capture_only.ratio"] = [capture_only / absent]

    def run(self) -> None:
        gate, seconds, clients = self.options.gate, self.options.seconds, self.options.clients
        rounds = FEWEST_SAMPLES if gate else self.options.rounds
        self.count_instructions()
        self.progress("bulk INSERT")
        self.samples["bulk_insert.capture_only.time_ratio"] = bulk.insert_time_ratios(self.templates)

        saturated = [CONTROL, INSTALLED, ON_TIME] + ([] if gate else [CAPTURE_ONLY, DEFAULTS])
        self.repeat(
            "saturated",
            partial(self.duets, saturated, Load(clients=1, lead_in=1, seconds=seconds)),
            rounds,
            MOST_ROUNDS,
        )
        # The scheduler takes some seconds to believe in the load, and then stretches schedules up to eightfold.
        overloaded = partial(self.duets, [DEFAULTS], Load(clients=4, lead_in=4, seconds=8))
        self.repeat("overloaded", overloaded, 1 if gate else FEWEST_SAMPLES)
        if gate:
            return self.at_half_load("half_load", [CONTROL, DEFAULTS], clients, rounds)
        # A p99 varies far more than a throughput does.
        self.at_half_load("half_load", [CONTROL, DEFAULTS, ON_TIME], clients, 2 * rounds)
        self.at_half_load("spare_core", [CONTROL, DEFAULTS], 1, 2 * rounds)
        self.repeat("visibility", partial(visibility.play, self.templates), FEWEST_SAMPLES)
        self.progress("fan-out")
        self.samples |= {f"fan_out.{name}": samples for name, samples in fan_out.samples(self.templates).items()}


def circumstances(options: argparse.Namespace) -> dict[str, object]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    with connect() as session:
        return {
            "format": RESULTS_FORMAT,
            "pg_trickle": session.value(
                "SELECT default_version FROM pg_available_extensions WHERE name = 'pg_trickle'"
            ),
            "postgresql": session.value("SHOW server_version").split()[0],
            "processor": processor[1] if processor else platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
            "options": {name: value for name, value in vars(options).items() if name != "results"},
        }


def print_report(figures: dict[str, Estimate], verdicts: dict[str, Verdict]) -> None:
    print("\nMedians with 95% confidence intervals. Ratios are to the extension absent; control is absent too.")
    for name, figure in figures.items():
        print(f"  {name:45} {figure}")
    print("\nBudgets")
    for name, verdict in verdicts.items():
        print(f"  {verdict.value:13}{name:45} {figures[name]!s:28} {BUDGETS[name]}")
    if Verdict.FAIL in verdicts.values():
        print("\nFAILED: a figure lies beyond its budget.")
    elif Verdict.INCONCLUSIVE in verdicts.values():
        print("\nINCONCLUSIVE: no figure lies beyond its budget, but noise left some undecided. This is not a pass.")
    else:
        print("\nPASSED")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gate", action="store_true", help="measure only what has a budget, in few rounds")
    parser.add_argument("--scale", type=at_least(1), default=10, help="pgbench's scale")
    parser.add_argument("--rounds", type=at_least(FEWEST_SAMPLES), default=12)
    parser.add_argument("--seconds", type=at_least(1), default=2, help="measured in each saturated round")
    parser.add_argument("--clients", type=at_least(1), default=2 * cores, help="at half load")
    parser.add_argument("--results", type=Path, required=True, help="the JSON file to write")
    options = parser.parse_args()
    if cores < 2:
        raise SystemExit("this benchmark needs two cores")

    benchmark = Benchmark(options)
    benchmark.run()
    figures = benchmark.figures()
    verdicts = judge(figures)
    if unmeasured := BUDGETS.keys() - verdicts.keys():
        raise SystemExit(f"bench/budgets.toml names what is not measured: {', '.join(unmeasured)}")
    results = circumstances(options)
    results["figures"] = {name: asdict(figure) for name, figure in figures.items()}
    results["verdicts"] = {name: verdict.value for name, verdict in verdicts.items()}
    options.results.write_text(json.dumps(results, indent=2) + "\n")
    print_report(figures, verdicts)
    raise SystemExit(Verdict.FAIL in verdicts.values())


if __name__ == "__main__":
    main()
