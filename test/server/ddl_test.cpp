// DDL on sources and stream tables either works or is refused with an error that names the stream table.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Ddl : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    objects_at_start_ = value(kObjects);
    run("CREATE TABLE t(unused int, id int PRIMARY KEY, n int); INSERT INTO t VALUES (0, 1, 10), (0, 2, 20)");
    create("report", "SELECT id % 2 AS parity, sum(n) FROM t GROUP BY 1");
  }

  // Surrounds `ddl` with writes, so that changes are pending across it.
  void expect_survival(const std::string& ddl, const std::string& action = "") {
    run("UPDATE t SET n = n + 1");
    run(ddl);
    run("UPDATE t SET n = n + 1");
    EXPECT_TRUE(refreshes("report", action)) << "after " << ddl;
    EXPECT_TRUE(eventually([&] {
      run("UPDATE t SET n = n + 1");
      return refreshes("report");
    })) << "after "
        << ddl;
  }

  void replace_report(const std::string& query) {
    run("DROP TABLE report");
    create("report", query);
  }

  void expect_nothing_left() {
    EXPECT_EQ(number("SELECT count(*) FROM pgtrickle.pgt_status()"), 0);
    EXPECT_TRUE(eventually([&] {
      const std::string objects = value(kObjects);
      return AssertionResult(objects == objects_at_start_) << objects << " instead of " << objects_at_start_;
    }));
  }

 private:
  static constexpr const char* kObjects =
      "SELECT (SELECT count(*) FROM pg_class), (SELECT count(*) FROM pg_trigger), (SELECT count(*) FROM "
      "pg_proc)";
  std::string objects_at_start_;
};

TEST_F(Ddl, UnrelatedChangesCostNoRebuild) {
  for (const char* ddl :
       {"ALTER TABLE t DROP unused", "ALTER TABLE t ADD note text DEFAULT 'x'", "CREATE INDEX ON t (n)",
        "COMMENT ON TABLE t IS 'x'", "VACUUM ANALYZE", "CREATE INDEX CONCURRENTLY ON report (sum)"}) {
    expect_survival(ddl, "DIFFERENTIAL");
  }
}

TEST_F(Ddl, AColumnIsRenamedAndItsNameReused) {
  run("UPDATE t SET n = 11 WHERE id = 1");
  run("ALTER TABLE t DROP unused; ALTER TABLE t RENAME n TO amount; ALTER TABLE t ADD n text DEFAULT "
      "'decoy'");
  run("INSERT INTO t VALUES (3, 30)");
  remember("report", "SELECT id % 2, sum(amount) FROM t GROUP BY 1");
  EXPECT_TRUE(refreshes("report", ""));
  EXPECT_THAT(value("SELECT pgtrickle.get_stream_table_def('report')"), HasSubstr("amount"));
}

TEST_F(Ddl, ASourceIsRenamedMovedAndShadowed) {
  run("CREATE SCHEMA attic; ALTER TABLE t RENAME TO old; ALTER TABLE old SET SCHEMA attic; CREATE TABLE t(id "
      "int, n int)");
  run("INSERT INTO t VALUES (5, 5); INSERT INTO attic.old VALUES (0, 3, 30)");
  remember("report", "SELECT id % 2, sum(n) FROM attic.old GROUP BY 1");
  EXPECT_TRUE(refreshes("report", ""));
}

TEST_F(Ddl, AStreamTableIsRenamedAndMoved) {
  run("CREATE SCHEMA attic; ALTER TABLE report RENAME TO old; ALTER TABLE old SET SCHEMA attic");
  create("report", "SELECT n FROM t");
  remember("attic.old", "SELECT id % 2, sum(n) FROM t GROUP BY 1");
  run("UPDATE t SET n = 0");
  EXPECT_TRUE(refreshes("attic.old", ""));
  EXPECT_TRUE(refreshes("report"));
  EXPECT_EQ(run("SELECT name FROM pgtrickle.pgt_status() ORDER BY 1"), (Rows{"attic.old", "public.report"}));
}

TEST_F(Ddl, Rewrites) {
  for (const char* ddl : {"VACUUM FULL t", "CLUSTER t USING t_pkey", "ALTER TABLE t ALTER unused TYPE bigint",
                          "ALTER TABLE t SET UNLOGGED", "ALTER TABLE t SET LOGGED", "VACUUM FULL report",
                          "REINDEX TABLE report", "VACUUM FULL"}) {
    expect_survival(ddl);
  }
}

