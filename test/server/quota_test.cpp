// The quota of docs/multi-tenant.md, as that page's own examples set it up.
#include <fstream>
#include <list>

#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

// The examples create roles, so they get a cluster of their own.
class Quota : public OwnClusterTest {
 protected:
  void SetUp() override {
    OwnClusterTest::SetUp();
    run("DROP EXTENSION pg_trickle");
    std::ifstream page(PG_TRICKLE_SOURCE_DIR "/docs/multi-tenant.md");
    for (std::string line; std::getline(page, line);) {
      if (line != "```sql") continue;
      std::string example;
      while (std::getline(page, line) && line != "```") example += line + "\n";
      run(example);
    }
    run("RESET ROLE");
  }

  Session connect_as_tenant(int tenant) {
    Session session = connect();
    session.run(fmt::format("SET ROLE app; SET app.tenant = {}", tenant));
    return session;
  }

  static std::string upload(int bytes) {
    return fmt::format("INSERT INTO files VALUES (current_setting('app.tenant')::int, gen_random_uuid(), {})",
                       bytes);
  }
};

TEST_F(Quota, IsExactUnderConcurrency) {
  Session first = connect_as_tenant(1);
  Session second = connect_as_tenant(1);
  Session other = connect_as_tenant(2);
  EXPECT_EQ(first.value("TABLE storage"), "1|600");
  for (const std::string level : {"READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"}) {
    first.run("BEGIN;" + upload(300));
    second.send(fmt::format("BEGIN ISOLATION LEVEL {}; {}", level, upload(300)));
    wait_until_blocked(db(), second);
    other.run(upload(1));
    first.run("COMMIT");
    EXPECT_TRUE(finish_fails(second, level == "READ COMMITTED" ? "23514" : "40001")) << level;
    second.run("ROLLBACK; DELETE FROM files WHERE bytes = 300");
  }

  // Together these ask for twice what is left, beside refreshes.
  std::list<Session> writers;
  for (int i = 0; i < 4; ++i) {
    writers.push_back(connect_as_tenant(1));
    writers.back().send(
        fmt::format("DO $$ BEGIN FOR i IN 1..20 LOOP BEGIN {}; EXCEPTION WHEN check_violation THEN END; "
                    "COMMIT; END LOOP; END $$",
                    upload(10)));
  }
  while (std::ranges::any_of(writers, &Session::is_busy)) refresh("storage");
  for (Session& writer : writers) writer.finish();
  EXPECT_EQ(run("SELECT tenant, sum(bytes) FROM files GROUP BY 1 ORDER BY 1"), (Rows{"1|1000", "2|3"}));
  EXPECT_EQ(other.value("TABLE storage"), "2|3");
}

}  // namespace
}  // namespace pg_trickle::test
