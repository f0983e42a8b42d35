// frozen_where: rows that outlive their sources, and belong to the user.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

constexpr const char* kDaily = "SELECT day, device, sum(n) FROM reading GROUP BY 1, 2";
constexpr const char* kOld = "day < current_date - 7";

std::string frozen_call(const std::string& name, const std::string& query, const std::string& condition,
                        const std::string& mode = "AUTO") {
  return fmt::format("SELECT pgtrickle.create_stream_table('{}', {}, 'manual', '{}', frozen_where => {})",
                     name, literal(query), mode, literal(condition));
}

template <class Base>
class WithHistory : public Base {
 protected:
  using Base::db;
  using Base::run;

  void SetUp() override {
    Base::SetUp();
    run(R"(CREATE TABLE reading(day date, device int, n int) PARTITION BY RANGE (day);
           CREATE TABLE old PARTITION OF reading FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
           CREATE TABLE rest PARTITION OF reading FOR VALUES FROM ('2020-01-01') TO (MAXVALUE);
           INSERT INTO reading VALUES ('2019-05-01', 1, 1), ('2019-05-01', 1, 2), ('2019-05-01', 2, 5), ('2999-01-01', 1, 4))");
  }

  static Rows rows_of(Session& session, const std::string& table = "daily") {
    return session.run(fmt::format("SELECT t::text FROM {} t ORDER BY 1", table));
  }
  Rows after_refresh(const std::string& table = "daily") {
    this->refresh(table);
    EXPECT_EQ(this->value(fmt::format("SELECT * FROM pgtrickle.verify_stream_table('{}')", table)), "0|0");
    return rows_of(db(), table);
  }
  void alter(const std::string& arguments) {
    run(fmt::format("SELECT pgtrickle.alter_stream_table('daily', {})", arguments));
  }

  // One row is corrected, one erased and one imported, while the source still has the rows of the first two.
  void edit_history() {
    run("UPDATE daily SET sum = 30 WHERE day = '2019-05-01' AND device = 1; DELETE FROM daily WHERE device = "
        "2;"
        "INSERT INTO daily VALUES ('2018-01-01', 3, 7)");
  }
  const Rows filled_{"(2019-05-01,1,3)", "(2019-05-01,2,5)", "(2999-01-01,1,4)"};
  const Rows edited_{"(2018-01-01,3,7)", "(2019-05-01,1,30)", "(2999-01-01,1,4)"};
};

using Frozen = WithHistory<DatabaseTest>;
using FrozenOnOwnCluster = WithHistory<OwnClusterTest>;

TEST_F(Frozen, RowsSurviveWhateverHappensToTheirSource) {
  run(frozen_call("by_auto", kDaily, kOld));
  run(frozen_call("by_full", kDaily, kOld, "FULL"));
  const std::string again = "; INSERT INTO reading VALUES ('2999-01-01', 1, 4)";
  for (const std::string& change : std::vector<std::string>{
           "INSERT INTO reading VALUES ('2019-05-01', 1, 100), ('2019-05-02', 9, 9)",
           "UPDATE old SET n = n + 1", "DELETE FROM old WHERE device = 2",
           "SELECT pgtrickle.repair_stream_table('by_auto')", "TRUNCATE reading" + again, "DROP TABLE old",
           "ALTER TABLE reading ALTER device TYPE bigint", "ALTER TABLE rest DISABLE TRIGGER ALL"}) {
    run(change);
    EXPECT_EQ(after_refresh("by_auto"), filled_) << change;
    EXPECT_EQ(after_refresh("by_full"), filled_) << change;
  }
}

