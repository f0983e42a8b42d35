// Changes that no trigger reports, and refreshes at awkward moments, leave no stream table wrong.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class NeverWrong : public DatabaseTest {
 protected:
  static constexpr const char* kTotals = "SELECT count(*), sum(n) FROM t";
};

TEST_F(NeverWrong, MergeInsertsIntoATableThatOnceHadAChild) {
  run("CREATE TABLE t(id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1);"
      "CREATE TABLE gone() INHERITS (t); DROP TABLE gone");
  create("v", kTotals);
  run("MERGE INTO t USING (VALUES (1, 10), (2, 20), (3, 30)) s(id, n) ON t.id = s.id "
      "WHEN MATCHED THEN UPDATE SET n = s.n WHEN NOT MATCHED THEN INSERT VALUES (s.id, s.n)");
  EXPECT_TRUE(refreshes("v"));
}

TEST_F(NeverWrong, TruncateInTheTransactionThatMadeTheSource) {
  run("BEGIN; CREATE TABLE t(n int); INSERT INTO t VALUES (1), (2)");
  create("v", kTotals);
  run("TRUNCATE t; COMMIT");
  run("INSERT INTO t VALUES (9)");
  EXPECT_TRUE(refreshes("v", "REINITIALIZE"));
}

TEST_F(NeverWrong, TruncateOfAStreamTableInTheTransactionThatMadeIt) {
  run("CREATE TABLE t AS SELECT 1 AS n");
  run("BEGIN");
  create("v", kTotals);
  run("TRUNCATE v; COMMIT");
  EXPECT_TRUE(refreshes("v", "REINITIALIZE"));
}

TEST_F(NeverWrong, RetypingASourceInTheTransactionThatMadeItsReader) {
  run("CREATE TABLE t AS SELECT 1 AS n");
  run("BEGIN");
  create("v", kTotals);
  run("ALTER TABLE t ALTER n TYPE smallint USING n * 10; COMMIT");
  EXPECT_TRUE(refreshes("v", ""));
}

TEST_F(NeverWrong, AWindowWhoseHardestCallIsNeverRead) {
  run("CREATE TABLE t(a int, b int); INSERT INTO t VALUES (1, 1), (2, 3), (3, 5)");
  create("v",
         "WITH w AS (SELECT y.b, lag(y.b) OVER o, ntile(2) OVER o FROM t x FULL JOIN t y ON x.a = y.b "
         "WINDOW o AS (ORDER BY y.b)) SELECT b, one.lag FROM w one JOIN w other USING (b)");
  run("INSERT INTO t VALUES (5, 2); DELETE FROM t WHERE a = 1");
  EXPECT_TRUE(refreshes("v"));
}

TEST_F(NeverWrong, AFunctionThatReadsATableTakesAGroupedExpression) {
  run("CREATE TABLE t(id int, n int); INSERT INTO t VALUES (1, 1);"
      "CREATE FUNCTION n_of(key int) RETURNS int LANGUAGE sql STABLE RETURN (SELECT n FROM t WHERE id = "
      "key)");
  create("v", "SELECT count(*) FROM (SELECT FROM t GROUP BY n % 2 HAVING n_of(n % 2) > 0) q", "AUTO");
  run("INSERT INTO t VALUES (0, 2)");
  EXPECT_TRUE(refreshes("v", "FULL"));
}

// Havana's clocks went back from one o'clock to midnight that day.
TEST_F(NeverWrong, ADayWhoseMidnightCameTwice) {
  run("SET TimeZone = 'America/Havana'; CREATE TABLE t(at timestamptz); CREATE INDEX ON t(at);"
      "CREATE TABLE days AS SELECT date '2023-11-05' AS day;"
      "INSERT INTO t VALUES ('2023-11-05 00:30-04'), ('2023-11-05 12:00-05')");
  create("v", "SELECT day, count(at), max(at) FROM days LEFT JOIN t ON at::date = day GROUP BY 1");
  run("DELETE FROM t WHERE at > '2023-11-05 06:00-05'");
  EXPECT_TRUE(refreshes("v"));
}

