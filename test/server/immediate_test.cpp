// Reads of an IMMEDIATE table: through every kind of statement, and by every rule.
#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

class Immediate : public ImmediateTest {
 protected:
  // A group changes, one comes and one goes: 22 changes.
  void change() {
    run("UPDATE src SET v = -5000 WHERE id = 1; INSERT INTO src VALUES (200, 9, 7); DELETE FROM src WHERE g "
        "= 2");
  }
};

TEST_F(Immediate, FoldsPendingChangesAndWritesNothing) {
  EXPECT_TRUE(sums_read(folded(0)));
  change();
  run("BEGIN READ ONLY");
  EXPECT_TRUE(sums_read(folded(22)));
  EXPECT_EQ(value("SELECT pg_current_xact_id_if_assigned()"), "");
  run("COMMIT");
  EXPECT_TRUE(refreshes("sums"));
  EXPECT_TRUE(sums_read(folded(0)));
  EXPECT_EQ(value("SELECT * FROM pgtrickle.verify_stream_table('sums')"), "0|0");
}

TEST_F(Immediate, SeesOwnWritesUntilTheyAreRolledBack) {
  Session other = connect();
  run("BEGIN; INSERT INTO src VALUES (200, 1, 1)");
  EXPECT_TRUE(sums_read(folded(1)));
  EXPECT_TRUE(sums_read(other, folded(0)));
  run("SAVEPOINT s; INSERT INTO src SELECT i, 7, i FROM generate_series(300, 1199) i");
  EXPECT_TRUE(sums_read(folded(901)));
  run("ROLLBACK TO s");
  EXPECT_TRUE(sums_read(folded(1)));
  refresh("sums");
  run("DELETE FROM src WHERE id < 3");
  EXPECT_TRUE(sums_read(folded(2)));
  EXPECT_TRUE(sums_read(other, folded(0)));
  run("COMMIT");
  EXPECT_TRUE(sums_read(other, folded(2)));
}

TEST_F(Immediate, FoldsAfterASourceIsVacuumedInFull) {
  change();
  run("VACUUM FULL src");
  EXPECT_TRUE(sums_read(folded(22)));
}

TEST_F(Immediate, TheQueryIsNarrowedByValuesOfAnyType) {
  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  for (const char* one : {"1", "1::bigint", "1::smallint", "1"})
    EXPECT_EQ(value(fmt::format("SELECT count(*) FROM sums WHERE g = {}", one)), "1");
}

TEST_F(Immediate, IsCurrentBesideAnotherTablesForeignKeyCheck) {
  change();
  run("CREATE FUNCTION groups() RETURNS int STABLE LANGUAGE sql RETURN (SELECT max(g) FROM sums);"
      "CREATE TABLE k(i int PRIMARY KEY); INSERT INTO k VALUES (1);"
      "ALTER TABLE k ADD n int DEFAULT groups(), ADD FOREIGN KEY (i) REFERENCES k");
  EXPECT_EQ(value("SELECT n FROM k"), "9");
}

TEST_F(Immediate, FoldsByEveryRule) {
  run("CREATE TABLE names(g int PRIMARY KEY, name text); INSERT INTO names VALUES (1, 'a'), (2, 'b'), (9, "
      "'z')");
  const std::vector<std::string> queries{
      "SELECT v % 3 AS rest FROM src",
      "SELECT id, name FROM src JOIN names USING (g)",
      "SELECT name, count(id), min(v), max(v) FROM names LEFT JOIN src USING (g) GROUP BY name",
      "SELECT id FROM src WHERE NOT EXISTS (SELECT FROM names WHERE names.g = src.g)",
      "SELECT g, count(DISTINCT v % 7) FROM src GROUP BY g",
      "SELECT id, v FROM src ORDER BY v, id LIMIT 5",
      "SELECT g, sum(v) FROM src GROUP BY g ORDER BY 2 DESC, 1 LIMIT 2",
      "SELECT id, sum(v) OVER (PARTITION BY g ORDER BY id) FROM src",
      "SELECT g, string_agg(v::text, ',' ORDER BY id) FROM src GROUP BY g",
      "SELECT g, percentile_disc(0.5) WITHIN GROUP (ORDER BY v) FROM src GROUP BY g",
      "SELECT g FROM src EXCEPT SELECT g FROM names",
      "SELECT id FROM src WHERE v > (SELECT avg(v) FROM src)"};
  for (size_t i = 0; i < queries.size(); ++i) create(fmt::format("t{}", i), queries[i], "IMMEDIATE");
  change();
  run("UPDATE names SET g = 3 WHERE g = 1");
  for (size_t i = 0; i < queries.size(); ++i)
    EXPECT_TRUE(reads(db(), fmt::format("t{}", i), queries[i], "Changes Folded: 2"));
}