TEST_F(Ddl, WritesWhileTriggersAreDisabled) {
  expect_survival(
      "ALTER TABLE t DISABLE TRIGGER ALL; INSERT INTO t VALUES (0, 3, 30); ALTER TABLE t ENABLE TRIGGER ALL");
  // ENABLE TRIGGER ALL makes the replica's trigger fire on the origin too, which would count changes twice.
  expect_survival("ALTER TABLE t ENABLE TRIGGER ALL");
  run("ALTER TABLE t DISABLE TRIGGER ALL");
  for (int round = 0; round < 2; ++round) {
    run("UPDATE t SET n = n + 1");
    EXPECT_TRUE(refreshes("report", ""));
  }
}

TEST_F(Ddl, AKeyThatADeltaReliedOnIsDropped) {
  replace_report("SELECT id, n FROM t");
  expect_survival(
      "ALTER TABLE t DROP CONSTRAINT t_pkey; ALTER TABLE t ALTER id DROP NOT NULL; INSERT INTO t VALUES (0, "
      "1, 5), (0, NULL, 6)");
}

TEST_F(Ddl, AFunctionIsReplaced) {
  run("CREATE FUNCTION taxed(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 + 1'");
  replace_report("SELECT sum(taxed(n)) FROM t");
  expect_survival(
      "CREATE OR REPLACE FUNCTION taxed(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 * 5'");
  run("CREATE OR REPLACE FUNCTION taxed(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 0'");
  EXPECT_TRUE(refreshes("report", "REINITIALIZE"));
}

TEST_F(Ddl, AFunctionWithAnOddNameIsReplacedUnderAnother) {
  for (const char* name : {"step$1", "\"one step\""}) {
    const auto define = [&](const char* result) {
      return fmt::format(
          "CREATE OR REPLACE FUNCTION {}(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT {}'", name,
          result);
    };
    run(define("$1"));
    run(fmt::format(
        "CREATE OR REPLACE FUNCTION wrap(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT {}($1)'", name));
    replace_report("SELECT sum(wrap(n)) FROM t");
    run(define("-$1"));
    EXPECT_TRUE(refreshes("report", "REINITIALIZE")) << name;
  }
}

TEST_F(Ddl, TextSearchIsReconfigured) {
  run("CREATE TEXT SEARCH DICTIONARY stems (TEMPLATE = snowball, language = english, stopwords = english);"
      "CREATE TEXT SEARCH CONFIGURATION ours (COPY = simple); SET default_text_search_config = ours");
  replace_report("SELECT id, to_tsvector('The cats') FROM t");
  for (const char* ddl : {"ALTER TEXT SEARCH CONFIGURATION ours ALTER MAPPING FOR asciiword WITH stems",
                          "ALTER TEXT SEARCH DICTIONARY stems (stopwords)"}) {
    run(ddl);
    EXPECT_TRUE(refreshes("report", "REINITIALIZE")) << ddl;
  }
}

TEST_F(Ddl, ACompositeKeyGainsAndLosesAField) {
  run("CREATE TYPE address AS (city text); ALTER TABLE t ADD home address; UPDATE t SET home = ROW('Oslo')");
  replace_report("SELECT home, sum(n) FROM t GROUP BY home");
  create("ranked", "SELECT home, rank() OVER (PARTITION BY home ORDER BY id) FROM t");
  for (const char* ddl :
       {"ALTER TYPE address ADD ATTRIBUTE zip text", "ALTER TYPE address DROP ATTRIBUTE city"}) {
    expect_survival(ddl);
    EXPECT_TRUE(refreshes("ranked", ""));
    run("UPDATE t SET id = -id");
    EXPECT_TRUE(refreshes("ranked")) << "after " << ddl;
  }
}

TEST_F(Ddl, ASourceWhoseRowsAreUsedWholeGainsAColumn) {
  run("CREATE TABLE u AS VALUES (1), (3)");
  replace_report("SELECT column1, jsonb_agg(t), count(t) FROM u LEFT JOIN t ON id = column1 GROUP BY 1");
  create("grouped", "SELECT to_jsonb(t), count(*) FROM t GROUP BY id");
  create("recomputed", "SELECT count(*) FROM t GROUP BY t", "AUTO");
  expect_survival("ALTER TABLE t ADD note text DEFAULT 'x', DROP unused");
  EXPECT_TRUE(refreshes("grouped", ""));
  EXPECT_TRUE(refreshes("recomputed", ""));
}

