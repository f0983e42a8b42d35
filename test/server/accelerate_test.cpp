// The tables that accelerate makes for an application's queries, and the queries that it refuses.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

constexpr const char* kTickets = R"(
  CREATE TABLE people (id int PRIMARY KEY, tenant int, name varchar(20));
  CREATE TABLE tickets (id int PRIMARY KEY, tenant int, assignee int, status text, hours numeric(6, 1), day date);
  CREATE TABLE notes (id int PRIMARY KEY, tenant int, ticket int);
  INSERT INTO people SELECT n, n % 2, 'p' || n FROM generate_series(0, 5) n;
  INSERT INTO tickets SELECT n, n % 2, n % 6, (ARRAY['open', 'closed', 'new'])[1 + n % 5 % 3], n % 7, '2027-01-01'::date + n % 4
  FROM generate_series(1, 60) n;
  INSERT INTO notes SELECT n, n % 3 % 2, n % 40 FROM generate_series(1, 90) n;
  SET pg_trickle.rewrite = always)";

std::string accelerate_call(const std::string& query) {
  return fmt::format("SELECT pgtrickle.accelerate({})", literal(query));
}

// For each list of arguments, the query reads the table and no source, and gives the rows that it gave
// without it.
AssertionResult answers(Session& reader, const std::string& table, const std::string& query,
                        const std::vector<std::string>& arguments = {""}) {
  reader.run("DEALLOCATE ALL; SET plan_cache_mode = force_generic_plan");
  reader.run("PREPARE rewritten AS " + query);
  reader.run("PREPARE original AS " + query);
  for (const std::string& values : arguments) {
    reader.run("SET pg_trickle.rewrite = off");
    Rows wanted = reader.run("EXECUTE original" + values);
    reader.run("SET pg_trickle.rewrite = always");
    Rows got = reader.run("EXECUTE rewritten" + values);
    const std::string plan =
        fmt::to_string(fmt::join(reader.run("EXPLAIN EXECUTE rewritten" + values), "\n"));
    if (!testing::Value(plan, HasSubstr(" on " + table.substr(table.find('.') + 1))) ||
        testing::Value(plan, testing::ContainsRegex(" on (tickets|people|notes) ")))
      return testing::AssertionFailure() << query << " has the plan\n" << plan;
    if (query.find("ORDER BY") == std::string::npos) {
      std::ranges::sort(wanted);
      std::ranges::sort(got);
    }
    if (got != wanted) {
      return testing::AssertionFailure() << query << values << " gave " << testing::PrintToString(got)
                                         << " for " << testing::PrintToString(wanted);
    }
  }
  return testing::AssertionSuccess();
}

class Accelerate : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run(kTickets);
  }
  std::string accelerate(const std::string& query) { return value(accelerate_call(query)); }
  void protect(const std::string& table,
               const std::string& policy = "tenant = current_setting('app.tenant')::int") {
    run(fmt::format("ALTER TABLE {0} ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON {0} USING ({1})", table,
                    policy));
  }
  std::int64_t stream_tables() { return number("SELECT count(*) FROM pgtrickle.pgt_status()"); }
};

