"""The instructions that a backend runs for one transaction. Noise cannot move this figure."""

import re

from harness.servers import Configuration, Templates, call

# The difference between two lengths leaves out connecting and preparing.
LENGTHS = 200, 1200


def per_transaction(
    templates: Templates, configuration: Configuration, lengths: tuple[int, ...] = LENGTHS, protocol: str = "prepared"
) -> float:
    """The last two runs are compared. Any before them bring pages into memory."""
    with templates.stopped_copy(configuration) as server:
        # After an asynchronous commit, the work of setting hint bits would depend on the WAL writer's timing.
        server.configure({"autovacuum": "off", "synchronous_commit": "on", "log_connections": "on"})
        # Maintenance goes by the clock, so here it would come fifty times as often, and keep pages from being pruned.
        server.configure({"max_worker_processes": "0"})
        program = server.directory / "postgres_under_callgrind"
        program.write_text(
            f"#!/bin/sh\nexec valgrind --tool=callgrind --vgdb=no --callgrind-out-file={server.directory}/callgrind.%p "
            f'{server.installation}/programs/postgres "$@"'
        )
        program.chmod(0o755)
        with server.running("-p", program, stop="smart"):
            for transactions in lengths:
                options = f"--transactions={transactions}", f"--random-seed={transactions}", f"--protocol={protocol}"
                call(*server.pgbench(*options))
        # Each run connects twice: to look at the tables, and then to work.
        *_, short, _, long = re.findall(r"\[(\d+)\].* connection authorized.*=pgbench", server.log.read_text())
        totals = [(server.directory / f"callgrind.{pid}").read_text().split()[-1] for pid in (short, long)]
    return (int(totals[1]) - int(totals[0])) / (lengths[-1] - lengths[-2])
