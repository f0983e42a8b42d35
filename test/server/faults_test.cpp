// pgbench while refreshes are cancelled, workers killed and the server crashed.
// PG_TRICKLE_FAULTS is the number of faults for each durability; PG_TRICKLE_SEED chooses them.
#include <random>

#include "support/bank.hpp"

namespace pg_trickle::test {
namespace {

class Faults : public BankTest, public testing::WithParamInterface<std::string> {
 protected:
  enum class Fault { Cancel, Terminate, KillWorker, Crash };
  static constexpr int kFaultKinds = 4;

  Faults()
      : BankTest({{"pg_trickle.change_buffer_durability", GetParam()},
                  {"pg_trickle.load_shed_threshold", "0"},
                  {"pg_trickle.max_refresh_cpu_share", "1"},
                  // Small batches make refreshes long enough to be hit in the middle.
                  {"pg_trickle.pipeline_batch_size", "3"}}) {}

  // A worker of this cluster, in the middle of a refresh if one is seen soon.
  std::string find_worker() {
    constexpr int kLooks = 2000;
    const std::string workers = "SELECT pid FROM pg_stat_activity WHERE backend_type LIKE 'pg\\_trickle%'";
    for (int look = 0; look < kLooks; ++look) {
      const Rows writing = run(workers + " AND backend_xid IS NOT NULL");
      if (!writing.empty()) return writing.front();
    }
    Rows any;
    EXPECT_TRUE(eventually(
        [&] { return AssertionResult(!(any = run(workers + " ORDER BY backend_start")).empty()); }));
    return any.at(0);
  }

  void inject(Fault fault) {
    const std::string worker = find_worker();
    switch (fault) {
      case Fault::Cancel:
        run(fmt::format("SELECT pg_cancel_backend({})", worker));
        break;
      case Fault::Terminate:
        run(fmt::format("SELECT pg_terminate_backend({})", worker));
        break;
      case Fault::KillWorker:
        // The server answers by ending every session, unless the worker had just left.
        if (Process("kill -KILL " + worker).wait().exit_code != 0) break;
        EXPECT_TRUE(fails(db(), "SELECT pg_sleep(10)", "08"));
        break;
      case Fault::Crash:
        cluster().crash();
        cluster().start();
        break;
    }
    ASSERT_TRUE(eventually([&] {
      reconnect();
      return testing::AssertionSuccess();
    }));
  }
};

TEST_P(Faults, LeaveEveryTableRight) {
  const long seed = environment_number("PG_TRICKLE_SEED", 1);
  std::mt19937 random(seed);
  open_bank("100ms");
  run("SELECT pgtrickle.alter_stream_table('active', visibility => 'progressive')");

  for (long round = 0; round < environment_number("PG_TRICKLE_FAULTS", kFaultKinds) && !HasFailure();
       ++round) {
    SCOPED_TRACE(fmt::format("fault {} of seed {}", round, seed));
    const std::int64_t strike_at = number("SELECT count(*) FROM pgbench_history") + 50 + random() % 200;
    Process clients(transfers("--rate=1000 --transactions=150"));
    wait_until(db(), fmt::format("SELECT count(*) >= {} FROM pgbench_history", strike_at));
    const auto fault = static_cast<Fault>(round % kFaultKinds);
    inject(fault);
    EXPECT_EQ(value("TABLE imbalance"), "0");
    const auto [exit_code, output] = clients.wait();
    EXPECT_TRUE(exit_code == 0 || fault == Fault::KillWorker || fault == Fault::Crash) << output;
    // Checked after every fault, since a later rebuild would hide a lost change.
    expect_books_to_balance();
  }
}

INSTANTIATE_TEST_SUITE_P(Buffers, Faults, testing::Values("logged", "unlogged"));

}  // namespace
}  // namespace pg_trickle::test
