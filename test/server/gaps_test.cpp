// What changes a result without a write is noticed, and the rebuild names its object and its cause.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Gaps : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(n int, words text); INSERT INTO t VALUES (1, 'running dogs')");
  }

  void expect_rebuild(const std::string& change, const std::string& reason) {
    SCOPED_TRACE(change);
    run(change);
    EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
    EXPECT_EQ(value("SELECT refresh_reason FROM pgtrickle.get_refresh_history('st', 1)"), reason);
  }
};

TEST_F(Gaps, OfASource) {
  create("st", "SELECT sum(n) FROM t");
  expect_rebuild("TRUNCATE t", "public.t was truncated or rewritten");
  expect_rebuild("CREATE TABLE child() INHERITS (t)", "public.child became a partition or child of a source");
  expect_rebuild("DROP TABLE child", "a partition or child of public.t was detached or dropped");
  // The lock keeps maintenance from starting the capture again before the refresh comes.
  run("BEGIN; ALTER TABLE t DISABLE TRIGGER ALL");
  Session holder = connect();
  holder.send("BEGIN; LOCK t IN SHARE UPDATE EXCLUSIVE MODE");
  wait_until_blocked(db(), holder);
  expect_rebuild("COMMIT", "changes to public.t were not being captured");
}

TEST_F(Gaps, OfTheStreamTable) {
  create("st", "SELECT sum(n) FROM t");
  expect_rebuild("TRUNCATE st", "the stream table was truncated");
  expect_rebuild("DELETE FROM pgtrickle_store.st_query_1",
                 "the stage pgtrickle_store.st_query_1 was written to");
  connect_as_new_role("heir");
  expect_rebuild("GRANT ALL ON t TO heir; ALTER TABLE st OWNER TO heir", "the stream table has a new owner");
}

TEST_F(Gaps, WhatAFunctionsBodyNames) {
  run(R"(CREATE TEXT SEARCH CONFIGURATION ours (COPY = english);
         CREATE FUNCTION twice(a int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT a * 2';
         CREATE OPERATOR %% (RIGHTARG = int, FUNCTION = twice);
         CREATE FUNCTION summary(n int, words text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS
           $$ BEGIN RETURN (%% n)::text || to_tsvector('public.ours', words)::text; END $$)");
  create("st", "SELECT summary(n, words) FROM t");
  expect_rebuild(
      "CREATE OR REPLACE FUNCTION twice(a int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT a * 3'",
      "function twice(integer) was redefined");
  expect_rebuild("ALTER TEXT SEARCH CONFIGURATION ours ALTER MAPPING FOR asciiword WITH simple",
                 "a text search configuration or dictionary was redefined");
}

TEST_F(Gaps, HowATypeIsTurnedIntoJson) {
  run(R"(CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE pair AS (x int);
         ALTER TABLE t ADD m mood DEFAULT 'calm', ADD p pair DEFAULT ROW(1))");
  create("st", "SELECT to_jsonb(t) FROM t");
  expect_rebuild("ALTER TYPE pair RENAME ATTRIBUTE x TO y", "type pair was redefined");
  expect_rebuild(
      "CREATE FUNCTION as_json(mood) RETURNS json IMMUTABLE RETURN '7'::json;"
      "CREATE CAST (mood AS json) WITH FUNCTION as_json",
      "type mood was redefined");
}

TEST_F(Gaps, TheNameOfAnObjectIsNeverTakenForFixed) {
  run("CREATE TABLE link(target regclass)");
  for (const char* value :
       {"to_jsonb(link)", "link::text", "'on ' || target", "jsonb_agg(target)", "to_json(ROW(target))"})
    EXPECT_TRUE(fails(db(), create_call("st", fmt::format("SELECT {} FROM link", value)), "0A000")) << value;
}

TEST_F(Gaps, AStreamTablesColumnCannotBeReplacedByOneOfTheSameType) {
  create("st", "SELECT n FROM t");
  EXPECT_TRUE(fails(db(), "ALTER TABLE st ALTER n TYPE int USING 0", "0A000"));
  EXPECT_TRUE(fails(db(), "ALTER TABLE st DROP n, ADD n int", "0A000"));
}

TEST_F(Gaps, ASubscriptionThatWritesToTheStreamTable) {
  create("st", "SELECT n FROM t");
  run(R"(CREATE SUBSCRIPTION feed CONNECTION '' PUBLICATION feed WITH (connect = false, slot_name = NONE);
         INSERT INTO pg_subscription_rel SELECT oid, 'st'::regclass, 'r' FROM pg_subscription)");
  expect_rebuild("SELECT", "a subscription writes to the stream table");
  expect_rebuild("DROP SUBSCRIPTION feed", "a subscription writes to the stream table");
  EXPECT_TRUE(refreshes("st", "NO_DATA"));
}

}  // namespace
}  // namespace pg_trickle::test
