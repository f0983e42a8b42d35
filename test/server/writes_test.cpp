// Every way of writing to a source reaches the stream table as a delta.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

AssertionResult queues_no_trigger(Session& session, const std::string& write) {
  const std::string plan = fmt::to_string(fmt::join(session.run("EXPLAIN ANALYZE " + write), "\n"));
  return AssertionResult(plan.find("Trigger") == std::string::npos) << plan;
}

class WritesToStock : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE stock(id int PRIMARY KEY, units int, note text)");
    run("INSERT INTO stock SELECT i, i * 10 FROM generate_series(1, 5) i");
    create("listed", "SELECT id, units, note FROM stock");
    create("totals", "SELECT count(*), sum(units) FROM stock");
  }

  void expect_deltas_after(const std::string& sql) {
    run(sql);
    EXPECT_TRUE(refreshes("listed")) << "after " << sql;
    EXPECT_TRUE(refreshes("totals")) << "after " << sql;
  }
};

using Shortcut = WritesToStock;

// The shortcut leans on the executor's internals, so the plain triggers must do all the same work.
class Writes : public WritesToStock, public testing::WithParamInterface<const char*> {
 protected:
  void SetUp() override {
    WritesToStock::SetUp();
    run(fmt::format("SET pg_trickle.capture_shortcut = {}", GetParam()));
  }
};

INSTANTIATE_TEST_SUITE_P(Shortcut, Writes, testing::Values("on", "off"),
                         [](const auto& info) { return info.param; });

TEST_P(Writes, InsertUpdateDelete) {
  expect_deltas_after("INSERT INTO stock VALUES (6, 60), (7, NULL)");
  expect_deltas_after("UPDATE stock SET units = units + 1 WHERE id % 2 = 0");
  expect_deltas_after("UPDATE stock SET id = id + 100");
  expect_deltas_after("DELETE FROM stock WHERE id < 103");
  expect_deltas_after("DELETE FROM stock");
  EXPECT_EQ(value("TABLE totals"), "0|");
}

TEST_P(Writes, MergeUpsertAndWritableCte) {
  expect_deltas_after(
      R"(MERGE INTO stock USING (VALUES (1, 0), (2, 7), (9, 9)) fresh(id, units) ON stock.id = fresh.id
                         WHEN MATCHED AND fresh.units = 0 THEN DELETE
                         WHEN MATCHED THEN UPDATE SET units = fresh.units
                         WHEN NOT MATCHED THEN INSERT VALUES (fresh.id, fresh.units))");
  expect_deltas_after(
      "INSERT INTO stock VALUES (3, 1), (8, 2) ON CONFLICT (id) DO UPDATE SET units = excluded.units");
  expect_deltas_after("INSERT INTO stock VALUES (3, 5), (10, 5) ON CONFLICT DO NOTHING");
  expect_deltas_after(R"(WITH sold AS (DELETE FROM stock WHERE id = 4 RETURNING units),
                              counted AS (UPDATE stock SET units = 0 WHERE id = 5)
                         INSERT INTO stock SELECT 11, units FROM sold)");
}

TEST_P(Writes, Copy) {
  std::string lines;
  for (int id = 100; id < 3000; ++id) lines += fmt::format("{0}\t{0}\t\\N\n", id);
  db().copy_in("COPY stock FROM STDIN", lines);
  EXPECT_TRUE(refreshes("listed"));
  EXPECT_TRUE(refreshes("totals"));
}

TEST_P(Writes, UsersTriggersRewriteRows) {
  run(R"(CREATE FUNCTION restock() RETURNS trigger LANGUAGE plpgsql AS
           $$ BEGIN UPDATE stock SET units = units * 2 WHERE id = NEW.id; RETURN NULL; END $$;
         CREATE FUNCTION annotate() RETURNS trigger LANGUAGE plpgsql AS
           $$ BEGIN NEW.note = 'seen ' || NEW.units; RETURN NEW; END $$;
         CREATE TRIGGER "0 first" AFTER INSERT ON stock FOR EACH ROW EXECUTE FUNCTION restock();
         CREATE TRIGGER zz_last AFTER INSERT ON stock FOR EACH ROW EXECUTE FUNCTION restock();
         CREATE TRIGGER annotate BEFORE UPDATE ON stock FOR EACH ROW EXECUTE FUNCTION annotate())");
  expect_deltas_after("INSERT INTO stock VALUES (6, 3)");
  EXPECT_EQ(value("SELECT units, note FROM listed WHERE id = 6"), "12|seen 12");
}

