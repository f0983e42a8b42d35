// Changing the columns that stream tables read.
#include "support/database.hpp"
#include "support/gate.hpp"

namespace pg_trickle::test {
namespace {

class Retype : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(g varchar(10), n int); INSERT INTO t VALUES ('a', 1), ('a', 2), ('b', 3)");
  }

  std::string types(const std::string& table) {
    return value(fmt::format(
        "SELECT string_agg(format_type(atttypid, atttypmod), ', ' ORDER BY attnum) FROM pg_attribute "
        "WHERE attrelid = '{}'::regclass AND attnum > 0 AND NOT attisdropped",
        table));
  }
  void requery(const std::string& name, const std::string& query) {
    run(fmt::format("SELECT pgtrickle.alter_stream_table('{}', {})", name, literal(query)));
    remember(name, query);
  }
  void expect_rebuild_then_deltas(const std::string& name, const std::string& write) {
    EXPECT_TRUE(refreshes(name, "REINITIALIZE"));
    run(write);
    EXPECT_TRUE(refreshes(name));
  }
};

TEST_F(Retype, RestatingAndWideningRebuildNothing) {
  create("totals", "SELECT g, sum(n), max(n) FROM t GROUP BY g");
  create("top", "SELECT g, max FROM totals WHERE sum > 0");
  for (const char* change : {"n TYPE integer, ALTER n SET DEFAULT 2, ALTER n SET NOT NULL",
                             "g TYPE varchar(20)", "g TYPE varchar(40) USING g::varchar(40)"}) {
    run(fmt::format("INSERT INTO t VALUES ('c', 4); ALTER TABLE t ALTER {}; INSERT INTO t VALUES ('c', 5)",
                    change));
    EXPECT_TRUE(refreshes("totals")) << change;
    EXPECT_TRUE(refreshes("top")) << change;
  }
  run("INSERT INTO t VALUES ('much longer than ten', 5)");
  EXPECT_TRUE(refreshes("top"));
  EXPECT_EQ(types("top"), "character varying(40), integer");
}

TEST_F(Retype, AnyOtherChangeRebuildsRewriteOrNot) {
  create("st", "SELECT g, n FROM t");
  for (const char* change :
       {"n TYPE bigint", "g TYPE text", "g TYPE text COLLATE \"C\"", "n TYPE numeric(12, 2)"}) {
    SCOPED_TRACE(change);
    run(fmt::format("INSERT INTO t VALUES ('c', 4); ALTER TABLE t ALTER {}", change));
    expect_rebuild_then_deltas("st", "INSERT INTO t VALUES ('d', 6)");
  }
  EXPECT_EQ(types("st"), types("t"));
}

TEST_F(Retype, WideningDoesNotHideAnEarlierGap) {
  run("CREATE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN n");
  create("st", "SELECT g, f(n) FROM t");
  run("CREATE OR REPLACE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN -n; ALTER TABLE t ALTER g TYPE "
      "varchar(20)");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
}

TEST_F(Retype, TravelsDownAChainAndKeepsWhatIsAttached) {
  Session reader = connect_as_new_role("retype_reader");
  create("people", "SELECT g, n FROM t");
  create("st", "SELECT g, max(n) FROM people GROUP BY g");
  run("CREATE INDEX by_max ON st (max); GRANT SELECT (max) ON st TO retype_reader; COMMENT ON COLUMN st.max "
      "IS 'kept'");
  run("ALTER TABLE t ALTER n TYPE bigint");
  EXPECT_EQ(types("st"), "character varying(10), bigint");
  EXPECT_EQ(reader.run("SELECT max FROM st ORDER BY 1"), (Rows{"2", "3"}));
  EXPECT_EQ(value("SELECT to_regclass('by_max'), col_description('st'::regclass, 2)"), "by_max|kept");
  expect_rebuild_then_deltas("st", "INSERT INTO t VALUES ('a', 5000000000)");
}

TEST_F(Retype, TravelsDownAChainWithoutARewrite) {
  create("people", "SELECT g, n FROM t");
  create("st", "SELECT n, max(g) FROM people GROUP BY n");
  run("ALTER TABLE t ALTER g TYPE text; INSERT INTO t VALUES ('rather too long', 1)");
  expect_rebuild_then_deltas("st", "INSERT INTO t VALUES ('z is longer still', 1)");
}