TEST_F(Immediate, FollowsTheClockWithoutAWrite) {
  const std::string query = "SELECT at FROM events WHERE at < now()";
  run("CREATE TABLE events AS SELECT now() + '1 s' AS at");
  create("past", query, "IMMEDIATE");
  run("TABLE past");
  wait_until(db(), "SELECT at < now() FROM events");
  EXPECT_TRUE(reads(db(), "past", query, folded(0)));
  EXPECT_EQ(number("SELECT count(*) FROM past"), 1);
}

TEST_F(Immediate, HoldsUnderThePlannersShortcuts) {
  run("CREATE INDEX ON sums(total); CREATE UNIQUE INDEX ON sums(g); CREATE INDEX ON sums(n) WHERE n > 5");
  run("VACUUM ANALYZE sums");
  change();
  for (const char* setting : {"RESET ALL", "SET enable_seqscan = off", "SET enable_indexscan = off",
                              "RESET enable_indexscan; SET enable_sort = off; SET enable_hashjoin = off",
                              "RESET ALL; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET "
                              "min_parallel_table_scan_size = 0"}) {
    run(setting);
    for (const char* statement :
         {"SELECT min(total), max(total) FROM {0} s", "SELECT count(*) FROM {0} s",
          "SELECT total FROM {0} s ORDER BY total DESC LIMIT 3", "SELECT * FROM {0} s WHERE g = 9",
          "SELECT * FROM {0} s WHERE g = 2", "SELECT g FROM {0} s WHERE n > 5 ORDER BY g",
          "SELECT s::text FROM {0} s WHERE g = 1 OR total = 7 ORDER BY 1",
          "SELECT 1 / (g - 2) FROM {0} s WHERE 10 / (g - 2) <> 0 ORDER BY 1",
          "SELECT g FROM {0} s WHERE now() IS NOT NULL AND g > 2 ORDER BY g",
          "SELECT g FROM (SELECT g FROM {0} a UNION ALL SELECT g FROM {0} b) u ORDER BY g LIMIT 7",
          "SELECT id, total FROM src JOIN {0} s USING (g) ORDER BY id",
          "SELECT id, (SELECT max(total) FROM {0} s WHERE s.g <= src.g) FROM src ORDER BY id"})
      expect_as_view(db(), statement);
  }
}

TEST_F(Immediate, IsNotBoundByTheStoredRowsKeys) {
  run("CREATE UNIQUE INDEX ON sums(total); UPDATE src SET v = 0");
  expect_as_view(db(), "SELECT count(*) FROM src LEFT JOIN {0} s ON total = v");
}

TEST_F(Immediate, KeepsCurrentRowsThatBreakItsConstraints) {
  const std::string query = "SELECT g, v FROM src WHERE id % 100 = 1";
  create("bound", query, "IMMEDIATE");
  run("ALTER TABLE bound ADD PRIMARY KEY (g), ADD CHECK (v > 0), ALTER v SET NOT NULL;"
      "INSERT INTO src VALUES (101, 1, -1), (201, 1, NULL), (301, 1, 1)");
  for (const auto& [exclusion, hashing] : {std::pair("partition", "on"), {"on", "off"}}) {
    run(fmt::format("SET constraint_exclusion = {}; SET enable_hashagg = {}", exclusion, hashing));
    for (const char* statement :
         {"SELECT g, v, count(*) FROM {0} s GROUP BY g, v ORDER BY v",
          "SELECT count(*) FROM {0} s JOIN src USING (g) GROUP BY g, s.v, id ORDER BY 1",
          "SELECT count(*) FROM (SELECT g FROM {0} s GROUP BY g, v) grouped",
          "SELECT g, v, count(*) FROM {0} s GROUP BY ROLLUP (g, v) ORDER BY 1, 2, 3",
          "SELECT v FROM {0} s WHERE v < 0", "SELECT g FROM {0} s WHERE v IS NULL",
          "SELECT * FROM (SELECT v FROM {0} s UNION ALL SELECT id FROM src) u WHERE v < 0",
          "SELECT * FROM (SELECT v FROM {0} s UNION ALL SELECT id FROM src) u WHERE v IS NULL",
          "SELECT count(*) FROM {0} a JOIN {0} b USING (g)"})
      expect_as_view(db(), statement, "bound", query);
    EXPECT_TRUE(fails(
        db(),
        "SELECT FROM (TABLE bound UNION ALL TABLE bound) u, src WHERE id = 1 / (length(current_user) * 0)",
        "22012"));
    EXPECT_EQ(value("SHOW constraint_exclusion"), exclusion);
  }
}