TEST_F(Frozen, OfAJoinAWindowAndAPlainSelect) {
  run("CREATE TABLE device AS VALUES (1, 'a'), (2, 'b')");
  run(frozen_call("joined",
                  "SELECT day, column2, count(DISTINCT n), sum(n) FROM reading JOIN device ON column1 = "
                  "device GROUP BY 1, 2",
                  kOld));
  run(frozen_call("ranked", "SELECT day, n, rank() OVER (PARTITION BY day ORDER BY n) FROM reading", kOld));
  run(frozen_call("plain", "SELECT day, n, column2 FROM reading LEFT JOIN device ON column1 = device",
                  kOld + std::string(" OR n = 4")));
  run("DROP TABLE old; UPDATE device SET column2 = 'z'; INSERT INTO reading VALUES ('2999-01-01', 1, 1)");
  EXPECT_EQ(after_refresh("joined"),
            (Rows{"(2019-05-01,a,2,3)", "(2019-05-01,b,1,5)", "(2999-01-01,z,2,5)"}));
  EXPECT_EQ(after_refresh("ranked"), (Rows{"(2019-05-01,1,1)", "(2019-05-01,2,2)", "(2019-05-01,5,3)",
                                           "(2999-01-01,1,1)", "(2999-01-01,4,2)"}));
  EXPECT_EQ(after_refresh("plain"), (Rows{"(2019-05-01,1,a)", "(2019-05-01,2,a)", "(2019-05-01,5,b)",
                                          "(2999-01-01,1,z)", "(2999-01-01,4,a)"}));
}

TEST_F(Frozen, UsersEditThemAndTablesDownstreamFollow) {
  run(frozen_call("daily", kDaily, kOld));
  create("total", "SELECT device, sum(sum) FROM daily GROUP BY 1");
  edit_history();
  EXPECT_TRUE(refreshes("total"));
  run("SELECT pgtrickle.repair_stream_table('daily')");
  EXPECT_EQ(after_refresh(), edited_);
  db().copy_in("COPY daily FROM STDIN", "2017-01-01\t1\t1\n");
  EXPECT_TRUE(refreshes("total"));
}

TEST_F(Frozen, OtherWritesAreRefused) {
  run(frozen_call("daily", kDaily, kOld));
  run("CREATE FUNCTION thaw() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NEW.day = '2998-01-01'; RETURN "
      "NEW; END$$;"
      "CREATE TRIGGER z BEFORE INSERT ON daily FOR EACH ROW WHEN (NEW.device = 9) EXECUTE FUNCTION thaw()");
  for (const char* write :
       {"UPDATE daily SET sum = 0", "DELETE FROM daily", "INSERT INTO daily VALUES (current_date, 1, 1)",
        "INSERT INTO daily VALUES (NULL, 1, 1)", "INSERT INTO daily VALUES ('2000-01-01', 9, 1)",
        "UPDATE daily SET day = '2000-01-01' WHERE day > current_date",
        "SET LOCAL session_replication_role = replica; DELETE FROM daily"}) {
    EXPECT_TRUE(fails(db(), write, "42809", "not frozen")) << write;
  }
  EXPECT_TRUE(
      fails(db(), "UPDATE daily SET day = current_date WHERE device = 2", "42809", "cannot unfreeze"));
  EXPECT_TRUE(
      fails(db(), "ALTER TABLE daily DISABLE TRIGGER pgtrickle_frozen_guard; DELETE FROM daily", "42809"));
  EXPECT_EQ(after_refresh(), filled_);
}

TEST_F(Frozen, AWritersTimeZoneDoesNotMoveTheBoundary) {
  run("SET TimeZone = 'UTC'");
  run(frozen_call("daily", kDaily, "day < timestamptz '2019-05-01 01:00Z'"));
  run("SET TimeZone = 'Etc/GMT+12'; DELETE FROM daily WHERE device = 2");
  EXPECT_EQ(after_refresh(), (Rows{"(2019-05-01,1,3)", "(2999-01-01,1,4)"}));
}