TEST_F(NeverWrong, WritesToAFormerChild) {
  run("CREATE TABLE t(n int); CREATE TABLE child() INHERITS (t); CREATE TABLE grandchild() INHERITS (child)");
  create("v", kTotals);
  run("ALTER TABLE child NO INHERIT t");
  EXPECT_TRUE(refreshes("v", "REINITIALIZE"));
  run("INSERT INTO child VALUES (1); INSERT INTO grandchild VALUES (2); INSERT INTO t VALUES (4)");
  EXPECT_TRUE(refreshes("v"));
}

TEST_F(NeverWrong, AChildThatLeftComesBackWithARollback) {
  run("CREATE TABLE t(n int); CREATE TABLE child() INHERITS (t); INSERT INTO child VALUES (1)");
  create("v", kTotals);
  for (const char* leaving : {"DROP TABLE child", "ALTER TABLE child NO INHERIT t"}) {
    run(fmt::format("BEGIN; {}; {}; ROLLBACK; INSERT INTO child VALUES (2)", leaving, refresh_call("v")));
    EXPECT_TRUE(refreshes("v")) << leaving;
  }
}

TEST_F(NeverWrong, ATableNewerThanTheSnapshotCannotBeAlteredOrRepaired) {
  run("CREATE TABLE t AS SELECT 1 AS n");
  for (const char* call : {"alter_stream_table('v', refresh_mode => 'FULL')", "repair_stream_table('v')"}) {
    Session old = connect();
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
    create("v", "TABLE t");
    EXPECT_TRUE(fails(old, fmt::format("SELECT pgtrickle.{}", call), "40001"));
    run("DROP TABLE v");
  }
}

TEST_F(NeverWrong, ALoadWithTriggersOffBeforeAnotherReaderRestartsCapture) {
  run("CREATE TABLE t(n int); INSERT INTO t VALUES (1)");
  create("other", "TABLE t");
  run("BEGIN");
  create("v", kTotals);
  run("ALTER TABLE t DISABLE TRIGGER ALL; INSERT INTO t VALUES (20), (30); ALTER TABLE t ENABLE TRIGGER ALL");
  refresh("other");
  run("COMMIT");
  EXPECT_TRUE(refreshes("v", "REINITIALIZE"));
  EXPECT_TRUE(is_right("other"));
}

TEST_F(NeverWrong, AColumnUnderAWholeRowIsRetypedWithoutARewrite) {
  run("CREATE TABLE t(at timestamp); INSERT INTO t VALUES ('2026-01-01 10:00')");
  create("v", "SELECT to_jsonb(t) ->> 'at' AS at FROM t", "AUTO");
  run("ALTER TABLE t ALTER at TYPE timestamptz");
  EXPECT_TRUE(refreshes("v", "REINITIALIZE"));
}

TEST_F(NeverWrong, TheCallersSettingMakesIndexScansLossy) {
  run("CREATE TABLE o(id int PRIMARY KEY, k text); CREATE TABLE c(k text PRIMARY KEY, name text);"
      "INSERT INTO o SELECT i, CASE WHEN i <= 2000 THEN 'hot' ELSE 'k' || i END FROM generate_series(1, "
      "20000) i;"
      "CREATE INDEX ON o(k); ANALYZE o");
  create("joined", "SELECT o.id, c.name FROM o LEFT JOIN c USING (k)");
  run("VACUUM ANALYZE");
  run("SET gin_fuzzy_search_limit = 1000; INSERT INTO c VALUES ('hot', 'x')");
  EXPECT_TRUE(refreshes("joined"));
  EXPECT_EQ(value("SHOW gin_fuzzy_search_limit"), "1000");
}

