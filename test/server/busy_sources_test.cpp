// Capture starts, widens and resumes on sources that are never without a writer, and delays none of them.
#include <array>
#include <atomic>
#include <thread>

#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

// Two sessions that each commit only once the other has written, so that one always holds its locks.
class OverlappingWriters {
 public:
  OverlappingWriters(Session first, Session second, const std::string& write)
      : sessions_{std::move(first), std::move(second)}, begin_("BEGIN; " + write) {
    for (Session& session : sessions_) session.run("SET lock_timeout = '50ms'");
    sessions_[0].run(begin_);
    thread_ = std::thread([this] { take_turns(); });
  }
  ~OverlappingWriters() { stop(); }

  void wait_for_a_commit() {
    const int before = commits_;
    EXPECT_TRUE(eventually([&] { return AssertionResult(commits_ > before + 1 || stopping_); }));
  }

  // Returns the error that ended the writing early, if one did.
  std::string stop() {
    stopping_ = true;
    if (thread_.joinable()) thread_.join();
    return error_;
  }

 private:
  void take_turns() {
    try {
      for (; !stopping_; ++commits_) {
        sessions_[(commits_ + 1) % 2].run(begin_);
        sessions_[commits_ % 2].run("SELECT pg_sleep(0.01); COMMIT");
      }
      sessions_[commits_ % 2].run("COMMIT");
    } catch (const SqlError& error) {
      error_ = error.what();
      stopping_ = true;
      for (Session& session : sessions_) session.send("ROLLBACK");
    }
  }

  std::array<Session, 2> sessions_;
  std::string begin_;
  std::string error_;
  std::atomic<int> commits_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

class BusySources : public DatabaseTest {
 protected:
  static constexpr const char* kWrite = "INSERT INTO t VALUES (1, 1)";
  static constexpr const char* kSum = "SELECT sum(n) FROM t";

  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(g int, n int)");
  }

  void start_writers(const std::string& write = kWrite) {
    writers_ = std::make_unique<OverlappingWriters>(connect(), connect(), write);
  }
  void TearDown() override {
    writers_.reset();
    DatabaseTest::TearDown();
  }

  std::string next_action() {
    writers_->wait_for_a_commit();
    refresh("s");
    return last_action(db(), "s");
  }

  void expect_deltas_and_no_failed_write() {
    EXPECT_EQ(next_action(), "DIFFERENTIAL");
    writers_->wait_for_a_commit();
    EXPECT_EQ(writers_->stop(), "");
    EXPECT_TRUE(refreshes("s"));
  }

  void expect_to_be_named(const std::string& holder) {
    const std::string pattern = literal("\\m" + holder + "\\M");
    wait_until(db(), fmt::format("SELECT stale_reason ~ {} FROM pgtrickle.pgt_status()", pattern));
    wait_until(db(),
               fmt::format("SELECT bool_or(severity <> 'OK' AND detail ~ {}) FROM pgtrickle.health_check()",
                           pattern));
  }

  void expect_a_rebuild_and_then_deltas() {
    EXPECT_TRUE(refreshes("s", "REINITIALIZE"));
    run(kWrite);
    EXPECT_TRUE(refreshes("s"));
  }

 private:
  std::unique_ptr<OverlappingWriters> writers_;
};

TEST_F(BusySources, CaptureStarts) {
  start_writers();
  create("s", kSum);
  EXPECT_EQ(next_action(), "REINITIALIZE");
  expect_deltas_and_no_failed_write();
}

TEST_F(BusySources, CaptureStartsOnTwelveAtOnce) {
  Rows writes;
  Rows scans;
  for (int i = 0; i < 12; ++i) {
    run(fmt::format("CREATE TABLE t{}(n int)", i));
    writes.push_back(fmt::format("INSERT INTO t{0} VALUES ({0})", i));
    scans.push_back(fmt::format("TABLE t{}", i));
  }
  start_writers(fmt::format("{}", fmt::join(writes, "; ")));
  create("s", fmt::format("SELECT sum(n) FROM ({}) every", fmt::join(scans, " UNION ALL ")));
  EXPECT_EQ(next_action(), "REINITIALIZE");
  expect_deltas_and_no_failed_write();
}

TEST_F(BusySources, CaptureWidens) {
  create("narrow", kSum);
  start_writers();
  create("s", "SELECT g, sum(n) FROM t GROUP BY g");
  EXPECT_EQ(next_action(), "REINITIALIZE");
  expect_deltas_and_no_failed_write();
  EXPECT_TRUE(refreshes("narrow"));
}

TEST_F(BusySources, CaptureResumes) {
  create("s", kSum);
  // A writer is queued behind the change, so that no quiet moment follows it.
  Session first = connect();
  run("BEGIN; ALTER TABLE t DISABLE TRIGGER ALL");
  first.send(fmt::format("BEGIN; {}", kWrite));
  wait_until_blocked(db(), first);
  run("COMMIT");
  first.finish();
  start_writers();
  first.run("COMMIT");
  EXPECT_EQ(next_action(), "REINITIALIZE");
  // If it was that refresh which resumed capture, and not the scheduler, one more rebuild follows.
  next_action();
  expect_deltas_and_no_failed_write();
}

TEST_F(BusySources, CaptureReachesAnAttachedPartition) {
  run("CREATE TABLE p(g int, n int) PARTITION BY LIST (g); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);"
      "INSERT INTO t VALUES (2, 2)");
  create("s", "SELECT g, sum(n) FROM p GROUP BY g");
  start_writers("INSERT INTO p VALUES (1, 1)");
  run("ALTER TABLE p ATTACH PARTITION t FOR VALUES IN (2)");
  next_action();
  run("INSERT INTO p VALUES (2, 3); INSERT INTO t VALUES (2, 4)");
  expect_deltas_and_no_failed_write();
}

TEST_F(BusySources, ALongWriterIsNamedAndItsRowsAreNotLost) {
  Session writer = connect();
  writer.run(fmt::format("BEGIN; {}", kWrite));
  create("s", kSum);
  expect_to_be_named(std::to_string(writer.pid()));
  writer.run(fmt::format("{}; COMMIT", kWrite));
  expect_a_rebuild_and_then_deltas();
}

TEST_F(BusySources, APreparedWriterIsNamedAndItsRowsAreNotLost) {
  run(fmt::format("BEGIN; {}; PREPARE TRANSACTION 'busy'", kWrite));
  // A prepared transaction left behind would keep the database from being dropped.
  EXPECT_NO_THROW({
    create("s", kSum);
    EXPECT_TRUE(refreshes("s", ""));
    expect_to_be_named("prepared transaction");
  });
  run("COMMIT PREPARED 'busy'");
  expect_a_rebuild_and_then_deltas();
}

using SynchronousStandby = OwnClusterTest;

TEST_F(SynchronousStandby, ACreationThatWaitsForItHoldsNoWriterUp) {
  run("CREATE TABLE t(n int); SET synchronous_commit = local; SET lock_timeout = '1s'");
  set("synchronous_standby_names", "absent");
  Session creator = connect();
  creator.send(create_call("st", "TABLE t"));
  wait_until(db(), "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')");
  EXPECT_NO_THROW(run("INSERT INTO t VALUES (1)"));
  set("synchronous_standby_names", "");
  creator.finish();
  remember("st", "TABLE t");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
}

}  // namespace
}  // namespace pg_trickle::test
