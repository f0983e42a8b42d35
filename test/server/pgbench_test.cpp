// The product's main job: tables that follow pgbench by themselves.
#include <set>

#include "support/bank.hpp"

namespace pg_trickle::test {
namespace {

using Pgbench = BankTest;

TEST_F(Pgbench, TablesFollowByDeltasAndTheBooksAlwaysBalance) {
  // On a busy machine, deferral would outlast the run.
  set("pg_trickle.load_shed_threshold", "0");
  open_bank();
  const std::string started = value("SELECT now()");
  Process clients(transfers("--time=5"));
  wait_until(db(), "SELECT count(*) > 0 FROM pgbench_history");

  const std::string clients_are_running =
      "SELECT count(*) > 0 FROM pg_stat_activity WHERE application_name = 'pgbench'";
  std::set<std::string> totals_seen;
  EXPECT_TRUE(eventually([&] {
    EXPECT_EQ(value("TABLE imbalance"), "0");
    totals_seen.insert(value("SELECT sum(count) FROM transfers"));
    return AssertionResult(!db().is_true(clients_are_running));
  }));
  const auto [exit_code, output] = clients.wait();
  EXPECT_EQ(exit_code, 0) << output;
  EXPECT_GT(totals_seen.size(), 1) << "nothing was refreshed under load";

  expect_books_to_balance();
  for (const StreamTable& table : kStreamTables) {
    EXPECT_EQ(run(fmt::format("SELECT DISTINCT action FROM pgtrickle.get_refresh_history('{}') "
                              "WHERE start_time > '{}' AND status <> 'SKIPPED'",
                              table.name, started)),
              Rows{"DIFFERENTIAL"})
        << table.name;
  }
}

}  // namespace
}  // namespace pg_trickle::test
