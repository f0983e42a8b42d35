"""On Citus: does a second worker halve each worker's refresh CPU, and does a small change ignore the tables' size?

scripts/with-cluster.sh build /usr/bin/python3 bench/scale_out.py [--scale 0.1]
"""

import argparse
from statistics import median
from typing import NamedTuple

from common import Session, print_heading, print_row, report
from harness.citus import Cluster, Node, require_citus

SHARDS = 8
ORDERS_OF_A_TENANT = 100
ROUNDS = 9
SMALL_CHANGE = 200
QUERIES = {
    "totals": "SELECT tenant, sum(amount) AS total, count(*) AS n FROM orders GROUP BY tenant",
    "titled": "SELECT tenant, orders.id, title, amount FROM orders JOIN plans ON plans.id = plan",
    "by_plan": "SELECT plan, sum(amount) AS total, avg(amount) AS mean FROM orders GROUP BY plan",
}


class Bill(NamedTuple):
    milliseconds: float
    rows_read: float


def bill_of(node: Node) -> Bill:
    """For the stream tables that the node refreshes itself, which leaves out the sums over a table's shards."""
    with node.connect() as session:
        [(seconds, rows)] = session.rows(
            "SELECT sum(cpu_seconds), sum(rows_read) FROM pgtrickle.stream_table_bills() "
            "WHERE relid NOT IN (SELECT logicalrelid FROM pg_dist_partition)"
        )
    return Bill(1000 * seconds, float(rows))


def refresh(session: Session) -> None:
    for name in QUERIES:
        session.run("SELECT pgtrickle.refresh_stream_table(%s)", name)


def add_orders(session: Session, first: int, last: int) -> None:
    session.run(
        "INSERT INTO orders SELECT i / %s, i, i %% 10, i %% 97 FROM generate_series(%s, %s) i",
        ORDERS_OF_A_TENANT,
        first,
        last,
    )


def create_tables(session: Session, orders: int) -> None:
    session.run(f"""
        CREATE TABLE plans(id int PRIMARY KEY, title text);
        CREATE TABLE orders(tenant int, id int, plan int, amount bigint, PRIMARY KEY (tenant, id));
        SELECT create_reference_table('plans'), create_distributed_table('orders', 'tenant', shard_count => {SHARDS});
        INSERT INTO plans SELECT i, 'plan ' || i FROM generate_series(0, 9) i""")
    add_orders(session, 1, orders)
    for name, query in QUERIES.items():
        session.run("SELECT pgtrickle.create_stream_table(%s, %s, 'manual', 'DIFFERENTIAL')", name, query)


def measure(label: str, cluster: Cluster, session: Session, orders: int, changes: int) -> Bill:
    """Updates that many of the first `orders` in each round. Returns the median bill of the busiest worker."""
    refresh(session)
    session.run("VACUUM ANALYZE")
    nodes = [cluster.coordinator, *cluster.workers]
    rounds = []
    for _ in range(ROUNDS):
        session.run("UPDATE orders SET amount = amount + 1 WHERE id <= %s AND id %% %s = 0", orders, orders // changes)
        before = [bill_of(node) for node in nodes]
        refresh(session)
        after = [bill_of(node) for node in nodes]
        rounds.append([Bill(new[0] - old[0], new[1] - old[1]) for old, new in zip(before, after, strict=True)])
    coordinator, *workers = (
        Bill(median(bill.milliseconds for bill in bills), median(bill.rows_read for bill in bills))
        for bills in zip(*rounds, strict=True)
    )
    busiest = max(workers)
    print_row(label, busiest.milliseconds, f"{busiest.rows_read:,.0f}", coordinator.milliseconds)
    return busiest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of orders")
    orders = max(10 * SMALL_CHANGE, round(200_000 * parser.parse_args().scale))
    require_citus()
    cluster = Cluster(workers=1)
    session = cluster.coordinator.connect()
    create_tables(session, orders)

    print_heading(
        "One refresh of three tables", "Change", "Busiest worker, CPU ms", "Its rows read", "Coordinator's table, CPU ms"
    )
    large = orders // 10
    one = measure(f"{large:,} of {orders:,} rows, 1 worker", cluster, session, orders, large)
    cluster.add_worker()
    session.run("SELECT rebalance_table_shards(shard_transfer_mode => 'block_writes', rebalance_strategy => 'by_shard_count')")
    session.run("CALL citus_cleanup_orphaned_resources()")
    two = measure(f"{large:,} of {orders:,} rows, 2 workers", cluster, session, orders, large)
    small = measure(f"{SMALL_CHANGE} of {orders:,} rows, 2 workers", cluster, session, orders, SMALL_CHANGE)
    add_orders(session, orders + 1, 10 * orders)
    tenfold = measure(f"{SMALL_CHANGE} of {10 * orders:,} rows, 2 workers", cluster, session, orders, SMALL_CHANGE)

    print()
    met = [
        report("A worker's CPU, two workers to one", two.milliseconds / one.milliseconds, 0.6, at_least=False),
        report("A small change's CPU, ten times the data", tenfold.milliseconds / small.milliseconds, 1.25, at_least=False),
        report("Its rows read", tenfold.rows_read / small.rows_read, 1.25, at_least=False),
    ]
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