TEST_F(Immediate, ItsKeyStandsForAColumnThatCannotBeSorted) {
  create("keyed", "SELECT id, v, g::text::xid AS x FROM src", "IMMEDIATE");
  run("ALTER TABLE keyed ADD PRIMARY KEY (id)");
  EXPECT_EQ(run("SELECT DISTINCT x, count(DISTINCT v) FROM keyed GROUP BY id").size(), 5);
}

TEST_F(Immediate, DoesNotRelyOnTheNotNullOfAnImmediateSource) {
  run("ALTER TABLE sums ALTER g SET NOT NULL");
  const std::string query = "SELECT g, sum(total) OVER (ORDER BY g) FROM {}";
  create("running", fmt::format(fmt::runtime(query), "sums"), "IMMEDIATE");
  const std::string whole = fmt::format(fmt::runtime(query), fmt::format("({}) s", kSums));
  run("INSERT INTO src VALUES (200, 2, 1)");
  EXPECT_TRUE(reads(db(), "running", whole, folded(2)));
  run("INSERT INTO src VALUES (201, NULL, 1)");
  EXPECT_TRUE(reads(db(), "running", whole, by_query("the current rows of public.sums break a NOT NULL")));
}

TEST_F(Immediate, IndexesServePointAndOrderedReads) {
  run("INSERT INTO src SELECT i, i, i FROM generate_series(101, 5000) i");
  create("copied", "SELECT id, v FROM src", "IMMEDIATE");
  run("CREATE INDEX by_v ON copied(v); ANALYZE copied; UPDATE src SET v = -1 WHERE id = 700");
  EXPECT_THAT(plan_of(db(), "SELECT * FROM copied WHERE v = 700"),
              testing::AllOf(HasSubstr("Index Scan using by_v"), HasSubstr(folded(1))));
  const std::string first = "SELECT id FROM copied ORDER BY v LIMIT 2";
  EXPECT_THAT(plan_of(db(), first), testing::ContainsRegex("using by_v .*actual rows=1(.00)? "));
  EXPECT_EQ(run(first), (Rows{"700", "1"}));
}

TEST_F(Immediate, NestedLoopsDoNotRereadTheUnstoredRows) {
  const std::string query = "SELECT id, v::text AS v FROM src";
  create("copied", query, "IMMEDIATE");
  run("CREATE INDEX ON copied(v); INSERT INTO src SELECT i, 0, nullif(i, 500) FROM generate_series(101, "
      "1000) i;"
      "SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_seqscan = off");
  const std::string join = "SELECT sum((SELECT sum(id) FROM {0} c WHERE c.v = src.v::text)) FROM src";
  for (const char* level : {"READ COMMITTED", "SERIALIZABLE"}) {
    run(fmt::format("BEGIN ISOLATION LEVEL {}", level));
    expect_as_view(db(), join, "copied", query);
    EXPECT_THAT(plan_of(db(), fmt::format(fmt::runtime(join), "copied")),
                Not(testing::ContainsRegex("Rows Removed by Filter: [0-9]{3}")));
    run("COMMIT");
  }
}

TEST_F(Immediate, ReadsThroughViewsFunctionsPreparedStatementsAndCopy) {
  run(R"(CREATE VIEW over_sums AS TABLE sums;
         CREATE FUNCTION inlined() RETURNS SETOF sums STABLE LANGUAGE sql AS 'TABLE sums';
         CREATE FUNCTION procedural() RETURNS SETOF sums LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE sums; END';
         SET plan_cache_mode = force_generic_plan; PREPARE one(int) AS SELECT total FROM sums WHERE g = $1;
         EXECUTE one(9); SELECT procedural())");
  change();
  run("CREATE TABLE made AS TABLE sums");
  for (const char* reader : {"over_sums", "inlined()", "procedural()", "made"})
    EXPECT_TRUE(equals_query(db(), reader, kSums));
  EXPECT_EQ(value("EXECUTE one(9)"), "7");
  EXPECT_EQ(
      shell(fmt::format("psql -Xc 'COPY (SELECT total FROM sums WHERE g = 9) TO STDOUT' '{}'", conninfo())),
      "7\n");
}