TEST_F(Accelerate, ParametersBecomeKeys) {
  const std::vector<std::string> one = {"(1)", "(4)", "(99)", "(NULL)"};
  const std::vector<std::string> two = {"(1, 2)", "(4, 4)", "(99, 1)"};
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases = {
      {"SELECT count(*), sum(hours), max(day), count(*) + $2 FROM tickets WHERE assignee = $1", two},
      {"SELECT count(*) FROM tickets WHERE $1 = assignee HAVING count(*) < 5", one},
      {"SELECT status, count(*) FROM tickets WHERE assignee = $1 GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT $2",
       two},
      {"SELECT status FROM tickets WHERE assignee = $1 GROUP BY 1 HAVING sum(hours) > $2", two},
      {"SELECT status, avg(hours), count(*) FROM tickets WHERE assignee IN ($1, $2) GROUP BY 1", two},
      {"SELECT count(DISTINCT day), sum(hours) FROM tickets WHERE assignee IN ($1, $2)", two},
      {"SELECT min(hours), count(*) FROM tickets WHERE assignee = ANY ($1)", {"('{1,2,2}')", "('{}')"}},
      {"SELECT status, sum(hours) FROM tickets WHERE assignee = $1 GROUP BY ROLLUP (status)", one},
      {"SELECT day, count(*) FROM tickets WHERE day >= $1 GROUP BY day", {"('2027-01-03')"}},
      {"SELECT status, avg(hours) FROM tickets WHERE assignee = $1 AND day BETWEEN $2 AND $3 GROUP BY 1",
       {"(1, '2027-01-02', '2027-01-03')", "(1, NULL, NULL)"}},
      {"SELECT count(*) FROM tickets WHERE ($1::int IS NULL OR assignee = $1) AND status <> $2",
       {"(1, 'new')", "(NULL, 'open')", "(99, '')"}},
      {"SELECT count(*) FILTER (WHERE tenant = $2), sum(hours) FROM tickets WHERE assignee = $1", two},
      {"SELECT p.*, count(t.id) FROM people p LEFT JOIN tickets t ON assignee = p.id WHERE name LIKE $1 "
       "GROUP BY p.id",
       {"('%1')", "('p%')"}},
      {"SELECT count(*) FROM tickets WHERE upper(status) = $1", {"('OPEN')", "('open')"}},
      {"SELECT t.id, p.id FROM tickets t JOIN people p ON p.id = assignee WHERE name = $1", {"('p1')"}},
      {"SELECT t.id, count(n.id) FROM tickets t LEFT JOIN notes n ON n.ticket = t.id AND n.tenant = $1 "
       "WHERE t.tenant = $1 GROUP BY 1",
       one},
      {"SELECT id FROM tickets t WHERE tenant = $1 AND NOT EXISTS (SELECT FROM notes WHERE ticket = t.id AND "
       "tenant = $1)",
       one},
      {"SELECT id, rank() OVER (ORDER BY hours) FROM tickets WHERE assignee = $1", one},
      {"SELECT DISTINCT ON (status) status, id FROM tickets WHERE assignee = $1 ORDER BY status, id DESC",
       one},
      {"SELECT t.id, name FROM (SELECT * FROM tickets WHERE tenant = $1 ORDER BY hours, id LIMIT 3 OFFSET 1) "
       "t "
       "JOIN people p ON p.id = assignee ORDER BY 1",
       one},
      {"SELECT id FROM tickets WHERE tenant = $1 EXCEPT SELECT ticket FROM notes WHERE tenant = $1", one},
      {"SELECT EXISTS (SELECT FROM tickets t JOIN notes ON ticket = t.id WHERE assignee = $1)", one},
      {"WITH page AS (SELECT status, count(*) FROM tickets WHERE assignee = $1 GROUP BY 1 ORDER BY 1 LIMIT "
       "$2) "
       "SELECT count(p), json_agg(p) FROM (SELECT * FROM page) p",
       two},
      {"WITH mine AS (SELECT * FROM tickets WHERE assignee = $1) SELECT count(*) FROM mine JOIN notes USING "
       "(id)",
       one},
  };
  for (const auto& [query, arguments] : cases) {
    run("BEGIN");
    const std::string table = accelerate(query);
    run("UPDATE tickets SET assignee = 1, tenant = 1 WHERE id IN (2, 4)");
    EXPECT_TRUE(answers(db(), table, query, arguments));
    run("ROLLBACK");
  }
}

TEST_F(Accelerate, AnAbsentKeyGivesEachAggregatesOwnValueForNoRows) {
  run(R"(CREATE FUNCTION unless_four(total int, n int) RETURNS int IMMUTABLE STRICT RETURN total + nullif(n, 4);
         CREATE AGGREGATE total(int) (sfunc = unless_four, stype = int, initcond = 100))");
  for (const char* query :
       {"SELECT total(assignee) + 1, max(day) FROM tickets WHERE assignee = $1",
        "SELECT rank(3) WITHIN GROUP (ORDER BY hours) FROM tickets WHERE assignee = $1",
        "SELECT total(n.id) FROM tickets t LEFT JOIN notes n ON ticket = t.id AND n.tenant = $1 "
        "WHERE t.tenant = $1 HAVING total(n.id) > 99"})
    EXPECT_TRUE(answers(db(), accelerate(query), query, {"(1)", "(4)", "(99)", "(NULL)"}));
}

