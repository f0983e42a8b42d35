"""A project as an analyst has it: a table that dbt swaps, a staging view, stream tables, and a view above them."""

import shutil
import subprocess

import pytest
from dbt.tests.util import read_file, run_dbt, run_dbt_and_capture, write_file

DAILY = "select day, customer, sum(cents) as cents from {{ ref('staged') }} group by 1, 2"
MODELS = {
    "orders.sql": "{{ config(materialized='table') }} select * from {{ ref('raw_orders') }}",
    "staged.sql": "select * from {{ ref('orders') }} where customer <> 'it''s 100%'",
    "daily.sql": "{{ config(materialized='stream_table', schedule='manual', frozen_where=\"day < '2020-01-01'\") }}"
    + DAILY,
    "totals.sql": """{{ config(materialized='stream_table', refresh_mode='immediate', rewrite=true,
                               pre_hook='create table if not exists {{ this.schema }}.hooks (n int)',
                               post_hook='insert into {{ this.schema }}.hooks select count(*) from {{ this }}') }}
                     select customer, sum(cents) as cents, count(*) as n from {{ ref('orders') }} group by 1 -- the end""",
    "report.sql": "select * from {{ ref('totals') }}",
    "schema.yml": """
models:
  - name: daily
    data_tests: [{pg_trickle.freshness: {arguments: {max_staleness: 1 hour}}}]
  - name: totals
    config: {contract: {enforced: true}}
    columns:
      - {name: customer, data_type: text, constraints: [{type: primary_key, warn_unsupported: false}]}
      - {name: cents, data_type: bigint, constraints: [{type: not_null}, {type: check, expression: cents >= 0}]}
      - {name: n, data_type: bigint}
""",
}
SEED = "day,customer,cents\n2019-06-01,ada,1\n2999-06-01,ada,20\n2999-06-01,bob,300\n"


class Analyst:
    def __init__(self, project):
        self.project = project

    def run(self, statement):
        self.project.run_sql(f"SET LOCAL search_path = {self.project.test_schema}; {statement}")

    def rows(self, query):
        return sorted(self.project.run_sql(f"SET LOCAL search_path = {self.project.test_schema}; {query}", fetch="all"))

    def edit(self, name, old, new):
        text = read_file(self.project.project_root, "models", name)
        assert old in text
        write_file(text.replace(old, new), self.project.project_root, "models", name)

    def identities(self):
        return self.rows("SELECT pgt_name, pgt_relid FROM pgtrickle.pgt_stream_tables WHERE pgt_schema = current_schema")

    def expect_following(self):
        self.run("SELECT pgtrickle.refresh_stream_table('daily')")
        self.run("INSERT INTO orders VALUES ('2999-06-02', 'cy', 4000)")
        assert self.rows("SELECT customer, cents FROM report") == self.rows(
            "SELECT customer, sum(cents) FROM orders GROUP BY 1"
        )
        self.run("SELECT pgtrickle.refresh_stream_table('daily')")
        assert self.rows("SELECT action FROM pgtrickle.get_refresh_history('daily', 1)") == [("DIFFERENTIAL",)]
        assert self.rows("SELECT day, customer, cents FROM daily WHERE day >= '2020-01-01'") == self.rows(
            "SELECT day, customer, sum(cents) FROM orders WHERE day >= '2020-01-01' GROUP BY 1, 2"
        )
        assert self.rows("SELECT cents FROM daily WHERE day < '2020-01-01'") == [(1,)]


class Project:
    @pytest.fixture(scope="class")
    def models(self):
        return MODELS

    @pytest.fixture(scope="class")
    def seeds(self):
        return {"raw_orders.csv": SEED}

    @pytest.fixture
    def analyst(self, project):
        run_dbt(["build"])
        analyst = Analyst(project)
        # From here on only the frozen row remembers 2019.
        analyst.run("DELETE FROM raw_orders WHERE day < '2020-01-01'")
        write_file(SEED.replace("2019-06-01,ada,1\n", ""), project.project_root, "seeds", "raw_orders.csv")
        return analyst


class TestSwaps(Project):
    @pytest.fixture(scope="class")
    def packages(self, package_directory, tmp_path_factory):
        repository = tmp_path_factory.mktemp("repository")
        shutil.copytree(package_directory, repository / "dbt")
        commit = "git -c user.name=test -c user.email=test@example.invalid commit -qm package"
        subprocess.run(f"git init -qb main && git add . && {commit}", shell=True, check=True, cwd=repository)
        return {"packages": [{"git": repository.as_uri(), "subdirectory": "dbt", "revision": "main"}]}

    def test_tables_and_their_dependants_stay(self, analyst):
        analyst.run("CREATE VIEW outside_dbt AS SELECT * FROM daily")
        identities = analyst.identities()
        for command in ("run --select orders", "run --select staged", "run", "build --full-refresh"):
            run_dbt(command.split())
            assert analyst.identities() == identities, command
            analyst.expect_following()
        assert analyst.rows("SELECT count(*) FROM outside_dbt") == analyst.rows("SELECT count(*) FROM daily")
        assert analyst.rows("SELECT n FROM hooks") == [(2,)] * 3

        # Neither query suits these columns, so the cascade takes both definitions, and the models bring them back.
        analyst.edit("orders.sql", "select *", "select day, customer as buyer, cents")
        analyst.edit("staged.sql", "* from {{ ref('orders') }} where customer", "* from {{ ref('orders') }} where buyer")
        analyst.edit("daily.sql", "customer", "buyer as customer")
        analyst.edit("totals.sql", "select customer", "select buyer as customer")
        run_dbt(["run"])
        assert analyst.rows("SELECT customer, cents FROM daily") == [("ada", 1), ("ada", 20), ("bob", 300)]
        assert analyst.rows("SELECT customer, cents FROM report") == [("ada", 20), ("bob", 300)]
        assert len(analyst.identities()) == 2


