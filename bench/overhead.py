"""What pg_trickle costs the application. Run it with `make bench`, or `make gate` for the short form.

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
from functools import cached_property, partial
from pathlib import Path

from common import connect
from harness import among_many, applications, bulk, duet, fan_out, instructions, rare_changes, visibility, wal
from harness.budgets import BUDGETS, Verdict, judge
from harness.estimate import FEWEST_SAMPLES, Estimate, estimate
from harness.half_load import HalfLoad
from harness.servers import ABSENT, CAPTURE_ONLY, CONTROL, DEFAULTS, INSTALLED, ON_TIME, Configuration, Templates
from harness.side import Figures, Load
from harness.workloads import HELP_DESK, ORDER_ENTRY, ORM

RESULTS_FORMAT = 1
MOST_ROUNDS = 20
MOST_GATE_ROUNDS = 12
MOST_BULK_SERIES = 3
GATE_PARTS = ("pgbench", "order_entry")
PARTS = ("order_entry", "capture", "saturated", "rare_changes", "helpdesk", "orm", "many", "pgbench")

Round = Callable[[list[Configuration], int], dict[str, Figures]]


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.samples: dict[str, list[float]] = defaultdict(list)
        self._began = time.time()

    @cached_property
    def templates(self) -> Templates:
        self.progress(f"preparing clusters at scale {self.options.scale}")
        return Templates(self.options.scale)

    @cached_property
    def order_entry_templates(self) -> Templates:
        self.progress("preparing order entry")
        return Templates(1 if self.options.gate else applications.SCALES[ORDER_ENTRY.name], ORDER_ENTRY)

    def progress(self, text: str) -> None:
        print(f"[{time.time() - self._began:4.0f} s] {text}", flush=True)

    def figures(self) -> dict[str, Estimate]:
        return {name: estimate(samples) for name, samples in self.samples.items()}

    def verdicts(self) -> dict[str, Verdict]:
        gate = self.options.gate
        return {name: given for name, given in judge(self.figures(), gate).items() if BUDGETS[name].gate or not gate}

    def with_verdict(self, verdict: Verdict) -> list[str]:
        return [name for name, given in self.verdicts().items() if given == verdict]

    def has_failed(self) -> bool:
        """The gate then stops early."""
        return bool(self.options.gate and self.with_verdict(Verdict.FAIL))

    def repeat(self, experiment: str, play: Round, configurations: list[Configuration], rounds: int) -> None:
        """Plays `rounds`, and then more of whichever configurations the noise leaves undecided."""
        if self.has_failed():
            return
        for number in range(1, max(rounds, MOST_GATE_ROUNDS if self.options.gate else MOST_ROUNDS) + 1):
            if number > rounds:
                names = [name.split(".") for name in self.with_verdict(Verdict.INCONCLUSIVE)]
                undecided = {configuration for of, configuration, _ in names if of == experiment}
                if not undecided or CONTROL not in configurations or self.has_failed():
                    return
                playing = [each for each in configurations if each == CONTROL or each.name in undecided]
                self.progress(f"{experiment}: round {number}, to decide on {' and '.join(undecided)}")
            else:
                playing = configurations
                self.progress(f"{experiment}: round {number} of {rounds}")
            for configuration, figures in play(playing, number).items():
                self.add(f"{experiment}.{configuration}", figures)

    def add(self, prefix: str, *rounds: Figures) -> None:
        for figures in rounds:
            for name, value in figures.items():
                self.samples[f"{prefix}.{name}"].append(value)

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

    def steady(self, templates: Templates) -> None:
        name = templates.workload.name
        self.progress(f"{name}: at a steady rate")
        for number in range(1 if self.options.gate else self.options.runs):
            self.add(f"{name}.on_time", *applications.steady(templates, number, FEWEST_SAMPLES))

    def order_entry(self) -> None:
        self.steady(self.order_entry_templates)

    def capture(self) -> None:
        count = partial(instructions.per_transaction, self.order_entry_templates, lengths=(200, 700))
        self.progress("order_entry: counting instructions")
        with ThreadPoolExecutor() as pool:
            absent, capture_only = pool.map(count, (ABSENT, CAPTURE_ONLY))
        self.add("order_entry.capture_only", {"instructions_ratio": capture_only / absent})

    def saturated(self) -> None:
        for number in range(self.options.runs):
            self.progress(f"order_entry: saturated, run {number + 1} of {self.options.runs}")
            self.add("order_entry.saturated", applications.saturated(self.order_entry_templates, number))

    def rare_changes(self) -> None:
        self.progress("order_entry: changes to supplier and item")
        self.add("order_entry", rare_changes.figures(self.order_entry_templates))

    def helpdesk(self) -> None:
        self.steady(Templates(applications.SCALES[HELP_DESK.name], HELP_DESK))

    def orm(self) -> None:
        self.progress("orm")
        templates, load = Templates(1, ORM), Load(clients=1, lead_in=1, seconds=self.options.seconds)
        self.add("orm.on_time", *(duet.play(templates, ON_TIME, load, number) for number in range(FEWEST_SAMPLES)))

    def many(self) -> None:
        self.progress("among 1,000 tables")
        self.add("among_many.on_time", among_many.figures(self.templates, 1000))

    def pgbench(self) -> None:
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


def print_report(figures: dict[str, Estimate], verdicts: dict[str, Verdict], gate: bool) -> None:
    print("\nMedians with 95% confidence intervals. Ratios are to the extension absent; control is absent too.")
    for name, figure in figures.items():
        print(f"  {name:45} {figure}")
    print("\nBudgets")
    for name, verdict in verdicts.items():
        budget = BUDGETS[name]
        bound = f"{budget.in_gate()}, while its budget of {budget} is missed" if gate and budget.no_worse_than else budget
        print(f"  {verdict.value:13}{name:45} {figures[name]!s:28} {bound}")
    for name in sorted(BUDGETS.keys() - verdicts.keys()):
        print(f"  {'not judged':13}{name:45} {'' if BUDGETS[name].gate else 'left to make bench':28} {BUDGETS[name]}")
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
    parser.add_argument("--gate", action="store_true", help="measure the budgets that take little time, in few rounds")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="measure just these")
    parser.add_argument("--scale", type=at_least(1), default=10, help="pgbench's scale")
    parser.add_argument("--rounds", type=at_least(FEWEST_SAMPLES), default=12)
    parser.add_argument("--runs", type=at_least(1), default=4, help="of order entry and the help desk")
    parser.add_argument("--seconds", type=at_least(1), default=2, help="measured in each saturated round")
    parser.add_argument("--clients", type=at_least(1), default=2 * cores, help="at half load")
    parser.add_argument("--results", type=Path, required=True, help="the JSON file to write")
    options = parser.parse_args()
    if cores < 2:
        raise SystemExit("this benchmark needs two cores")

    benchmark = Benchmark(options)
    for part in options.only or (GATE_PARTS if options.gate else PARTS):
        getattr(benchmark, part)()
    figures = benchmark.figures()
    verdicts = benchmark.verdicts()
    due = {name for name, budget in BUDGETS.items() if budget.gate or not options.gate}
    if (unmeasured := due - verdicts.keys()) and not options.only and Verdict.FAIL not in verdicts.values():
        raise SystemExit(f"bench/budgets.toml names what is not measured: {', '.join(unmeasured)}")
    results = circumstances(options)
    results["figures"] = {name: asdict(figure) for name, figure in figures.items()}
    results["verdicts"] = {name: verdict.value for name, verdict in verdicts.items()}
    options.results.write_text(json.dumps(results, indent=2) + "\n")
    print_report(figures, verdicts, options.gate)
    raise SystemExit(Verdict.FAIL in verdicts.values())


if __name__ == "__main__":
    main()