TEST_F(Retype, TheServersOwnCastsAreChosenAfresh) {
  run("ALTER TABLE t ADD big bigint");
  create("st", R"(SELECT coalesce(n, big) AS either, CASE n WHEN 1 THEN 'it''s' END AS word FROM t u
                  WHERE g IN ('a', 'b') AND EXISTS (SELECT FROM t WHERE t.n + 0.5 > u.n)
                  UNION ALL (WITH w AS (SELECT g, n FROM t) SELECT sum(n), g FROM w JOIN t USING (g, n) GROUP BY g ORDER BY g LIMIT 5))",
         "AUTO");
  run("ALTER TABLE st RENAME either TO renamed; ALTER TABLE t ALTER n TYPE numeric USING n + 0.25, ALTER g "
      "TYPE text");
  EXPECT_TRUE(is_right("st"));
  EXPECT_EQ(value("SELECT min(renamed) FROM st"), "1.25");
}

TEST_F(Retype, LiteralsFollowTheColumnThatTheyAreComparedWith) {
  run("CREATE TYPE grade AS ENUM ('a', 'b', 'it''s, \"odd\"')");
  create("st",
         R"(SELECT n, CASE g WHEN 'b' THEN 1 END AS second, g NOT IN ('b', 'it''s, "odd"') AS first FROM t
                  WHERE g IN ('a', 'b') AND 'b' >= g)");
  for (const char* type : {"grade USING g::grade", "text", "varchar(20)"}) {
    SCOPED_TRACE(type);
    run(fmt::format("ALTER TABLE t ALTER g TYPE {}", type));
    expect_rebuild_then_deltas("st", "INSERT INTO t VALUES ('b', 6)");
  }
  run("ALTER TABLE t ALTER g TYPE varchar(30); INSERT INTO t VALUES ('a', 7)");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Retype, ACastThatDidNothingIsNeverLost) {
  run("CREATE TABLE sale(price numeric, amount int, note varchar(5)); INSERT INTO sale VALUES (10, 4, 'a')");
  const std::string query = "SELECT amount, price::numeric / amount AS each, note::varchar(5) FROM sale";
  create("renamed", query);
  run("ALTER TABLE sale RENAME TO sales");
  for (const char* change : {"price TYPE int", "note TYPE varchar(9)"})
    EXPECT_TRUE(
        fails(db(), fmt::format("ALTER TABLE sales ALTER {}", change), "0A000", "give it its query again"));
  run("ALTER TABLE sales RENAME TO sale");
  requery("renamed", query);
  run("ALTER TABLE sale ALTER price TYPE int");
  EXPECT_TRUE(refreshes("renamed", "REINITIALIZE"));

  create("starred", "SELECT *, price::int * 1000000000::bigint AS nanos, price::text AS shown FROM sale");
  run("ALTER TABLE sale ADD other int");
  EXPECT_TRUE(fails(db(), "ALTER TABLE sale ALTER price TYPE numeric", "0A000", "public.starred"));
  run("ALTER TABLE sale ALTER amount TYPE bigint");
  EXPECT_EQ(types("starred"), "integer, bigint, character varying(5), bigint, text");
}

TEST_F(Retype, ALostCastIsFoundHoweverItIsWritten) {
  for (const char* query : {R"(SELECT "numeric"(price) / n FROM sale)",
                            "SELECT n::numeric / 4 FROM (SELECT price AS n FROM sale WHERE n > 0) s",
                            "SELECT n::numeric / 4 FROM (SELECT price FROM sale WHERE n > 0) s(n)",
                            "SELECT n::numeric / 4 AS a, price::numeric / 4 AS b FROM sale GROUP BY 1, 2",
                            "SELECT price::numeric / 4 FROM sale UNION ALL SELECT price::numeric / 4 FROM "
                            "(SELECT n AS price FROM sale) s"}) {
    run("CREATE TABLE sale(price numeric, n int)");
    create("st", query);
    run("ALTER TABLE sale RENAME TO sales");
    EXPECT_TRUE(fails(db(), "ALTER TABLE sales ALTER price TYPE int", "0A000", "change its meaning"))
        << query;
    run("DROP TABLE sales CASCADE");
  }
}