TEST_P(Writes, UsersTransitionTablesStayWhole) {
  run(R"(CREATE TABLE audit(seen bigint);
         CREATE FUNCTION count_new() RETURNS trigger LANGUAGE plpgsql AS
           $$ BEGIN INSERT INTO audit SELECT count(*) FROM fresh; RETURN NULL; END $$;
         CREATE TRIGGER added AFTER INSERT ON stock REFERENCING NEW TABLE fresh EXECUTE FUNCTION count_new();
         CREATE TRIGGER changed AFTER UPDATE ON stock REFERENCING NEW TABLE fresh EXECUTE FUNCTION count_new())");
  expect_deltas_after(
      "WITH first AS (INSERT INTO stock VALUES (6, 1)) INSERT INTO stock VALUES (7, 1), (8, 1)");
  expect_deltas_after(
      "INSERT INTO stock VALUES (1, 1), (2, 1), (9, 1) ON CONFLICT (id) DO UPDATE SET units = 2");
  expect_deltas_after("SET session_replication_role = replica; INSERT INTO stock VALUES (10, 1); RESET ALL");
  EXPECT_EQ(run("TABLE audit ORDER BY 1"), (Rows{"1", "2", "3"}));
}

TEST_P(Writes, UsersStatementTriggersStillFire) {
  run(R"(CREATE FUNCTION recount() RETURNS trigger LANGUAGE plpgsql AS
           $$ BEGIN UPDATE stock SET units = units + 1 WHERE id = 1; RETURN NULL; END $$;
         CREATE TRIGGER recount AFTER INSERT ON stock EXECUTE FUNCTION recount())");
  expect_deltas_after("WITH first AS (INSERT INTO stock VALUES (7, 1)) INSERT INTO stock VALUES (8, 1)");
  expect_deltas_after("INSERT INTO stock VALUES (8, 1) ON CONFLICT (id) DO UPDATE SET units = 2");
  expect_deltas_after(
      "MERGE INTO stock USING (VALUES (9)) fresh(id) ON false WHEN NOT MATCHED THEN INSERT VALUES "
      "(fresh.id)");
  EXPECT_EQ(value("SELECT units FROM listed WHERE id = 1"), "13");
}

TEST_P(Writes, InsideOtherStatements) {
  run(R"(CREATE FUNCTION add(int) RETURNS int LANGUAGE sql AS 'INSERT INTO stock VALUES ($1, 1) RETURNING id';
         CREATE FUNCTION try_add(int) RETURNS int LANGUAGE plpgsql AS
           $$ BEGIN PERFORM add($1); RETURN 1 / ($1 % 2); EXCEPTION WHEN division_by_zero THEN RETURN 0; END $$)");
  expect_deltas_after("EXPLAIN DELETE FROM stock; EXPLAIN ANALYZE UPDATE stock SET units = 3");
  expect_deltas_after("WITH gone AS (DELETE FROM stock WHERE id < 3 RETURNING id) TABLE gone LIMIT 0");
  expect_deltas_after(
      "CREATE TABLE sold AS WITH gone AS (DELETE FROM stock WHERE id = 3 RETURNING id) TABLE gone");
  expect_deltas_after("COPY (INSERT INTO stock VALUES (6, 1) RETURNING id) TO '/dev/null'");
  // The outer statement fills pages of the buffer while inner ones commit and roll back.
  expect_deltas_after("INSERT INTO stock SELECT -i, try_add(i) FROM generate_series(100, 1500) i");
}

TEST_F(Shortcut, ALargeStatementIsNeitherQueuedNorSpilled) {
  run("SET work_mem = '64kB'; SET temp_file_limit = 0");
  run("INSERT INTO stock SELECT id, 1, repeat('x', 200) FROM (SELECT generate_series(6, 20000)) ids(id)");
  EXPECT_TRUE(queues_no_trigger(db(), "UPDATE stock SET units = 2"));
  expect_deltas_after("RESET ALL");
}

TEST_F(Shortcut, CanBeSwitchedOff) {
  run("SET pg_trickle.capture_shortcut = off");
  EXPECT_FALSE(queues_no_trigger(db(), "UPDATE stock SET units = 2"));
  EXPECT_FALSE(queues_no_trigger(db(), "INSERT INTO stock VALUES (6, 1)"));
}

