"""One cluster under pgbench, and the figures of its measured seconds."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import quantiles

from common import cpu_seconds, parent_of
from harness.freshness import await_peer, await_right_tables, refresh_figures
from harness.servers import Configuration, Server

Figures = dict[str, float]


@dataclass(frozen=True)
class Load:
    clients: int
    lead_in: int  # Seconds before the measured ones.
    seconds: int
    rate: float | None = None  # Transactions a second; as many as possible if None.
    lead_out: int = 0  # Seconds after the measured ones. The writers' CPU time can be read only while they last.


@dataclass(frozen=True)
class Transaction:
    ended: float
    milliseconds: float  # At a fixed rate, counted from when it was due to start.


@dataclass(frozen=True)
class Counters:
    time: float
    wal_bytes: float
    extension_cpu_seconds: float
    writer_cpu_seconds: float


class Side:
    def __init__(self, server: Server, configuration: Configuration) -> None:
        self.server = server
        self.configuration = configuration
        self.session = server.connect()
        self._postmaster = parent_of(self.session.pid)

    def start(self, load: Load, seed: int) -> None:
        options = [f"--client={load.clients}", f"--jobs={(load.clients + 3) // 4}", f"--random-seed={seed}"]
        options += [f"--time={load.lead_in + load.seconds + load.lead_out}"]
        options += ["--log", f"--log-prefix={self.server.directory}/pgbench"]
        options += [f"--rate={load.rate}"] if load.rate else []
        self.started = time.time()
        self.pgbench = subprocess.Popen(
            self.server.pgbench(*options), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )

    def pin(self, core: int) -> None:
        # The postmaster first, since new processes take after it.
        os.sched_setaffinity(self._postmaster, [core])
        children = Path(f"/proc/{self._postmaster}/task/{self._postmaster}/children").read_text().split()
        for pid in (self.pgbench.pid, *map(int, children)):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(pid, [core])

    def counters(self) -> Counters:
        writer_cpu_seconds = 0.0
        for (pid,) in self.session.rows("SELECT pid FROM pg_stat_activity WHERE application_name = 'pgbench'"):
            with suppress(FileNotFoundError, ProcessLookupError):
                writer_cpu_seconds += cpu_seconds(pid)
        return Counters(
            time.time(),
            self.session.value("SELECT (pg_current_wal_insert_lsn() - '0/0')::float8"),
            self.session.extension_cpu_seconds() if self.configuration.refreshes else 0,
            writer_cpu_seconds,
        )

    def transactions(self) -> list[Transaction]:
        """Waits for pgbench to end."""
        _, messages = self.pgbench.communicate()
        if self.pgbench.returncode != 0:
            raise SystemExit(f"pgbench failed:\n{messages.decode()}")
        logs = list(self.server.directory.glob("pgbench.*"))
        lines = [line.split() for log in logs for line in log.read_text().splitlines()]
        for log in logs:
            log.unlink()
        return [Transaction(int(line[4]) + int(line[5]) / 1e6, int(line[2]) / 1000) for line in lines]

    def figures(self, readings: list[Counters], cores: int) -> list[Figures]:
        """For the time between each reading and the next."""
        transactions = self.transactions()
        if self.configuration.refreshes:
            await_right_tables(self.session, self.server.workload)
        if self.configuration.by_peer:
            await_peer(self.session, self.server.workload)
        disk = {"disk_mb": self.session.value("SELECT pg_database_size(current_database())") / 2**20}
        return [self._between(before, after, transactions, cores) | disk for before, after in pairwise(readings)]

    def _between(self, before: Counters, after: Counters, transactions: list[Transaction], cores: int) -> Figures:
        seconds = after.time - before.time
        latencies = [each.milliseconds for each in transactions if before.time <= each.ended < after.time]
        if len(latencies) < 2:
            raise SystemExit(f"FAILED: {len(latencies)} transactions ended in {seconds:.0f} s; measure for longer")
        percentiles = quantiles(latencies, n=100)
        figures = {
            "tps": len(latencies) / seconds,
            "wal_bytes": (after.wal_bytes - before.wal_bytes) / len(latencies),
            "writer_cpu_us": 1e6 * (after.writer_cpu_seconds - before.writer_cpu_seconds) / len(latencies),
        }
        figures |= {f"p{rank}_ms": percentiles[rank - 1] for rank in (50, 95, 99)}
        if self.configuration.refreshes:
            figures |= refresh_figures(self.session, self.server.workload, self.started, before.time, after.time)
            spent = after.extension_cpu_seconds - before.extension_cpu_seconds
            figures["refresh_cpu_share"] = spent / (seconds * cores)
            figures["refresh_cpu_us"] = 1e6 * spent / len(latencies)
        return figures


def compared(baseline: Figures, figures: Figures) -> Figures:
    """The figures, and for each that the baseline has too, its ratio to that."""
    ratios = {f"{name.split('_')[0]}_ratio": figures[name] / baseline[name] for name in baseline}
    if "refresh_cpu_us" in figures:
        # To a transaction's time and CPU time without the extension, so that they compare between machines.
        ratios["refresh_cpu_ratio"] = figures["refresh_cpu_us"] * baseline["tps"] / 1e6
        ratios["refresh_to_writer"] = figures["refresh_cpu_us"] / baseline["writer_cpu_us"]
    return figures | ratios