TEST_F(Retype, ListsOfAnotherTypeKeepTheirValues) {
  run("ALTER TABLE t ADD price numeric DEFAULT 2, ADD at timestamp DEFAULT '2020-01-02'");
  create("st",
         "SELECT g, n FROM t WHERE price IN (1, 2) AND n IN (1.5, 2, 3) AND n = ANY (ARRAY[2, 2.5]) "
         "AND at IN (date '2020-01-01', date '2020-01-02')");
  run("ALTER TABLE t ALTER n TYPE bigint, ADD other int");
  expect_rebuild_then_deltas("st", "INSERT INTO t VALUES ('c', 2)");
  EXPECT_EQ(number("SELECT count(*) FROM st"), 2);
}

TEST_F(Retype, ACastThatIsKeptSurvivesARename) {
  create("st", "SELECT g, sum(n)::numeric / 4 AS quarter, count(*)::bigint FROM t GROUP BY g");
  run("ALTER TABLE t RENAME n TO m; ALTER TABLE t ALTER m TYPE smallint");
  remember("st", "SELECT g, sum(m)::numeric / 4, count(*) FROM t GROUP BY g");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
  create("summed", "SELECT g, sum(m)::bigint FROM t GROUP BY g");
  run("ALTER TABLE t RENAME m TO n; ALTER TABLE t ALTER g TYPE varchar(20)");
  EXPECT_EQ(types("summed"), "character varying(20), bigint");
}

TEST_F(Retype, AConvertedViewDoesNotComeToDivideIntegers) {
  const std::string query = "SELECT price::numeric / amount AS each FROM sale";
  run("CREATE TABLE sale(price numeric, amount int); INSERT INTO sale VALUES (10, 4); CREATE VIEW v AS " +
      query);
  run("SELECT pgtrickle.convert_view('v', 'AUTO', 'manual'); ALTER TABLE sale ALTER amount TYPE bigint");
  EXPECT_TRUE(fails(db(), "ALTER TABLE sale ALTER price TYPE bigint", "0A000", "give it its query again"));
  requery("v", query);
  run("ALTER TABLE sale ALTER price TYPE bigint");
  EXPECT_TRUE(refreshes("v", "REINITIALIZE"));
  EXPECT_EQ(value("SELECT each = 2.5 FROM v"), "t");
}

TEST_F(Retype, ADropInTheSameStatementActsAsItWouldAlone) {
  create("both_columns", "SELECT g, n FROM t");
  create("below", "SELECT n FROM both_columns JOIN t USING (n)");
  create("one_column", "SELECT n FROM t");
  run("ALTER TABLE t ADD size int GENERATED ALWAYS AS (length(g)) STORED; CREATE VIEW names AS SELECT g FROM "
      "t");
  create("by_view", "SELECT n FROM t, names");
  create("by_generation", "SELECT n, size FROM t");
  EXPECT_TRUE(fails(db(), "ALTER TABLE t ALTER n TYPE bigint, DROP g, ADD g text", "2BP01",
                    "stream table public.both_columns"));
  run("ALTER TABLE t ALTER n TYPE bigint, DROP g CASCADE");
  EXPECT_EQ(run("SELECT pgt_name FROM pgtrickle.pgt_stream_tables"), Rows{"one_column"});
  EXPECT_EQ(value("SELECT to_regclass('both_columns')"), "");
  expect_rebuild_then_deltas("one_column", "INSERT INTO t VALUES (5000000000)");
}

TEST_F(Retype, AnIndexInTheWayIsNamed) {
  run("ALTER TABLE t ALTER g TYPE text; CREATE TYPE grade AS ENUM ('a', 'b')");
  create("st", "SELECT g, n FROM t");
  run("CREATE INDEX only_a ON st(n) WHERE g = 'a'");
  EXPECT_TRUE(
      fails(db(), "ALTER TABLE t ALTER g TYPE grade USING g::grade", "42883", "used by index only_a."));
}

TEST_F(Retype, JoinedKeysChangeOneByOneUnderACast) {
  run("CREATE TABLE a AS SELECT md5('1') AS id; CREATE TABLE b AS TABLE a");
  create("st", "SELECT count(*) FROM a JOIN b USING (id)");
  EXPECT_TRUE(fails(db(), "ALTER TABLE a ALTER id TYPE uuid USING id::uuid", "", "public.st"));
  requery("st", "SELECT count(*) FROM a JOIN b ON a.id::uuid = b.id::uuid");
  run("ALTER TABLE a ALTER id TYPE uuid USING id::uuid; ALTER TABLE b ALTER id TYPE uuid USING id::uuid");
  expect_rebuild_then_deltas("st", "INSERT INTO b TABLE a");
}