TEST_F(Immediate, CursorsKeepTheirSnapshot) {
  change();
  const Rows then = run(fmt::format("{} ORDER BY g", kSums));
  run("BEGIN; DECLARE held SCROLL CURSOR WITH HOLD FOR SELECT * FROM sums ORDER BY g; DELETE FROM src");
  connect().run(refresh_call("sums"));
  EXPECT_EQ(run("FETCH ALL held"), then);
  run("COMMIT; MOVE ABSOLUTE 0 held");
  EXPECT_EQ(run("FETCH ALL held"), then);
}

TEST_F(Immediate, ReadsInsideAStatementThatWritesASource) {
  run(fmt::format(R"(CREATE TABLE seen(same bool);
      CREATE FUNCTION compare() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO seen SELECT ARRAY(SELECT s::text FROM sums s ORDER BY 1) = ARRAY(SELECT q::text FROM ({}) q ORDER BY 1);
        RETURN NEW; END $$;
      CREATE TRIGGER early BEFORE INSERT OR UPDATE ON src FOR EACH ROW EXECUTE FUNCTION compare();
      CREATE TRIGGER late AFTER INSERT OR UPDATE ON src FOR EACH ROW EXECUTE FUNCTION compare();
      UPDATE src SET v = v + 1 WHERE id <= 3)",
                  kSums));
  db().copy_in("COPY src FROM STDIN", "300\t1\t1\n301\t8\t1\n");
  EXPECT_EQ(value("SELECT count(*), bool_and(same) FROM seen"), "10|t");
  run("DROP FUNCTION compare CASCADE");
  const std::string expected = value("SELECT sum(v) FROM src WHERE g = 1");
  EXPECT_THAT(plan_of(db(), "UPDATE src SET v = total FROM sums WHERE sums.g = src.g"), HasSubstr(folded(5)));
  EXPECT_EQ(value("SELECT DISTINCT v FROM src WHERE g = 1"), expected);
}

TEST_F(Immediate, AJoinedUpdateRechecksRowsThatAreNotStored) {
  run("CREATE TABLE target AS SELECT 9 AS g, 0::bigint AS total");
  change();
  Session first = connect();
  first.run("BEGIN; UPDATE target SET total = 100");
  db().send("UPDATE target SET total = target.total + sums.total FROM sums WHERE sums.g = target.g");
  wait_until_blocked(first, db());
  first.run("COMMIT");
  db().finish();
  EXPECT_EQ(number("SELECT total FROM target"), 107);
}

TEST_F(Immediate, ReadsThroughAChain) {
  const std::string top = "SELECT s.g, total - v AS rest FROM {} s JOIN src ON id = s.g + 5";
  const std::string whole = fmt::format(fmt::runtime(top), fmt::format("({})", kSums));
  create("middle", fmt::format(fmt::runtime(top), "sums"), "IMMEDIATE");
  create("last", "SELECT sum(rest) FROM middle", "IMMEDIATE");
  const auto right = [&](const std::string& how) {
    return reads(db(), "last", fmt::format("SELECT sum(rest) FROM ({}) m", whole), how);
  };
  change();
  EXPECT_TRUE(right("Changes Folded"));
  refresh("sums");
  run("UPDATE src SET v = 3 WHERE id = 6");
  EXPECT_TRUE(right("Changes Folded"));
  // A refresh must not take in what a paused table has yet to store.
  run("SELECT pgtrickle.pause_stream_table('sums')");
  refresh("last");
  EXPECT_TRUE(right("Changes Folded"));
  run("SELECT pgtrickle.resume_stream_table('sums'); TRUNCATE src; INSERT INTO src VALUES (6, 1, 4), (7, 1, "
      "5)");
  EXPECT_TRUE(right(by_query("public.middle runs its query")));
  refresh("last");
  EXPECT_TRUE(right(folded(0)));
}

