"""What the benchmarks share. They run inside scripts/with-cluster.sh, which says where the server is."""

import os
import time
from pathlib import Path
from typing import Any, Self

import psycopg2


def process_status(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def parent_of(pid: int) -> int:
    return int(process_status(pid)[1])


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


class Session:
    """One connection in autocommit mode."""

    def __init__(self, dbname: str, port: int | None = None) -> None:
        self._connection = psycopg2.connect(dbname=dbname, port=port)
        self._connection.autocommit = True
        self._cursor = self._connection.cursor()
        self.pid: int = self._connection.get_backend_pid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, sql: str, *parameters: object) -> None:
        self._cursor.execute(sql, parameters or None)

    def rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        self.run(sql, *parameters)
        return self._cursor.fetchall()

    def value(self, sql: str, *parameters: object) -> Any:
        return self.rows(sql, *parameters)[0][0]

    def columns(self, query: str) -> list[str]:
        """Their quoted names."""
        self.run(f"SELECT * FROM ({query}) query LIMIT 0")
        return [self.quoted(column.name) for column in self._cursor.description or ()]

    def timed(self, sql: str, *parameters: object) -> float:
        """Seconds that the statement takes, with its commit."""
        start = time.perf_counter()
        self.run(sql, *parameters)
        return time.perf_counter() - start

    def configure(self, **settings: object) -> None:
        """Changes server settings, and waits for the reload. Pass dotted names as **{"a.b": value}."""
        for name, setting in settings.items():
            self.run(f"ALTER SYSTEM SET {self.quoted(name)} = %s", str(setting))
        loaded = self.value("SELECT pg_conf_load_time()")
        self.run("SELECT pg_reload_conf()")
        while self.value("SELECT pg_conf_load_time()") == loaded:
            time.sleep(0.01)
        if waiting := self.value("SELECT string_agg(name, ', ') FROM pg_settings WHERE pending_restart"):
            raise RuntimeError(f"a reload cannot change {waiting}")

    def extension_cpu_seconds(self) -> float:
        """Of the scheduler and workers. One that exits counts on in the postmaster's figure for its children."""
        processes = self.rows("SELECT pid FROM pg_stat_activity WHERE backend_type LIKE 'pg_trickle%'")
        if not processes:
            raise SystemExit("the scheduler is not running")
        running = sum(cpu_seconds(pid) for (pid,) in processes)
        postmaster = process_status(parent_of(self.pid))
        return running + (int(postmaster[13]) + int(postmaster[14])) / os.sysconf("SC_CLK_TCK")

    def quoted(self, name: str) -> str:
        return str(self.value("SELECT quote_ident(%s)", name))

    def close(self) -> None:
        self._connection.close()


def connect(dbname: str = "postgres") -> Session:
    return Session(dbname)


def fresh_database(name: str, extension: bool = True) -> Session:
    """Connects to an empty database, which replaces any of that name."""
    admin = connect()
    admin.run(f"DROP DATABASE IF EXISTS {admin.quoted(name)} WITH (FORCE)")
    admin.run(f"CREATE DATABASE {admin.quoted(name)}")
    admin.close()
    session = connect(name)
    if extension:
        session.run("CREATE EXTENSION pg_trickle")
    return session


def print_row(*cells: str | float) -> None:
    print("|", " | ".join(c if isinstance(c, str) else f"{c:.2f}" for c in cells), "|", flush=True)


def print_heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def report(label: str, measured: float, bar: float, at_least: bool) -> bool:
    """Prints a figure beside its bar, and returns whether the bar is met."""
    met = measured >= bar if at_least else measured <= bar
    bound = "at least" if at_least else "at most"
    print(f"{label}: {measured:.2f} ({bound} {bar:g}) {'met' if met else 'MISSED'}", flush=True)
    return met
