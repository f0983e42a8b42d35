// A stream table over protected sources shows other roles nothing until it has a policy.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class ProtectedSources : public DatabaseTest {
 protected:
  static constexpr const char* kTotals = "SELECT tenant, sum(n) FROM t GROUP BY tenant";

  void SetUp() override {
    DatabaseTest::SetUp();
    owner_ = connect_as_new_role("owner_of_" + database());
    reader_ = connect_as_new_role("reader_of_" + database());
    owner().run(R"(ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC;
                   CREATE TABLE t(tenant int, n int); INSERT INTO t VALUES (1, 1), (2, 2))");
    remember("totals", kTotals);
  }

  Session& owner() { return owner_.value(); }
  void protect() { owner().run("ALTER TABLE t ENABLE ROW LEVEL SECURITY"); }
  std::int64_t rows_shown(const std::string& table) {
    return reader_.value().number("SELECT count(*) FROM " + table);
  }
  std::string warnings() {
    return value("SELECT string_agg(detail, ' ') FROM pgtrickle.health_check() WHERE severity <> 'OK'");
  }

 private:
  std::optional<Session> owner_;
  std::optional<Session> reader_;
};

TEST_F(ProtectedSources, OnlyTheOwnerSeesRowsUntilThereIsAPolicy) {
  protect();
  owner().run(create_call("totals", kTotals, "IMMEDIATE"));
  EXPECT_THAT(owner().take_notices(), HasSubstr("until it has a policy"));
  owner().run(create_call("overall", "SELECT sum(sum) FROM totals"));
  remember("overall", "SELECT sum(n)::numeric FROM t");
  refresh("overall");
  run("INSERT INTO t VALUES (3, 3)");
  EXPECT_EQ(rows_shown("totals") + rows_shown("overall"), 0);
  EXPECT_TRUE(equals_query(owner(), "totals", kTotals));
  EXPECT_TRUE(refreshes("overall"));
  EXPECT_THAT(shell(fmt::format("pg_dump --data-only --table=totals '{}'",
                                cluster().conninfo(database(), "owner_of_" + database()))),
              HasSubstr("3\t3"));
  owner().run("CREATE POLICY third ON totals USING (tenant = 3)");
  EXPECT_EQ(rows_shown("totals"), 1);
  EXPECT_THAT(warnings(), Not(HasSubstr("row security")));
}

TEST_F(ProtectedSources, HoweverTheRowsGetThere) {
  owner().run(create_call("older", "TABLE t") + ";" + create_call("requeried", "SELECT 1 AS tenant"));
  protect();
  owner().run(R"(CREATE VIEW plain AS TABLE t;
                 CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT sum(n) FROM t';
                 SELECT pgtrickle.alter_stream_table('requeried', 'SELECT tenant FROM t'))");
  EXPECT_EQ(rows_shown("requeried"), 0);
  for (const char* query : {"TABLE plain", "TABLE older", "SELECT total()"}) {
    owner().run(create_call("st", query));
    EXPECT_EQ(rows_shown("st"), 0) << query;
    owner().run("DROP TABLE st");
  }
}

TEST_F(ProtectedSources, NotThroughANamesakeInAnotherSchema) {
  protect();
  run("CREATE SCHEMA other; CREATE TABLE other.t AS SELECT 1 AS n; GRANT USAGE ON SCHEMA other TO PUBLIC;"
      "GRANT SELECT ON other.t TO PUBLIC");
  owner().run(
      "CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE plpgsql AS "
      "'BEGIN RETURN (SELECT sum(n) FROM other.t); END';" +
      create_call("st", "SELECT total()", "AUTO"));
  EXPECT_EQ(rows_shown("st"), 1);
}

TEST_F(ProtectedSources, ANameWithoutASchemaIsSoughtInTheFunctionsPath) {
  run("CREATE SCHEMA auth; CREATE TABLE auth.t(n int); ALTER TABLE auth.t ENABLE ROW LEVEL SECURITY;"
      "GRANT USAGE ON SCHEMA auth TO PUBLIC; GRANT SELECT ON auth.t TO PUBLIC");
  owner().run(R"(CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE plpgsql AS
                   'BEGIN RETURN (SELECT sum(n) FROM t); END';
                 CREATE FUNCTION outer_one() RETURNS bigint STABLE LANGUAGE plpgsql SET search_path = auth, public AS
                   'BEGIN IF false THEN RETURN total(); END IF; RETURN 0; END';)" +
              create_call("open", "SELECT total()", "AUTO") + ";" +
              create_call("shut", "SELECT outer_one()", "AUTO"));
  EXPECT_EQ(rows_shown("open"), 1);
  EXPECT_EQ(rows_shown("shut"), 0);
}

