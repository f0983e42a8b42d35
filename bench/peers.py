"""What the application pays with pg_trickle, and with each peer that is installed in the server, in one run.

    scripts/with-cluster.sh build /usr/bin/python3 bench/peers.py build [--under DESTDIR]

Each peer keeps those of a workload's views that it accepts, and pg_trickle then keeps the same ones. Both
have the indexes that pg_trickle advises.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import psycopg2

from common import Session, print_heading, print_row
from harness import duet
from harness.estimate import FEWEST_SAMPLES, estimate
from harness.servers import ON_TIME, SCRIPTS, Configuration, Maintainer, Templates, call
from harness.side import Figures, Load
from harness.workloads import NO_WAITS, ORDER_ENTRY, PGBENCH, SCHEDULE_SECONDS, Workload

BY_PEER = Configuration("peer", "streams", by_peer=True)
READINGS_TABLE = """
CREATE TABLE readings AS
SELECT now() - n * interval '0.1 s' AS at, n % 100 AS device, n % 977 AS value FROM generate_series(1, 300000) n
"""
READINGS = Workload(
    "readings",
    NO_WAITS,
    (READINGS_TABLE, "CREATE INDEX ON readings (at)"),
    {
        "by_minute": "SELECT date_bin('1 minute', at, timestamptz '2000-01-01 00:00+00') AS minute, device, "
        "count(*) AS readings, sum(value) AS total FROM readings GROUP BY 1, 2"
    },
    "\\set device random(0, 99)\nINSERT INTO readings VALUES (now(), :device, 7);",
)
WORKLOADS = {workload.name: workload for workload in (PGBENCH, ORDER_ENTRY, READINGS)}


class Peer(Maintainer):
    title = ""
    workloads = tuple(WORKLOADS)
    mark = b""  # Tells its library from another of the same name.

    def stage(self, build: Path, root: Path) -> Path | None:
        """Makes an installation of the server with this peer in it, if the peer is to be found under `root`."""
        libraries, shared = subprocess.check_output([build / "pg_config", "--pkglibdir", "--sharedir"], text=True).split()
        library = Path(f"{root}{libraries}/{self.extension}.so")
        if not library.exists() or self.mark not in library.read_bytes():
            return None
        installation = Path(os.environ["PGHOST"]) / type(self).__name__
        call(SCRIPTS / "stage-server.sh", build, installation)
        for folder in (libraries, f"{shared}/extension"):
            call("cp", "--remove-destination", *Path(f"{root}{folder}").glob(f"{self.extension}*"), f"{installation}{folder}")
        control = Path(f"{root}{shared}/extension/{self.extension}.control").read_text()
        self.title += " " + re.findall(r"default_version *= *'(.*)'", control)[0]
        return installation

    def statements(self, name: str, query: str) -> list[str]:
        raise NotImplementedError

    def create(self, session: Session, name: str, query: str, mode: str) -> bool:
        try:
            for statement in self.statements(name, query):
                session.run(statement)
        except psycopg2.DatabaseError as error:
            print(f"{self.title} refuses {name}: {error.diag.message_primary}", file=sys.stderr)
            return False
        return True


class Ivm(Peer):
    title = extension = "pg_ivm"

    def statements(self, name: str, query: str) -> list[str]:
        query = query.replace("SELECT FROM", "SELECT 1 FROM")
        return [f"SELECT pgivm.create_immv('{name}', $query${query}$query$)"]


class Timescale(Peer):
    title, extension = "TimescaleDB", "timescaledb"
    workloads = (READINGS.name,)  # It keeps only aggregates by time.

    def __init__(self) -> None:
        super().__init__()
        self.settings["timescaledb.telemetry_level"] = "off"

    def statements(self, name: str, query: str) -> list[str]:
        bucketed = re.sub(r"date_bin\((.*?, at), .*?\)", r"time_bucket(\1)", query)
        return [
            "SELECT create_hypertable('readings', 'at', migrate_data => true, create_default_indexes => false)",
            f"CREATE MATERIALIZED VIEW {name} WITH (timescaledb.continuous) AS {bucketed}",
            f"SELECT add_continuous_aggregate_policy('{name}', NULL, NULL, '{SCHEDULE_SECONDS} s')",
        ]


class Rust(Peer):
    title = "The Rust pg_trickle"
    mark = b"pgrx"

    def statements(self, name: str, query: str) -> list[str]:
        return [f"SELECT pgtrickle.create_stream_table('{name}', $query${query}$query$, '{SCHEDULE_SECONDS}s')"]


def compare(peer: Peer, installation: Path, workload: Workload, options: argparse.Namespace) -> None:
    scale = options.scale if workload is PGBENCH else 1
    theirs = Templates(scale, workload, installation, peer)
    kept = f"{len(theirs.workload.stream_tables)} of {len(workload.stream_tables)}"
    pg_trickle = Maintainer()
    ours = Templates(scale, theirs.workload, maintainer=pg_trickle)
    theirs.add_indexes(pg_trickle.advice)
    contenders = {peer.title: (theirs, BY_PEER), "pg_trickle": (ours, ON_TIME)}
    load = Load(clients=1, lead_in=2, seconds=options.seconds)
    rounds: dict[str, list[Figures]] = {title: [] for title in contenders}
    for number in range(options.rounds):
        for title, (templates, configuration) in contenders.items():
            rounds[title].append(duet.play(templates, configuration, load, number))
    for title, played in rounds.items():
        cells = (str(estimate([each[f"{name}_ratio"] for each in played])) for name in ("tps", "p99", "wal", "disk"))
        print_row(workload.name, kept, title, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build directory, which names the server")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--under", type=Path, default=Path("/"), help="the DESTDIR with which the peers were installed")
    parser.add_argument("--scale", type=int, default=10, help="pgbench's scale")
    parser.add_argument("--rounds", type=int, default=FEWEST_SAMPLES)
    parser.add_argument("--seconds", type=int, default=4, help="measured in each round")
    options = parser.parse_args()
    print_heading("Ratios to the application alone", "Workload", "Views", "Kept by", "Throughput", "p99", "WAL", "Disk")
    for peer in (Ivm(), Timescale(), Rust()):
        if installation := peer.stage(options.build, options.under):
            for name in filter(peer.workloads.__contains__, options.workloads):
                compare(peer, installation, WORKLOADS[name], options)
        else:
            print(f"{peer.title} is not installed.", file=sys.stderr)


if __name__ == "__main__":
    main()