TEST_F(Shortcut, CopiedAndRoutedRowsAreNotQueued) {
  run(R"(CREATE TABLE sale(id int, queued bigint) PARTITION BY LIST (id);
         CREATE TABLE any_sale PARTITION OF sale DEFAULT;
         CREATE FUNCTION queues() RETURNS bigint LANGUAGE sql AS
           $$ SELECT count(*) FROM pg_backend_memory_contexts WHERE name = 'AfterTriggerEvents' $$;
         ALTER TABLE sale ALTER queued SET DEFAULT queues())");
  create("sold", "TABLE sale");
  db().copy_in("COPY sale(id) FROM STDIN", "1\n2\n");
  db().copy_in("COPY any_sale(id, queued) FROM STDIN", "3\t0\n");
  run("INSERT INTO sale(id) VALUES (4), (5)");
  EXPECT_TRUE(refreshes("sold"));
  EXPECT_EQ(value("SELECT count(*), sum(queued) FROM sold"), "5|0");
}

TEST_F(Shortcut, ASessionsFirstWriteIsNotQueuedEither) {
  run(R"(CREATE VIEW shelf AS TABLE stock;
         CREATE TABLE sale(id int) PARTITION BY LIST (id);
         CREATE TABLE any_sale PARTITION OF sale DEFAULT;
         INSERT INTO sale VALUES (1))");
  Session prepared = connect();
  prepared.run("PREPARE resell AS UPDATE sale SET id = id + 1; EXECUTE resell");
  create("sold", "TABLE sale");
  EXPECT_TRUE(queues_no_trigger(prepared, "EXECUTE resell"));
  EXPECT_TRUE(refreshes("sold"));
  for (const char* write : {"UPDATE shelf SET units = 7", "INSERT INTO stock VALUES (6, 1)",
                            "WITH gone AS (DELETE FROM stock WHERE id = 1) SELECT"}) {
    Session fresh = connect();
    EXPECT_TRUE(queues_no_trigger(fresh, write));
    EXPECT_TRUE(refreshes("listed")) << "after " << write;
  }
}

TEST_F(Shortcut, WideRowsOfManyPartitionsAreNotAllHeldAtOnce) {
  run(R"(CREATE TABLE scan(id int, image text) PARTITION BY LIST (id);
         ALTER TABLE scan ALTER image SET STORAGE EXTERNAL;
         CREATE FUNCTION held() RETURNS numeric LANGUAGE sql AS
           $$ SELECT sum(total_bytes) FROM pg_backend_memory_contexts WHERE name = 'ExecutorState' $$)");
  for (int id = 1; id <= 20; ++id)
    run(fmt::format("CREATE TABLE scan_{0} PARTITION OF scan FOR VALUES IN ({0})", id));
  run("INSERT INTO scan SELECT generate_series(1, 20), repeat('x', 1000000)");
  create("sizes", "SELECT id, length(image) FROM scan");
  EXPECT_LT(number("WITH gone AS (DELETE FROM scan RETURNING held()) SELECT max(held) - min(held) FROM gone"),
            2000000);
  EXPECT_TRUE(refreshes("sizes"));
}

TEST_P(Writes, AnotherInternalTriggerCannotPassForOurs) {
  run(R"(CREATE TABLE sale(id int REFERENCES stock); INSERT INTO sale VALUES (1);
         DO $$ BEGIN EXECUTE (SELECT format('ALTER TRIGGER %I ON stock RENAME TO pgtrickle_0_0', tgname)
                              FROM pg_trigger WHERE tgfoid = '"RI_FKey_noaction_del"'::regproc); END $$;
         ALTER TABLE stock ENABLE ALWAYS TRIGGER pgtrickle_0_0)");
  EXPECT_TRUE(fails(db(), "DELETE FROM stock", "23503"));
}

TEST_P(Writes, CascadingKeysChangeBothSidesOfASelfJoin) {
  run(R"(CREATE TABLE part(id int PRIMARY KEY, whole int REFERENCES part ON UPDATE CASCADE ON DELETE CASCADE);
         INSERT INTO part VALUES (1, NULL), (2, 1), (3, 2), (4, 2), (5, NULL), (6, 5))");
  create("pairs", "SELECT p.id, w.id AS whole FROM part p JOIN part w ON w.id = p.whole");
  run("UPDATE part SET id = -id");
  EXPECT_TRUE(refreshes("pairs"));
  run("UPDATE part SET id = id * 10; DELETE FROM part WHERE id = -20");
  EXPECT_TRUE(refreshes("pairs"));
  EXPECT_EQ(value("TABLE pairs"), "-60|-50");
}