TEST_F(Ddl, AViewIsReplacedByOneWithAnotherSource) {
  run("CREATE VIEW v AS SELECT n FROM t WHERE id = 1; CREATE TABLE u AS SELECT 7 AS n");
  replace_report("SELECT sum(n) FROM v");
  expect_survival("CREATE OR REPLACE VIEW v AS SELECT n FROM t UNION ALL TABLE u");
  run("INSERT INTO u VALUES (8)");
  EXPECT_TRUE(refreshes("report"));
}

TEST_F(Ddl, AnEnumLabelIsRenamed) {
  run("CREATE TYPE mood AS ENUM ('fine'); ALTER TABLE t ADD mood mood DEFAULT 'fine'");
  replace_report("SELECT n, mood::text FROM t");
  run("ALTER TYPE mood RENAME VALUE 'fine' TO 'good'");
  EXPECT_TRUE(refreshes("report", ""));
}

TEST_F(Ddl, AGeneratedColumnGetsANewExpression) {
  if (number("SHOW server_version_num") < 170000) GTEST_SKIP() << "SET EXPRESSION came with PostgreSQL 17";
  run("ALTER TABLE t ADD twice int GENERATED ALWAYS AS (n * 2) STORED");
  replace_report("SELECT sum(twice) FROM t");
  expect_survival("ALTER TABLE t ALTER twice SET EXPRESSION AS (n * 3)");
}

TEST_F(Ddl, AVirtualColumnOfAWholeRowGetsANewExpression) {
  if (number("SHOW server_version_num") < 180000) GTEST_SKIP() << "virtual columns came with PostgreSQL 18";
  run("ALTER TABLE t ADD twice int GENERATED ALWAYS AS (n * 2) VIRTUAL");
  replace_report("SELECT to_jsonb(t) FROM t");
  run("ALTER TABLE t ALTER twice SET EXPRESSION AS (n * 3)");
  EXPECT_TRUE(refreshes("report", "REINITIALIZE"));
}

TEST_F(Ddl, WhatAQueryNeedsIsProtected) {
  for (const char* ddl : {"DROP TABLE t", "ALTER TABLE t DROP n", "ALTER TABLE t ALTER n TYPE text"}) {
    EXPECT_TRUE(fails(db(), ddl, "", "report")) << ddl;
  }
  expect_survival("SELECT", "DIFFERENTIAL");
}

TEST_F(Ddl, AStreamTablesColumnsBelongToItsQuery) {
  for (const char* change : {"DROP sum", "ADD extra int", "ALTER sum TYPE text"}) {
    EXPECT_TRUE(fails(db(), fmt::format("ALTER TABLE report {}", change), "", "report")) << change;
  }
  expect_survival("SELECT", "DIFFERENTIAL");
}

TEST_F(Ddl, AForeignKeyMayNotChangeRows) {
  run("CREATE UNIQUE INDEX ON report (parity); CREATE TABLE parities AS VALUES (0), (1);"
      "ALTER TABLE parities ADD PRIMARY KEY (column1)");
  for (const char* ddl :
       {"CREATE TABLE note(p int REFERENCES report (parity) ON DELETE CASCADE)",
        "ALTER TABLE parities ADD FOREIGN KEY (column1) REFERENCES report (parity) ON DELETE SET NULL",
        "ALTER TABLE report ADD FOREIGN KEY (parity) REFERENCES parities ON UPDATE CASCADE"}) {
    EXPECT_TRUE(fails(db(), ddl, "42830", "report")) << ddl;
  }
  run("ALTER TABLE report ADD FOREIGN KEY (parity) REFERENCES parities");
  expect_survival("SELECT", "DIFFERENTIAL");
}

TEST_F(Ddl, ATriggerMayWatchARefreshButNotChangeItsRows) {
  create("keyed", "SELECT id, n AS sum FROM t");
  create("keyless", "SELECT n AS sum FROM t");
  run("CREATE FUNCTION cap() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.sum = least(NEW.sum, 100); "
      "RETURN NEW; END $$");
  for (const char* table : {"report", "keyed", "keyless"}) {
    run(fmt::format("CREATE TRIGGER cap BEFORE INSERT OR UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION cap()",
                    table));
    run("UPDATE t SET n = 500");
    EXPECT_TRUE(fails(db(), refresh_call(table), "27000", "altered")) << table;
    run("UPDATE t SET n = id");
    EXPECT_TRUE(refreshes(table));
  }
}

