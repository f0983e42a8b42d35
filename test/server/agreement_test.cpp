// Status, a read and a refresh find the same gaps, and give the same cause.
#include "support/immediate.hpp"
#include "support/ledger.hpp"

namespace pg_trickle::test {
namespace {

class Agreement : public ImmediateTest {
 protected:
  std::string stale_reason(const std::string& table) {
    return value(
        fmt::format("SELECT stale_reason FROM pgtrickle.pgt_status() WHERE name = 'public.{}'", table));
  }

  // In one transaction, so that maintenance mends nothing in between. Returns the cause.
  std::string agreed_cause(const std::string& table, const std::string& change) {
    SCOPED_TRACE(change);
    run("BEGIN;" + change);
    const std::string status = stale_reason(table);
    const std::string plan = plan_of(db(), "TABLE " + table);
    EXPECT_TRUE(is_right(table));
    EXPECT_TRUE(refreshes(table, "") && last_action(db(), table) != "DIFFERENTIAL");
    std::string cause =
        value(fmt::format("SELECT refresh_reason FROM pgtrickle.get_refresh_history('{}', 1)", table));
    run("ROLLBACK");
    EXPECT_THAT(status, testing::StartsWith("a rebuild: " + cause + ": "));
    EXPECT_THAT(plan, HasSubstr(by_query("it awaits a rebuild: " + cause + "\n")));
    return cause;
  }
};

TEST_F(Agreement, OnEveryCauseOfAGap) {
  connect_as_new_role("heir");
  run(R"(GRANT ALL ON src TO heir; CREATE UNLOGGED TABLE scratch(n int);
         CREATE TABLE parent(n int); CREATE TABLE child() INHERITS (parent);
         CREATE TEXT SEARCH CONFIGURATION ours (COPY = english);
         CREATE TABLE notes AS SELECT 'ours'::regconfig AS language, '7' AS body;
         CREATE FUNCTION twice(a int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN a * 2; END')");
  create("unlogged", "SELECT sum(n) FROM scratch", "IMMEDIATE");
  create("family", "SELECT sum(n) FROM parent", "IMMEDIATE");
  create("doubled", "SELECT twice(v) FROM src", "IMMEDIATE");
  create("words", "SELECT to_tsvector(language, body) FROM notes", "IMMEDIATE");
  for (const char* table : {"sums", "unlogged", "family", "doubled", "words"})
    EXPECT_EQ(stale_reason(table), "");

  struct Case {
    const char* table;
    std::string change;
    const char* cause;
  };
  const std::vector<Case> cases{
      {"sums", on_ledger("states", "UPDATE {} SET frontier = ARRAY[]::bigint[]"),
       "no record of an earlier refresh"},
      {"sums", "ALTER TABLE sums OWNER TO heir", "the stream table has a new owner"},
      {"unlogged", "DELETE FROM pgtrickle_store.crash_sentinels", "a crash or failover emptied"},
      {"sums", "TRUNCATE sums", "the stream table was truncated"},
      {"sums",
       "CREATE SUBSCRIPTION feed CONNECTION '' PUBLICATION feed WITH (connect = false, slot_name = NONE);"
       "INSERT INTO pg_subscription_rel SELECT oid, 'sums'::regclass, 'r' FROM pg_subscription "
       "WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())",
       "a subscription writes to the stream table"},
      {"sums", "DELETE FROM pgtrickle_store.sums_query_1", "was written to"},
      {"sums", "DROP TRIGGER pgtrickle_guard ON pgtrickle_store.sums_query_1", "was rewritten or replaced"},
      {"sums", "ALTER TABLE sums DISABLE TRIGGER ALL", "was switched off"},
      {"sums", "TRUNCATE src", "public.src was truncated or rewritten"},
      {"family", "CREATE TABLE newcomer() INHERITS (parent)", "became a partition or child"},
      {"family", "DROP TABLE child", "was detached or dropped"},
      {"family", "ALTER TABLE child NO INHERIT parent; ALTER TABLE child INHERIT parent", "joined or left"},
      {"doubled",
       "CREATE OR REPLACE FUNCTION twice(a int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN a * "
       "3; END'",
       "function twice(integer) was redefined"},
      {"words", "ALTER TEXT SEARCH CONFIGURATION ours DROP MAPPING FOR uint", "dictionary was redefined"},
      {"sums", on_ledger("captures", "DELETE FROM {}"), "changes to public.src were not being captured"},
  };
  for (const Case& gap : cases) EXPECT_THAT(agreed_cause(gap.table, gap.change), HasSubstr(gap.cause));

  // Whoever else finds a gap, be it a writer, maintenance or an earlier refresh, leaves its number in the
  // table's state. The first number that is no cause ends the list.
  std::set<std::string> causes;
  for (int number = 1; !causes.contains("something in the store could not be read"); ++number) {
    const std::string note = fmt::format("UPDATE {{}} SET gap = {}, gap_object = 'it'", number);
    ASSERT_TRUE(causes.insert(agreed_cause("sums", on_ledger("states", note))).second) << number;
  }
  EXPECT_GT(causes.size(), 30);
}

}  // namespace
}  // namespace pg_trickle::test
