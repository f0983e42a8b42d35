"""What the application does, and the stream tables that follow it."""

import re
from dataclasses import dataclass
from pathlib import Path

SCHEDULE_SECONDS = 1
# Whatever else a transaction waited for would hide what the extension adds.
NO_WAITS = {"synchronous_commit": "off", "full_page_writes": "off"}


@dataclass(frozen=True)
class Workload:
    name: str
    settings: dict[str, str]
    setup: tuple[str, ...]  # After pgbench has made its own tables.
    stream_tables: dict[str, str]
    script: str | None = None  # pgbench's standard one if None.
    refresh_mode: str = "AUTO"
    schema: Path | None = None  # A psql script that takes the variable `scale`, in place of pgbench's tables.
    megabytes_per_scale: int = 20  # With its stream tables.


def read_questions(folder: Path) -> dict[str, str]:
    """Each follows a line "-- N: title"."""
    found = re.findall(r"^-- (\d+):.*?\n(.*?);", (folder / "questions.sql").read_text(), re.MULTILINE | re.DOTALL)
    return {f"q{number}": query for number, query in found}


def application(name: str, megabytes_per_scale: int) -> Workload:
    folder = Path(__file__).parents[1] / name
    script, schema = (folder / "transaction.sql").read_text(), folder / "schema.sql"
    return Workload(name, NO_WAITS, (), read_questions(folder), script, "AUTO", schema, megabytes_per_scale)


# One for every tenth account. Over an empty history, recomputing would be the cheapest refresh.
EARLIER_TRANSACTIONS = """
WITH paid AS (UPDATE pgbench_accounts SET abalance = aid % 4999 + 1 WHERE aid % 10 = 0 RETURNING *)
INSERT INTO pgbench_history SELECT bid * 10 - aid / 10 % 10, bid, aid, abalance, now() FROM paid
"""
PGBENCH = Workload(
    "pgbench",
    NO_WAITS,
    (EARLIER_TRANSACTIONS,),
    {
        "open_balances": "SELECT aid, bid, abalance FROM pgbench_accounts WHERE abalance <> 0",
        "branch_totals": "SELECT bid, count(*) AS accounts, sum(abalance) AS total FROM pgbench_accounts GROUP BY bid",
        "teller_branches": "SELECT tid, tbalance, bid, bbalance FROM pgbench_tellers JOIN pgbench_branches USING (bid)",
        "teller_history": "SELECT tid, count(*) AS entries, sum(delta) AS total FROM pgbench_history GROUP BY tid",
    },
)

ORM_ROWS = 20_000
ORM_TABLES = f"""
CREATE TABLE customers (id int PRIMARY KEY, name text, region int, visits int, notes text, profile jsonb,
                        updated_at timestamptz);
CREATE TABLE orders (id bigserial PRIMARY KEY, customer int, status text, total numeric, address text, details jsonb,
                     updated_at timestamptz);
INSERT INTO customers
SELECT n, 'customer ' || n, n % 50, 0, repeat(md5(n::text), 20),
       jsonb_build_object('tier', n % 4, 'email', md5(n::text) || '@example.com', 'tags', repeat('tag ', 60)), now()
FROM generate_series(1, {ORM_ROWS}) n;
INSERT INTO orders (customer, status, total, address, details, updated_at)
SELECT id, 'new', id % 500, left(notes, 200), jsonb_build_object('channel', id % 3, 'note', left(notes, 400)), now()
FROM customers
"""
# Five single-row statements. As an ORM does, the updates set every column.
ORM_STEP = f"""
\\set id random(1, {ORM_ROWS})
SELECT * FROM customers WHERE id = :id;
UPDATE customers SET name = name, region = region, visits = visits + 1, notes = notes,
    profile = jsonb_set(profile, array['seen'], to_jsonb(visits)), updated_at = now() WHERE id = :id;
INSERT INTO orders (customer, status, total, address, details, updated_at)
    VALUES (:id, 'new', :id % 500, repeat(md5(random()::text), 6),
            jsonb_build_object('channel', :id % 3, 'note', repeat(md5(random()::text), 12)), now());
SELECT * FROM orders WHERE id = :id;
UPDATE orders SET customer = customer, status = CASE status WHEN 'new' THEN 'paid' ELSE 'new' END, total = total,
    address = address, details = details, updated_at = now() WHERE id = :id;
"""
ORM = Workload(
    "orm",
    {"fsync": "on", "synchronous_commit": "on", "full_page_writes": "on"},
    (ORM_TABLES,),
    {
        "tier_visits": "SELECT profile -> 'tier' AS tier, sum(visits) AS visits FROM customers GROUP BY 1",
        "channel_totals": "SELECT details ->> 'channel' AS channel, status, sum(total) FROM orders GROUP BY 1, 2",
        "paid_orders": "SELECT id, customer, total, address FROM orders WHERE status = 'paid'",
    },
    f"BEGIN;{ORM_STEP * 4}COMMIT;",
)

ORDER_ENTRY = application("order_entry", megabytes_per_scale=250)
HELP_DESK = application("helpdesk", megabytes_per_scale=80)
