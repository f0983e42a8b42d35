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
from harness import bulk, duet, fan_out, instructions, visibility, wal
from harness.budgets import BUDGETS, Verdict, judge
from harness.estimate import FEWEST_SAMPLES, Estimate, estimate
from harness.half_load import HalfLoad
from harness.servers import ABSENT, CAPTURE_ONLY, CONTROL, DEFAULTS, INSTALLED, ON_TIME, Configuration, Templates
from harness.side import Figures, Load

RESULTS_FORMAT = 1
MOST_ROUNDS = 20
MOST_BULK_SERIES = 3

Round = Callable[[list[Configuration], int], dict[str, Figures]]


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

    def with_verdict(self, verdict: Verdict) -> list[str]:
        return [name for name, given in judge(self.figures()).items() if given == verdict]

    def repeat(self, experiment: str, play: Round, configurations: list[Configuration], rounds: int) -> None:
        """Plays `rounds`, and then more of whichever configurations the noise leaves undecided."""
        if self.options.gate and self.with_verdict(Verdict.FAIL):
            return
        for number in range(1, max(rounds, MOST_ROUNDS) + 1):
            if number > rounds:
                names = [name.split(".") for name in self.with_verdict(Verdict.INCONCLUSIVE)]
                undecided = {configuration for of, configuration, _ in names if of == experiment}
                if not undecided or CONTROL not in configurations or self.with_verdict(Verdict.FAIL):
                    return
                playing = [each for each in configurations if each == CONTROL or each.name in undecided]
                self.progress(f"{experiment}: round {number}, to decide on {' and '.join(undecided)}")
            else:
                playing = configurations
                self.progress(f"{experiment}: round {number} of {rounds}")
            for configuration, figures in play(playing, number).items():
                for name, value in figures.items():
                    self.samples[f"{experiment}.{configuration}.{name}"].append(value)

    def duets(self, load: Load, configurations: list[Configuration], number: int) -> dict[str, Figures]:
        return {each.name: duet.play(self.templates, each, load, number) for each in configurations}

    def at_half_load(self, experiment: str, configurations: list[Configuration], clients: int, rounds: int) -> None:
        with ExitStack() as stack:
            half_load = HalfLoad(stack, self.templates, Load(clients, lead_in=1, seconds=1))
            self.repeat(experiment, half_load.play, configurations, rounds)

    def count_instructions(self) -> None:
        self.progress("counting instructions")
        with ThreadPoolExecutor() as pool:
            count = partial(instructions.per_transaction, self.templates)
            absent, installed, capture_only = pool.map(count, (ABSENT, INSTALLED, CAPTURE_ONLY))
        self.samples["instructions.absent.per_transaction"] = [absent]
        self.samples["instructions.installed.ratio"] = [installed / absent]
        self.samples["instructions.capture_only.ratio"] = [capture_only / absent]

    def count_wal(self) -> None:
        self.progress("counting WAL")
        absent, capture_only = (wal.per_transaction(self.templates, each) for each in (ABSENT, CAPTURE_ONLY))
        self.samples["wal.all_moved.ratio"] = [capture_only / absent]

    def time_bulk_load(self, load: bulk.BulkLoad) -> None:
        name = f"{load.name}.capture_only.time_ratio"
        for _ in range(MOST_BULK_SERIES):
            self.progress(load.name)
            self.samples[name] += bulk.time_ratios(self.templates, load)
            if name not in self.with_verdict(Verdict.INCONCLUSIVE):
                return

    def run(self) -> None:
        gate, seconds, clients = self.options.gate, self.options.seconds, self.options.clients
        rounds = FEWEST_SAMPLES if gate else self.options.rounds
        self.count_instructions()
        self.count_wal()
        for load in [bulk.INSERT, bulk.ROUTED_INSERT] + ([] if gate else [bulk.ROUTED_COPY]):
            self.time_bulk_load(load)

        saturated = partial(self.duets, Load(clients=1, lead_in=1, seconds=seconds))
        configurations = [CONTROL, INSTALLED, ON_TIME] + ([] if gate else [CAPTURE_ONLY, DEFAULTS])
        self.repeat("saturated", saturated, configurations, rounds)
        # The scheduler takes some seconds to believe in the load, and then stretches schedules up to eightfold.
        overloaded = partial(self.duets, Load(clients=4, lead_in=4, seconds=8))
        self.repeat("overloaded", overloaded, [DEFAULTS], 1 if gate else FEWEST_SAMPLES)
        if gate:
            return self.at_half_load("half_load", [CONTROL, DEFAULTS], clients, rounds)
        # A p99 varies far more than a throughput does.
        self.at_half_load("half_load", [CONTROL, DEFAULTS, ON_TIME], clients, 4 * rounds)
        self.at_half_load("spare_core", [CONTROL, DEFAULTS], 1, rounds)
        self.repeat("visibility", partial(visibility.play, self.templates), [DEFAULTS], FEWEST_SAMPLES)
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
    if (unmeasured := BUDGETS.keys() - verdicts.keys()) and Verdict.FAIL not in verdicts.values():
        raise SystemExit(f"bench/budgets.toml names what is not measured: {', '.join(unmeasured)}")
    results = circumstances(options)
    results["figures"] = {name: asdict(figure) for name, figure in figures.items()}
    results["verdicts"] = {name: verdict.value for name, verdict in verdicts.items()}
    options.results.write_text(json.dumps(results, indent=2) + "\n")
    print_report(figures, verdicts)
    raise SystemExit(Verdict.FAIL in verdicts.values())


if __name__ == "__main__":
    main()
