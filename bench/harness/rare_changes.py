"""What a change costs in a table that order entry never writes, and whether that adapts once it is written often."""

import re
import time

from common import Session, cpu_seconds
from harness.freshness import require_right_tables
from harness.servers import BY_HAND, Templates, follow_advice
from harness.side import Figures

# Each moves one row across some of the questions' filters.
CHANGES = {
    "supplier": "UPDATE supplier SET su_nationkey = ascii(symbol(13)) + (su_nationkey = ascii(symbol(13)))::int, "
    "su_comment = su_comment || ' bad' WHERE su_suppkey = %s",
    "item": "UPDATE item SET i_data = CASE WHEN i_data LIKE '%%b' THEN 'plain' ELSE 'cbb' END WHERE i_id = %s",
}
FREQUENT_SECONDS = 60
CHANGES_A_SECOND = 10


def cpu_of(session: Session, *statements: str) -> float:
    before = cpu_seconds(session.pid)
    for statement in statements:
        session.run(statement)
    return cpu_seconds(session.pid) - before


def refresh_costs(session: Session, table: str, readers: list[str], key: int) -> dict[str, float]:
    session.run(CHANGES[table], key)
    return {name: cpu_of(session, f"SELECT pgtrickle.refresh_stream_table('{name}')") for name in readers}


def write_often(session: Session) -> None:
    session.configure(**{"pg_trickle.enabled": "on"})
    began = time.time()
    for turn in range(FREQUENT_SECONDS * CHANGES_A_SECOND):
        for change in CHANGES.values():
            session.run(change, 100 + turn)
        time.sleep(max(0, began + (turn + 1) / CHANGES_A_SECOND - time.time()))
    session.configure(**{"pg_trickle.enabled": "off"})


def figures(templates: Templates) -> Figures:
    """In one backend's CPU time, against filling a table from each query that reads the changed one."""
    queries = templates.workload.stream_tables
    readers = {table: [name for name in queries if re.search(rf"\b{table}\b", queries[name])] for table in CHANGES}
    found: Figures = {}
    with templates.running_copy(BY_HAND) as server, server.connect() as session:
        session.configure(max_parallel_workers_per_gather=0, jit="off")
        recompute = {
            name: cpu_of(session, f"CREATE TABLE recomputed AS {queries[name]}", "DROP TABLE recomputed")
            for name in set().union(*readers.values())
        }

        def measure(prefix: str, key: int) -> None:
            for table, names in readers.items():
                refresh_costs(session, table, names, key)  # Makes the plans.
                costs = refresh_costs(session, table, names, key + 1)
                found[f"{table}.{prefix}cost_to_recompute"] = sum(costs.values()) / sum(map(recompute.__getitem__, names))
                found[f"{table}.{prefix}worst_to_recompute"] = max(costs[name] / recompute[name] for name in names)

        measure("", key=1)
        write_often(session)
        found["frequent.indexes_advised"] = sum(len(follow_advice(session, name)) for name in queries)
        measure("frequent_", key=3)
        require_right_tables(session, templates.workload, deadline=0)
    return found