TEST_F(Immediate, ReadsAnotherModesTableAsItStands) {
  create("lagging", kSums);
  create("total", "SELECT sum(total) FROM lagging", "IMMEDIATE");
  change();
  EXPECT_TRUE(reads(db(), "total", "SELECT sum(total) FROM lagging", folded(0)));
  refresh("lagging");
  EXPECT_TRUE(reads(db(), "total", "SELECT sum(v)::numeric FROM src", folded(3)));
}

TEST_F(Immediate, RunsTheQueryWhereDeltasCannotServe) {
  run("INSERT INTO src SELECT i, i % 7, i FROM generate_series(101, 3000) i");
  EXPECT_TRUE(sums_read(by_query("2900 changes are pending")));
  run("TRUNCATE src; INSERT INTO src VALUES (1, 1, 1), (2, 2, 2)");
  EXPECT_TRUE(sums_read(by_query("it awaits a rebuild")));
  EXPECT_THAT(plan_of(db(), "SELECT * FROM sums WHERE g = 2"), Not(HasSubstr("Rows Removed")));
  refresh("sums");
  run("TRUNCATE sums");
  EXPECT_TRUE(sums_read(by_query("it awaits a rebuild")));
  refresh("sums");
  run("ALTER TABLE sums DISABLE TRIGGER ALL; DELETE FROM sums; ALTER TABLE sums ENABLE ALWAYS TRIGGER "
      "pgtrickle_guard");
  EXPECT_TRUE(sums_read(by_query("it awaits a rebuild")));
  refresh("sums");
  run("SELECT pgtrickle.pause_stream_table('sums')");
  EXPECT_TRUE(eventually([&] {
    run("UPDATE src SET v = v + 1");
    return sums_read(by_query("it awaits a rebuild"));
  }));
  run("SELECT pgtrickle.create_stream_table('unfilled', 'TABLE src', 'manual', 'immediate', initialize => "
      "false)");
  EXPECT_TRUE(reads(db(), "unfilled", "TABLE src", by_query("it awaits a rebuild")));
}

TEST_F(Immediate, ReadsInAParallelWorker) {
  run(R"(CREATE FUNCTION total_of(int) RETURNS bigint STABLE PARALLEL SAFE LANGUAGE plpgsql
           AS 'BEGIN RETURN (SELECT total FROM sums WHERE g = $1); END';
         SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0)");
  change();
  const std::string expected = value(fmt::format("SELECT sum(total) FROM src JOIN ({}) s USING (g)", kSums));
  for (const char* leader : {"on", "off"}) {
    run(fmt::format("SET parallel_leader_participation = {}", leader));
    EXPECT_THAT(plan_of(db(), "SELECT sum(total_of(g)) FROM src"), HasSubstr("Gather"));
    EXPECT_EQ(value("SELECT sum(total_of(g)) FROM src"), expected);
  }
}

TEST_F(Immediate, SwitchesModeWithoutARebuild) {
  Session reader = connect();
  reader.run("PREPARE groups AS SELECT count(*) FROM sums");
  run("SELECT pgtrickle.alter_stream_table('sums', refresh_mode => 'AUTO'); INSERT INTO src VALUES (200, 9, "
      "7)");
  EXPECT_EQ(reader.number("EXECUTE groups"), 5);
  run("SELECT pgtrickle.alter_stream_table('sums', refresh_mode => 'IMMEDIATE')");
  EXPECT_EQ(last_action(db(), "sums"), "DIFFERENTIAL");
  run("INSERT INTO src VALUES (201, 10, 7)");
  EXPECT_EQ(reader.number("EXECUTE groups"), 7);
  EXPECT_TRUE(sums_read(folded(1)));
  EXPECT_EQ(value("SELECT refresh_mode FROM pgtrickle.pgt_stream_tables"), "IMMEDIATE");
}

TEST_F(Immediate, AConvertedViewStaysCurrent) {
  run(
      fmt::format("CREATE VIEW slow AS {}; CREATE VIEW above AS TABLE slow;"
                  "SELECT pgtrickle.convert_view('slow', schedule => 'manual')",
                  kSums));
  change();
  EXPECT_TRUE(reads(db(), "above", kSums, folded(22)));
}

