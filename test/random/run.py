#!/usr/bin/python3
"""Checks stream tables of random queries against the queries themselves, after random transactions.

    scripts/with-cluster.sh build test/random/run.py --seed 7 --count 1000
"""

import argparse
import math
import random
import re
import sys
import time
from collections import Counter, defaultdict

import psycopg2

import oracle
import queries
import tables

BATCH = 10
TRANSACTIONS = 3
MOST_ROWS = 2000
SETUP = [oracle.SETTINGS, "CREATE EXTENSION pg_trickle", *tables.schema()]


class Case:
    """One query, and the transactions that replay it."""

    def __init__(self, name, query, fill, takes_advice):
        self.takes_advice = takes_advice
        self.name = name
        self.query = query
        self.script = [fill]


class Run:
    def __init__(self):
        self.cursor = oracle.connect()
        self.outcomes = Counter()
        self.actions = Counter()
        self.rules = Counter()
        self.reasons = defaultdict(list)
        for statement in SETUP:
            self.execute(statement)

    def execute(self, sql):
        return oracle.execute(self.cursor, sql)

    def play(self, case, sql):
        case.script.append(sql)
        return self.execute(sql)

    def fail(self, case, problem):
        self.outcomes["failed"] += 1
        print("\n-- FAILED: " + problem.strip().replace("\n", "\n-- "))
        print(*(f"{statement};" for statement in SETUP), sep="\n")
        self.show(case)

    def show(self, case):
        print(*(f"BEGIN; {statements}; COMMIT;" for statements in case.script), sep="\n", flush=True)

    def is_usable(self, case):
        try:
            [(count,)] = self.execute(oracle.size(case.query, MOST_ROWS))
        except (psycopg2.ProgrammingError, psycopg2.DataError, psycopg2.NotSupportedError):
            self.outcomes["rejected"] += 1
            return False
        self.outcomes["large"] += count > MOST_ROWS
        return count <= MOST_ROWS

    def create(self, case):
        self.play(case, f"SELECT pgtrickle.create_stream_table('{case.name}', $${case.query}$$, 'manual', 'AUTO')")
        return self.follow_advice(case)

    def follow_advice(self, case):
        for name, value in self.execute(f"SELECT * FROM pgtrickle.explain_st('{case.name}')"):
            if re.fullmatch(r"stage \d+", name):
                self.rules[value.partition(":")[0]] += 1
            # Ordered probes run only where their index exists.
            elif name == "index advice" and case.takes_advice:
                self.play(case, value.rstrip(";"))
        return True

    def refresh(self, case):
        [(action, reason, wrong)] = self.play(case, oracle.refresh(case.name, {case.name: case.query}))
        self.actions[action] += 1
        if action not in ("DIFFERENTIAL", "NO_DATA"):
            self.reasons[re.sub(r"\d+", "N", f"{action}: {reason}")].append(case.query)
        if reason == "a row to remove was missing":
            wrong = [reason]
        if wrong:
            self.fail(case, f"mismatch after a {action} refresh: {wrong[:5]}")
        return not wrong

    def survives(self, step, case):
        try:
            return step(case)
        except psycopg2.Error as error:
            if self.cursor.connection.closed:
                self.fail(case, f"the connection was lost: {error}")
                sys.exit(self.report())
            # A refresh is right to fail when the query itself does.
            if isinstance(error, oracle.FaultySql) or self.is_usable(case):
                self.fail(case, f"{error.pgcode or 'warning'} in {step.__name__}: {error}")
            return False

    def batch(self, rng, size):
        fill = tables.fill(rng)
        cases = [Case(f"st{i}", queries.compose(rng).sql, fill, rng.random() < 0.7) for i in range(size)]
        transactions = [tables.transaction(rng) for _ in range(TRANSACTIONS)]
        self.execute(fill)
        self.execute(f"ANALYZE {', '.join(tables.COLUMNS)}")
        alive = [case for case in cases if self.is_usable(case) and self.survives(self.create, case)]
        for transaction in transactions:
            self.execute(transaction)
            for case in alive:
                case.script.append(transaction)
            alive = [case for case in alive if self.survives(self.refresh, case)]
        self.outcomes["passed"] += len(alive)
        self.clean_up(cases)

    def clean_up(self, cases):
        self.execute(f"DROP TABLE IF EXISTS {', '.join(case.name for case in cases)}")
        for (index,) in self.execute(r"SELECT indexname FROM pg_indexes WHERE indexname ~ '^t\d_.*idx'"):
            self.execute(f"DROP INDEX {index}")
        # Lets the change buffers empty.
        for table in tables.COLUMNS:
            self.execute(f"SELECT pgtrickle.refresh_stream_table('all_{table}')")

    def summarize(self):
        worked = self.actions.total() - self.actions["NO_DATA"]
        share = self.actions["DIFFERENTIAL"] / max(worked, 1)
        print(f"\n{share:.1%} of {worked} refreshes were DIFFERENTIAL ({self.actions['NO_DATA']} NO_DATA apart)")

    def report(self):
        """Returns the exit status."""
        self.summarize()
        for reason, examples in sorted(self.reasons.items(), key=lambda entry: -len(entry[1])):
            print(f"{len(examples):6} {reason}\n         {min(examples, key=len)}")
        print("stages by rule:", ", ".join(f"{count} {rule}" for rule, count in self.rules.most_common()))
        print(f"skipped: {self.outcomes['large']} too large, {self.outcomes['rejected']} rejected by PostgreSQL")
        print(f"{self.outcomes['passed']} passed, {self.outcomes['failed']} failed")
        return int(self.outcomes["failed"] > 0 or self.outcomes["passed"] == 0)


def main(kind=Run, description=__doc__):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, help="queries to try (default: 300, or no limit with --seconds)")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no query after this long")
    options = parser.parse_args()
    count = options.count or (300 if options.seconds == math.inf else math.inf)

    run, rng, started, tried = kind(), random.Random(options.seed), time.monotonic(), 0
    while tried < count and time.monotonic() - started < options.seconds:
        size = min(BATCH, count - tried)
        run.batch(rng, size)
        tried += size
    print(f"\nseed {options.seed}: {tried} queries, {tried / (time.monotonic() - started):.1f} a second")
    return run.report()


if __name__ == "__main__":
    sys.exit(main())
