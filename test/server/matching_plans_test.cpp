// When a stream table that matches is used: the costs, the reader's rights and settings, and falling back.
#include "support/rewrites.hpp"

namespace pg_trickle::test {
namespace {

const std::string kTotals = "SELECT tenant, kind, sum(n) FROM events GROUP BY tenant, kind";

class Rewrites : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(
      SET TimeZone = 'UTC';
      CREATE TABLE events (id int PRIMARY KEY, tenant int, kind text, n int, at timestamptz);
      INSERT INTO events SELECT g, g % 3, 'k' || g % 2, g % 7, timestamptz '2024-01-01' + g * interval '1 hour'
      FROM generate_series(1, 90) g)");
  }

  std::int64_t rewrites(const std::string& table) {
    return number("SELECT rewrites FROM pgtrickle.pg_stat_stream_tables WHERE relid = '" + table +
                  "'::regclass");
  }
};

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
}

TEST_F(Rewrites, TheReadersRightsAreThoseOnTheSources) {
  Session reader = connect_as_new_role("rewrite_reader");
  run("CREATE FUNCTION twice(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN $1 * 2");
  const std::string doubled = "SELECT kind, sum(twice(n)) FROM events GROUP BY kind";
  run(offer_call("totals", kTotals) + ";" + offer_call("doubled", doubled));
  reader.run("SET pg_trickle.rewrite = always; PREPARE q AS " + kTotals + "; PREPARE d AS " + doubled);
  for (const std::string& query :
       {kTotals, "EXPLAIN " + kTotals, "SELECT pgtrickle.explain_rewrite(" + literal(kTotals) + ")"})
    EXPECT_TRUE(fails(reader, query, "42501", "permission denied for table events"));
  run("GRANT SELECT (tenant, kind) ON events TO rewrite_reader");
  EXPECT_TRUE(fails(reader, "EXECUTE q", "42501", "table events"));
  EXPECT_TRUE(is_answered(reader, "SELECT DISTINCT tenant, kind FROM events", "totals"));
  run("GRANT SELECT ON events TO rewrite_reader");
  EXPECT_TRUE(is_answered(reader, "EXECUTE q", "totals"));
  EXPECT_TRUE(is_answered(reader, "EXECUTE d", "doubled"));
  EXPECT_TRUE(fails(reader, "TABLE totals", "42501"));
  run("REVOKE EXECUTE ON FUNCTION twice FROM PUBLIC");
  EXPECT_TRUE(fails(reader, "EXECUTE d", "42501", "function twice"));

  // A plan that one role has made is checked for the next.
  run("REVOKE SELECT ON events FROM rewrite_reader; SET pg_trickle.rewrite = always; PREPARE q AS " +
      kTotals + "; EXECUTE q");
  EXPECT_TRUE(fails(db(), "SET LOCAL ROLE rewrite_reader; EXECUTE q", "42501", "table events"));

  // The table's owner must own the sources.
  run("GRANT SELECT, TRIGGER ON events TO rewrite_reader");
  const std::string latest = "SELECT max(at) FROM events";
  reader.run(offer_call("foreign_owned", latest));
  EXPECT_TRUE(is_answered(db(), latest, ""));
  EXPECT_EQ(verdict_on(db(), latest, "foreign_owned"), "its owner does not own public.events");
  run("ALTER TABLE events OWNER TO rewrite_reader");
  refresh("foreign_owned");
  run("PREPARE l AS " + latest);
  EXPECT_TRUE(is_answered(db(), "EXECUTE l", "foreign_owned"));
  run("ALTER TABLE events OWNER TO postgres");
  EXPECT_FALSE(reads_table(executed_plan(db(), "EXECUTE l"), ""));
}

TEST_F(Rewrites, PoliciesMeetKeysAndComeFirst) {
  Session reader = connect_as_new_role("rewrite_tenant");
  run(R"(
    CREATE TABLE labels AS SELECT DISTINCT tenant, kind, kind || tenant AS label FROM events WHERE id < 6;
    ALTER TABLE events ENABLE ROW LEVEL SECURITY;
    ALTER TABLE labels ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON events USING (tenant = current_setting('app.tenant')::int);
    CREATE POLICY own ON labels USING (tenant = current_setting('app.tenant')::int);
    CREATE VIEW mine AS SELECT kind, sum(n) FROM events WHERE tenant::text = current_setting('app.tenant') GROUP BY kind;
    CREATE VIEW barred WITH (security_barrier) AS SELECT kind, n FROM events WHERE tenant = current_setting('app.tenant')::int;
    GRANT SELECT ON events, labels, mine, barred TO rewrite_tenant)");
  run(offer_call("totals", kTotals));
  run(offer_call(
      "inner_labels",
      "SELECT e.tenant, label, max(n) FROM events e JOIN labels l USING (tenant, kind) GROUP BY 1, 2"));
  run(offer_call(
      "outer_labels",
      "SELECT e.tenant, label, min(n) FROM events e LEFT JOIN labels l USING (tenant, kind) GROUP BY 1, 2"));
  run(offer_call("everyones", "SELECT kind, count(*) FROM events GROUP BY kind"));
  reader.run(R"(
    CREATE FUNCTION shown(anyelement) RETURNS boolean STABLE COST 0.0001 LANGUAGE plpgsql
    AS 'BEGIN RAISE NOTICE ''%'', $1; RETURN true; END';
    PREPARE q AS SELECT kind, sum(n) FROM events GROUP BY kind)");
  for (const char* tenant : {"0", "2", "7"}) {
    reader.run(fmt::format("SET app.tenant = {}", tenant));
    EXPECT_TRUE(is_answered(reader, "EXECUTE q", "totals"));
    EXPECT_TRUE(is_answered(reader, "SELECT label, max(n) FROM events JOIN labels USING (kind) GROUP BY 1",
                            "inner_labels"));
    EXPECT_TRUE(is_answered(
        reader, "SELECT label, min(n) FROM events LEFT JOIN labels USING (kind) GROUP BY 1", "outer_labels"));
    EXPECT_TRUE(is_answered(reader, "SELECT kind, sum(n) FROM barred GROUP BY 1", "totals"));
    EXPECT_TRUE(is_answered(reader, "SELECT kind, count(*) FROM events GROUP BY kind", ""));
  }
  // That tenant has no rows, so a function of the reader's must be shown none.
  for (const char* query :
       {"SELECT DISTINCT kind FROM events WHERE shown(tenant)", "SELECT * FROM mine WHERE shown(sum)",
        "SELECT kind FROM events GROUP BY tenant, kind HAVING shown(sum(n))"}) {
    EXPECT_TRUE(reads_table(executed_plan(reader, query), "")) << query;
    EXPECT_EQ(reader.take_notices(), "") << query;
  }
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
