// When a stream table that matches is used: the costs, the reader's settings, and falling back.
#include "support/events.hpp"

namespace pg_trickle::test {
namespace {

TEST_F(Rewrites, ThePropertyIsKeptAndChecked) {
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.create_stream_table('t', 'TABLE events', rewrite => true)",
                    "22023", "IMMEDIATE"));
  create("totals", kTotals, "IMMEDIATE");
  run("PREPARE q AS " + kTotals);
  EXPECT_TRUE(is_answered(db(), "EXECUTE q", ""));
  EXPECT_EQ(verdict_on(db(), kTotals, "totals"), "its rewrite property is off");
  connect().run("SELECT pgtrickle.alter_stream_table('totals', rewrite => true)");
  EXPECT_TRUE(reads_table(executed_plan(db(), "EXECUTE q"), "totals"));
  EXPECT_EQ(rewrites("totals"), 1);
  EXPECT_THAT(run("EXPLAIN " + kTotals)[0], HasSubstr("on totals"));
  EXPECT_EQ(rewrites("totals"), 1);
  EXPECT_EQ(value("SELECT rewrite FROM pgtrickle.pgt_stream_tables"), "t");
  EXPECT_THAT(value("SELECT pgtrickle.get_stream_table_def('totals')"), HasSubstr("rewrite => true"));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.alter_stream_table('totals', refresh_mode => 'AUTO')", "22023",
                    "rewrite => false"));
  // A table is never compared with itself, nor rebuilt from itself.
  run("UPDATE events SET n = 50 WHERE id = 1; SELECT pgtrickle.repair_stream_table('totals')");
  EXPECT_EQ(value("SELECT * FROM pgtrickle.verify_stream_table('totals')"), "0|0");
  EXPECT_EQ(rewrites("totals"), 1);
  const Rows expected = run(kTotals + " ORDER BY 1, 2");
  run("PREPARE sorted AS " + kTotals + " ORDER BY 1, 2; EXECUTE sorted");
  connect().run("SELECT pgtrickle.alter_stream_table('totals', " +
                literal("SELECT tenant, kind, sum(id) FROM events GROUP BY tenant, kind") + ")");
  EXPECT_EQ(run("EXECUTE sorted"), expected);
  connect().run("DROP TABLE totals");
  EXPECT_EQ(run("EXECUTE sorted"), expected);
}

TEST_F(Rewrites, TheCheapestPlanIsChosen) {
  run("INSERT INTO events SELECT g, g % 3, 'k' || g % 2, g FROM generate_series(100, 6000) g");
  run(offer_call("totals", kTotals));
  run(offer_call("copied", "SELECT id, tenant, kind, n FROM events"));
  run("ANALYZE events, totals, copied");
  EXPECT_EQ(verdict_on(db(), kTotals, "totals"), "used");
  EXPECT_EQ(verdict_on(db(), kTotals, "copied"), "another stream table answers instead");
  EXPECT_EQ(verdict_on(db(), "SELECT n FROM events WHERE id = 5", "copied"),
            "the query is cheaper without it");
  EXPECT_EQ(verdict_on(db(), "SELECT max(at) FROM events", "copied"),
            "it lacks a column from which to compute events.at");
  run("SET pg_trickle.rewrite = off");
  EXPECT_EQ(verdict_on(db(), kTotals, "totals"), "pg_trickle.rewrite is off");
  // A miss is remembered, but not for other constants.
  run(offer_call("large", "SELECT at, n FROM events WHERE n > 10"));
  EXPECT_TRUE(is_answered(db(), "SELECT at FROM events WHERE n > 3", ""));
  EXPECT_TRUE(is_answered(db(), "SELECT at FROM events WHERE n > 30", "large"));
  run(offer_call("early", "SELECT min(at) FROM events WHERE id = 7") +
      "; CREATE VIEW renamed(x, y) AS SELECT id, at FROM events");
  EXPECT_TRUE(is_answered(db(), "SELECT min(y) FROM renamed WHERE x = 8", ""));
  EXPECT_TRUE(is_answered(db(), "SELECT min(y) FROM renamed WHERE x = 7", "early"));
}

TEST_F(Rewrites, ACachedPlanFallsBackAsItStarts) {
  const std::string days = "SELECT at::date, sum(100 / (n + 1)) FROM events GROUP BY 1";
  run(offer_call("totals", kTotals) + ";" + offer_call("days", days));
  run("PREPARE q AS " + kTotals + "; PREPARE d AS " + days);
  ASSERT_TRUE(is_answered(db(), "EXECUTE q", "totals"));
  ASSERT_TRUE(is_answered(db(), "EXECUTE d", "days"));
  // Nothing here changes pg_trickle.rewrite, which would drop the plans.
  const auto serves = [&](const std::string& query) { return reads_table(executed_plan(db(), query), ""); };
  run("SET TimeZone = 'Asia/Tokyo'");
  EXPECT_FALSE(serves("EXECUTE d"));
  EXPECT_TRUE(serves("EXECUTE q"));
  EXPECT_EQ(verdict_on(db(), days, "days"), "it was created under another TimeZone");
  run("SET TimeZone = 'Etc/UTC'");
  EXPECT_TRUE(serves("EXECUTE d"));
  EXPECT_FALSE(
      serves("SELECT set_config('TimeZone', 'Asia/Tokyo', true), (SELECT max(at::date) FROM events)"));

  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  EXPECT_FALSE(serves("EXECUTE q"));
  run("COMMIT; SET statement_timeout = '20s'");

  // The application does not wait for a table that it does not name.
  Session other = connect();
  other.run("BEGIN; REINDEX TABLE totals");
  EXPECT_FALSE(serves("EXECUTE q"));
  EXPECT_FALSE(serves(kTotals));
  EXPECT_THAT(verdict_on(db(), kTotals, "totals"), HasSubstr("locked"));
  other.run("ROLLBACK");
  EXPECT_TRUE(serves("EXECUTE q"));

  // The delta fails, and the reader gets the error of its own query.
  run("UPDATE events SET n = -1 WHERE id = 1");
  EXPECT_TRUE(fails(db(), "EXECUTE d", "22012", "division by zero"));
  EXPECT_TRUE(is_answered(
      db(), "SELECT at::date, sum(100 / (n + 1)) FROM events WHERE at::date + 0 > '2024-01-01' GROUP BY 1",
      ""));

  run("TRUNCATE events; INSERT INTO events VALUES (1, 1, 'k', 1)");
  EXPECT_TRUE(is_answered(db(), "EXECUTE q", ""));
  EXPECT_THAT(verdict_on(db(), kTotals, "totals"), HasSubstr("rebuild"));
  refresh("totals");
  EXPECT_TRUE(serves("EXECUTE q"));
}

