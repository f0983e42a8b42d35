// A scan reads a partition that has come back, even on a snapshot from while it was away.
#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

class ReturningPartition : public ImmediateTest, public testing::WithParamInterface<const char*> {
 protected:
  static constexpr const char* kTotal = "SELECT sum(v) FROM events";

  // Leaves db() with a snapshot that sees a change to the detached table, and not its return.
  void SetUp() override {
    ImmediateTest::SetUp();
    run(R"(CREATE TABLE events(k int, v int) PARTITION BY LIST (k);
           CREATE TABLE stays PARTITION OF events FOR VALUES IN (0);
           CREATE TABLE branch PARTITION OF events FOR VALUES IN (1) PARTITION BY LIST (k);
           CREATE TABLE leaf PARTITION OF branch FOR VALUES IN (1);
           INSERT INTO events VALUES (0, 1), (1, 10))");
    create("total", kTotal, "IMMEDIATE");
    const std::string detach = GetParam();
    const bool whole_branch = detach.starts_with("events");
    Session other = connect();
    other.run("ALTER TABLE " + detach);
    wait_until(other, "SELECT count(*) = 0 FROM pg_trigger WHERE tgrelid = 'leaf'::regclass");
    other.run("UPDATE leaf SET v = 100");
    run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
    other.run(fmt::format("ALTER TABLE {} FOR VALUES IN (1)",
                          whole_branch ? "events ATTACH PARTITION branch" : "branch ATTACH PARTITION leaf"));
  }
};

TEST_P(ReturningPartition, IsReadAsItsQueryReadsIt) {
  EXPECT_EQ(number("TABLE total"), 101);
  EXPECT_TRUE(reads(db(), "total", kTotal, "Query Run Because"));
}

TEST_P(ReturningPartition, IsRefreshedAsItsQueryReadsIt) {
  refresh("total");
  EXPECT_NE(last_action(db(), "total"), "NO_DATA");
  EXPECT_EQ(number("TABLE total"), 101);
  run("COMMIT; INSERT INTO events VALUES (1, 1000)");
  EXPECT_TRUE(refreshes("total", ""));
}

INSTANTIATE_TEST_SUITE_P(After, ReturningPartition,
                         testing::Values("branch DETACH PARTITION leaf", "events DETACH PARTITION branch",
                                         "branch DETACH PARTITION leaf CONCURRENTLY"));

}  // namespace
}  // namespace pg_trickle::test
