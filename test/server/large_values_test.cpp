// Values that are stored out of line.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class LargeValues : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE doc(id int, hits int, body text); ALTER TABLE doc ALTER body SET STORAGE EXTERNAL;"
        "INSERT INTO doc SELECT i, 0, repeat(md5(i::text), 10000) FROM generate_series(1, 4) i");
    create("digests", "SELECT id, hits, md5(body) FROM doc");
  }
};

TEST_F(LargeValues, AreNotCopiedByAnUpdateThatLeavesThemAlone) {
  run("UPDATE doc SET hits = hits + 1");
  EXPECT_EQ(value("SELECT pending_rows, buffer_bytes FROM pgtrickle.change_buffer_sizes()"), "4|8192");
  EXPECT_TRUE(refreshes("digests"));
}

TEST_F(LargeValues, AreFoundAfterTheyHaveLeftTheTable) {
  run("UPDATE doc SET hits = hits + 1");
  run("DELETE FROM doc WHERE id = 1; UPDATE doc SET body = body || 'x' WHERE id = 2");
  run("UPDATE doc SET body = body || '' WHERE id = 3; UPDATE doc SET hits = hits + 1");
  run("BEGIN; DELETE FROM doc WHERE id = 4; ROLLBACK");
  run("VACUUM doc");
  EXPECT_TRUE(refreshes("digests"));
}

TEST_F(LargeValues, NetAcrossASpill) {
  run("SET work_mem = '64kB'");
  for (int i = 0; i < 3; ++i) run("UPDATE doc SET hits = hits + 1");
  EXPECT_TRUE(refreshes("digests"));
}

}  // namespace
}  // namespace pg_trickle::test