TEST_F(Accelerate, LeavesAValueWithoutACollationToTheReader) {
  run(R"(CREATE TABLE words (g int, c text COLLATE "C", p text COLLATE "POSIX"); INSERT INTO words VALUES (1, 'a', 'b'))");
  const std::string query = "SELECT min(c) || max(p) AS joined FROM words WHERE g = $1 GROUP BY g";
  EXPECT_TRUE(answers(db(), accelerate(query), query, {"(1)"}));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.create_stream_table('joined', 'SELECT c || p FROM words')",
                    "42P22", "COLLATE"));
}

TEST_F(Accelerate, MakesOneIndexedTableForAQueryHoweverItIsSpelled) {
  const std::string table =
      accelerate("SELECT status, count(*) FROM tickets WHERE assignee = $1 GROUP BY status");
  EXPECT_EQ(table, "public.tickets_by_assignee");
  for (const char* query : {"/* app */ select COUNT(*) AS n, \"t\".\"status\"\r\nFROM public.tickets t WHERE "
                            "$1 = t.assignee GROUP BY 2; -- end",
                            "PREPARE q(bigint) AS SELECT status, count(*) FROM tickets WHERE assignee = $1 "
                            "GROUP BY 1 ORDER BY 2;;",
                            "SELECT count(*) FROM tickets WHERE assignee = 3"})
    EXPECT_EQ(accelerate(query), table) << query;
  EXPECT_EQ(stream_tables(), 1);
  EXPECT_TRUE(
      answers(db(), table, "SELECT status, count(*) FROM tickets WHERE assignee = 3 GROUP BY status"));
  EXPECT_EQ(accelerate("SELECT max(id) FROM tickets WHERE assignee = $1"), "public.tickets_by_assignee_2");

  // A key of any length can be stored and found.
  EXPECT_EQ(
      value("SELECT pgtrickle.accelerate('SELECT id FROM tickets WHERE status = $1', ' \"By status\" ')"),
      "public.\"By status\"");
  run("UPDATE tickets SET status = (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 400) n) "
      "WHERE id = 1");
  refresh("\"By status\"");
  run("SET enable_seqscan = off");
  for (const char* query :
       {"SELECT id FROM tickets WHERE status = 'new'", "SELECT count(*) FROM tickets WHERE assignee = 3"})
    EXPECT_THAT(run(std::string("EXPLAIN ") + query), testing::Contains(HasSubstr("Index Cond"))) << query;
}

TEST_F(Accelerate, ALiteralThatEqualsAnotherByChanceIsStillAKey) {
  const auto query = [](const char* tenant, const char* assignee) {
    return fmt::format(
        "SELECT count(n.id) FROM tickets t LEFT JOIN notes n ON ticket = t.id AND n.id = {1} "
        "WHERE t.tenant = {0} AND assignee = {1} AND assignee <> 1",
        tenant, assignee);
  };
  const std::string table = accelerate(query("$1", "$2"));
  for (const char* value : {"0", "1"}) EXPECT_TRUE(answers(db(), table, query(value, value)));
}

TEST_F(Accelerate, PutsTheTableBesideItsSourceAndHidesNoName) {
  run(R"(CREATE SCHEMA api; CREATE SCHEMA later; CREATE TABLE later.totals_accelerated ();
    CREATE VIEW api.totals AS SELECT status, sum(hours) FROM tickets GROUP BY 1; SET search_path = api)");
  EXPECT_EQ(accelerate("TABLE totals"), "public.totals_accelerated_2");
  EXPECT_THAT(db().take_notices(), Not(HasSubstr("only copies")));
  accelerate("SELECT id FROM public.notes WHERE ticket = $1");
  EXPECT_THAT(db().take_notices(), HasSubstr("only copies"));
}

