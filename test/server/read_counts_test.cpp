#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

using ReadCounts = ImmediateTest;
using testing::AllOf;

constexpr const char* kReadCounts =
    "SELECT reads_folded, reads_by_query, rewrites FROM pgtrickle.pg_stat_stream_tables WHERE name = "
    "'public.sums'";
constexpr const char* kReadHealth =
    "SELECT severity, detail FROM pgtrickle.health_check() WHERE check_name = 'immediate_reads'";

TEST_F(ReadCounts, CountEachStatementOnceAndWriteNothing) {
  EXPECT_EQ(value(kReadCounts), "0|0|0");
  run("TABLE sums; INSERT INTO src VALUES (101, 1, 1)");
  Session reader = connect();
  reader.run("BEGIN READ ONLY; SELECT * FROM sums a JOIN sums b USING (g); EXPLAIN TABLE sums");
  EXPECT_TRUE(reader.is_true("SELECT pg_current_xact_id_if_assigned() IS NULL"));
  reader.run("ROLLBACK");
  EXPECT_EQ(value(kReadCounts), "2|0|0");
  run("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE sums; COMMIT");
  refresh("sums");
  EXPECT_EQ(value(kReadCounts), "2|1|0");
  EXPECT_EQ(
      connect_as_new_role("counts_outsider").number("SELECT count(*) FROM pgtrickle.stream_table_reads()"),
      0);
}

TEST_F(ReadCounts, HealthCheckWarnsWhileReadsKeepRunningTheQuery) {
  create("above", "SELECT sum(total) FROM sums", "IMMEDIATE");
  const auto read = [&](const std::string& table, int times) {
    for (int i = 0; i < times; ++i) run("TABLE " + table);
  };
  run("SET default_transaction_isolation = serializable");
  read("sums", 9);
  EXPECT_THAT(value(kReadHealth), testing::StartsWith("OK|"));
  read("sums", 1);
  EXPECT_THAT(value(kReadHealth),
              AllOf(testing::StartsWith("WARN|"), HasSubstr("public.sums (10 of its last 10"),
                    HasSubstr("SERIALIZABLE; read at a lower isolation level")));
  run("RESET default_transaction_isolation");
  read("sums", 41);
  EXPECT_THAT(value(kReadHealth), testing::StartsWith("OK|"));
  run("TRUNCATE src");
  read("above", 10);
  EXPECT_THAT(value(kReadHealth),
              HasSubstr("public.sums runs its query, as it awaits a rebuild: public.src was "
                        "truncated"));
}

}  // namespace
}  // namespace pg_trickle::test