TEST_F(Frozen, BadConditionsAreRefusedWithAnExample) {
  run("CREATE FUNCTION mine(date) RETURNS boolean IMMUTABLE LANGUAGE sql RETURN true");
  for (const char* condition :
       {"day", "day <", "nowhere < current_date", "sum > 3", "day > current_date", "day = current_date",
        "NOT day < current_date", "day < current_date OR day > current_date + 1",
        "day < current_date - (random() * 7)::int", "true", "mine(day)", "device < extract(hour FROM now())",
        "device < -1 * extract(epoch FROM now())", "day < (SELECT current_date)",
        "day < current_date; SELECT 1", "day < current_date FROM reading", "count(*) > 1", "day < $1",
        "day < date '2030-01-01' - (current_date - date '2000-01-01')"}) {
    EXPECT_TRUE(fails(db(), frozen_call("daily", kDaily, condition), "", "day < current_date - 7"))
        << condition;
  }
  for (const char* query :
       {"SELECT day, sum(n) OVER (ORDER BY day) FROM reading", "SELECT day FROM reading ORDER BY n LIMIT 2",
        "SELECT max(day) AS day FROM reading GROUP BY device",
        "SELECT day, sum(n) / (SELECT sum(n) FROM reading) FROM reading GROUP BY day"}) {
    for (const char* mode : {"AUTO", "FULL"})
      EXPECT_TRUE(fails(db(), frozen_call("daily", query, kOld, mode), "22023", "Column day")) << query;
  }
  for (const char* condition :
       {"now() - interval '1 month' >= day AND device <> 3", "day < date_trunc('month', localtimestamp)",
        "day < (now() AT TIME ZONE 'UTC')::date", "device < extract(epoch FROM now()) * 1000 - 5"}) {
    EXPECT_NO_THROW(run(frozen_call("daily", kDaily, condition) + "; DROP TABLE daily")) << condition;
  }
}

TEST_F(Frozen, AnImmediateTableGivesThemBesideTheCurrentRows) {
  run(frozen_call("daily", kDaily, kOld, "IMMEDIATE"));
  run("SELECT pgtrickle.create_stream_table('total', 'SELECT sum(sum) FROM daily', 'manual', 'IMMEDIATE')");
  edit_history();
  run("INSERT INTO reading VALUES ('2019-05-01', 1, 100), ('2019-05-02', 9, 9), ('2999-01-01', 1, 6);"
      "DELETE FROM reading WHERE device = 2");
  const auto expect_current = [&](const std::string& how) {
    EXPECT_THAT(db().run("EXPLAIN (ANALYZE) SELECT * FROM daily"), ::testing::Contains(HasSubstr(how)));
    EXPECT_EQ(rows_of(db()), (Rows{"(2018-01-01,3,7)", "(2019-05-01,1,30)", "(2999-01-01,1,10)"})) << how;
    EXPECT_EQ(value("SELECT sum(sum) FROM daily WHERE device = 1"), "40") << how;
    EXPECT_EQ(value("TABLE total"), "47") << how;
  };
  expect_current("Changes Folded: 4");
  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  expect_current("SERIALIZABLE");
  run("COMMIT; DROP TABLE old");
  expect_current("Query Run Because");
  refresh("total");
  expect_current("Changes Folded: 0");
}

TEST_F(Frozen, AnImmediateReadTakesTheWatermarkOfItsSnapshot) {
  run(frozen_call("daily", kDaily, "", "IMMEDIATE"));
  run("INSERT INTO reading VALUES ('2019-05-01', 1, 100)");
  Session reader = connect();
  reader.run("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1");
  alter(fmt::format("frozen_where => {}", literal(kOld)));
  refresh("daily");
  EXPECT_EQ(rows_of(reader), (Rows{"(2019-05-01,1,103)", "(2019-05-01,2,5)", "(2999-01-01,1,4)"}));
}

