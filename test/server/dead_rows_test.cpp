// health_check() names what keeps stream tables and their stages from being vacuumed.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class DeadRows : public DatabaseTest {
 protected:
  DeadRows() : DatabaseTest(Settings{{"max_prepared_transactions", "1"}, {"autovacuum", "off"}}) {}

  void churn() {
    for (int round = 0; round < 2; ++round) {
      run("UPDATE src SET v = v + 1");
      refresh("sums");
    }
    run("SELECT pg_stat_force_next_flush()");
  }
  static std::string health(Session& session) {
    return session.value(
        "SELECT severity, detail FROM pgtrickle.health_check() WHERE check_name = 'dead_rows'");
  }
};

TEST_F(DeadRows, TheTransactionThatKeepsThemIsNamed) {
  run("CREATE TABLE src AS SELECT i AS g, 1 AS v FROM generate_series(1, 600) i");
  create("sums", "SELECT g, sum(v) FROM src GROUP BY g");
  run("GRANT SELECT ON sums TO PUBLIC");
  Session reader = connect_as_new_role("dead_row_reader");
  Session report = connect();
  const std::string pid = report.value("SELECT pg_backend_pid()");
  report.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
  churn();
  EXPECT_THAT(health(db()), testing::StartsWith("OK")) << "no vacuum has met it yet";
  run("VACUUM");
  EXPECT_THAT(health(reader),
              HasSubstr("public.sums (2400 dead rows, kept by the transaction of process " + pid + ")"));
  report.run("COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()");
  churn();
  EXPECT_THAT(health(db()), testing::StartsWith("OK")) << "this one began after the vacuum";

  report.run("PREPARE TRANSACTION 'forgotten'");
  run("VACUUM");
  EXPECT_THAT(health(db()),
              testing::AllOf(testing::StartsWith("WARN"), HasSubstr("prepared transaction 'forgotten'")));
  run("ROLLBACK PREPARED 'forgotten'");
  EXPECT_THAT(health(db()), testing::StartsWith("OK"));
}

}  // namespace
}  // namespace pg_trickle::test
