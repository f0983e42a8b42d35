// What migration tools do, and moving from materialized views.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Migration : public DatabaseTest {
 protected:
  static constexpr const char* kTotals = "SELECT g, sum(n) FROM t GROUP BY g";

  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(g int, n int); INSERT INTO t VALUES (1, 1), (2, 2)");
    remember("totals", kTotals);
  }

  void deploy() {
    run(fmt::format(
        "SELECT pgtrickle.create_or_replace_stream_table('totals', '{}', 'manual', 'DIFFERENTIAL')",
        kTotals));
  }
  void expect_to_follow(const std::string& name) {
    EXPECT_TRUE(refreshes(name, ""));
    run("INSERT INTO t VALUES (1, 5)");
    EXPECT_TRUE(refreshes(name));
  }
};

TEST_F(Migration, EverythingInOneTransaction) {
  run("DROP EXTENSION pg_trickle; DROP TABLE t");
  run("BEGIN; CREATE EXTENSION pg_trickle; CREATE TABLE t(g int, n int); INSERT INTO t VALUES (1, 1)");
  deploy();
  deploy();
  create("largest", "SELECT max(sum) FROM totals");
  run("CREATE INDEX ON totals (sum); INSERT INTO t VALUES (2, 2)");
  EXPECT_TRUE(refreshes("largest", ""));
  create("discarded", "TABLE t");
  run("DROP TABLE discarded; INSERT INTO t VALUES (3, 3); COMMIT");
  expect_to_follow("largest");
  EXPECT_TRUE(is_right("totals"));
}

TEST_F(Migration, ASourceRebuiltByRenameSwapAndDrop) {
  deploy();
  run("BEGIN; CREATE TABLE t_new AS SELECT g, n * 10 AS n FROM t; ALTER TABLE t RENAME TO t_old; ALTER TABLE "
      "t_new RENAME TO t");
  deploy();
  run("DROP TABLE t_old; COMMIT");
  expect_to_follow("totals");
}

TEST_F(Migration, AMaterializedViewKeepsItsIndexesGrantsAndComments) {
  Session reader = connect_as_new_role("reader");
  Session column_reader = connect_as_new_role("column_reader");
  run(fmt::format(R"(CREATE MATERIALIZED VIEW totals AS {}; CREATE UNIQUE INDEX by_g ON totals (g);
                     GRANT SELECT ON totals TO reader; GRANT SELECT (g) ON totals TO column_reader;
                     COMMENT ON MATERIALIZED VIEW totals IS 'it''s kept'; COMMENT ON COLUMN totals.sum IS 'so is this')",
                  kTotals));
  run("SELECT pgtrickle.convert_materialized_view('totals', '100ms')");
  EXPECT_EQ(value("SELECT indrelid::regclass, indisunique FROM pg_index WHERE indexrelid = 'by_g'::regclass"),
            "totals|t");
  EXPECT_EQ(value("SELECT obj_description('totals'::regclass), col_description('totals'::regclass, 2)"),
            "it's kept|so is this");
  EXPECT_EQ(reader.run("TABLE totals").size(), 2);
  EXPECT_EQ(column_reader.run("SELECT g FROM totals").size(), 2);
  EXPECT_TRUE(fails(column_reader, "TABLE totals", "42501"));
  run("INSERT INTO t VALUES (3, 3)");
  EXPECT_TRUE(becomes_right("totals"));
}

TEST_F(Migration, AMaterializedViewKeepsItsGrantors) {
  Session lead = connect_as_new_role("lead");
  Session member = connect_as_new_role("member");
  run(fmt::format("CREATE MATERIALIZED VIEW totals AS {}; GRANT SELECT ON totals TO lead WITH GRANT OPTION",
                  kTotals));
  lead.run("GRANT SELECT ON totals TO member");
  run("SELECT pgtrickle.convert_materialized_view('totals')");
  EXPECT_EQ(member.run("TABLE totals").size(), 2);
  run("REVOKE SELECT ON totals FROM lead CASCADE");
  EXPECT_TRUE(fails(member, "TABLE totals", "42501"));
}