TEST_F(Frozen, ANewQueryKeepsThemByTheirColumnsNames) {
  run(frozen_call("daily", kDaily, kOld));
  edit_history();
  run("DROP TABLE old; CREATE INDEX mine ON daily(sum); ALTER TABLE daily RENAME day TO \"The Day\"");
  EXPECT_EQ(value("SELECT frozen_where FROM pgtrickle.pgt_stream_tables"),
            "(\"The Day\" < (CURRENT_DATE - 7))");
  run("UPDATE daily SET device = NULL WHERE \"The Day\" < '2020-01-01'");
  alter("'SELECT count(*), sum(n::numeric), day AS \"The Day\" FROM reading GROUP BY day'");
  EXPECT_EQ(after_refresh(), (Rows{"(,30,2019-05-01)", "(,7,2018-01-01)", "(1,4,2999-01-01)"}));
  EXPECT_EQ(value("SELECT to_regclass('mine')"), "mine");
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.alter_stream_table('daily', 'SELECT device FROM reading')",
                    "55000", "would lose its value"));
  EXPECT_THAT(value("SELECT pgtrickle.get_stream_table_def('daily')"),
              HasSubstr("frozen_where => '(\"The Day\" <"));
}

TEST_F(Frozen, AMigrationCastsThemAndRefusesAUsingThatTheyDependOn) {
  run("ALTER TABLE reading ADD note text");
  create("recent", "SELECT day, device, n FROM reading");
  run(frozen_call("daily", "SELECT day, device, sum(n) FROM recent GROUP BY 1, 2", kOld));
  edit_history();
  for (const char* conversion : {"n * 100", "device", "n::int2", "(n + 1)::bigint"}) {
    EXPECT_TRUE(fails(db(), fmt::format("ALTER TABLE reading ALTER n TYPE bigint USING {}", conversion),
                      "0A000", "frozen rows of stream table public.daily"));
  }
  run("ALTER TABLE reading ALTER note TYPE int USING length(note), ALTER n TYPE bigint USING CAST(n AS "
      "int8)");
  run("ALTER TABLE reading ALTER device TYPE text");
  EXPECT_EQ(after_refresh(), edited_);
  EXPECT_TRUE(fails(db(), "ALTER TABLE reading ALTER device TYPE int USING device::int", "42804",
                    "frozen rows do not convert"));
}

TEST_F(Frozen, AUsingPassesThemByWhereTheyReadOnlyOtherColumns) {
  run("ALTER TABLE reading ADD cents int DEFAULT 150, ADD grade int DEFAULT 1, ADD shown int DEFAULT 1");
  create("recent",
         "SELECT day, device, grade, sum(n) AS n, max(cents) AS price FROM reading WHERE shown > 0 GROUP BY "
         "1, 2, 3");
  create("copy", "SELECT day, device, n, price + 1 AS asked FROM recent");
  run(frozen_call("daily", "SELECT day, device, sum(n) FROM copy GROUP BY 1, 2", kOld));
  edit_history();
  for (const char* column : {"n", "grade", "shown"}) {
    EXPECT_TRUE(fails(db(), fmt::format("ALTER TABLE reading ALTER {0} TYPE bigint USING -{0}", column),
                      "0A000", "frozen rows of stream table public.daily"));
  }
  run("ALTER TABLE reading ALTER cents TYPE numeric(5, 2) USING cents / 100.0");
  EXPECT_EQ(after_refresh(), edited_);
  EXPECT_EQ(value("SELECT DISTINCT asked FROM copy"), "2.50");
}

TEST_F(Frozen, AUsingIsRefusedUnderAWholeRow) {
  for (const auto& [upstream, frozen] :
       {std::pair("SELECT day, n FROM reading", "SELECT day, to_jsonb(recent) FROM recent"),
        {"SELECT day, to_jsonb(reading) FROM reading", "TABLE recent"}}) {
    create("recent", upstream, "AUTO");
    run(frozen_call("daily", frozen, kOld));
    EXPECT_TRUE(
        fails(db(), "ALTER TABLE reading ALTER n TYPE numeric USING n / 100.0", "0A000", "public.daily"));
    run("DROP TABLE daily, recent");
  }
}