TEST_F(Immediate, KeepsWorkingAfterAColumnIsDropped) {
  const std::string query = "SELECT g, count(*) AS n FROM src GROUP BY g";
  run(fmt::format("SELECT pgtrickle.alter_stream_table('sums', {})", literal(query)));
  create("counts", "SELECT sum(n) FROM sums", "IMMEDIATE");
  change();
  EXPECT_TRUE(reads(db(), "sums", query, "Changes Folded: 2"));
  EXPECT_TRUE(reads(db(), "counts", "SELECT count(*)::numeric FROM src", "Changes Folded"));
  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  EXPECT_EQ(value("SELECT s, tableoid::regclass FROM sums s WHERE n = 1"), "(9,1)|sums");
}

TEST_F(Immediate, RefusesWhatItCannotDo) {
  EXPECT_TRUE(
      fails(db(), create_call("t", "SELECT id, random() FROM src", "IMMEDIATE"), "0A000", "random()"));
  EXPECT_TRUE(fails(db(),
                    "SELECT pgtrickle.create_stream_table('t', 'TABLE src', refresh_mode => 'IMMEDIATE', "
                    "visibility => 'progressive')",
                    "22023", "progressive"));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.alter_stream_table('sums', visibility => 'progressive')", "22023",
                    "HINT"));
  EXPECT_TRUE(fails(db(), "SELECT * FROM sums FOR SHARE", "0A000", "cannot lock rows"));
  EXPECT_TRUE(fails(db(), "SELECT ctid FROM sums", "0A000", "system columns"));
  EXPECT_TRUE(fails(db(), "SELECT g FROM sums WHERE xmin <> '0'", "0A000", "system columns"));
  EXPECT_TRUE(fails(db(), "SELECT * FROM sums TABLESAMPLE SYSTEM (50)", "0A000", "sample"));
  EXPECT_TRUE(fails(db(), "DELETE FROM sums", "42809", "cannot change stream table"));
}

TEST_F(Immediate, DumpsAndCopiesSeeTheStoredRows) {
  run("INSERT INTO src VALUES (200, 9, 777777);");
  for (const char* command :
       {"pg_dump -t sums", "pg_dump -t sums --inserts", "psql -Xc 'COPY sums TO STDOUT'"})
    EXPECT_THAT(shell(fmt::format("{} '{}'", command, conninfo())),
                testing::AllOf(HasSubstr("1050"), Not(HasSubstr("777777"))));
  EXPECT_TRUE(sums_read(folded(1)));
}

TEST_F(Immediate, AReaderNeedsOnlyItsGrantsOnTheTable) {
  Session reader = connect_as_new_role("immediate_reader");
  change();
  EXPECT_TRUE(fails(reader, "TABLE sums", "42501", "sums"));
  run("GRANT SELECT (g, total) ON sums TO immediate_reader; ALTER TABLE sums ENABLE ROW LEVEL SECURITY;"
      "CREATE POLICY positive ON sums USING (total > 0)");
  reader.run(R"(CREATE FUNCTION tell(bigint) RETURNS bool COST 0.001 LANGUAGE plpgsql
                AS $$ BEGIN RAISE NOTICE 'saw %', $1; RETURN true; END $$)");
  for (const char* level : {"READ COMMITTED", "SERIALIZABLE"}) {
    reader.run(fmt::format("SET default_transaction_isolation = '{}'", level));
    EXPECT_EQ(reader.run("SELECT g FROM sums WHERE tell(total) ORDER BY g"), (Rows{"0", "3", "4", "9"}));
    EXPECT_THAT(reader.take_notices(), testing::AllOf(HasSubstr("saw 7"), Not(HasSubstr("saw -"))));
    EXPECT_TRUE(fails(reader, "SELECT n FROM sums", "42501"));
    EXPECT_TRUE(fails(reader, "TABLE src", "42501"));
  }
}

TEST_F(Immediate, APolicyThatConsultsItIsCurrentEvenInACopy) {
  connect_as_new_role("immediate_reader");
  run("GRANT SELECT ON src, sums TO immediate_reader; ALTER TABLE src ENABLE ROW LEVEL SECURITY;"
      "CREATE POLICY lonely ON src USING (g IN (SELECT g FROM sums WHERE n = 1))");
  change();
  EXPECT_EQ(shell(fmt::format("psql -Xc 'COPY src TO STDOUT' '{}'",
                              cluster().conninfo(database(), "immediate_reader"))),
            "200\t9\t7\n");
}

