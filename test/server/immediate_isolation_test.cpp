// Reads of an IMMEDIATE table beside other transactions, and on a standby.
#include <thread>

#include "support/gate.hpp"
#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

using ImmediateIsolation = ImmediateTest;

TEST_F(ImmediateIsolation, WaitsForNoWriterAndNoRefresh) {
  Gate gate(connect());
  const std::string query = "SELECT g, sum(gate(v)) FROM src WHERE id > 99 GROUP BY g";
  create("gated", query, "IMMEDIATE");
  Session writer = connect();
  Session refresher = connect();
  writer.run("BEGIN; UPDATE src SET v = 0 WHERE id = 100");
  run("SET lock_timeout = '5s'; INSERT INTO src VALUES (200, 1, 1)");
  refresher.run("BEGIN; INSERT INTO src VALUES (201, 1, 13)");
  gate.hold(refresher, refresh_call("gated"));
  EXPECT_TRUE(reads(db(), "gated", query, folded(1)));
  gate.open();
  refresher.finish();
  EXPECT_TRUE(reads(db(), "gated", query, folded(1)));
  refresher.run("COMMIT");
  writer.run("COMMIT");
  EXPECT_TRUE(reads(db(), "gated", query, folded(1)));
}

TEST_F(ImmediateIsolation, AnOldSnapshotOutlastsRefreshesAndRecycledBuffers) {
  create("copy", "TABLE src", "IMMEDIATE");
  run("UPDATE src SET v = 0 WHERE id = 1");
  Session early = connect();
  Session late = connect();
  Session writer = connect();
  for (Session* reader : {&early, &late, &writer})
    reader->run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
  run("UPDATE src SET v = 0 WHERE id = 2");
  refresh("sums");
  EXPECT_TRUE(sums_read(early, folded(1)));
  run("INSERT INTO src SELECT i, i % 5, i FROM generate_series(101, 60000) i");
  refresh("sums");
  refresh("copy");
  wait_until(db(), "SELECT max(buffer_bytes) = 0 FROM pgtrickle.change_buffer_sizes()");
  EXPECT_TRUE(sums_read(late, by_query("change buffers were recycled")));
  // Its own change removes a row that only a lost one had added.
  writer.run("UPDATE src SET v = 1 WHERE id = 1");
  EXPECT_TRUE(reads(writer, "copy", "TABLE src", by_query("change buffers were recycled")));
}

TEST_F(ImmediateIsolation, AnOldSnapshotOutlastsTheTablesTruncation) {
  Session reader = connect();
  reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
  run("TRUNCATE sums");
  refresh("sums");
  EXPECT_TRUE(sums_read(reader, by_query("")));
}

TEST_F(ImmediateIsolation, AReadWaitsOutTheReloadOfASource) {
  run("CREATE FUNCTION kept_plan() RETURNS numeric LANGUAGE plpgsql AS "
      "'BEGIN RETURN (SELECT sum(total) FROM sums); END'; SELECT kept_plan()");
  for (const char* read : {"SELECT kept_plan()", "SELECT sum(total) FROM sums"}) {
    Session loader = connect();
    loader.run("BEGIN; TRUNCATE src; INSERT INTO src VALUES (1, 1, 42)");
    db().send(read);
    wait_until_blocked(loader, db());
    loader.run("COMMIT");
    EXPECT_EQ(db().finish(), Rows{"42"}) << read;
  }
}

TEST_F(ImmediateIsolation, WriteSkewFailsAsThroughAView) {
  run(fmt::format("CREATE VIEW plain AS {}", kSums));
  for (const char* table : {"plain", "sums"}) {
    Session first = connect();
    Session second = connect();
    for (Session* session : {&first, &second})
      session->run(
          fmt::format("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT total FROM {} WHERE g = 1", table));
    first.run("UPDATE src SET v = v - 1 WHERE id = 1");
    second.run("UPDATE src SET v = v - 1 WHERE id = 6");
    EXPECT_TRUE(sums_read(first, by_query("the transaction is SERIALIZABLE")));
    first.run("COMMIT");
    EXPECT_TRUE(fails(second, "COMMIT", "40001")) << table;
  }
}