TEST_F(ProtectedSources, ThroughANameThatAFunctionBuilds) {
  protect();
  owner().run(R"(CREATE TABLE names(name text);
      CREATE FUNCTION total(name text) RETURNS bigint STABLE LANGUAGE plpgsql AS $$DECLARE r bigint; BEGIN
        EXECUTE format('SELECT sum(n) FROM %I', name) INTO r; RETURN r; END$$;)" +
              create_call("at_once", "SELECT total('t')", "AUTO") + ";" +
              create_call("later", "SELECT total(name) FROM names", "AUTO") +
              "; INSERT INTO names VALUES ('t')");
  EXPECT_EQ(rows_shown("at_once"), 0);
  EXPECT_TRUE(fails(owner(), refresh_call("later"), "42501", "ENABLE ROW LEVEL SECURITY"));
  owner().run("SELECT pgtrickle.repair_stream_table('later');" + refresh_call("later"));
  EXPECT_EQ(rows_shown("later"), 1);
  EXPECT_THAT(warnings(), HasSubstr("from public.t"));
}

TEST_F(ProtectedSources, ThroughMaterializedViewsAndOpaqueFunctions) {
  protect();
  owner().run(R"sql(
    CREATE MATERIALIZED VIEW m AS TABLE t; CREATE VIEW over_m AS TABLE m; CREATE TABLE open AS SELECT 1 AS one;
    CREATE FUNCTION pinned() RETURNS bigint STABLE LANGUAGE sql SET search_path = public AS 'SELECT sum(n) FROM t';
    CREATE FUNCTION deep() RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN public.pinned(); END';
    CREATE FUNCTION listed() RETURNS bigint STABLE LANGUAGE plpgsql AS $$BEGIN
      RETURN (SELECT sum(n) FROM open, -- it's the view
              public."over_m"); END$$;
    CREATE FUNCTION dynamic() RETURNS bigint STABLE LANGUAGE plpgsql AS $$DECLARE r bigint; BEGIN
      EXECUTE 'SELECT sum(n) ' || 'FROM T' INTO r; RETURN r; END$$;
    CREATE MATERIALIZED VIEW called AS SELECT deep();
    CREATE FUNCTION unrelated(t date) RETURNS int STABLE LANGUAGE plpgsql AS $$BEGIN /* not from t */
      RETURN (SELECT extract(day FROM t) FROM open ORDER BY one, t); END$$)sql");
  for (const char* query : {"TABLE m", "TABLE over_m", "SELECT pinned()", "SELECT deep()", "SELECT listed()",
                            "SELECT dynamic()", "TABLE called"}) {
    owner().run(create_call("st", query, "AUTO"));
    EXPECT_EQ(rows_shown("st"), 0) << query;
    owner().run("ALTER TABLE st DISABLE ROW LEVEL SECURITY");
    EXPECT_THAT(warnings(), HasSubstr("from public.t")) << query;
    owner().run("DROP TABLE st");
  }
  owner().run(create_call("st", "SELECT unrelated('2026-01-01')", "AUTO"));
  EXPECT_EQ(rows_shown("st"), 1);
}

TEST_F(ProtectedSources, OlderAndConvertedTablesAreNamed) {
  owner().run(create_call("totals", kTotals));
  protect();
  owner().run(
      "CREATE MATERIALIZED VIEW m AS TABLE t; SELECT pgtrickle.convert_materialized_view('m', 'manual')");
  EXPECT_EQ(rows_shown("m"), 2);
  EXPECT_THAT(warnings(),
              testing::AllOf(HasSubstr("row security"), HasSubstr("public.totals"), HasSubstr("public.m")));
  owner().run("ALTER TABLE totals ENABLE ROW LEVEL SECURITY");
  EXPECT_THAT(warnings(), Not(HasSubstr("public.totals")));
}

}  // namespace
}  // namespace pg_trickle::test
