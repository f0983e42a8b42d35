// What cannot be read in the store costs a rebuild, and is never a lasting error.
#include <fstream>

#include "support/database.hpp"
#include "support/ledger.hpp"

namespace pg_trickle::test {
namespace {

// The buffer of an unlogged source is a table, which a superuser can write to.
class Damage : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE UNLOGGED TABLE t(body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL");
    create("lengths", "SELECT count(*), sum(length(body)) FROM t");
  }

  // In `sql`, {0} is the segment that `write` went to.
  void write_then(const std::string& write, const std::string& sql) {
    run(write);
    const std::string segment =
        value(R"(SELECT oid::regclass FROM pg_class WHERE relname LIKE 'buffer\_%' AND relkind = 'r'
                                         ORDER BY pg_relation_size(oid) DESC LIMIT 1)");
    run(fmt::format(fmt::runtime(sql), segment));
  }

  void expect_repair() {
    EXPECT_TRUE(refreshes("lengths", "") && last_action(db(), "lengths") != "DIFFERENTIAL");
    EXPECT_TRUE(is_right("lengths"));
    EXPECT_TRUE(eventually([&] {
      run(kSmall);
      return refreshes("lengths");
    }));
  }

  static constexpr const char* kSmall = "INSERT INTO t VALUES ('small')";
  static constexpr const char* kLarge = "INSERT INTO t VALUES (repeat('x', 22000))";
};

// Maintenance can put a transaction's small records there, when it moves them from the intake.
TEST_F(Damage, RecordsBetweenThePiecesOfAnotherAreNone) {
  const std::string half = "INSERT INTO t VALUES (repeat('s', 3900));";
  write_then(half + half + kLarge, R"(
      WITH taken AS (DELETE FROM {0} WHERE ctid >= '(1,0)' RETURNING ctid AS place, payload, position('sssss' IN payload) > 0 AS small)
      INSERT INTO {0} SELECT payload FROM taken
      ORDER BY place <> (SELECT min(place) FROM taken WHERE NOT small), NOT small, place)");
  EXPECT_TRUE(refreshes("lengths"));
}

using DamagedDisk = OwnClusterTest;

TEST_F(DamagedDisk, APageThatFailsItsChecksumIsAGap) {
  run("CREATE TABLE t(body text)");
  create("lengths", "SELECT count(*), sum(length(body)) FROM t");
  run("INSERT INTO t SELECT repeat('x', 100) FROM generate_series(1, 300)");
  const std::string file =
      value(R"(SELECT pg_relation_filepath(oid) FROM pg_class WHERE relname LIKE 'buffer\_%'
                                    ORDER BY pg_relation_size(oid) DESC LIMIT 1)");
  cluster().stop();
  std::fstream(cluster().data_directory() + "/" + file).seekp(2 * 8192 - 100) << "damage";
  cluster().start();
  reconnect();
  EXPECT_TRUE(refreshes("lengths", "REINITIALIZE"));
  EXPECT_TRUE(eventually([&] {
    run("INSERT INTO t VALUES ('y')");
    return refreshes("lengths");
  }));
}

struct Harm {
  const char* name;
  const char* ledger;  // or null for the segment
  const char* sql;
};

class Damaged : public Damage, public testing::WithParamInterface<Harm> {};

TEST_P(Damaged, IsAGap) {
  const Harm& harm = GetParam();
  write_then(fmt::format("{}; {}", kSmall, kLarge), harm.ledger == nullptr ? harm.sql : "SELECT");
  if (harm.ledger != nullptr) run(on_ledger(harm.ledger, harm.sql));
  EXPECT_NO_THROW(run("SELECT pgtrickle.health_check(), pgtrickle.change_buffer_sizes()"));
  expect_repair();
}

INSTANTIATE_TEST_SUITE_P(
    Store, Damaged,
    testing::Values(Harm{"Row", nullptr, R"(INSERT INTO {0} VALUES ('\x0f8080'))"},
                    Harm{"NullRow", nullptr, "INSERT INTO {0} VALUES (NULL)"},
                    Harm{"Header", nullptr, "DELETE FROM {0}"},
                    Harm{"FirstPiece", nullptr,
                         "DELETE FROM {0} WHERE ctid = (SELECT min(ctid) FROM {0} WHERE position('xxxxx' IN "
                         "payload) > 0)"},
                    Harm{"LastPiece", nullptr,
                         "DELETE FROM {0} WHERE ctid = (SELECT max(ctid) FROM {0} WHERE position('xxxxx' IN "
                         "payload) > 0)"},
                    // Before the value come its header, its length, its tag and the kind of change.
                    Harm{"Record", nullptr,
                         "UPDATE {0} SET payload = set_byte(payload, position('small' IN payload) - 5, 9) "
                         "WHERE position('small' IN payload) > 0"},
                    Harm{"Value", nullptr,
                         "UPDATE {0} SET payload = set_byte(payload, position('small' IN payload) - 2, 252) "
                         "WHERE position('small' IN payload) > 0"},
                    Harm{"Frontier", "states", "UPDATE {0} SET frontier = ARRAY[1]"},
                    Harm{"Needs", "states", "UPDATE {0} SET needs = NULL"},
                    Harm{"Cause", "states", "UPDATE {0} SET gap = 9999"},
                    Harm{"Registry", "captures", "UPDATE {0} SET segments = segments[:2]"}),
    [](const auto& harm) { return harm.param.name; });

TEST_F(Damage, AQueuedBatchIsAGap) {
  run(kSmall);
  run(on_ledger("queue", "INSERT INTO {0} VALUES ('lengths'::regclass, 1, repeat('z', 100)::bytea)"));
  run(on_ledger("states", "UPDATE {0} SET queued_timestamp = now()"));
  expect_repair();
}

}  // namespace
}  // namespace pg_trickle::test