TEST_F(Accelerate, AdoptsTheTableThatASchemaToolRestores) {
  const std::string query = "SELECT count(*) FROM tickets WHERE status = $1";
  const std::string call = fmt::format("SELECT pgtrickle.accelerate({}, 'counts')", literal(query));
  const std::string indexes = "SELECT indexdef FROM pg_indexes WHERE tablename = 'counts'";
  run(call);
  const Rows definitions = run(indexes);
  run("DROP TABLE counts; CREATE TABLE counts (status text, count bigint)");
  for (const std::string& definition : definitions) run(definition);
  EXPECT_EQ(value(call), "public.counts");
  EXPECT_TRUE(answers(db(), "public.counts", query, {"('open')", "('none')"}));
  EXPECT_EQ(run(indexes).size(), definitions.size());
}

TEST_F(Accelerate, RefusesWithTheCure) {
  for (const auto& [query, words] : std::vector<std::pair<std::string, std::string>>{
           {"SELECT count(*) FROM tickets WHERE assignee = $1 AND hours > $2",
            "Give its value in place of $2"},
           {"SELECT count(*) FROM tickets WHERE assignee = $1 OR hours > 1", "parameter $1"},
           {"SELECT sum(hours * $1) FROM tickets", "parameter $1"},
           {"SELECT stddev(hours) FROM tickets WHERE assignee IN ($1, $2)", "parameter $1"},
           {"SELECT count(n.id) FROM tickets t LEFT JOIN notes n ON ticket = t.id AND n.tenant = $1",
            "parameter $1"},
           {"SELECT count(*) FROM tickets WHERE id IN (SELECT ticket FROM notes WHERE tenant = $1)",
            "parameter $1"},
           {"SELECT count(*) FROM tickets WHERE status > current_user", "CURRENT_USER cannot become a key"},
           {"SELECT count(*) FROM tickets WHERE hours > random()", "volatile"},
           {"SELECT count(*) FROM tickets TABLESAMPLE SYSTEM (5)", "cannot answer other queries"},
           {"SELECT id FROM tickets FOR UPDATE", "must not lock rows"},
           {"DELETE FROM tickets WHERE id = $1", "must be a SELECT"},
           {"SELECT (SELECT count(*) FROM tickets WHERE id > s.n) FROM (SELECT $1::int AS n) s",
            "parameter $1"},
           {"SELECT 1 FROM (SELECT (SELECT count(*) FROM tickets)) s", "reads no table"},
           {"SELECT $1", "reads no table"}})
    EXPECT_TRUE(fails(db(), accelerate_call(query), "0A000", words));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.accelerate(NULL)", "22004"));
  for (const char* query : {"tickets", "SELECT count(*) FROM tickets WHERE assignee = ?"})
    EXPECT_TRUE(fails(db(), accelerate_call(query), "42601", "with $1, $2 and so on"));
  for (const char* scope : {"ALL TABLES", "TABLES IN SCHEMA public"}) {
    run(fmt::format("CREATE PUBLICATION feed FOR {}", scope));
    EXPECT_TRUE(fails(db(), accelerate_call("SELECT count(*) FROM notes"), "0A000", "publication feed"));
    run("DROP PUBLICATION feed");
  }
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.accelerate('SELECT count(*) FROM notes', 'people')", "42P07"));

  Session other = connect_as_new_role("accelerating_other");
  run("GRANT ALL ON tickets TO accelerating_other");
  EXPECT_TRUE(fails(other, accelerate_call("SELECT count(*) FROM tickets"), "42501",
                    "must be owner of public.tickets"));

  protect("tickets", "tenant = current_setting('app.tenant')::int OR assignee IS NULL");
  protect("people", "id IN (SELECT assignee FROM tickets)");
  protect("notes");
  EXPECT_TRUE(
      fails(db(), accelerate_call("SELECT count(*) FROM tickets"), "0A000", "policy own on public.tickets"));
  EXPECT_TRUE(
      fails(db(), accelerate_call("SELECT count(*) FROM people"), "0A000", "policy own on public.people"));
  EXPECT_TRUE(fails(db(),
                    accelerate_call("SELECT count(*) FROM notes n WHERE ticket IN ($1, $2) AND EXISTS "
                                    "(SELECT FROM notes WHERE id = n.ticket)"),
                    "0A000", "parameter $1"));
  run("ALTER TABLE tickets DISABLE ROW LEVEL SECURITY");
  EXPECT_TRUE(fails(db(), accelerate_call("SELECT count(*) FROM tickets t LEFT JOIN notes ON ticket = t.id"),
                    "0A000", "policy own on public.notes"));
  EXPECT_EQ(stream_tables(), 0);
}

