"""Clusters for pgbench. Each measurement gets a fresh copy of a prepared one, so none inherits another's state."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from select import select
from shutil import rmtree

from common import Session

STREAM_TABLES = {
    "open_balances": "SELECT aid, bid, abalance FROM pgbench_accounts WHERE abalance <> 0",
    "branch_totals": "SELECT bid, count(*) AS accounts, sum(abalance) AS total FROM pgbench_accounts GROUP BY bid",
    "teller_branches": "SELECT tid, tbalance, bid, bbalance FROM pgbench_tellers JOIN pgbench_branches USING (bid)",
    "teller_history": "SELECT tid, count(*) AS entries, sum(delta) AS total FROM pgbench_history GROUP BY tid",
}
SCHEDULE_SECONDS = 1
# One for every tenth account. Over an empty history, recomputing would be the cheapest refresh.
EARLIER_TRANSACTIONS = """
WITH paid AS (UPDATE pgbench_accounts SET abalance = aid % 4999 + 1 WHERE aid % 10 = 0 RETURNING *)
INSERT INTO pgbench_history SELECT bid * 10 - aid / 10 % 10, bid, aid, abalance, now() FROM paid
"""

# Read in and dropped at each start: as in a server that has run a while, free buffers have been used before.
BALLAST = "CREATE TABLE ballast WITH (fillfactor = 10) AS SELECT repeat('x', 1000) FROM generate_series(1, 4000)"

# Whatever else a transaction waited for would hide what the extension adds.
QUICK_BASELINE = {"synchronous_commit": "off", "full_page_writes": "off", "max_wal_size": "16GB"}
MEGABYTES_PER_SCALE = 20


@dataclass(frozen=True)
class Configuration:
    name: str
    template: str
    settings: dict[str, str] = field(default_factory=dict)
    refreshes: bool = False


ABSENT = Configuration("absent", "plain", {"shared_preload_libraries": "''"})
CONTROL = Configuration("control", ABSENT.template, ABSENT.settings)
INSTALLED = Configuration("installed", "installed")
CAPTURE_ONLY = Configuration("capture_only", "streams", {"pg_trickle.enabled": "off"})
ON_TIME = Configuration("on_time", "streams", {"pg_trickle.load_shed_threshold": "0"}, refreshes=True)
DEFAULTS = Configuration("defaults", "streams", refreshes=True)


def call(*command: object) -> None:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")


class Server:
    """A cluster in the scratch directory of scripts/with-cluster.sh."""

    _ports = count(5433)

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.port = next(self._ports)
        self.log = directory / "server.log"

    def configure(self, settings: dict[str, str]) -> None:
        with (self.directory / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = {value}\n" for name, value in {**settings, "port": str(self.port)}.items())

    @contextmanager
    def running(self, *options: object, stop: str = "immediate") -> Iterator[None]:
        call("pg_ctl", "start", "--pgdata", self.directory, "--log", self.log, *options)
        postmaster = os.pidfd_open(int((self.directory / "postmaster.pid").read_text().split()[0]))
        try:
            yield
        finally:
            call("pg_ctl", "stop", "--pgdata", self.directory, "--mode", stop)
            # pg_ctl returns once the pid file is gone. Under callgrind, the process then writes its profile.
            select([postmaster], [], [])
            os.close(postmaster)

    def connect(self) -> Session:
        return Session("postgres", self.port)

    def pgbench(self, *options: object) -> list[str]:
        return ["pgbench", f"--port={self.port}", "--no-vacuum", "--protocol=prepared", *map(str, options)]


class Templates:
    """pgbench's tables alone, with the extension, and with the stream tables; each made from the one before."""

    def __init__(self, scale: int) -> None:
        self.scratch = Path(os.environ["PGHOST"])
        self._copies = count()
        plain = Server(self.scratch / "plain")
        call(Path(__file__).parents[2] / "scripts/init-cluster.sh", plain.directory, plain.port)
        plain.configure({**QUICK_BASELINE, "shared_buffers": f"{128 + MEGABYTES_PER_SCALE * scale}MB"})
        with plain.running(stop="fast"):
            call("pgbench", f"--port={plain.port}", "--initialize", "--init-steps=dtGp", f"--scale={scale}", "-F95")
            self._finish(plain, EARLIER_TRANSACTIONS, BALLAST, "CREATE EXTENSION pg_prewarm")
        installed = self._copy("plain", "installed")
        with installed.running(stop="fast"):
            self._finish(installed, "CREATE EXTENSION pg_trickle")
        streams = self._copy("installed", "streams")
        with streams.running(stop="fast"):
            self._finish(
                streams,
                *(
                    f"SELECT pgtrickle.create_stream_table('{name}', '{query}', '{SCHEDULE_SECONDS}s')"
                    for name, query in STREAM_TABLES.items()
                ),
            )
        os.sync()  # Or the kernel would write all this out during a measurement.

    @staticmethod
    def _finish(server: Server, *statements: str) -> None:
        with server.connect() as session:
            for statement in (*statements, "VACUUM (FREEZE, ANALYZE)"):
                session.run(statement)

    def _copy(self, template: str, name: str) -> Server:
        server = Server(self.scratch / name)
        call("cp", "--archive", self.scratch / template, server.directory)
        server.configure({})
        return server

    @contextmanager
    def stopped_copy(self, configuration: Configuration) -> Iterator[Server]:
        server = self._copy(configuration.template, f"{configuration.name}_{next(self._copies)}")
        server.configure(configuration.settings)
        try:
            yield server
        finally:
            rmtree(server.directory)

    @contextmanager
    def running_copy(self, configuration: Configuration) -> Iterator[Server]:
        with self.stopped_copy(configuration) as server, server.running():
            with server.connect() as session:
                session.run("SELECT pg_prewarm(oid) FROM pg_class WHERE relnamespace = 'public'::regnamespace")
                session.run("DROP TABLE ballast")
            yield server
