// Answering queries where it meets the other features, and the server's.
#include "support/events.hpp"

namespace pg_trickle::test {
namespace {

const std::string kSum = "SELECT sum(n) FROM events";

TEST_F(Rewrites, MigrationsOfSourcesAreFollowed) {
  run(R"(
    CREATE FUNCTION weight(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN $1 + 1;
    CREATE VIEW heavy AS SELECT weight(n) FROM events WHERE n > 1)");
  const std::string query = "SELECT sum(weight) FROM heavy";
  run(offer_call("weights", query));
  Session cached = connect();
  cached.run("SET pg_trickle.rewrite = always; PREPARE q AS " + query);
  for (const char* change :
       {"CREATE OR REPLACE FUNCTION weight(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN $1 + 2",
        "CREATE OR REPLACE VIEW heavy AS SELECT weight(n) FROM events WHERE n > 2",
        "ALTER TABLE events RENAME n TO m; ALTER TABLE events ADD n int DEFAULT 9",
        "CREATE TABLE more_events () INHERITS (events); INSERT INTO more_events VALUES (0, 0, 'k', 8)",
        "ALTER TABLE events DISABLE TRIGGER ALL; DELETE FROM events WHERE id < 9; "
        "ALTER TABLE events ENABLE TRIGGER ALL"}) {
    SCOPED_TRACE(change);
    EXPECT_TRUE(reads_table(executed_plan(cached, "EXECUTE q"), "weights"));
    run(change);
    EXPECT_EQ(cached.run("EXECUTE q"), run("SET pg_trickle.rewrite = off; " + query));
    refresh("weights");
    EXPECT_TRUE(is_answered(db(), query, "weights"));
  }
  EXPECT_TRUE(is_answered(db(), "SELECT sum(weight(m)) FROM ONLY events WHERE m > 2", ""));
}

TEST_F(Rewrites, PartitionsAndChainsAreSources) {
  run(R"(
    CREATE TABLE parts (LIKE events) PARTITION BY LIST (tenant);
    CREATE TABLE part0 PARTITION OF parts FOR VALUES IN (0);
    CREATE TABLE part1 PARTITION OF parts DEFAULT;
    INSERT INTO parts TABLE events)");
  run(offer_call("totals", "SELECT tenant, kind, sum(n) FROM parts GROUP BY 1, 2") + ";" +
      offer_call("peaks", "SELECT kind, max(sum) FROM totals GROUP BY 1"));
  run("UPDATE parts SET tenant = 0 WHERE id < 5");
  EXPECT_TRUE(is_answered(db(), "SELECT sum(n) FROM parts WHERE tenant = 0", "totals"));
  EXPECT_TRUE(is_answered(db(), "SELECT max(sum) FROM totals", "peaks"));
  EXPECT_TRUE(is_answered(db(), "SELECT sum(n) FROM part0", ""));
  run("ALTER TABLE parts DETACH PARTITION part1");
  EXPECT_TRUE(is_answered(db(), "SELECT sum(n) FROM parts", ""));
  refresh("totals");
  EXPECT_TRUE(is_answered(db(), "SELECT sum(n) FROM parts", "totals"));
}

TEST_F(Rewrites, MaterializedViewsAreAnsweredButStreamTablesAreNot) {
  run(offer_call("totals", kTotals));
  run("SET pg_trickle.rewrite = always; CREATE MATERIALIZED VIEW saved AS " + kTotals +
      "; CREATE UNIQUE INDEX ON saved (tenant, kind); DELETE FROM events WHERE id < 5");
  run("REFRESH MATERIALIZED VIEW CONCURRENTLY saved");
  create("recomputed", kSum, "FULL");
  run("DELETE FROM events WHERE id = 5; REFRESH MATERIALIZED VIEW saved");
  refresh("recomputed");
  run("SET pg_trickle.rewrite = off");
  EXPECT_EQ(rewrites("totals"), 3);
  EXPECT_TRUE(equals_query(db(), "saved", kTotals));
  EXPECT_TRUE(is_right("recomputed"));
}

TEST_F(Rewrites, ParallelPlansKeepTheirWorkers) {
  run(offer_call("totals", kTotals));
  run(R"(
    CREATE TABLE tenants AS SELECT g % 4 AS tenant FROM generate_series(1, 40) g;
    CREATE FUNCTION total_of(int) RETURNS bigint STABLE PARALLEL SAFE LANGUAGE plpgsql
    AS 'BEGIN RETURN (SELECT sum(n) FROM events WHERE tenant = $1); END';
    DELETE FROM events WHERE id < 5;
    SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0)");
  const std::string both = "SELECT (SELECT count(*) FROM tenants), sum(n) FROM events";
  EXPECT_TRUE(is_answered(db(), both, "totals"));
  EXPECT_THAT(executed_plan(db(), both), HasSubstr("Gather"));
  // The leader has the function's plan from before.
  run("SELECT total_of(1) FROM generate_series(1, 9)");
  EXPECT_TRUE(is_answered(db(), "SELECT sum(total_of(tenant)) FROM tenants", ""));
}

TEST_F(Rewrites, TriggersAndFunctionsSeeTheWritesThatTheyDid) {
  run(offer_call("totals", kTotals));
  run(R"(
    CREATE TABLE seen (id serial, total bigint);
    CREATE FUNCTION note_total() RETURNS trigger LANGUAGE plpgsql AS
    'DECLARE total bigint := (SELECT sum(n) FROM events); BEGIN INSERT INTO seen (total) VALUES (total); RETURN NEW; END';
    CREATE TRIGGER early BEFORE UPDATE ON events FOR EACH ROW EXECUTE FUNCTION note_total();
    CREATE TRIGGER late AFTER UPDATE ON events FOR EACH ROW EXECUTE FUNCTION note_total();
    CREATE FUNCTION bump(int) RETURNS int LANGUAGE sql AS 'UPDATE events SET n = n + 10 WHERE id <= $1 RETURNING 1')");
  const auto seen_under = [&](const std::string& setting) {
    run("BEGIN; SET LOCAL pg_trickle.rewrite = " + setting);
    Rows rows =
        run("SELECT bump(g), (SELECT sum(n) FROM events WHERE tenant = g) FROM generate_series(1, 2) g");
    rows.push_back(value("SELECT array_agg(total ORDER BY id) FROM seen"));
    run("ROLLBACK");
    return rows;
  };
  EXPECT_EQ(seen_under("always"), seen_under("off"));
  EXPECT_GT(rewrites("totals"), 1);
}

class RewritesElsewhere : public Rewrites {
 protected:
  RewritesElsewhere() : Rewrites(Settings{}) {}
};

TEST_F(RewritesElsewhere, AStandbyAndARestoredDumpAnswerToo) {
  run(offer_call("totals", kTotals));
  run("CREATE MATERIALIZED VIEW saved AS " + kSum + "; DELETE FROM events WHERE id < 5");
  const auto standby = cluster().create_standby();
  Session reader = standby->connect(database());
  EXPECT_TRUE(is_answered(reader, kSum, "totals"));

  // The dump has the stored rows, which are out of date.
  run("CREATE DATABASE restored");
  shell(fmt::format(
      "pg_dump '{}' | PGOPTIONS='-c pg_trickle.rewrite=always' psql -X --set=ON_ERROR_STOP=1 '{}'",
      conninfo(), cluster().conninfo("restored")));
  Session restored = cluster().connect("restored");
  EXPECT_EQ(restored.value("TABLE saved"), value(kSum));
  EXPECT_EQ(restored.value("SET pg_trickle.rewrite = always; " + kSum), value(kSum));
  restored.run(refresh_call("totals"));
  EXPECT_TRUE(is_answered(restored, kSum, "totals"));
}

}  // namespace
}  // namespace pg_trickle::test