TEST_P(Writes, RolledBackWorkLeavesNoTrace) {
  run("BEGIN; DELETE FROM stock; ROLLBACK");
  EXPECT_TRUE(refreshes("listed", "NO_DATA"));
  expect_deltas_after(R"(BEGIN; INSERT INTO stock VALUES (6, 6);
                         SAVEPOINT s; DELETE FROM stock; ROLLBACK TO s;
                         SAVEPOINT t; INSERT INTO stock VALUES (7, 7); RELEASE t; COMMIT)");
  expect_deltas_after(R"(DO $$ BEGIN
                           INSERT INTO stock VALUES (8, 8);
                           BEGIN INSERT INTO stock VALUES (9, 9), (1, 1); EXCEPTION WHEN unique_violation THEN END;
                         END $$)");
}

TEST_P(Writes, ARefreshSeesItsOwnTransactionsWritesOnce) {
  run("BEGIN");
  expect_deltas_after("INSERT INTO stock VALUES (6, 1)");
  expect_deltas_after("SAVEPOINT s; INSERT INTO stock VALUES (7, 2)");
  expect_deltas_after("ROLLBACK TO s; INSERT INTO stock VALUES (8, 4)");
  expect_deltas_after("INSERT INTO stock VALUES (9, 8); COMMIT");
  EXPECT_EQ(value("TABLE totals"), "8|163");
}

TEST_P(Writes, ValuesStoredOutOfLineOutliveTheirRows) {
  expect_deltas_after(
      "UPDATE stock SET note = (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 5000) i)");
  expect_deltas_after("UPDATE stock SET units = 1 WHERE id = 1");
  run("DELETE FROM stock WHERE id < 3");
  expect_deltas_after("VACUUM stock");
}

TEST_P(Writes, AsAReplica) {
  expect_deltas_after("SET session_replication_role = replica; UPDATE stock SET units = 1; RESET ALL");
  expect_deltas_after("SET session_replication_role = replica; INSERT INTO stock VALUES (6, 1); RESET ALL");
}

TEST_P(Writes, ThroughAViewAndAGeneratedColumn) {
  run(R"(CREATE TABLE box(side int, area int GENERATED ALWAYS AS (side * side) STORED);
         CREATE VIEW boxes AS SELECT side FROM box)");
  create("areas", "SELECT area FROM box");
  run("INSERT INTO boxes VALUES (2), (3); UPDATE boxes SET side = 4 WHERE side = 2");
  EXPECT_TRUE(refreshes("areas"));
}

TEST_P(Writes, TruncateOfASource) {
  run("INSERT INTO stock VALUES (6, 6); TRUNCATE stock; INSERT INTO stock VALUES (7, 7)");
  EXPECT_TRUE(refreshes("listed", ""));
  EXPECT_TRUE(refreshes("totals", ""));
  expect_deltas_after("INSERT INTO stock VALUES (8, 8)");
  expect_deltas_after("BEGIN; TRUNCATE stock; ROLLBACK; INSERT INTO stock VALUES (9, 9)");
}

// The second TRUNCATE of a transaction empties the file in place, so no catalog row shows it.
TEST_P(Writes, TwoTruncatesAroundARefresh) {
  run("BEGIN; TRUNCATE stock; INSERT INTO stock VALUES (1, 1)");
  EXPECT_TRUE(refreshes("listed", ""));
  run("TRUNCATE stock; COMMIT");
  EXPECT_TRUE(refreshes("listed", ""));
}

TEST_P(Writes, TruncateOfAStreamTableMeansARebuild) {
  run("TRUNCATE listed, totals");
  EXPECT_TRUE(refreshes("listed", "REINITIALIZE"));
  EXPECT_TRUE(refreshes("totals", "REINITIALIZE"));
  expect_deltas_after("DELETE FROM stock WHERE id = 1");
}

TEST_P(Writes, ToAStreamTableAreRefused) {
  for (const char* sql :
       {"INSERT INTO listed VALUES (9, 9)", "UPDATE listed SET units = 0", "DELETE FROM listed",
        "MERGE INTO listed USING stock ON stock.id = listed.id WHEN MATCHED THEN DELETE",
        "SET LOCAL session_replication_role = replica; DELETE FROM listed"}) {
    EXPECT_TRUE(fails(db(), sql, "", "listed")) << sql;
  }
  EXPECT_TRUE(is_right("listed"));
}

}  // namespace
}  // namespace pg_trickle::test