TEST_F(Accelerate, PoliciesBecomeKeysAndShieldOtherTenants) {
  Session reader = connect_as_new_role("accelerated_tenant");
  for (const char* table : {"tickets", "notes"}) protect(table);
  protect("people", "tenant = (SELECT current_setting('app.tenant')::int)");
  run(R"(ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO accelerated_tenant;
    GRANT SELECT ON ALL TABLES IN SCHEMA public TO accelerated_tenant;
    CREATE VIEW noted (ticket, owner, n, latest) WITH (security_invoker) AS
      SELECT t.id, t.tenant, count(n.id), (SELECT max(id) FROM notes WHERE ticket <= t.id)
      FROM tickets t LEFT JOIN notes n ON n.ticket = t.id GROUP BY t.id ORDER BY 3 DESC, 1;
    CREATE VIEW workload WITH (security_invoker) AS
      SELECT name, sum(hours) FROM people p JOIN tickets ON assignee = p.id GROUP BY name)");
  EXPECT_TRUE(
      fails(db(), "SELECT pgtrickle.convert_view('noted')", "0A000", "accelerate('TABLE public.noted')"));
  const std::string noted = accelerate("TABLE public.noted");
  const std::string workload = accelerate("TABLE workload");
  for (const char* tenant : {"0", "1", "5"}) {
    reader.run(fmt::format("SET app.tenant = {}", tenant));
    EXPECT_TRUE(answers(reader, noted, "TABLE noted -- in the view's ORDER BY"));
    EXPECT_TRUE(answers(reader, workload, "SELECT sum FROM workload WHERE name = $1", {"('p1')", "('p2')"}));
  }
  const std::string counted = "SELECT id, (SELECT count(*) FROM notes WHERE ticket = t.id) FROM tickets t";
  reader.run("SET app.tenant = 1");
  EXPECT_TRUE(answers(reader, accelerate(counted), counted));
  EXPECT_TRUE(fails(reader, "TABLE " + noted, "42501"));

  reader.run(
      R"(SET app.tenant = 1; CREATE FUNCTION peek(tenant int) RETURNS bool IMMUTABLE COST 0.0001 LANGUAGE plpgsql
                AS $$BEGIN RAISE NOTICE 'saw %', tenant; RETURN true; END$$)");
  EXPECT_TRUE(answers(reader, noted, "SELECT * FROM noted WHERE peek(owner)"));
  EXPECT_THAT(reader.take_notices(), testing::AllOf(HasSubstr("saw 1"), Not(HasSubstr("saw 0"))));
}

TEST_F(Accelerate, AForcedPolicyThatListsTenantsFiltersTheFinerGroups) {
  Session owner = connect_as_new_role("forced_owner");
  protect("tickets", "assignee = ANY (current_setting('app.people')::int[])");
  run("ALTER TABLE tickets FORCE ROW LEVEL SECURITY, OWNER TO forced_owner");
  const std::string query = "SELECT status, count(*), avg(hours) FROM tickets GROUP BY 1";
  EXPECT_TRUE(fails(owner, accelerate_call(query), "42501", "BYPASSRLS"));
  EXPECT_TRUE(fails(db(), accelerate_call("SELECT stddev(hours) FROM tickets"), "0A000", "policy own"));
  const std::string table = accelerate(query);
  for (const char* people : {"{1,2}", "{3}", "{}"}) {
    owner.run(fmt::format("SET app.people = '{}'", people));
    EXPECT_TRUE(answers(owner, table, query));
  }
}

TEST_F(Accelerate, ExplainQueryDescribesTheTable) {
  const Rows rows =
      run("SELECT * FROM pgtrickle.explain_query('SELECT sum(hours) FROM tickets WHERE assignee = $1')");
  EXPECT_THAT(rows, testing::IsSupersetOf({"refresh_mode|IMMEDIATE", "index|USING btree (assignee)"}));
  EXPECT_THAT(rows.at(0), testing::ContainsRegex("GROUP BY (tickets.)?assignee"));
  EXPECT_EQ(stream_tables(), 0);
}

}  // namespace
}  // namespace pg_trickle::test