TEST_F(Rewrites, AKeyThatComesLateCannotMakeAQueryFail) {
  run(offer_call("totals", kTotals) + ";" +
      offer_call("shares", "SELECT tenant, count(*), sum(100 / (n + 1)) FROM events GROUP BY 1"));
  const auto for_each_tenant = [](const std::string& aggregate) {
    return "SELECT (SELECT " + aggregate + " FROM events WHERE tenant = g) FROM generate_series(1, 2) g";
  };
  run("UPDATE events SET n = 5 WHERE id < 4");
  EXPECT_TRUE(is_answered(db(), for_each_tenant("count(*)"), "shares"));
  run("UPDATE events SET n = -1 WHERE id = 1");
  EXPECT_TRUE(is_answered(db(), for_each_tenant("count(*)"), ""));
  // A query that cannot fail waits for its key, and leaves the other keys' changes alone.
  run("UPDATE events SET n = 0 WHERE tenant = 0; SET pg_trickle.rewrite = always");
  EXPECT_THAT(executed_plan(db(), "SELECT sum(n) FROM events WHERE tenant = (SELECT 2)"),
              HasSubstr("Changes Folded: 1\n"));
}

TEST_F(Rewrites, SnapshotsWritesAndCursorsSeeWhatTheyDid) {
  Session old = connect();
  old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
  run("UPDATE events SET n = 9 WHERE id < 5");
  run(offer_call("totals", kTotals));
  EXPECT_TRUE(is_answered(old, kTotals, ""));
  old.run("COMMIT");

  // Nor does a constraint hold for a snapshot that is older than it.
  run(offer_call("kinds", "SELECT kind, count(*) FROM events GROUP BY kind") +
      "; UPDATE events SET at = NULL WHERE id = 1");
  old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
  run("UPDATE events SET at = now() WHERE id = 1; ALTER TABLE events ALTER at SET NOT NULL");
  EXPECT_TRUE(is_answered(old, "SELECT count(at) FROM events", ""));
  old.run("COMMIT");

  run("BEGIN; DELETE FROM events WHERE id < 9");
  EXPECT_TRUE(is_answered(db(), kTotals, "totals"));
  const std::string sum = value("SELECT sum(n) FROM events");
  EXPECT_EQ(value("WITH gone AS (DELETE FROM events WHERE id < 20) SELECT sum(n) FROM events"), sum);
  EXPECT_FALSE(
      reads_table(executed_plan(db(), "INSERT INTO events SELECT 0, 0, 'k', sum(n), now() FROM events"), ""));
  run("DECLARE sums CURSOR FOR " + kTotals + " ORDER BY 1, 2");
  const Rows rows = run("FETCH ALL FROM sums");
  EXPECT_EQ(value("FETCH PRIOR FROM sums"), rows.back());
  run("COMMIT");
  run(offer_call("copied", "SELECT id, n FROM events"));
  EXPECT_TRUE(is_answered(db(), "SELECT id FROM events FOR UPDATE", ""));
  EXPECT_TRUE(is_answered(db(), "SELECT id, ctid FROM events", ""));
  run("BEGIN; DECLARE each_row CURSOR FOR SELECT id FROM events; FETCH each_row; DELETE FROM events WHERE "
      "CURRENT OF each_row; COMMIT");

  // Other sessions' queries do not take in a temporary child.
  run("CREATE TEMP TABLE more_events () INHERITS (events); INSERT INTO more_events VALUES (0, 9, 'k', 1, "
      "now())");
  EXPECT_TRUE(is_answered(db(), kTotals, ""));
}

TEST_F(Rewrites, AFunctionThatAsksTheSessionIsNotBelieved) {
  run(R"(
    CREATE FUNCTION who(int) RETURNS text IMMUTABLE LANGUAGE sql RETURN current_setting('application_name') || $1;
    CREATE FUNCTION factor() RETURNS int IMMUTABLE LANGUAGE sql RETURN 2;
    CREATE FUNCTION scaled(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 * factor()';
    CREATE SCHEMA other;
    CREATE FUNCTION other.factor() RETURNS int IMMUTABLE LANGUAGE sql RETURN 3)");
  const std::string scaled = "SELECT sum(scaled(n)) FROM events";
  run(offer_call("scaled", scaled));
  EXPECT_TRUE(is_answered(db(), scaled, "scaled"));
  run("SET search_path = other, public");
  EXPECT_TRUE(is_answered(db(), scaled, ""));
  const std::string named = "SELECT max(who(n)) FROM events";
  run("RESET search_path; " + offer_call("named", named));
  EXPECT_THAT(verdict_on(db(), named, "named"), HasSubstr("who(integer)"));
}

}  // namespace
}  // namespace pg_trickle::test