TEST_F(Retype, AScheduledTableRebuildsByItself) {
  create("st", "SELECT g, sum(n) FROM t GROUP BY g", "AUTO", "100ms");
  run("SELECT pgtrickle.alter_stream_table('st', visibility => 'progressive')");
  run("ALTER TABLE t ALTER n TYPE numeric USING n / 2.0");
  EXPECT_TRUE(becomes_right("st"));
}

TEST_F(Retype, RowsThatNoCastConvertsAreFilledAgainAtOnce) {
  run("UPDATE t SET g = n");
  create("left_side", "SELECT g FROM t");
  create("right_side", "SELECT DISTINCT g FROM left_side");
  create("diamond", "SELECT t.g, n FROM t JOIN right_side r ON r.g = t.g");
  run("ALTER TABLE t ALTER g TYPE int USING g::int * 2");
  EXPECT_TRUE(is_right("diamond"));
  EXPECT_EQ(value("SELECT sum(g) FROM diamond"), "12");
  EXPECT_TRUE(refreshes("diamond", ""));
  run("INSERT INTO t VALUES (7, 7)");
  EXPECT_TRUE(refreshes("diamond"));
}

TEST_F(Retype, ReachesTheReadersOfPartitions) {
  run("CREATE TABLE p(k int, n int) PARTITION BY LIST (k); CREATE TABLE p1 PARTITION OF p DEFAULT");
  create("st", "SELECT n FROM p1");
  run("ALTER TABLE p ALTER n TYPE bigint; INSERT INTO p VALUES (1, 5000000000)");
  expect_rebuild_then_deltas("st", "INSERT INTO p VALUES (2, 2)");
}

TEST_F(Retype, EachTableIsAlteredAsItsOwner) {
  Session app = connect_as_new_role("retype_app");
  Session analyst = connect_as_new_role("retype_analyst");
  run("ALTER TABLE t OWNER TO retype_app; GRANT SELECT, TRIGGER ON t TO retype_analyst");
  analyst.run(
      R"(CREATE FUNCTION as_owner(bigint) RETURNS bool IMMUTABLE RETURN 1 / (current_user = 'retype_analyst')::int = 1)");
  analyst.run(create_call("st", "SELECT n FROM t"));
  analyst.run("ALTER TABLE st ADD CHECK (as_owner(n)); CREATE INDEX ON st (as_owner(n))");
  EXPECT_TRUE(fails(analyst, "ALTER TABLE t ALTER n TYPE bigint", "42501"));
  app.run("ALTER TABLE t ALTER n TYPE bigint");
  remember("st", "SELECT n FROM t");
  expect_rebuild_then_deltas("st", "INSERT INTO t VALUES ('a', 5000000000)");
}

TEST_F(Retype, WaitsForARefreshWithoutHoldingWritersUp) {
  Gate gate(connect());
  create("st", "SELECT gate(n), g FROM t");
  run("INSERT INTO t VALUES ('a', 13)");
  Session refresher = connect();
  Session migrator = connect();
  gate.hold(refresher, refresh_call("st"));
  migrator.send("ALTER TABLE t ALTER g TYPE varchar(20)");
  wait_until_blocked(db(), migrator);
  run("INSERT INTO t VALUES ('b', 4)");
  gate.open();
  refresher.finish();
  migrator.finish();
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Retype, AMigrationOnAnOldSnapshotLosesNoWrite) {
  create("st", "SELECT g, n FROM t");
  for (const char* type : {"varchar(20)", "text"}) {
    run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    connect().run("INSERT INTO t VALUES ('late', 9)");
    run(fmt::format("ALTER TABLE t ALTER g TYPE {}; {}; COMMIT", type, refresh_call("st")));
    EXPECT_TRUE(refreshes("st", ""));
  }
}

