"""What the application pays, for this build and for an earlier one in the same run.

scripts/with-cluster.sh build /usr/bin/python3 bench/beside_release.py RELEASE_BUILD_DIR [EXPERIMENT...]
"""

import argparse
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from harness import among_many, applications, bulk, duet, instructions, wal
from harness.estimate import FEWEST_SAMPLES, estimate
from harness.servers import ABSENT, CAPTURE_ONLY, INSTALLED, ON_TIME, SCRIPTS, Configuration, Templates, call
from harness.side import Load
from harness.workloads import HELP_DESK, ORDER_ENTRY, ORM, PGBENCH

BUILDS = ("released", "current")
WORKLOADS = {workload.name: workload for workload in (PGBENCH, ORM, ORDER_ENTRY, HELP_DESK)}
DUET_FIGURES = ("tps_ratio", "tps_lost", "wal_ratio", "p99_ratio", "refresh_cpu_us", "refreshes_completed")
STEADY_FIGURES = (
    "writer_ratio", "refresh_to_writer", "refresh_cpu_us", "wal_ratio", "wal_bytes", "disk_ratio", "disk_mb", "p99_ratio"
)
# A figure's name, the build, and one value.
Samples = Iterator[tuple[str, str, float]]


@cache
def templates(build: str, workload: str, scale: int) -> Templates:
    installation = Path(os.environ["PGHOST"]) / "released" if build == "released" else None
    scales = applications.SCALES | {PGBENCH.name: scale, ORM.name: 1}
    return Templates(scales[workload], WORKLOADS[workload], installation)


def counts(options: argparse.Namespace) -> Samples:
    of = {build: templates(build, PGBENCH.name, options.scale) for build in BUILDS}
    cases = [("current", ABSENT), ("current", INSTALLED), *((build, CAPTURE_ONLY) for build in BUILDS)]
    counters: dict[str, Callable[[Templates, Configuration], float]]
    counters = {"instructions": instructions.per_transaction, "wal_all_moved": wal.per_transaction}
    for name, count in counters.items():
        with ThreadPoolExecutor() as pool:
            absent, *others = pool.map(count, [of[build] for build, _ in cases], [each for _, each in cases])
        for (build, configuration), figure in zip(cases[1:], others, strict=True):
            yield f"{name}.{configuration.name}.ratio", build, figure / absent


def duets(options: argparse.Namespace, workload: str, configurations: list[Configuration]) -> Samples:
    load = Load(clients=1, lead_in=1, seconds=options.seconds)
    for number in range(options.rounds):
        for configuration in configurations:
            for build in BUILDS:
                figures = duet.play(templates(build, workload, options.scale), configuration, load, number)
                figures["tps_lost"] = 1 - figures["tps_ratio"]
                for name in filter(figures.__contains__, DUET_FIGURES):
                    yield f"{workload}.{configuration.name}.{name}", build, figures[name]


def steady(options: argparse.Namespace, workload: str) -> Samples:
    for build in BUILDS:
        for figures in applications.steady(templates(build, workload, options.scale), 0, options.rounds):
            for name in STEADY_FIGURES:
                yield f"{workload}.on_time.{name}", build, figures[name]


def saturated(options: argparse.Namespace) -> Samples:
    for number in range(options.rounds // 2):
        for build in BUILDS:
            figures = applications.saturated(templates(build, ORDER_ENTRY.name, options.scale), number)
            for name in ("tps_ratio", "staleness_seconds"):
                yield f"order_entry.saturated.{name}", build, figures[name]


def loads(options: argparse.Namespace) -> Samples:
    for load in (bulk.ROUTED_INSERT, bulk.ROUTED_COPY):
        for build in BUILDS:
            for ratio in bulk.time_ratios(templates(build, PGBENCH.name, options.scale), load, options.rounds + 3):
                yield f"{load.name}.time_ratio", build, ratio


def many(options: argparse.Namespace) -> Samples:
    for build in BUILDS:
        for name, figure in among_many.figures(templates(build, PGBENCH.name, options.scale), options.tables).items():
            yield f"among_{options.tables}_tables.{name}", build, figure


EXPERIMENTS = {
    "order_entry": lambda options: steady(options, ORDER_ENTRY.name),
    "saturated": saturated,
    "helpdesk": lambda options: steady(options, HELP_DESK.name),
    "counts": counts,
    "pgbench": lambda options: duets(options, PGBENCH.name, [CAPTURE_ONLY, ON_TIME]),
    "orm": lambda options: duets(options, ORM.name, [ON_TIME]),
    "loads": loads,
    "many": many,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released", type=Path, help="the earlier build's directory")
    parser.add_argument("experiments", nargs="*", help=f"of {', '.join(EXPERIMENTS)}; all by default")
    parser.add_argument("--scale", type=int, default=10, help="pgbench's scale")
    parser.add_argument("--rounds", type=int, default=FEWEST_SAMPLES)
    parser.add_argument("--seconds", type=int, default=2, help="measured in each round")
    parser.add_argument("--tables", type=int, default=1000)
    options = parser.parse_args()
    if unknown := set(options.experiments) - EXPERIMENTS.keys():
        parser.error(f"there is no experiment {', '.join(unknown)}")
    call(SCRIPTS / "stage-server.sh", options.released, Path(os.environ["PGHOST"]) / "released")

    began = time.time()
    print("| Figure | Released | Current | Current to released |\n|---|--:|--:|--:|")
    for experiment in options.experiments or EXPERIMENTS:
        samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for name, build, value in EXPERIMENTS[experiment](options):
            samples[name][build].append(value)
        for name, by_build in samples.items():
            old, new = (estimate(by_build[build]) if build in by_build else None for build in BUILDS)
            change = f"{new.median / old.median:.2f}" if old and new and old.median else ""
            print(f"| {name} | {old or ''} | {new or ''} | {change} |", flush=True)
    print(f"\nMedians with 95% confidence intervals, in {time.time() - began:.0f} s.")


if __name__ == "__main__":
    main()