TEST_F(Frozen, WithNoneYetAMigrationIsFree) {
  run(frozen_call("daily", kDaily, "day < '2000-01-01'"));
  run("ALTER TABLE reading ALTER device TYPE text USING device * 10");
  refresh("daily");
  run("ALTER TABLE reading ALTER device TYPE int USING device::int");
  EXPECT_EQ(after_refresh(), (Rows{"(2019-05-01,10,3)", "(2019-05-01,20,5)", "(2999-01-01,10,4)"}));
}

TEST_F(Frozen, ACastThatWouldThawOneIsRefused) {
  run("CREATE TABLE t(d text); INSERT INTO t VALUES ('10'), ('9')");
  run(frozen_call("s", "SELECT d, count(*) FROM t GROUP BY 1", "d::numeric < 10"));
  EXPECT_TRUE(
      fails(db(),
            "SELECT pgtrickle.alter_stream_table('s', 'SELECT d::numeric(3, 1), count(*) FROM t GROUP "
            "BY 1')",
            "55000", "1 frozen row"));
}

TEST_F(Frozen, AChangeThatWouldBlankOrRoundTheirValuesIsRefused) {
  run("CREATE TABLE t(d int, x numeric, note text); INSERT INTO t VALUES (1, 9.6, 'long'), (7, 0.5, "
      "'longer')");
  run(frozen_call("s", "SELECT d, x, note FROM t", "d < 5"));
  const auto with = [](const char* columns) {
    return fmt::format("SELECT pgtrickle.alter_stream_table('s', 'SELECT {} FROM t')", columns);
  };
  for (const char* columns : {"d, x AS y, note", "d, x", "d, x::int, note", "d, x, note::varchar(3)"})
    EXPECT_TRUE(fails(db(), with(columns), "55000", "would lose its value in 1 frozen row")) << columns;
  EXPECT_TRUE(fails(db(), "ALTER TABLE t ALTER x TYPE int", "55000", "would lose its value"));
  run(with("d, x::numeric(9, 2), note::varchar(6)") + "; ALTER TABLE s RENAME x TO y");
  run(with("d, x::numeric(9, 2) AS y, note"));
  EXPECT_EQ(after_refresh("s"), (Rows{"(1,9.60,long)", "(7,0.50,longer)"}));
  run("DELETE FROM s WHERE d < 5;" + with("d"));
  EXPECT_EQ(after_refresh("s"), Rows{"(7)"});
}

TEST_F(Frozen, ACascadeLeavesAPlainTableThatCanBeAdopted) {
  const std::string make =
      R"(CREATE TYPE boxed AS (a int); CREATE FUNCTION same(int) RETURNS int IMMUTABLE RETURN $1;
                              CREATE TABLE t(d int, n int); INSERT INTO t VALUES (1, 10), (7, 1);)";
  const std::string query = "SELECT d, sum(same((ROW(n)::boxed).a)) FROM up GROUP BY 1";
  for (const char* drop : {"DROP TABLE t CASCADE", "DROP TABLE up CASCADE", "ALTER TABLE t DROP n CASCADE",
                           "ALTER TABLE t ALTER d TYPE bigint, DROP n CASCADE", "DROP FUNCTION same CASCADE",
                           "DROP TYPE boxed CASCADE"}) {
    run(make + create_call("up", "SELECT d, n FROM t") + ";" + frozen_call("s", query, "d < 5"));
    run(drop);
    EXPECT_EQ(rows_of(db(), "s"), (Rows{"(1,10)", "(7,1)"})) << drop;
    EXPECT_EQ(number("SELECT count(*) FROM pg_class WHERE relname ~ '^(pgtrickle_)?s_query'"), 0) << drop;
    run("UPDATE s SET sum = sum + 1");
    const std::string adopt =
        "SELECT pgtrickle.create_or_replace_stream_table('s', 'SELECT device + 7 AS d, sum(n) FROM reading "
        "GROUP BY 1', 'manual'";
    EXPECT_TRUE(fails(db(), adopt + ")", "55000", "would discard")) << drop;
    run(adopt + ", frozen_where => 'd < 5')");
    EXPECT_EQ(after_refresh("s"), (Rows{"(1,11)", "(8,7)", "(9,5)"})) << drop;
    run("DROP TABLE IF EXISTS s, up, t; DROP FUNCTION IF EXISTS same; DROP TYPE IF EXISTS boxed");
  }
}

