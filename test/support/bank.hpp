// pgbench's tables with a typical set of stream tables on them, all on one-second schedules.
#pragma once

#include <array>

#include "support/database.hpp"

namespace pg_trickle::test {

class BankTest : public DatabaseTest {
 protected:
  using DatabaseTest::DatabaseTest;

  struct StreamTable {
    const char* name;
    const char* query;
  };
  static constexpr std::array<StreamTable, 5> kStreamTables{{
      {"active", "SELECT aid, abalance FROM pgbench_accounts WHERE abalance <> 0"},
      {"balances", "SELECT bid, sum(abalance) AS total FROM pgbench_accounts GROUP BY bid"},
      {"tellers", "SELECT tid, tbalance, bbalance FROM pgbench_tellers JOIN pgbench_branches USING (bid)"},
      {"transfers", "SELECT bid, count(*), sum(delta) AS total FROM pgbench_history GROUP BY bid"},
      {"imbalance",
       "SELECT b.total - coalesce(t.total, 0) AS amount "
       "FROM (SELECT sum(total) AS total FROM balances) b, (SELECT sum(total) AS total FROM transfers) t"},
  }};

  void open_bank(const std::string& schedule = "1s") {
    // A fiftieth of the accounts keeps rebuilds quick; transfers() draws from those that are left.
    shell(fmt::format("pgbench --initialize --quiet '{}'", conninfo()));
    run("DELETE FROM pgbench_accounts WHERE aid > 2000");
    run("VACUUM ANALYZE");
    for (const auto& [name, query] : kStreamTables) create(name, query, "DIFFERENTIAL", schedule);
  }

  // The command that runs pgbench's standard transaction with four clients.
  std::string transfers(const std::string& options) {
    return fmt::format(
        "pgbench --show-script=tpcb-like 2>&1 | sed 's/100000 \\* :scale/2000/' | "
        "pgbench --file=- --define=scale=1 --no-vacuum --client=4 {} '{}'",
        options, conninfo());
  }

  void expect_books_to_balance() {
    for (const StreamTable& table : kStreamTables) EXPECT_TRUE(becomes_right(table.name));
    EXPECT_EQ(value("TABLE imbalance"), "0");
  }
};

}  // namespace pg_trickle::test
