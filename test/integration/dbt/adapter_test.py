"""dbt's own tests for adapters. Each project passes dbt's materializations on to ours, so the tests run as they are."""

import pytest
from dbt.tests.adapter.grants.test_invalid_grants import BaseInvalidGrants
from dbt.tests.adapter.grants.test_model_grants import BaseModelGrants
from dbt.tests.adapter.materialized_view import changes
from dbt.tests.adapter.materialized_view.basic import MaterializedViewBasic
from dbt.tests.adapter.persist_docs import test_persist_docs as docs
from dbt.tests.util import get_model_file, set_model_file


def as_stream_tables(*materializations):
    template = """{%% materialization %s, adapter='postgres' %%}
                  {{ return(pg_trickle.materialization_stream_table_postgres()) }}
                  {%% endmaterialization %%}"""
    return {f"{name}.sql": template % name for name in materializations}


def edit(project, model, old, new):
    text = get_model_file(project, model)
    assert old in text
    set_model_file(project, model, text.replace(old, new))


class AsMaterializedView:
    @pytest.fixture(scope="class")
    def macros(self):
        return as_stream_tables("materialized_view")

    @staticmethod
    def query_relation_type(project, relation):
        return project.run_sql(
            f"""SELECT CASE WHEN pgt_relid IS NOT NULL THEN 'materialized_view'
                            WHEN relkind = 'r' THEN 'table' WHEN relkind = 'v' THEN 'view' END
                FROM pg_class LEFT JOIN pgtrickle.pgt_stream_tables ON pgt_relid = oid
                WHERE oid = '{relation}'::regclass""",
            fetch="one",
        )[0]


class TestBasics(AsMaterializedView, MaterializedViewBasic):
    @pytest.fixture(scope="class")
    def project_config_update(self):
        # One of the tests asks for stale rows.
        return {"models": {"+schedule": "manual"}}

    @staticmethod
    def insert_record(project, table, record):
        project.run_sql(f"INSERT INTO {table} VALUES {record}")

    @staticmethod
    def refresh_materialized_view(project, materialized_view):
        project.run_sql(f"REFRESH MATERIALIZED VIEW {materialized_view}")

    @staticmethod
    def query_row_count(project, relation):
        return project.run_sql(f"SELECT count(*) FROM {relation}", fetch="one")[0]


class Changes(AsMaterializedView, changes.MaterializedViewChanges):
    @pytest.fixture(scope="class", autouse=True)
    def models(self):
        return {
            "my_materialized_view.sql": """
                {{ config(materialized='materialized_view', schedule='5s', indexes=[{'columns': ['id']}]) }}
                select * from {{ ref('my_seed') }}"""
        }

    @staticmethod
    def state(project, relation):
        return project.run_sql(
            f"""SELECT schedule, (SELECT string_agg(substring(pg_get_indexdef(indexrelid) FROM 'USING (.*)'), ', ')
                                  FROM pg_index WHERE indrelid = pgt_relid AND indexrelid::regclass::text !~ 'pgtrickle_')
                FROM pgtrickle.pgt_stream_tables WHERE pgt_relid = '{relation}'::regclass""",
            fetch="one",
        )

    def check_start_state(self, project, materialized_view):
        assert self.state(project, materialized_view) == ("5s", "btree (id)")
        assert project.run_sql(f"SELECT count(*) FROM {materialized_view}", fetch="one") == (3,)

    def change_config_via_alter(self, project, materialized_view):
        edit(project, materialized_view, "'5s', indexes=[{'columns': ['id']}]", "'1m', indexes=[{'columns': ['value']}]")

    def check_state_alter_change_is_applied(self, project, materialized_view):
        assert self.state(project, materialized_view) == ("1m", "btree (value)")

    def change_config_via_replace(self, project, materialized_view):
        edit(project, materialized_view, "ref('my_seed') }}", "ref('my_seed') }} where id > 1")

    def check_state_replace_change_is_applied(self, project, materialized_view):
        assert project.run_sql(f"SELECT count(*) FROM {materialized_view}", fetch="one") == (2,)


class TestChangesApplied(Changes, changes.MaterializedViewChangesApplyMixin):
    pass


class TestChangesPassedOver(Changes, changes.MaterializedViewChangesContinueMixin):
    pass


class TestChangesRefused(Changes, changes.MaterializedViewChangesFailMixin):
    pass


class AsTableAndView:
    @pytest.fixture(scope="class")
    def macros(self):
        return as_stream_tables("table", "view")

    @pytest.fixture(autouse=True)
    def makes_stream_tables(self, project):
        yield
        listed = f"SELECT count(*) FROM pgtrickle.pgt_stream_tables WHERE pgt_schema = '{project.test_schema}'"
        assert project.run_sql(listed, fetch="one")[0] > 0


class TestGrants(AsTableAndView, BaseModelGrants):
    pass


class TestInvalidGrants(BaseInvalidGrants):
    @pytest.fixture(scope="class")
    def macros(self):
        return as_stream_tables("table", "view")

    def grantee_does_not_exist_error(self):
        return "does not exist"

    def privilege_does_not_exist_error(self):
        return "unrecognized privilege"


class TestDocs(AsTableAndView, docs.BasePersistDocs):
    pass


class TestDocsOfMissingColumn(AsTableAndView, docs.BasePersistDocsColumnMissing):
    pass


class TestDocsOfQuotedColumn(AsTableAndView, docs.BasePersistDocsCommentOnQuotedColumn):
    pass