TEST_F(Frozen, ACascadeCannotTakeOneOfTheirColumns) {
  run("CREATE DOMAIN code AS int");
  run(frozen_call("daily", "SELECT day, device::code, sum(n) FROM reading GROUP BY 1, 2", kOld));
  EXPECT_TRUE(fails(db(), "DROP DOMAIN code CASCADE", "2BP01", "holds frozen values"));
  EXPECT_EQ(after_refresh(), filled_);
}

TEST_F(Frozen, NoCodeOfTheOwnersRunsAsTheirWriter) {
  Session owner = connect_as_new_role("history_owner");
  owner.run(R"(CREATE FUNCTION own() RETURNS boolean LANGUAGE sql RETURN current_user = 'history_owner';
               CREATE DOMAIN checked AS int CHECK (own());
               CREATE TABLE t(tags text); INSERT INTO t VALUES ('{1}'))");
  const std::string condition = "tags::public.checked[] IS NOT NULL";
  EXPECT_TRUE(fails(owner, frozen_call("s", "TABLE t", condition), "22023"));
  // As an earlier release stored it.
  owner.run(frozen_call("s", "TABLE t", "tags IS NOT NULL"));
  std::string stored = value("SELECT pg_get_viewdef('pgtrickle_store.s_query_of')");
  const std::string accepted = "(tags IS NOT NULL)";
  stored.replace(stored.find(accepted), accepted.size(), condition);
  run("CREATE OR REPLACE VIEW pgtrickle_store.s_query_of AS " + stored);
  reconnect();
  ASSERT_EQ(value("SELECT frozen_where FROM pgtrickle.pgt_stream_tables"), condition);
  run("UPDATE s SET tags = '{2}'");
  EXPECT_EQ(value("TABLE s"), "{2}");
}

TEST_F(Frozen, CanBeRecomputedWhereTheirSourceRowsAreLeft) {
  run("CREATE INDEX ON reading(day)");
  run("INSERT INTO reading SELECT date '2010-01-01' + i, 1, 1 FROM generate_series(1, 3000) i; ANALYZE "
      "reading");
  for (const char* mode : {"AUTO", "FULL", "IMMEDIATE"}) {
    run("BEGIN;" + frozen_call("daily", kDaily, kOld, mode));
    create("total", "SELECT sum(sum) FROM daily");
    run("INSERT INTO reading VALUES ('2019-05-01', 1, 100), ('2019-05-01', 7, 7), ('2019-05-02', 1, 1);"
        "DELETE FROM reading WHERE device = 2");
    refresh("daily");
    const std::string rows_read =
        "SELECT pg_stat_get_xact_tuples_returned('old'::regclass) + "
        "pg_stat_get_xact_tuples_returned('old_day_idx'::regclass)";
    const auto before = number(rows_read);
    EXPECT_EQ(
        number("SELECT pgtrickle.recompute_frozen('daily', $$day BETWEEN '2019-04-01' AND '2019-05-01'$$)"),
        2)
        << mode;
    // The refresh that comes first reads everything in mode FULL.
    EXPECT_LT(number(rows_read) - before, mode == std::string("FULL") ? 3100 : 100) << mode;
    EXPECT_EQ(run("SELECT device, sum FROM daily WHERE day BETWEEN '2019-01-01' AND '2020-01-01' ORDER BY 1"),
              (Rows{"1|103", "2|5", "7|7"}));
    run("UPDATE daily SET sum = -1 WHERE device = 7");
    EXPECT_EQ(number("SELECT pgtrickle.recompute_frozen('daily', 'sum < 0')"), 1) << mode;
    EXPECT_EQ(number("SELECT pgtrickle.recompute_frozen('daily')"), 1) << mode;
    EXPECT_TRUE(refreshes("total", "")) << mode;
    run("ROLLBACK");
  }
  run(frozen_call("daily", kDaily, kOld));
  Session stranger = connect_as_new_role("history_reader");
  EXPECT_TRUE(fails(stranger, "SELECT pgtrickle.recompute_frozen('daily')", "42501"));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.recompute_frozen('daily', 'device')", "22023"));
}

