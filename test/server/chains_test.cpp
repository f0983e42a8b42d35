// Stream tables on stream tables.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Chains : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE sale(shop int, amount int); INSERT INTO sale VALUES (1, 10), (1, 20), (2, 5)");
    create("by_shop", "SELECT shop, sum(amount) AS total FROM sale GROUP BY shop");
    create("large", "SELECT shop, total FROM by_shop WHERE total > 10");
    create("summary", "SELECT count(*), max(total) FROM large");
  }
};

TEST_F(Chains, UpstreamIsRefreshedFirst) {
  run("INSERT INTO sale VALUES (2, 50), (3, 1)");
  EXPECT_TRUE(refreshes("summary"));
  for (const char* upstream : {"by_shop", "large"}) {
    EXPECT_TRUE(is_right(upstream));
    EXPECT_EQ(last_action(db(), upstream), "DIFFERENTIAL");
  }
  EXPECT_EQ(value("TABLE summary"), "2|55");
}

TEST_F(Chains, DownstreamCatchesUpOnSeveralUpstreamRefreshes) {
  for (const char* change : {"INSERT INTO sale VALUES (3, 99)", "DELETE FROM sale WHERE shop = 1"}) {
    run(change);
    EXPECT_TRUE(refreshes("by_shop"));
  }
  EXPECT_EQ(value("TABLE summary"), "1|30");
  EXPECT_TRUE(refreshes("summary"));
  EXPECT_EQ(value("TABLE summary"), "1|99");
}

TEST_F(Chains, ATableCanReadASourceAndItsDescendant) {
  create("shares", "SELECT shop, amount, total FROM sale JOIN large USING (shop)");
  run("UPDATE sale SET amount = amount * 3");
  EXPECT_TRUE(refreshes("shares"));
  EXPECT_TRUE(is_right("by_shop"));
}

TEST_F(Chains, ARebuildUpstreamReachesTheEnd) {
  run("TRUNCATE sale, large; INSERT INTO sale VALUES (7, 70)");
  EXPECT_TRUE(refreshes("summary", ""));
  EXPECT_EQ(value("TABLE summary"), "1|70");
}

TEST_F(Chains, APausedUpstreamIsReadAsItStands) {
  run("SELECT pgtrickle.pause_stream_table('by_shop')");
  run("INSERT INTO sale VALUES (3, 99)");
  EXPECT_TRUE(refreshes("summary", ""));
  EXPECT_EQ(value("TABLE summary"), "1|30");
}

TEST_F(Chains, CyclesAreRefused) {
  run("CREATE VIEW disguised AS SELECT shop, total FROM large");
  for (const char* source : {"by_shop", "large", "disguised"}) {
    EXPECT_TRUE(fails(
        db(), fmt::format("SELECT pgtrickle.alter_stream_table('by_shop', query => 'TABLE {}')", source),
        "42", "by_shop"))
        << source;
  }
  run("INSERT INTO sale VALUES (3, 99)");
  EXPECT_TRUE(refreshes("summary"));
}

TEST_F(Chains, DroppingAnUpstreamNeedsCascade) {
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.drop_stream_table('by_shop')", "2BP01", "large"));
  run("SELECT pgtrickle.drop_stream_table('large', cascade => true)");
  EXPECT_EQ(run("SELECT name FROM pgtrickle.pgt_status()"), Rows{"public.by_shop"});
  EXPECT_EQ(value("SELECT to_regclass('summary')"), "");
}

TEST_F(Chains, TheTreeShowsEveryLevel) {
  const Rows nodes = run("SELECT node FROM pgtrickle.dependency_tree()");
  EXPECT_THAT(nodes, testing::UnorderedElementsAre("public.sale", "public.by_shop", "public.large",
                                                   "public.summary"));
  EXPECT_EQ(number("SELECT count(DISTINCT depth) FROM pgtrickle.dependency_tree()"), 4);
}

}  // namespace
}  // namespace pg_trickle::test
