"""What a scheduled refresh of one row costs among many tables, each with a source of its own."""

import time

from common import Session, cpu_seconds
from harness.servers import INSTALLED, Templates

PERIOD = 5
MANUAL_REFRESHES = 300
REFRESHES_DONE = "SELECT sum(differential_refreshes)::int FROM pgtrickle.pg_stat_stream_tables"


def warm_manual_seconds(session: Session) -> float:
    spent = []
    for _ in range(MANUAL_REFRESHES):
        session.run("UPDATE source_manual SET n = n + 1")
        before = cpu_seconds(session.pid)
        session.run("SELECT pgtrickle.refresh_stream_table('copy_manual')")
        spent.append(cpu_seconds(session.pid) - before)
    warm = spent[MANUAL_REFRESHES // 3 :]
    return sum(warm) / len(warm)


def change_all(session: Session, tables: int, periods: int) -> None:
    for _ in range(periods):
        began = time.time()
        for number in range(tables):
            session.run(f"UPDATE source_{number} SET n = n + 1")
        time.sleep(max(0, began + PERIOD - time.time()))


def figures(templates: Templates, tables: int) -> dict[str, float]:
    """The scheduled cost is all CPU time of the scheduler and its workers, maintenance included."""
    with templates.running_copy(INSTALLED) as server, server.connect() as session:
        session.configure(**{"pg_trickle.load_shed_threshold": 0, "pg_trickle.enabled": "off", "autovacuum": "off"})
        for name in ("manual", *range(tables)):
            schedule = "manual" if name == "manual" else f"{PERIOD}s"
            session.run(
                f"CREATE TABLE source_{name} AS SELECT 1 AS n; "
                f"SELECT pgtrickle.create_stream_table('copy_{name}', 'TABLE source_{name}', '{schedule}')"
            )
        manual = warm_manual_seconds(session)
        session.configure(**{"pg_trickle.enabled": "on"})
        change_all(session, tables, periods=2)
        done, before = session.value(REFRESHES_DONE), session.extension_cpu_seconds()
        change_all(session, tables, periods=2)
        spent = session.extension_cpu_seconds() - before
        scheduled = spent / (session.value(REFRESHES_DONE) - done)
    return {"scheduled_ms": 1000 * scheduled, "manual_ms": 1000 * manual, "ratio": scheduled / manual}