TEST_F(Frozen, TheConditionCanBeAddedAfterTheSourceHasLostRows) {
  create("daily", kDaily);
  run("DROP TABLE old");
  alter("frozen_where => " + literal(kOld));
  EXPECT_EQ(after_refresh(), filled_);
  run(fmt::format("SELECT pgtrickle.create_or_replace_stream_table('daily', {}, 'manual')", literal(kDaily)));
  EXPECT_EQ(after_refresh(), filled_);
}

TEST_F(Frozen, AddingTheConditionAppliesPendingDeletesOrWarns) {
  create("daily", kDaily);
  run("DELETE FROM reading WHERE n IN (2, 5)");
  run("BEGIN; DROP TABLE rest");
  alter("frozen_where => " + literal(kOld));
  EXPECT_THAT(db().take_notices(), HasSubstr("may freeze without their latest changes"));
  run("ROLLBACK");
  alter("frozen_where => " + literal(kOld));
  EXPECT_THAT(db().take_notices(), Not(HasSubstr("may freeze")));
  EXPECT_EQ(after_refresh(), (Rows{"(2019-05-01,1,1)", "(2999-01-01,1,4)"}));
}

TEST_F(Frozen, AnAdoptionCannotDiscardThem) {
  run(frozen_call("daily", kDaily, kOld) + "; ALTER TABLE daily RENAME day TO d");
  run("DROP TABLE reading CASCADE; CREATE TABLE reading(day date, device int, n int)");
  const std::string adopt =
      "SELECT pgtrickle.create_or_replace_stream_table('daily', "
      "'SELECT day AS d, device, sum(n) FROM reading GROUP BY 1, 2', "
      "'manual', frozen_where => $$d < '2010-01-01'$$)";
  EXPECT_TRUE(fails(db(), adopt, "55000", "would discard 2 frozen rows"));
  run("DELETE FROM daily WHERE d < '2020-01-01';" + adopt);
  EXPECT_EQ(after_refresh(), Rows{});
}

TEST_F(Frozen, WithoutAKeyThoseWhoseSourceRowsHaveGoneOutlastARecompute) {
  run(frozen_call("daily", "TABLE reading", kOld));
  run(frozen_call("sums", "SELECT day, sum(n) FROM reading GROUP BY day, device", kOld));
  const std::string recompute =
      "SELECT pgtrickle.recompute_frozen('daily'), pgtrickle.recompute_frozen('sums')";
  run("DELETE FROM reading WHERE device = 2; INSERT INTO reading VALUES ('2019-05-02', 1, 9)");
  EXPECT_EQ(value(recompute), "1|1");
  EXPECT_EQ(run("SELECT n FROM daily ORDER BY 1"), (Rows{"1", "2", "4", "5", "9"}));
  EXPECT_EQ(run("SELECT sum FROM sums ORDER BY 1"), (Rows{"3", "4", "5", "9"}));
  run("UPDATE reading SET n = 7 WHERE n = 1");
  EXPECT_TRUE(fails(db(), recompute, "55000", "cannot tell which frozen rows"));
}

TEST_F(Frozen, WithoutAKeyTheyAreRecomputedOnlyByTheConditionsColumns) {
  run(frozen_call("daily", "TABLE reading", kOld));
  run("UPDATE reading SET n = 50 WHERE n = 5");
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.recompute_frozen('daily', 'n = 50')", "22023", "no key"));
  EXPECT_EQ(number("SELECT pgtrickle.recompute_frozen('daily', $$day = '2019-05-01'$$)"), 1);
  EXPECT_EQ(run("SELECT n FROM daily ORDER BY 1"), (Rows{"1", "2", "4", "50"}));
}