TEST_F(Immediate, ATriggerThatACascadeFiresReadsCurrentRows) {
  run(R"(CREATE TABLE parent(id int PRIMARY KEY); INSERT INTO parent VALUES (1);
         CREATE TABLE child(id int REFERENCES parent ON DELETE CASCADE); INSERT INTO child VALUES (1);
         CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           RAISE NOTICE 'total %', (SELECT total FROM sums WHERE g = 9); RETURN OLD; END $$;
         CREATE TRIGGER tell BEFORE DELETE ON child FOR EACH ROW EXECUTE FUNCTION tell())");
  change();
  run("DELETE FROM parent");
  EXPECT_THAT(db().take_notices(), HasSubstr("total 7"));
}

TEST_F(Immediate, FoldsRecursionAndPartitionedSources) {
  run("CREATE TABLE edges(a int, b int) PARTITION BY HASH (a);"
      "CREATE TABLE even PARTITION OF edges FOR VALUES WITH (modulus 2, remainder 0);"
      "CREATE TABLE odd PARTITION OF edges FOR VALUES WITH (modulus 2, remainder 1);"
      "INSERT INTO edges SELECT i / 2, i FROM generate_series(1, 200) i");
  const std::string query =
      "WITH RECURSIVE r(n) AS (VALUES (1) UNION SELECT b FROM r JOIN edges ON a = n) TABLE r";
  create("reached", query, "IMMEDIATE");
  run("DELETE FROM edges WHERE b = 40; INSERT INTO edges VALUES (200, 300), (300, 301)");
  EXPECT_TRUE(reads(db(), "reached", query, folded(3)));
  run("ALTER TABLE edges DETACH PARTITION odd");
  EXPECT_TRUE(equals_query(db(), "reached", query));
}

TEST_F(Immediate, RunsTheQueryRatherThanHoldALargeOverlay) {
  const std::string query = "SELECT id, repeat('x', v) AS wide FROM src";
  create("wide", query, "IMMEDIATE");
  run("UPDATE src SET v = 1000000");
  EXPECT_TRUE(reads(db(), "wide", query, by_query("the pending changes alter too many rows")));
}

TEST_F(Immediate, FailsAsItsQueryDoesAndQuotesValuesOnlyToTheOwner) {
  Session reader = connect_as_new_role("immediate_reader");
  run(R"(CREATE TABLE raw(id int, t text); INSERT INTO raw VALUES (1, '1');
         CREATE FUNCTION parsed(t text) RETURNS int IMMUTABLE LANGUAGE plpgsql
           AS $$ BEGIN RAISE NOTICE 'parsing %', t; RETURN t::int; END $$)");
  const std::string query = "SELECT id, parsed(t) FROM raw";
  create("numbers", query, "IMMEDIATE");
  run("GRANT SELECT ON numbers TO immediate_reader; INSERT INTO raw VALUES (2, 'secret')");
  EXPECT_TRUE(fails(db(), "SELECT * FROM numbers WHERE id = 2", "22P02", "secret"));
  try {
    reader.run("TABLE numbers");
    ADD_FAILURE() << "it succeeded";
  } catch (const SqlError& error) {
    EXPECT_EQ(error.sqlstate, "22P02");
    EXPECT_THAT(error.text + reader.take_notices(),
                testing::AllOf(HasSubstr("public.numbers"), Not(HasSubstr("secret"))));
  }
  run("UPDATE raw SET t = '2' WHERE id = 2");
  EXPECT_TRUE(reads(db(), "numbers", query, folded(2)));
}

TEST_F(Immediate, IsEvaluatedAsItsOwnerUnderItsPinnedSettings) {
  Session owner = connect_as_new_role("immediate_owner");
  run("GRANT SELECT, TRIGGER ON src TO immediate_owner; SET TimeZone = 'Asia/Tokyo'");
  owner.run("SET TimeZone = 'UTC';" +
            create_call("hours", "SELECT id, extract(hour FROM to_timestamp(v)) AS h FROM src", "IMMEDIATE"));
  run("INSERT INTO src VALUES (200, 0, 3600)");
  EXPECT_EQ(value("SELECT h FROM hours WHERE id = 200"), "1");
  run("ALTER TABLE src ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON src USING (id < 4)");
  EXPECT_EQ(number("SELECT count(*) FROM hours"), 3);
  run("REVOKE SELECT ON src FROM immediate_owner");
  EXPECT_TRUE(fails(db(), "TABLE hours", "42501", "src"));
}

}  // namespace
}  // namespace pg_trickle::test
