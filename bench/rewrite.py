#!/usr/bin/python3
"""Times the help desk's aggregates for its largest tenant, with and without the tables that accelerate makes.

    scripts/with-cluster.sh build bench/rewrite.py

Exits with 1 if one of them is less than 20 times faster while nothing is written.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import median

from common import Session, fresh_database, print_heading, print_row, report

HELP_DESK = Path(__file__).parent / "helpdesk"
AGGREGATES = {"q1": "Issues by state", "q2": "Unread messages", "q3": "The ten best agents", "q4": "Credits by month"}
READS = 41
# A read of a view, and what is written before each.
WAYS = {
    "Planned each time": ("TABLE {}", ""),
    "Prepared": ("EXECUTE {}", ""),
    "Prepared, with a write before each read": ("EXECUTE {}", "SELECT transact({})"),
}


def rewrites(owner: Session) -> int:
    return int(owner.value("SELECT sum(rewrites) FROM pgtrickle.stream_table_reads()"))


def milliseconds(owner: Session, tenant: Session, read: str, write: str, setting: str) -> float:
    tenant.run(f"SET pg_trickle.rewrite = {setting}; DISCARD PLANS")
    owner.run("SELECT pgtrickle.refresh_stream_table(name) FROM pgtrickle.pgt_status()")
    before = rewrites(owner)
    times = []
    for _ in range(READS):
        if write:
            owner.run(write)
        times.append(tenant.timed(read))
    if (answered := rewrites(owner) - before) != (READS if setting == "on" else 0):
        raise SystemExit(f"with pg_trickle.rewrite = {setting}, a table answered {answered} of {READS} runs of {read}")
    return 1000 * median(times)


def time_help_desk(scale: int) -> bool:
    with fresh_database("helpdesk") as owner, Session("helpdesk") as tenant:
        files = ["--file=schema.sql", "--file=views.sql"]
        subprocess.run(["psql", "-Xq", "-vON_ERROR_STOP=1", f"-vscale={scale}", *files, "helpdesk"], cwd=HELP_DESK, check=True)
        owner.run("CREATE ROLE tenant; GRANT SELECT ON ALL TABLES IN SCHEMA public TO tenant")
        tenant.run("SELECT set_config('desk.company', uuid_of(0, 'company')::text, false); SET ROLE tenant")
        for view in AGGREGATES:
            owner.run("SELECT pgtrickle.accelerate(%s)", f"TABLE {view}")
            tenant.run(f"PREPARE {view} AS TABLE {view}")
        owner.run("VACUUM ANALYZE")
        least = {}
        for way, (read, write) in WAYS.items():
            print_heading(way, "View", "Query, ms", "Accelerated, ms", "Times faster")
            ratios = []
            for view, title in AGGREGATES.items():
                statements = read.format(view), write.format(scale * 10_000)
                plain, accelerated = (milliseconds(owner, tenant, *statements, setting) for setting in ("off", "on"))
                ratios.append(plain / accelerated)
                print_row(title, plain, accelerated, ratios[-1])
            if not write:
                least[way] = min(ratios)
    print()
    met = [report(f"{way}, times faster at the least", ratio, 20, at_least=True) for way, ratio in least.items()]
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=int, default=4, help="tens of thousands of issues")
    return int(not time_help_desk(parser.parse_args().scale))


if __name__ == "__main__":
    sys.exit(main())