TEST_F(Retype, WhatTheQueryCannotSurviveIsRefusedAndChangesNothing) {
  create("middle", "SELECT g, n FROM t");
  create("totals", "SELECT g, sum(n) FROM middle GROUP BY g");
  EXPECT_TRUE(fails(db(), "ALTER TABLE t ALTER n TYPE text", "42883", "stream table public.totals"));
  run("CREATE VIEW in_the_way AS SELECT g FROM totals");
  EXPECT_TRUE(fails(db(), "ALTER TABLE t ALTER g TYPE text", "0A000", "in_the_way"));
  EXPECT_TRUE(fails(db(), "ALTER TABLE t ALTER n TYPE bigint USING 1 / 0", "22012"));
  EXPECT_TRUE(fails(db(), "ALTER TABLE middle ALTER n TYPE bigint", "0A000", "alter_stream_table"));
  run("BEGIN; ALTER TABLE t ALTER n TYPE bigint; ROLLBACK; INSERT INTO t VALUES ('c', 4)");
  EXPECT_EQ(types("middle"), "character varying(10), integer");
  EXPECT_TRUE(refreshes("totals"));
}

TEST_F(Retype, ARefusedDropNamesTheStreamTableAndTheCure) {
  create("totals", "SELECT g, sum(n) FROM t GROUP BY g");
  for (const char* ddl : {"DROP TABLE t", "ALTER TABLE t DROP n"}) {
    try {
      run(ddl);
      ADD_FAILURE() << ddl;
    } catch (const SqlError& error) {
      EXPECT_THAT(error.text,
                  testing::AllOf(HasSubstr("stream table public.totals"), HasSubstr("alter_stream_table"),
                                 Not(HasSubstr("pgtrickle_store")), Not(HasSubstr("CASCADE"))));
    }
  }
}

TEST_F(Retype, AnUpstreamTableGainsLosesAndReordersColumns) {
  create("each_one", "SELECT g, sum(n) AS n FROM t GROUP BY 1");
  create("st", "SELECT g, sum(n) FROM each_one GROUP BY 1");
  create("aliased", "SELECT b FROM each_one e(a, b)");
  remember("aliased", "SELECT n FROM each_one");
  for (const char* query :
       {"SELECT g, n % 2 AS odd, sum(n) AS n FROM t GROUP BY 1, 2", "SELECT sum(n) AS n, g FROM t GROUP BY g",
        "SELECT g, max(n) AS n FROM t GROUP BY g"}) {
    SCOPED_TRACE(query);
    requery("each_one", query);
    expect_rebuild_then_deltas("st", "INSERT INTO t SELECT 'c', max(n) + 1 FROM t");
    EXPECT_TRUE(refreshes("aliased", "REINITIALIZE"));
  }
  EXPECT_TRUE(
      fails(db(), "SELECT pgtrickle.alter_stream_table('each_one', 'SELECT g FROM t')", "2BP01", "reads it"));
  EXPECT_TRUE(fails(db(),
                    "SELECT pgtrickle.alter_stream_table('each_one', 'SELECT 1 AS x, g, sum AS n FROM st')",
                    "42P19"));
}

TEST_F(Retype, AnOwnerMayDisableAllTriggersAndCaptureGoesOn) {
  Session owner = connect_as_new_role("fixture_loader");
  run(R"(ALTER TABLE t OWNER TO fixture_loader;
         CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused'; END $$;
         CREATE TRIGGER refuse BEFORE INSERT ON t EXECUTE FUNCTION refuse())");
  create("st", "SELECT sum(n) FROM t");
  owner.run(
      "ALTER TABLE t DISABLE TRIGGER ALL; INSERT INTO t VALUES ('c', 4); ALTER TABLE t ENABLE TRIGGER ALL");
  EXPECT_TRUE(refreshes("st"));
  EXPECT_TRUE(fails(owner, "INSERT INTO t VALUES ('c', 4)", "P0001"));
  run("CREATE TABLE parent(n int PRIMARY KEY); ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES parent NOT "
      "VALID");
  EXPECT_TRUE(fails(owner, "ALTER TABLE t DISABLE TRIGGER ALL", "42501"));
}

TEST_F(Retype, ACastThatDidNothingComesToMatter) {
  run("CREATE TABLE share(amount numeric); INSERT INTO share VALUES (10)");
  create("quarter", "SELECT amount::numeric / 4 AS part FROM share");
  run("ALTER TABLE share ALTER amount TYPE int");
  EXPECT_TRUE(refreshes("quarter", "REINITIALIZE"));
}

}  // namespace
}  // namespace pg_trickle::test