TEST_F(NeverWrong, ARefreshFromATriggerWhileACascadeMovesARow) {
  run(R"(CREATE TABLE p(id int PRIMARY KEY); CREATE TABLE o(x int, n int);
         CREATE TABLE c(p int REFERENCES p ON UPDATE CASCADE, x int) PARTITION BY LIST (p);
         CREATE TABLE c1 PARTITION OF c FOR VALUES IN (1); CREATE TABLE c2 PARTITION OF c FOR VALUES IN (2);
         INSERT INTO p VALUES (1); INSERT INTO c VALUES (1, 1); INSERT INTO o VALUES (1, 1))");
  create("v", "SELECT p, n FROM c JOIN o USING (x)");
  // Refusing that refresh is right too.
  run(R"(CREATE FUNCTION again() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           PERFORM pgtrickle.refresh_stream_table('v'); RETURN NULL;
         EXCEPTION WHEN object_in_use THEN RETURN NULL; END $$;
         CREATE TRIGGER z AFTER UPDATE ON p EXECUTE FUNCTION again())");
  run("INSERT INTO o VALUES (1, 2)");
  run("UPDATE p SET id = 2");
  EXPECT_TRUE(refreshes("v", ""));
}

TEST_F(NeverWrong, ARepeatableReadRefreshOvertakenByAProgressiveBatchFails) {
  set("pg_trickle.load_shed_threshold", "0");
  set("pg_trickle.pipeline_batch_size", "5");
  run("CREATE TABLE t(n int)");
  run("SELECT pgtrickle.create_stream_table('v', 'TABLE t', '100ms', 'DIFFERENTIAL', visibility => "
      "'progressive')");
  remember("v", "TABLE t");
  // The batch that brings the table to N rows waits for advisory lock N.
  run(R"(CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           PERFORM pg_advisory_xact_lock_shared(count(*)) FROM public.v; RETURN NULL;
         END $$;
         CREATE TRIGGER stall AFTER INSERT ON v EXECUTE FUNCTION stall();
         SELECT pg_advisory_lock(20), pg_advisory_lock(50))");
  run("INSERT INTO t SELECT generate_series(1, 100)");
  wait_until(db(), "SELECT count(*) = 15 FROM v");
  Session late = connect();
  late.run("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE v");
  run("SELECT pg_advisory_unlock(20)");
  wait_until(db(), "SELECT count(*) = 45 FROM v");

  late.send(refresh_call("v") + "; COMMIT");
  const std::string blocked = fmt::format("SELECT pg_blocking_pids({}) <> '{{}}'", late.pid());
  ASSERT_TRUE(eventually([&] { return AssertionResult(!late.is_busy() || db().is_true(blocked)); }));
  run("SELECT pg_advisory_unlock(50)");
  EXPECT_TRUE(finish_fails(late, "40001"));
  late.run("ROLLBACK");
  EXPECT_TRUE(becomes_right("v"));
}

TEST_F(NeverWrong, ATemporaryChildsRowsAreInNoStreamTable) {
  run("CREATE TABLE t(n int); INSERT INTO t VALUES (1)");
  create("v", kTotals);
  create("recomputed", kTotals, "FULL");
  Session parent = connect();
  parent.run("CREATE TEMP TABLE kid() INHERITS (t); INSERT INTO kid VALUES (100)");
  for (Session* refresher : {&db(), &parent, &db(), &parent}) {
    parent.run("INSERT INTO kid VALUES (100); UPDATE t SET n = n + 1");
    for (const char* table : {"v", "recomputed"}) {
      refresher->run(refresh_call(table));
      EXPECT_TRUE(is_right(table));
    }
  }
  parent.run("SELECT pgtrickle.repair_stream_table('v')");
  EXPECT_TRUE(is_right("v"));
  parent.run(create_call("made_there", kTotals));
  EXPECT_TRUE(equals_query(db(), "made_there", kTotals));
}

class KeyTypeGainsAHash : public DatabaseTest {
 protected:
  void expect_no_duplicate_groups(const std::string& type, const std::string& change) {
    run(fmt::format("CREATE TABLE t(k {})", type));
    const std::string insert =
        fmt::format("INSERT INTO t SELECT i::text::{} FROM generate_series(1, 5000) i", type);
    run(insert);
    create("v", "SELECT k, count(*) FROM t GROUP BY k");
    run("ANALYZE");
    run(change);
    reconnect();
    const std::string insert_one = fmt::format("INSERT INTO t VALUES ('7'::{})", type);
    run(insert_one);
    EXPECT_TRUE(refreshes("v", ""));
    run(insert_one);
    EXPECT_TRUE(refreshes("v"));
  }
};