TEST_F(Migration, AMaterializedViewKeepsItsStorageAndStatistics) {
  run("SET allow_in_place_tablespaces = on");
  run("CREATE TABLESPACE elsewhere LOCATION ''");
  run(R"(CREATE MATERIALIZED VIEW notes WITH (fillfactor = 70, toast.autovacuum_enabled = off)
           TABLESPACE elsewhere AS SELECT g, n::text AS "a note" FROM t;
         CREATE INDEX by_g ON notes (g) TABLESPACE elsewhere;
         ALTER MATERIALIZED VIEW notes CLUSTER ON by_g, ALTER g SET STATISTICS 7, ALTER g SET (n_distinct = -0.5),
           ALTER "a note" SET STORAGE MAIN, ALTER "a note" SET COMPRESSION pglz;
         CREATE STATISTICS related ON g, "a note" FROM notes; ALTER STATISTICS related SET STATISTICS 9)");
  const std::string properties = R"(
    SELECT c.reltablespace, c.reloptions, toast.reloptions, i.reltablespace, indisclustered, stxname, stxstattarget,
           attname, attstattarget, 'n_distinct=-0.5' = ANY (attoptions), attstorage, attcompression
    FROM pg_class c, pg_class toast, pg_class i, pg_index, pg_statistic_ext, pg_attribute
    WHERE c.relname = 'notes' AND toast.oid = c.reltoastrelid AND i.relname = 'by_g' AND indexrelid = i.oid
      AND stxrelid = c.oid AND attrelid = c.oid AND attnum > 0 ORDER BY attnum)";
  const Rows before = run(properties);
  ASSERT_EQ(before.size(), 2);
  run("SELECT pgtrickle.convert_materialized_view('notes', 'manual')");
  EXPECT_EQ(run(properties), before);
  run("DROP TABLE notes");
  run("DROP TABLESPACE elsewhere");
}

TEST_F(Migration, AMaterializedViewKeepsItsColumnNames) {
  const std::string query =
      "SELECT * FROM t JOIN (SELECT max(g) AS g FROM t) top USING (g) UNION ALL TABLE t";
  run(fmt::format("CREATE MATERIALIZED VIEW m(first, second) AS {}; ALTER TABLE m RENAME second TO last",
                  query));
  run("SELECT pgtrickle.convert_materialized_view('m', 'manual')");
  EXPECT_EQ(value("SELECT max(first), max(last) FROM m"), "2|2");
  remember("m", query);
  expect_to_follow("m");
}

TEST_F(Migration, TheOwnersCodeNeverRunsAsTheCaller) {
  Session owner = connect_as_new_role("matview_owner");
  owner.run(R"(CREATE FUNCTION as_owner() RETURNS bool IMMUTABLE RETURN current_user = 'matview_owner';
               CREATE DOMAIN checked AS int CHECK (as_owner());
               CREATE MATERIALIZED VIEW m AS SELECT 1 AS id, '{1}'::checked[] AS list;
               CREATE INDEX partial ON m (id) WHERE list <> '{2}';
               CREATE STATISTICS computed ON (list = '{3}'), id FROM m)");
  run("REVOKE CREATE ON SCHEMA public FROM PUBLIC, matview_owner");
  run("SELECT pgtrickle.convert_materialized_view('m', 'manual')");
  EXPECT_EQ(value("SELECT to_regclass('partial'), stxname FROM pg_statistic_ext"), "partial|computed");
  run("SELECT pgtrickle.alter_stream_table('m', 'SELECT 2 AS id, NULL::checked[] AS list')");
  EXPECT_EQ(value("SELECT id FROM m"), "2");
}

TEST_F(Migration, ConversionNamesWhatStopsIt) {
  run(fmt::format("CREATE MATERIALIZED VIEW totals AS {}", kTotals));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.convert_materialized_view('t')", "42809", "materialized view"));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.convert_materialized_view('pgtrickle_store.states')", "42939"));
  Session stranger = connect_as_new_role("stranger");
  EXPECT_TRUE(fails(stranger, "SELECT pgtrickle.convert_materialized_view('totals')", "42501"));
  EXPECT_EQ(value("SELECT relkind FROM pg_class WHERE oid = 'totals'::regclass"), "m");
}

TEST_F(Migration, EveryFunctionAndSettingHasADescription) {
  const std::string functions = "SELECT proname FROM pg_proc WHERE pronamespace = 'pgtrickle'::regnamespace";
  const std::string settings = "SELECT name FROM pg_settings WHERE name LIKE 'pg\\_trickle.%'";
  EXPECT_THAT(run(functions), testing::Contains("create_stream_table"));
  EXPECT_THAT(run(settings), testing::Contains("pg_trickle.pipeline_batch_size"));
  EXPECT_EQ(run(functions + " AND obj_description(oid, 'pg_proc') IS NULL"), Rows{});
  EXPECT_EQ(run(settings + " AND coalesce(short_desc, '') = ''"), Rows{});
}

TEST(LeftoverSetting, DrawsTheServersOwnWarning) {
  const auto cluster = Cluster::create({{"pg_trickle.merge_batch_size", "1000"}});
  EXPECT_THAT(cluster->log(),
              HasSubstr("invalid configuration parameter name \"pg_trickle.merge_batch_size\""));
}

}  // namespace
}  // namespace pg_trickle::test