TEST_F(ImmediateIsolation, EightWritersReadTheirOwnWritesInOneGroup) {
  run("SELECT pgtrickle.alter_stream_table('sums', schedule => '50ms')");
  std::vector<std::jthread> writers;
  writers.reserve(8);
  for (int number = 0; number < 8; ++number) {
    writers.emplace_back([session = connect(), number]() mutable {
      for (int round = 0; round < 60; ++round) {
        EXPECT_NO_THROW({
          session.run(fmt::format("BEGIN ISOLATION LEVEL {}; UPDATE src SET v = v + 1 WHERE id = {}",
                                  round % 2 == 0 ? "REPEATABLE READ" : "READ COMMITTED", 5 * number + 1));
          EXPECT_TRUE(
              session.is_true("SELECT total = (SELECT sum(v) FROM src WHERE g = 1) FROM sums WHERE g = 1"));
          session.run("COMMIT");
        });
      }
    });
  }
  writers.clear();
  EXPECT_EQ(number("SELECT total FROM sums WHERE g = 1"), 970 + 8 * 60);
}

TEST_F(ImmediateIsolation, ReadsHastenACalculatedSchedule) {
  set("pg_trickle.load_shed_threshold", "0");
  set("pg_trickle.default_schedule_seconds", "3600");
  run("SELECT pgtrickle.alter_stream_table('sums', schedule => 'calculated')");
  // One round could be the table's turn by chance.
  for (int round = 0; round < 3; ++round) {
    run("UPDATE src SET v = v + 1");
    EXPECT_TRUE(eventually([&] {
      // A session that has folded the changes already has no need of a refresh, and asks for none.
      connect().run("TABLE sums");
      return sums_read(folded(0));
    }));
  }
}

class ImmediateStandby : public ImmediateTest {
 protected:
  ImmediateStandby() : ImmediateTest(Settings{}) {}

  void catch_up(Session& standby) {
    run("CHECKPOINT");
    wait_until(standby,
               fmt::format("SELECT pg_last_wal_replay_lsn() >= '{}'", value("SELECT pg_current_wal_lsn()")));
  }
};

TEST_F(ImmediateStandby, FoldsWhatHasBeenReplayed) {
  const auto standby = cluster().create_standby();
  Session reader = standby->connect(database());
  Session open = connect();
  open.run("BEGIN; INSERT INTO src SELECT i, 1, i FROM generate_series(1000, 1899) i");
  run("UPDATE src SET g = 9 WHERE id < 4");
  catch_up(reader);
  EXPECT_TRUE(sums_read(reader, folded(3)));
  refresh("sums");
  open.run("COMMIT");
  catch_up(reader);
  reader.run("BEGIN");
  EXPECT_TRUE(sums_read(reader, folded(900)));
  // Replay must be able to truncate the buffers.
  EXPECT_EQ(reader.number("SELECT count(*) FROM pg_locks WHERE relation::regclass::text LIKE '%buffer%'"), 0);
  reader.run("COMMIT");

  run("CREATE PUBLICATION everything FOR ALL TABLES; DELETE FROM src WHERE id = 5");
  refresh("sums");
  run("DELETE FROM src WHERE id = 6");
  catch_up(reader);
  EXPECT_TRUE(sums_read(reader, by_query("a standby cannot read its unlogged stages")));
  EXPECT_EQ(reader.value("SELECT reads_folded, reads_by_query FROM pgtrickle.pg_stat_stream_tables"), "4|2");
  standby->promote();
  reader.run("DELETE FROM src WHERE id = 7");
  EXPECT_TRUE(sums_read(reader, by_query("it awaits a rebuild")));
}

TEST_F(ImmediateStandby, AConflictDuringAFoldEndsOnlyTheStatement) {
  run(R"(CREATE FUNCTION slow(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql SET search_path = pg_temp
           AS 'BEGIN IF n = -1 THEN PERFORM pg_sleep(60); END IF; RETURN n; END')");
  create("slowed", "SELECT g, sum(slow(v)) FROM src GROUP BY g", "IMMEDIATE");
  const auto standby = cluster().create_standby();
  standby->set("max_standby_streaming_delay", "0");
  Session reader = standby->connect(database());
  Session observer = standby->connect(database());
  run("INSERT INTO src VALUES (200, 1, -1)");
  catch_up(observer);
  reader.send("TABLE slowed");
  wait_until(observer, "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
  run("BEGIN; LOCK src; DELETE FROM src WHERE v = -1; COMMIT");
  EXPECT_TRUE(finish_fails(reader, "40001", "canceling statement due to conflict with recovery"));
  catch_up(observer);
  EXPECT_THAT(plan_of(reader, "TABLE sums"), HasSubstr(folded(2)));
}

}  // namespace
}  // namespace pg_trickle::test