TEST_F(Frozen, AMigrationReachesThemThroughImmediateTables) {
  run(fmt::format("SELECT pgtrickle.create_stream_table('up', {}, 'manual', 'IMMEDIATE')", literal(kDaily)));
  run(frozen_call("daily", "TABLE up", kOld, "IMMEDIATE"));
  run("ALTER TABLE reading ALTER n TYPE numeric");
  EXPECT_EQ(after_refresh(), filled_);
}

TEST_F(Frozen, OnlyADeleteOrATruncateDiscardsThem) {
  run(frozen_call("daily", kDaily, kOld));
  edit_history();
  alter("frozen_where => 'day < current_date - 3'");
  EXPECT_EQ(after_refresh(), edited_);
  const std::string change = "SELECT pgtrickle.alter_stream_table('daily', frozen_where => ";
  EXPECT_TRUE(fails(db(), change + "$$day < '2019-01-01'$$)", "55000", "would discard 1 frozen row"));
  EXPECT_TRUE(fails(db(), change + "'')", "55000", "would discard 2 frozen rows"));
  run("DELETE FROM daily WHERE day = '2019-05-01';" + change + "$$day < '2019-01-01'$$)");
  EXPECT_EQ(after_refresh(),
            (Rows{"(2018-01-01,3,7)", "(2019-05-01,1,3)", "(2019-05-01,2,5)", "(2999-01-01,1,4)"}));
  run("DELETE FROM daily WHERE day < '2019-01-01';" + change + "'')");
  EXPECT_EQ(after_refresh(), filled_);
  EXPECT_TRUE(fails(db(), "DELETE FROM daily WHERE device = 2", "42809"));
  alter("frozen_where => " + literal(kOld));
  run("TRUNCATE daily");
  EXPECT_THAT(db().take_notices(), HasSubstr("TRUNCATE discards 2 frozen rows"));
  EXPECT_EQ(after_refresh(), filled_);
}

TEST_F(Frozen, StagesForgetThemAndARebuildSkipsTheirInput) {
  run("INSERT INTO reading SELECT date '2010-01-01' + i, 1, i FROM generate_series(1, 2000) i");
  run(frozen_call("daily",
                  "SELECT date_trunc('month', day::timestamp) AS day, avg(n) FROM reading GROUP BY 1", kOld));
  EXPECT_EQ(number("SELECT count(*) FROM pgtrickle_store.daily_query_1"), 1);
  const std::string rows_read = "SELECT pg_stat_get_xact_tuples_returned('old'::regclass)";
  run("BEGIN");
  const auto before = number(rows_read);
  run("SELECT pgtrickle.repair_stream_table('daily')");
  EXPECT_EQ(number(rows_read), before);
  run("COMMIT");
  EXPECT_EQ(last_action(db(), "daily"), "REINITIALIZE");
}

TEST_F(FrozenOnOwnCluster, EditsSurviveACrashAFailoverAndADump) {
  set("pg_trickle.change_buffer_durability", "unlogged");
  reconnect();
  run(frozen_call("daily", kDaily, kOld));
  edit_history();
  const auto expect_edits = [&](Session session) {
    session.run(refresh_call("daily"));
    EXPECT_EQ(last_action(session, "daily"), "REINITIALIZE");
    EXPECT_EQ(rows_of(session), edited_);
    EXPECT_TRUE(fails(session, "DELETE FROM daily", "42809", "not frozen"));
  };
  run("CREATE DATABASE restored");
  shell(fmt::format("pg_dump '{}' | psql --no-psqlrc --set=ON_ERROR_STOP=1 '{}'", conninfo(),
                    cluster().conninfo("restored")));
  expect_edits(cluster().connect("restored"));
  const auto standby = cluster().create_standby();
  standby->promote();
  expect_edits(standby->connect(database()));
  cluster().crash();
  cluster().start();
  expect_edits(connect());
}

}  // namespace
}  // namespace pg_trickle::test
