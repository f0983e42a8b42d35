"""Citus nodes, made of throwaway clusters that reach each other by the sockets in with-cluster.sh's directory."""

import os
import subprocess
import sys
from pathlib import Path

from common import Session

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
SOCKETS = os.environ["PGHOST"]
HOW_TO_GET_CITUS = """\
Citus is not installed for this server. Install version 14 from https://www.citusdata.com/download/, or build it from
https://github.com/citusdata/citus, and name that server's pg_config:

    make test-citus PG_CONFIG=/path/to/pg_config"""


def require_citus() -> None:
    with Session("postgres") as session:
        if not session.rows("SELECT FROM pg_available_extensions WHERE name = 'citus'"):
            sys.exit(HOW_TO_GET_CITUS)


class Node:
    """A server of its own, with both extensions."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.name = f"{SOCKETS}:{port}"
        self._data = Path(SOCKETS, f"node{port}")
        subprocess.run([SCRIPTS / "init-cluster.sh", self._data, str(port)], check=True)
        with (self._data / "postgresql.conf").open("a") as settings:
            settings.write(f"""
                shared_preload_libraries = 'citus, pg_trickle'
                citus.local_hostname = '{SOCKETS}'
                citus.node_conninfo = ''
                citus.recover_2pc_interval = '1s'
                log_lock_waits = on
                pg_trickle.load_shed_threshold = 0
                max_prepared_transactions = 100
                max_worker_processes = 32
                wal_level = logical
                """)
        self.start()
        with self.connect() as session:
            session.run("CREATE EXTENSION citus")
            # Citus splits a shard under writes with a plugin of its own, which newer servers must be told of.
            if session.value("SELECT current_setting('output_plugin_libraries', true)"):
                session.run("ALTER SYSTEM SET output_plugin_libraries = pgoutput, citus")
                session.run("SELECT pg_reload_conf()")

    def connect(self) -> Session:
        return Session("postgres", self.port)

    def start(self) -> None:
        self._control("start", f"--log={self._data / 'server.log'}")

    def crash(self) -> None:
        self._control("stop", "--mode=immediate")

    def log(self) -> str:
        return (self._data / "server.log").read_text()

    def _control(self, *arguments: str) -> None:
        subprocess.run(["pg_ctl", "--silent", f"--pgdata={self._data}", *arguments], check=True)


class Cluster:
    """A coordinator and its workers, on consecutive ports."""

    def __init__(self, workers: int, first_port: int = 5500) -> None:
        self.coordinator = Node(first_port)
        self.workers: list[Node] = []
        with self.coordinator.connect() as session:
            session.run("SELECT citus_set_coordinator_host(%s, %s)", SOCKETS, first_port)
            session.run("CREATE EXTENSION pg_trickle")
        for _ in range(workers):
            self.add_worker()

    def add_worker(self) -> Node:
        worker = Node(self.coordinator.port + len(self.workers) + 1)
        self.workers.append(worker)
        with self.coordinator.connect() as session:
            session.run("SELECT citus_add_node(%s, %s)", SOCKETS, worker.port)
        return worker
