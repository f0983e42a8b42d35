// No write fails or waits for the size of a value, a spill, a predicate lock or where a buffer lies.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

using Harmless = DatabaseTest;

TEST_F(Harmless, CopyNeedsNoTemporaryFile) {
  run("CREATE TABLE t(n int, padding text)");
  create("s", "SELECT sum(n) FROM t");
  std::string rows;
  for (int i = 0; i < 4000; ++i) rows += fmt::format("{}\t{:x<1000}\n", i, "");
  Session loader = connect();
  loader.run("SET work_mem = '64kB'; SET temp_file_limit = '1MB'");
  loader.copy_in("COPY t FROM STDIN", rows);
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(Harmless, AChangeTooLargeToCaptureCostsARebuild) {
  // Unlogged only for speed. A compressed value would be captured as it is stored.
  run("CREATE UNLOGGED TABLE doc(hits int, body text); ALTER TABLE doc ALTER body SET STORAGE EXTERNAL");
  run("INSERT INTO doc VALUES (0, repeat(repeat('x', 1024 * 1024), 540))");
  create("s", "SELECT hits, octet_length(body) FROM doc");
  run("UPDATE doc SET hits = 1");
  EXPECT_TRUE(refreshes("s", "REINITIALIZE"));
  run("INSERT INTO doc VALUES (2, 'small')");
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(Harmless, ReadingTheBuffersFailsNoSerializableWriter) {
  run("CREATE TABLE t(n int); CREATE TABLE other AS SELECT 1 AS n");
  create("s", "SELECT sum(n) FROM t");
  for (const std::string& read :
       Rows{"TABLE pgtrickle.pg_stat_stream_tables", "SELECT pgtrickle.pgt_status()",
            "SELECT pgtrickle.change_buffer_sizes()", "SELECT pgtrickle.health_check()"}) {
    run("INSERT INTO t VALUES (1)");
    Session writer = connect();
    writer.run("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE other");
    run(fmt::format("BEGIN ISOLATION LEVEL SERIALIZABLE; UPDATE other SET n = n + 1; {}; COMMIT", read));
    EXPECT_NO_THROW(writer.run("INSERT INTO t VALUES (2); COMMIT")) << read;
  }
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(Harmless, RefreshingEveryMaterializedViewDoesNothingToOurs) {
  run("CREATE TABLE t(n int)");
  create("s", "SELECT sum(n) FROM t");
  Session writer = connect();
  writer.run("SET lock_timeout = '1s'");
  const std::string history = "SELECT refresh_id FROM pgtrickle.get_refresh_history('s')";
  for (const char* command : {"%I.%I", "CONCURRENTLY %I.%I", "%I.%I WITH NO DATA"}) {
    SCOPED_TRACE(command);
    writer.run("INSERT INTO t VALUES (1)");
    const Rows before = run(history);
    run("BEGIN");
    for (const std::string& statement : run(fmt::format(
             "SELECT format('REFRESH MATERIALIZED VIEW {}', schemaname, matviewname) FROM pg_matviews",
             command))) {
      run(statement);
    }
    EXPECT_NO_THROW(writer.run("INSERT INTO t VALUES (2)"));
    run("COMMIT");
    EXPECT_EQ(run(history), before);
    EXPECT_EQ(number("SELECT count(*) FROM pg_matviews WHERE ispopulated"), 0);
    EXPECT_TRUE(refreshes("s"));
  }
}

// A write must need room only where its own table lies.
class BufferTablespaces : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("SET allow_in_place_tablespaces = on");
    for (const char* name : {"near", "far"}) run(fmt::format("CREATE TABLESPACE {} LOCATION ''", name));
  }

  void TearDown() override {
    DatabaseTest::TearDown();
    for (const char* name : {"near", "far"}) cluster().connect().run(fmt::format("DROP TABLESPACE {}", name));
  }

  // The tablespaces whose buffers grow by more than a few header pages when rows with key `g` are written.
  Rows grown_by_writing(int g) {
    const std::string sizes = R"(
        SELECT coalesce(spcname, 'default') AS name, sum(pg_table_size(c.oid)) AS bytes
        FROM pg_class c LEFT JOIN pg_tablespace s ON s.oid = reltablespace
        WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relname LIKE 'buffer\_%' GROUP BY 1)";
    run("DROP TABLE IF EXISTS earlier; CREATE TABLE earlier AS " + sizes);
    run(fmt::format("INSERT INTO t SELECT {}, md5(i::text) FROM generate_series(1, 10000) i", g));
    return run(
        fmt::format("SELECT name FROM ({}) later LEFT JOIN earlier USING (name) "
                    "WHERE later.bytes - coalesce(earlier.bytes, 0) > 150000",
                    sizes));
  }

  static constexpr const char* kLengths = "SELECT g, sum(length(note)) FROM t GROUP BY g";
};

TEST_F(BufferTablespaces, AreThoseOfTheSourcesAndFollowThem) {
  run("CREATE TABLE t(g int, note text) TABLESPACE near");
  create("s", kLengths);
  EXPECT_EQ(grown_by_writing(1), Rows{"near"});
  run("ALTER TABLE t SET TABLESPACE far");
  EXPECT_EQ(grown_by_writing(2), Rows{"far"});
  EXPECT_TRUE(refreshes("s", ""));
  run("INSERT INTO t VALUES (3, 'x')");
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(BufferTablespaces, AreThoseOfEachPartition) {
  run(R"(CREATE TABLE t(g int, note text) PARTITION BY LIST (g);
         CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1) TABLESPACE near;
         CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2) TABLESPACE far;
         CREATE TABLE t3 PARTITION OF t DEFAULT)");
  create("s", kLengths);
  EXPECT_EQ(grown_by_writing(1), Rows{"near"});
  EXPECT_EQ(grown_by_writing(2), Rows{"far"});
  EXPECT_EQ(grown_by_writing(3), Rows{"default"});
  EXPECT_TRUE(refreshes("s"));
}

}  // namespace
}  // namespace pg_trickle::test
