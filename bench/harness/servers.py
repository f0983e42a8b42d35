"""Clusters for pgbench. Each measurement gets a fresh copy of a prepared one, so none inherits another's state."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from select import select
from shutil import rmtree

from common import Session
from harness.workloads import PGBENCH, SCHEDULE_SECONDS, Workload

SCRIPTS = Path(__file__).parents[2] / "scripts"
# Read in and dropped at each start: as in a server that has run a while, free buffers have been used before.
BALLAST = "CREATE TABLE ballast WITH (fillfactor = 10) AS SELECT repeat('x', 1000) FROM generate_series(1, 4000)"
ADDED_INDEXES = "SELECT indexrelid::regclass FROM pg_index WHERE indrelid <= %s AND indexrelid > %s"
PREWARM = "SELECT pg_prewarm(oid) FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relfilenode <> 0"


def follow_advice(session: Session, name: str) -> list[str]:
    """Returns the statements that it ran."""
    advice = session.rows("SELECT value FROM pgtrickle.explain_st(%s) WHERE property = 'index advice'", name)
    for (statement,) in advice:
        session.run(statement)
    return [statement for (statement,) in advice]


class Maintainer:
    """An extension that keeps tables equal to queries. This one is ours; bench/peers.py has the others."""

    extension = "pg_trickle"

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}
        self.advice: list[str] = []  # All that it has followed.

    def create(self, session: Session, name: str, query: str, mode: str) -> bool:
        """False for a query that it cannot keep."""
        session.run("SELECT pgtrickle.create_stream_table(%s, %s, %s, %s)", name, query, f"{SCHEDULE_SECONDS}s", mode)
        self.advice += follow_advice(session, name)
        return True


@dataclass(frozen=True)
class Configuration:
    name: str
    template: str
    settings: dict[str, str] = field(default_factory=dict)
    refreshes: bool = False  # By our scheduler.
    by_peer: bool = False


ABSENT = Configuration("absent", "plain", {"shared_preload_libraries": "''"})
CONTROL = Configuration("control", ABSENT.template, ABSENT.settings)
INSTALLED = Configuration("installed", "installed")
CAPTURE_ONLY = Configuration("capture_only", "unadvised", {"pg_trickle.enabled": "off"})
BY_HAND = Configuration("by_hand", "streams", CAPTURE_ONLY.settings)
ON_TIME = Configuration("on_time", "streams", {"pg_trickle.load_shed_threshold": "0"}, refreshes=True)
DEFAULTS = Configuration("defaults", "streams", refreshes=True)


def call(*command: object) -> None:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")


class Server:
    """A cluster in the scratch directory of scripts/with-cluster.sh."""

    _ports = count(5433)

    def __init__(self, directory: Path, installation: Path, workload: Workload, scale: int) -> None:
        self.directory = directory
        self.installation = installation
        self.workload = workload
        self.scale = scale
        self.port = next(self._ports)
        self.log = directory / "server.log"

    def configure(self, settings: dict[str, str]) -> None:
        with (self.directory / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = {value}\n" for name, value in {**settings, "port": str(self.port)}.items())

    @contextmanager
    def running(self, *options: object, stop: str = "immediate") -> Iterator[None]:
        pg_ctl = self.installation / "bin/pg_ctl"
        call(pg_ctl, "start", "--pgdata", self.directory, "--log", self.log, *options)
        postmaster = os.pidfd_open(int((self.directory / "postmaster.pid").read_text().split()[0]))
        try:
            yield
        finally:
            call(pg_ctl, "stop", "--pgdata", self.directory, "--mode", stop)
            # pg_ctl returns once the pid file is gone. Under callgrind, the process then writes its profile.
            select([postmaster], [], [])
            os.close(postmaster)

    def connect(self) -> Session:
        return Session("postgres", self.port)

    def pgbench(self, *options: object) -> list[str]:
        if self.workload.script:
            script = self.directory / "script.sql"
            script.write_text(self.workload.script)
            options = (*options, f"--file={script}", f"--scale={self.scale}")
        return ["pgbench", f"--port={self.port}", "--no-vacuum", "--protocol=prepared", *map(str, options)]


class Templates:
    """A workload's tables alone, with the extension, with the stream tables, and without their advised indexes."""

    _numbers = count()

    def __init__(
        self,
        scale: int,
        workload: Workload = PGBENCH,
        installation: Path | None = None,
        maintainer: Maintainer | None = None,
    ) -> None:
        """The installation is one made by scripts/stage-server.sh, by default the current build's."""
        maintainer = maintainer or Maintainer()
        self.scratch = Path(os.environ["PGHOST"])
        self.workload = workload
        self._scale = scale
        self._installation = installation or self.scratch / "server"
        self._prefix = next(self._numbers)
        plain = self._server("plain")
        call(SCRIPTS / "init-cluster.sh", plain.directory, plain.port)
        memory = {"max_wal_size": "16GB", "shared_buffers": f"{128 + workload.megabytes_per_scale * scale}MB"}
        plain.configure(workload.settings | memory | maintainer.settings | {"shared_preload_libraries": maintainer.extension})
        with plain.running(stop="fast"):
            port = f"--port={plain.port}"
            if workload.schema:
                call("psql", port, "-X", "--set=ON_ERROR_STOP=1", f"--set=scale={scale}", "-f", workload.schema)
                # Plans and advice go by what the server has seen the application write.
                self._finish(plain)
                call(*plain.pgbench("--transactions=2000", "--random-seed=0"))
            else:
                call("pgbench", port, "--initialize", "--init-steps=dtGp", f"--scale={scale}", "-F95")
            self._finish(plain, *workload.setup, BALLAST, "CREATE EXTENSION pg_prewarm")
        installed = self._copy("plain", "installed")
        with installed.running(stop="fast"):
            self._finish(installed, f"CREATE EXTENSION {maintainer.extension}")
        streams = self._copy("installed", "streams")
        with streams.running(stop="fast"):
            with streams.connect() as session:
                newest = session.value("SELECT max(oid) FROM pg_class")
                asked, mode = workload.stream_tables.items(), workload.refresh_mode
                kept = {name: query for name, query in asked if maintainer.create(session, name, query, mode)}
            self.workload = replace(workload, stream_tables=kept)
            time.sleep(2)  # For a round of maintenance, which makes the intake.
            self._finish(streams)
        unadvised = self._copy("streams", "unadvised")
        with unadvised.running(stop="fast"), unadvised.connect() as session:
            for (index,) in session.rows(ADDED_INDEXES, newest, newest) if maintainer.advice else ():
                session.run(f"DROP INDEX {index}")
        os.sync()  # Or the kernel would write all this out during a measurement.

    def add_indexes(self, statements: list[str]) -> None:
        """To the template that has the stream tables."""
        streams = self._server("streams")
        streams.configure({})
        with streams.running(stop="fast"):
            self._finish(streams, *statements)

    @staticmethod
    def _finish(server: Server, *statements: str) -> None:
        with server.connect() as session:
            for statement in (*statements, "VACUUM (FREEZE, ANALYZE)"):
                session.run(statement)

    def _path(self, name: str) -> Path:
        return self.scratch / f"{name}_of_{self._prefix}"

    def _server(self, name: str) -> Server:
        return Server(self._path(name), self._installation, self.workload, self._scale)

    def _copy(self, template: str, name: str) -> Server:
        server = self._server(name)
        call("cp", "--archive", self._path(template), server.directory)
        server.configure({})
        return server

    @contextmanager
    def stopped_copy(self, configuration: Configuration) -> Iterator[Server]:
        server = self._copy(configuration.template, f"{configuration.name}_{next(self._numbers)}")
        server.configure(configuration.settings)
        try:
            yield server
        finally:
            rmtree(server.directory)

    @contextmanager
    def running_copy(self, configuration: Configuration) -> Iterator[Server]:
        with self.stopped_copy(configuration) as server, server.running():
            with server.connect() as session:
                session.run(PREWARM)
                session.run("DROP TABLE ballast")
            yield server