TEST_F(Ddl, DroppingTheLastReaderLeavesTheSourcesReadersAlone) {
  Session reader = connect();
  reader.run("BEGIN; TABLE t");
  run("DROP TABLE report");
  wait_until(db(), "SELECT count(*) = 0 FROM pg_trigger WHERE tgrelid = 't'::regclass");
  reader.run("UPDATE t SET n = 0; COMMIT");
}

TEST_F(Ddl, TheInstallerNeedNotStayASuperuser) {
  Session installer = connect_as_new_role("installer");
  run("DROP TABLE report; DROP EXTENSION pg_trickle CASCADE; ALTER ROLE installer SUPERUSER");
  installer.run("CREATE EXTENSION pg_trickle");
  run("ALTER ROLE installer NOSUPERUSER");
  create("report", "SELECT sum(n) FROM t");
  expect_survival("SELECT", "DIFFERENTIAL");
  run("DROP TABLE t CASCADE");
  EXPECT_EQ(value("SELECT to_regclass('report')"), "");
}

TEST_F(Ddl, AWriteToAStageMeansARebuild) {
  const std::string stage =
      value("SELECT value FROM pgtrickle.explain_st('report') WHERE property = 'stage 1 table'");
  for (const char* write : {"DELETE FROM {}", "INSERT INTO {0} TABLE {0}", "TRUNCATE {}",
                            "ALTER TABLE {0} DISABLE TRIGGER USER; DELETE FROM {0}"}) {
    expect_survival(fmt::format(fmt::runtime(write), stage), "REINITIALIZE");
  }
}

TEST_F(Ddl, UsersEventTriggersSeeOnlyWhatTheyAskedFor) {
  run("CREATE TABLE audit(object text); CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql AS $$ "
      "BEGIN "
      "INSERT INTO audit SELECT object_identity FROM pg_event_trigger_ddl_commands(); END $$;"
      "CREATE EVENT TRIGGER audit ON ddl_command_end EXECUTE FUNCTION audit()");
  replace_report("SELECT max(n) FROM t GROUP BY id % 2");
  run("SELECT pgtrickle.alter_stream_table('report', 'SELECT sum(n) FROM t GROUP BY id % 2')");
  run("INSERT INTO t SELECT 0, i, i FROM generate_series(3, 50000) i");
  refresh("report");
  wait_until(db(), "SELECT buffer_bytes <= 8192 FROM pgtrickle.change_buffer_sizes()");
  EXPECT_EQ(run("SELECT DISTINCT object FROM audit"), Rows{"public.report"});
  run("DROP TABLE t CASCADE");
  EXPECT_EQ(value("SELECT to_regclass('report')"), "");
}

TEST_F(Ddl, DroppingASourceWithCascadeLeavesNothing) {
  create("downstream", "SELECT max(sum) FROM report");
  // As a session's first DDL, and from inside another statement.
  connect().run("DO $$ BEGIN DROP TABLE t CASCADE; END $$");
  expect_nothing_left();
}

TEST_F(Ddl, DroppingAColumnWithCascadeDropsTheStreamTable) {
  run("ALTER TABLE t DROP n CASCADE");
  run("INSERT INTO t VALUES (0, 3)");
  EXPECT_EQ(value("SELECT to_regclass('report')"), "");
  run("DROP TABLE t");
  expect_nothing_left();
}

TEST_F(Ddl, DroppingASchemaLeavesNothing) {
  run("DROP SCHEMA public CASCADE");
  expect_nothing_left();
}

TEST_F(Ddl, DroppingTheExtensionLeavesPlainTables) {
  run("DROP EXTENSION pg_trickle CASCADE");
  EXPECT_TRUE(is_right("report"));
  EXPECT_EQ(number("SELECT count(*) FROM pg_trigger"), 0);
  EXPECT_EQ(number("SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'pgtrickle%'"), 0);
  run("DELETE FROM report; UPDATE t SET n = 0; ALTER TABLE t ALTER n TYPE bigint");
  run("CREATE EXTENSION pg_trickle");
  replace_report("SELECT sum(n) FROM t");
  expect_survival("SELECT", "DIFFERENTIAL");
}

}  // namespace
}  // namespace pg_trickle::test
