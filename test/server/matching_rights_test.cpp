// A reader needs the rights that it always did, and learns nothing from the table that answers it.
#include "support/events.hpp"

namespace pg_trickle::test {
namespace {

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
  run(offer_call("labelled",
                 "SELECT e.tenant, id, label FROM events e LEFT JOIN labels l USING (tenant, kind)"));
  // That tenant has no rows, so a function of the reader's must be shown none.
  for (const char* query : {"SELECT DISTINCT kind FROM events WHERE shown(tenant)",
                            "SELECT label FROM events LEFT JOIN labels USING (kind) WHERE shown(id)::int = 1",
                            "SELECT * FROM mine WHERE shown(sum)",
                            "SELECT kind FROM events GROUP BY tenant, kind HAVING shown(sum(n))"}) {
    EXPECT_TRUE(reads_table(executed_plan(reader, query), "")) << query;
    EXPECT_EQ(reader.take_notices(), "") << query;
  }
}

TEST_F(Rewrites, HiddenRowsReachNoFunctionOfTheReaders) {
  Session reader = connect_as_new_role("rewrite_curious");
  run(R"(
    UPDATE events SET n = 1000 WHERE tenant <> 1;
    CREATE FUNCTION loud(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RAISE NOTICE ''%'', $1; RETURN $1; END';
    CREATE VIEW own_rows WITH (security_barrier) AS SELECT id, n FROM events WHERE tenant + 0 = 1;
    CREATE VIEW own_sums WITH (security_barrier) AS SELECT kind, sum(n) FROM events GROUP BY tenant, kind HAVING tenant + 0 = 1;
    CREATE VIEW own_peak WITH (security_barrier) AS SELECT max(loud(n)) FROM events WHERE tenant + 0 = 1;
    CREATE VIEW as_reader WITH (security_invoker) AS SELECT sum(n) FROM events;
    GRANT SELECT ON own_rows, own_sums, own_peak, as_reader TO rewrite_curious)");
  // The planner would call the operator on a column's statistics.
  reader.run(R"(
    CREATE FUNCTION shown(bigint, bigint) RETURNS boolean STABLE STRICT COST 0.0001 LANGUAGE plpgsql
    AS 'BEGIN RAISE NOTICE ''%'', $1; RETURN true; END';
    CREATE OPERATOR <<< (FUNCTION = shown, LEFTARG = bigint, RIGHTARG = bigint, RESTRICT = scalarltsel))");
  for (const auto& [table, stored, query] :
       {std::array<std::string, 3>{"peaks", "SELECT tenant, max(loud(n)) FROM events GROUP BY 1",
                                   "TABLE own_peak"},
        {"totals", kTotals, "SELECT * FROM own_sums WHERE sum <<< 5"},
        {"copied", "SELECT id, tenant, n FROM events", "SELECT * FROM own_rows WHERE n <<< 5"}}) {
    run(offer_call(table, stored));
    run("ANALYZE " + table + "; UPDATE events SET n = n + 1000 WHERE id = 3");
    EXPECT_TRUE(is_answered(reader, query, table));
    EXPECT_THAT(reader.take_notices(), Not(HasSubstr("000"))) << query;
    EXPECT_EQ(reader.run("SELECT FROM pg_stats WHERE tablename = " + literal(table)), Rows{});
  }
  EXPECT_TRUE(fails(reader, "TABLE as_reader", "42501", "table events"));
}

// A condition of the reader's own, in a place where it counts as a guard, could count the rows that it joins.
TEST_F(Rewrites, AReadersOwnBarrierOrPolicyLearnsNothingOfAJoin) {
  Session reader = connect_as_new_role("rewrite_joiner");
  run(R"(
    CREATE TABLE numbers AS SELECT generate_series(1, 9) AS number;
    CREATE VIEW unseen WITH (security_barrier) AS SELECT id FROM events WHERE tenant % 9 > 5;
    ALTER TABLE events ENABLE ROW LEVEL SECURITY;
    CREATE POLICY few ON events USING (tenant % 9 > 5);
    GRANT SELECT ON events, numbers, unseen TO rewrite_joiner)");
  run(offer_call("joined", "SELECT number, tenant FROM numbers JOIN events ON id = number * 30"));
  reader.run(R"(
    CREATE FUNCTION shown(int, int) RETURNS boolean STABLE LANGUAGE plpgsql AS 'BEGIN RAISE NOTICE ''%'', $1; RETURN true; END';
    CREATE TEMP VIEW probe WITH (security_barrier) AS SELECT number FROM numbers WHERE shown(number, 1))");
  const auto joined_to = [](const std::string& left, const std::string& right) {
    return "SELECT number FROM " + left + " JOIN " + right + " ON id = number * 30";
  };
  EXPECT_TRUE(is_answered(reader, joined_to("numbers", "events"), "joined"));
  EXPECT_TRUE(is_answered(reader, joined_to("numbers", "unseen"), "joined"));
  EXPECT_TRUE(is_answered(reader, joined_to("probe", "events"), ""));
  EXPECT_TRUE(is_answered(reader, joined_to("probe", "unseen"), ""));
  run(R"(
    ALTER TABLE numbers OWNER TO rewrite_joiner, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY probe ON numbers USING (shown(number, 1)))");
  refresh("joined");
  EXPECT_TRUE(is_answered(reader, joined_to("numbers", "events"), ""));
}

TEST_F(Rewrites, PlansTellNothingOfOtherTenants) {
  Session reader = connect_as_new_role("rewrite_planner");
  run(R"(
    ALTER TABLE events ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON events USING (tenant = 1);
    GRANT SELECT ON events TO rewrite_planner)");
  run(offer_call("totals", "SELECT tenant, id, sum(n) FROM events GROUP BY 1, 2"));
  run("CREATE INDEX ON totals (sum); ANALYZE totals; UPDATE events SET n = 500 WHERE id = 3");
  const auto plan_above = [](Session& session, int least) {
    session.run("SET pg_trickle.rewrite = always; SET enable_seqscan = off");
    std::string plan = fmt::to_string(
        fmt::join(session.run(fmt::format(
                      "EXPLAIN (ANALYZE, TIMING OFF, SUMMARY OFF) SELECT id FROM events GROUP BY tenant, id "
                      "HAVING sum(n) > {}",
                      least)),
                  "\n"));
    EXPECT_TRUE(reads_table(plan, "totals")) << plan;
    return plan;
  };
  const auto estimate = [](const std::string& plan) { return plan.substr(0, plan.find("width")); };
  EXPECT_EQ(estimate(plan_above(reader, 0)), estimate(plan_above(reader, 9)));
  EXPECT_THAT(plan_above(reader, 0), testing::AllOf(Not(HasSubstr("Removed")), Not(HasSubstr("Folded"))));
  EXPECT_NE(estimate(plan_above(db(), 0)), estimate(plan_above(db(), 9)));
  EXPECT_THAT(plan_above(db(), 0), HasSubstr("Changes Folded"));

  // Nor does another tenant's row make the query fail, or show in the reason.
  run("UPDATE events SET kind = '1'; " +
      offer_call("parsed", "SELECT tenant, max(kind::int) FROM events GROUP BY 1"));
  run("UPDATE events SET kind = 'secret' WHERE id = 3; ALTER POLICY own ON events USING (tenant + 0 = 1)");
  const std::string parsed = "SELECT max(kind::int) FROM events";
  EXPECT_TRUE(is_answered(reader, parsed, ""));
  EXPECT_THAT(verdict_on(reader, parsed, "parsed"), testing::EndsWith("SQLSTATE 22P02"));
  EXPECT_TRUE(is_answered(reader, parsed + " WHERE tenant <> (SELECT 2)", ""));
}

TEST_F(Rewrites, TheOwnerMustOwnEverySourceAndSeeAllOfIt) {
  Session owner = connect_as_new_role("rewrite_owner");
  connect_as_new_role("rewrite_team");
  run(R"(
    CREATE TABLE kinds AS SELECT DISTINCT kind FROM events;
    ALTER TABLE events OWNER TO rewrite_owner;
    ALTER TABLE kinds OWNER TO rewrite_team;
    GRANT ALL ON kinds TO rewrite_owner)");
  const std::string joined = "SELECT kind, sum(n) FROM events JOIN kinds USING (kind) GROUP BY 1";
  owner.run(offer_call("joined", joined));
  run("SET pg_trickle.rewrite = always; PREPARE q AS " + joined);
  const auto serves = [&] { return reads_table(executed_plan(db(), "EXECUTE q"), "joined"); };
  EXPECT_FALSE(serves());
  EXPECT_EQ(verdict_on(db(), joined, "joined"), "its owner does not own public.kinds");
  run("GRANT rewrite_team TO rewrite_owner; DISCARD PLANS");
  EXPECT_TRUE(serves());
  run("REVOKE rewrite_team FROM rewrite_owner");
  EXPECT_FALSE(serves());
  run(R"(
    GRANT rewrite_team TO rewrite_owner;
    ALTER TABLE events ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY own ON events USING (tenant = 1))");
  run("SELECT pgtrickle.repair_stream_table('joined')");
  EXPECT_FALSE(serves());
}

}  // namespace
}  // namespace pg_trickle::test