TEST_F(KeyTypeGainsAHash, ByAnUpdateOfLtree) {
  if (number(
          "SELECT count(*) FROM pg_available_extension_versions WHERE name = 'ltree' AND version = '1.3'") ==
      0)
    GTEST_SKIP() << "this server has no ltree 1.3";
  run("CREATE EXTENSION ltree VERSION '1.2'");
  expect_no_duplicate_groups("ltree", "ALTER EXTENSION ltree UPDATE");
}

TEST_F(KeyTypeGainsAHash, ByANewOperatorClass) {
  run(R"(CREATE TYPE code;
         CREATE FUNCTION code_in(cstring) RETURNS code IMMUTABLE STRICT LANGUAGE internal AS 'byteain';
         CREATE FUNCTION code_out(code) RETURNS cstring IMMUTABLE STRICT LANGUAGE internal AS 'byteaout';
         CREATE TYPE code (INPUT = code_in, OUTPUT = code_out, LIKE = bytea);
         CREATE FUNCTION code_cmp(code, code) RETURNS int IMMUTABLE STRICT LANGUAGE internal AS 'byteacmp')");
  for (const auto& [name, symbol] :
       Settings{{"lt", "<"}, {"le", "<="}, {"eq", "="}, {"ge", ">="}, {"gt", ">"}}) {
    run(fmt::format(
        "CREATE FUNCTION code_{0}(code, code) RETURNS bool IMMUTABLE STRICT LANGUAGE internal AS 'bytea{0}';"
        "CREATE OPERATOR {1} (FUNCTION = code_{0}, LEFTARG = code, RIGHTARG = code)",
        name, symbol));
  }
  run(R"(CREATE OPERATOR CLASS code_ops DEFAULT FOR TYPE code USING btree AS
           OPERATOR 1 <, OPERATOR 2 <=, OPERATOR 3 =, OPERATOR 4 >=, OPERATOR 5 >,
           FUNCTION 1 code_cmp, FUNCTION 4 btequalimage)");
  expect_no_duplicate_groups("code", R"(
      CREATE FUNCTION code_hash(code) RETURNS int IMMUTABLE STRICT LANGUAGE internal AS 'hashvarlena';
      CREATE FUNCTION code_hash64(code, bigint) RETURNS bigint IMMUTABLE STRICT LANGUAGE internal AS 'hashvarlenaextended';
      CREATE OPERATOR CLASS code_ops DEFAULT FOR TYPE code USING hash AS
        OPERATOR 1 =, FUNCTION 1 code_hash, FUNCTION 2 code_hash64)");
}

// No scheduler can start, so that nothing but the refresh can notice the change before the crash.
class NewlyUnlogged : public DatabaseTest {
 protected:
  NewlyUnlogged() : DatabaseTest(Settings{{"max_worker_processes", "0"}}) {}
};

TEST_F(NewlyUnlogged, SourcesAndPartitionsAreEmptiedByACrash) {
  run("CREATE TABLE t(n int); INSERT INTO t VALUES (1), (2);"
      "CREATE TABLE p(n int) PARTITION BY LIST (n); CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO p "
      "VALUES (1)");
  create("of_table", "SELECT sum(n) FROM t");
  create("of_partitions", "SELECT sum(n) FROM p");
  run("ALTER TABLE t SET UNLOGGED; CREATE UNLOGGED TABLE p2 PARTITION OF p FOR VALUES IN (2); INSERT INTO p "
      "VALUES (2)");
  EXPECT_TRUE(refreshes("of_table", ""));
  EXPECT_TRUE(refreshes("of_partitions", ""));
  cluster().crash();
  cluster().start();
  reconnect();
  EXPECT_TRUE(refreshes("of_table", "REINITIALIZE"));
  EXPECT_TRUE(refreshes("of_partitions", "REINITIALIZE"));
}

}  // namespace
}  // namespace pg_trickle::test