class TestChanges(Project):
    def test_a_changed_model_changes_the_table_in_place(self, analyst):
        identities = analyst.identities()
        constraints = """SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'totals'::regclass
                         AND contype <> 'n' UNION ALL
                         SELECT attname FROM pg_attribute WHERE attrelid = 'totals'::regclass AND attnotnull AND attnum > 0"""
        checks = [("CHECK ((cents >= 0))",), ("CHECK ((num_nulls(cents) = 0))",)]
        assert analyst.rows(constraints) == [*checks, ("PRIMARY KEY (customer)",), ("cents",), ("customer",)]

        analyst.edit("daily.sql", "as cents", "as cents, count(*) as n")
        analyst.edit("totals.sql", ", count(*) as n", "")
        _, log = run_dbt_and_capture(["run", "--select", "totals"], expect_pass=False)
        assert "enforced contract" in log

        # The view above reads the column that goes.
        analyst.edit("schema.yml", "      - {name: n, data_type: bigint}\n", "")
        analyst.edit("schema.yml", "{type: not_null}, {type: check, expression: cents >= 0}", "")
        run_dbt(["run", "--select", "daily+", "totals+"])
        assert analyst.identities() == identities
        assert analyst.rows(constraints) == [("PRIMARY KEY (customer)",), ("customer",)]
        assert analyst.rows("SELECT n FROM daily WHERE customer = 'bob'") == [(1,)]
        # No refresh follows the new query while the table is locked.
        assert analyst.rows("SELECT refresh_reason FROM pgtrickle.get_refresh_history('daily', 1)") == [("the query was replaced",)]
        analyst.expect_following()

        analyst.edit("schema.yml", "enforced: true", "enforced: false")
        run_dbt(["run", "--select", "totals"])
        assert analyst.rows(constraints) == []

        run_dbt(["test"])
        analyst.run("DELETE FROM orders")
        analyst.edit("schema.yml", "1 hour", "1 ms")
        run_dbt(["test"], expect_pass=False)


def stream_table(query, settings=""):
    return f"{{{{ config(materialized='stream_table', schedule='manual', {settings}) }}}} {query}"


class TestCascades:
    @pytest.fixture(scope="class")
    def models(self):
        return {
            "base.sql": "{{ config(materialized='table') }} select 1 as id, 2 as n",
            "ratios.sql": stream_table("select id, 6 / n as ratio from {{ ref('base') }}"),
            "highest.sql": stream_table("select max(ratio) from {{ ref('ratios') }}"),
            "ids.sql": stream_table("select id from {{ ref('ratios') }} group by 1", "frozen_where='id = 1'"),
            "names.sql": "{{ config(materialized='incremental') }} select 'ada'::varchar(5) as name",
            "stored.sql": "{{ config(materialized='materialized_view') }} select 1 as id",
            "pairs.sql": stream_table("select * from {{ ref('names') }}, {{ ref('stored') }}"),
            "report.sql": "select * from {{ ref('pairs') }}",
        }

    @pytest.fixture
    def analyst(self, project):
        run_dbt(["run"])
        return Analyst(project)

    def test_a_column_is_renamed_along_a_chain(self, analyst):
        before = analyst.identities()
        analyst.edit("ratios.sql", "as ratio", "as share")
        analyst.edit("highest.sql", "(ratio)", "(share)")
        run_dbt(["run", "--select", "ratios+"])
        assert analyst.rows("TABLE highest") == [(3,)]
        assert [name for name, _ in set(analyst.identities()) - set(before)] == ["highest"]

        # This would take frozen rows.
        before = analyst.identities()
        analyst.edit("ratios.sql", "select id,", "select")
        _, log = run_dbt_and_capture(["run", "--select", "ratios"], expect_pass=False)
        assert "cannot remove column id" in log
        assert analyst.identities() == before
        analyst.edit("ratios.sql", "select", "select id,")

    def test_rows_that_fail_a_query_do_not_keep_their_model_from_being_mended(self, analyst):
        analyst.edit("base.sql", "2 as n", "0 as n")
        _, log = run_dbt_and_capture(["run", "--select", "base+"], expect_pass=False)
        assert '"ratios" is no stream table until its model runs again' in log
        assert "division by zero" in log
        analyst.edit("base.sql", "0 as n", "2 as n")
        run_dbt(["run", "--select", "base+"])
        assert analyst.rows("TABLE highest") == [(3,)]

    def test_a_run_makes_again_what_its_own_cascades_took(self, analyst):
        analyst.edit("names.sql", "varchar(5)", "varchar(9)")
        for command in ("run --select names+", "run --full-refresh --select stored+"):
            run_dbt(command.split())
            assert analyst.rows("TABLE report") == analyst.rows("SELECT * FROM names, stored")
