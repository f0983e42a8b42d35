// The fixture of the tests of IMMEDIATE: a source, a table of its sums, and checks of how a read was
// answered.
#pragma once

#include "support/database.hpp"

namespace pg_trickle::test {

class ImmediateTest : public DatabaseTest {
 protected:
  using DatabaseTest::DatabaseTest;

  static constexpr const char* kSums = "SELECT g, sum(v) AS total, count(*) AS n FROM src GROUP BY g";

  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE src(id int PRIMARY KEY, g int, v int);"
        "INSERT INTO src SELECT i, i % 5, i FROM generate_series(1, 100) i");
    create("sums", kSums, "IMMEDIATE");
  }

  static std::string plan_of(Session& session, const std::string& sql) {
    return fmt::format("{}\n",
                       fmt::join(session.run("EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF) " + sql), "\n"));
  }

  // The table equals the query, and EXPLAIN ANALYZE says `how`.
  static AssertionResult reads(Session& session, const std::string& table, const std::string& query,
                               const std::string& how) {
    if (AssertionResult right = equals_query(session, table, query); !right) return right;
    const std::string plan = plan_of(session, "TABLE " + table);
    if (plan.find(how) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << table << " is right, but not with " << how << "\n" << plan;
  }
  static std::string folded(int changes) { return fmt::format("Changes Folded: {}\n", changes); }
  static std::string by_query(const std::string& why) { return "Query Run Because: " + why; }

  static AssertionResult sums_read(Session& session, const std::string& how) {
    return reads(session, "sums", kSums, how);
  }
  AssertionResult sums_read(const std::string& how) { return sums_read(db(), how); }

  // A statement gives the same for the table as for its query, which each stand for {0}.
  static void expect_as_view(Session& session, const std::string& statement,
                             const std::string& table = "sums", const std::string& query = kSums) {
    EXPECT_EQ(session.run(fmt::format(fmt::runtime(statement), table)),
              session.run(fmt::format(fmt::runtime(statement), "(" + query + ")")))
        << statement;
  }
};

}  // namespace pg_trickle::test
