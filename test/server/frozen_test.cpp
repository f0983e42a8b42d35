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
  alter("'SELECT count(*), sum(n::numeric), day AS \"The Day\" FROM reading GROUP BY day'");
  EXPECT_EQ(after_refresh(), (Rows{"(,30,2019-05-01)", "(,7,2018-01-01)", "(1,4,2999-01-01)"}));
  EXPECT_EQ(value("SELECT to_regclass('mine')"), "mine");
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.alter_stream_table('daily', 'SELECT device FROM reading')",
                    "42703", "frozen_where"));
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
    run("DROP TABLE recent CASCADE");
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
  run("CREATE TABLE t(d numeric); INSERT INTO t VALUES (9.6), (20)");
  run(frozen_call("s", "SELECT d, count(*) FROM t GROUP BY 1", "d < 10"));
  EXPECT_TRUE(fails(db(), "ALTER TABLE t ALTER d TYPE int", "55000", "discard 1 frozen row"));
  EXPECT_TRUE(fails(db(),
                    "SELECT pgtrickle.alter_stream_table('s', 'SELECT d::int, count(*) FROM t GROUP BY 1')",
                    "55000", "discard 1 frozen row"));
}

TEST_F(Frozen, TheConditionCanBeAddedAfterTheSourceHasLostRows) {
  create("daily", kDaily);
  run("DROP TABLE old");
  alter("frozen_where => " + literal(kOld));
  EXPECT_EQ(after_refresh(), filled_);
  run(fmt::format("SELECT pgtrickle.create_or_replace_stream_table('daily', {}, 'manual')", literal(kDaily)));
  EXPECT_EQ(after_refresh(), filled_);
}

TEST_F(Frozen, WhatDiscardsThemSaysSo) {
  run(frozen_call("daily", kDaily, kOld));
  edit_history();
  db().take_notices();
  alter("frozen_where => 'day < current_date - 3'");
  EXPECT_THAT(db().take_notices(), Not(HasSubstr("discards")));
  EXPECT_EQ(after_refresh(), edited_);
  alter("frozen_where => $$day < '2019-01-01'$$");
  EXPECT_THAT(db().take_notices(),
              HasSubstr("changing frozen_where discards 1 frozen row of stream table public.daily"));
  EXPECT_EQ(after_refresh(),
            (Rows{"(2018-01-01,3,7)", "(2019-05-01,1,3)", "(2019-05-01,2,5)", "(2999-01-01,1,4)"}));
  alter("frozen_where => ''");
  EXPECT_THAT(db().take_notices(), HasSubstr("removing frozen_where discards 1 frozen row"));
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

// The rows of `moment` freeze between two refreshes, as in an outage.
class Freezing : public DatabaseTest {
 protected:
  // In one transaction, whose clock stands still just before that moment.
  void create_all(const std::map<std::string, std::string>& queries) {
    std::string calls;
    for (const auto& [name, query] : queries) calls += frozen_call(name, query, "at < now()") + ";";
    run(R"(BEGIN; CREATE TABLE moment AS SELECT now() + interval '1 ms' AS at;
           CREATE TABLE device AS VALUES (1), (2), (3);
           CREATE TABLE tick(at timestamptz, device int, n int) PARTITION BY RANGE (at);
           CREATE TABLE near PARTITION OF tick FOR VALUES FROM (MINVALUE) TO ('2900-01-01');
           CREATE TABLE far PARTITION OF tick FOR VALUES FROM ('2900-01-01') TO (MAXVALUE);
           INSERT INTO tick SELECT at, 1, n FROM moment, generate_series(1, 3) n;
           INSERT INTO tick VALUES ('2999-01-01', 9, 1), ('2999-01-01', 9, 2);)" +
        calls + "COMMIT");
    wait_until(db(), "SELECT at < now() FROM moment");
  }

  void write() {
    run("INSERT INTO tick SELECT at, device, 10 FROM moment, generate_series(1, 2) device; UPDATE near SET n "
        "= 4 WHERE n = 3");
  }

  Rows after_refresh(const std::string& table, const std::string& action = "DIFFERENTIAL") {
    refresh(table);
    EXPECT_EQ(last_action(db(), table), action) << table;
    return run(fmt::format("SELECT device, total FROM {} ORDER BY 1, 2", table));
  }

  static constexpr const char* kSums = "SELECT at, device, sum(n) AS total FROM tick GROUP BY 1, 2";
  static constexpr const char* kLists =
      "SELECT at, device, array_agg(n ORDER BY n) AS total FROM tick GROUP BY 1, 2";
};

TEST_F(Freezing, InsertsAndUpdatesArriveAndDeletesDoNot) {
  create_all(
      {{"sums", kSums},
       {"copy", "SELECT at, device, n AS total FROM tick"},
       {"joined",
        "SELECT at, device, sum(n) AS total FROM tick JOIN device ON column1 = device GROUP BY 1, 2"}});
  write();
  run("DELETE FROM tick WHERE device < 9 OR n = 1");
  EXPECT_EQ(after_refresh("sums"), (Rows{"1|17", "2|10", "9|2"}));
  EXPECT_EQ(after_refresh("joined"), (Rows{"1|17", "2|10"}));
  EXPECT_EQ(after_refresh("copy"), (Rows{"1|1", "1|2", "1|4", "1|10", "2|10", "9|2"}));
  write();
  EXPECT_EQ(after_refresh("sums"), (Rows{"1|17", "2|10", "9|2"}));
}

TEST_F(Freezing, EvenFromAPartitionThatIsGone) {
  create_all({{"sums", kSums}, {"lists", kLists}});
  write();
  run("DROP TABLE near");
  EXPECT_EQ(after_refresh("sums"), (Rows{"1|17", "2|10", "9|3"}));
  EXPECT_EQ(after_refresh("lists"), (Rows{"1|{1,2,3}", "9|{1,2}"}));
}

TEST_F(Freezing, NotUpdatesToAPartitionWhoseRowsWereNeverRead) {
  create_all({{"sums", kSums}});
  run("DROP TABLE near; CREATE TABLE passing AS SELECT at, 1 AS device, 100 AS n FROM moment;"
      "ALTER TABLE tick ATTACH PARTITION passing DEFAULT; UPDATE passing SET n = 0; DROP TABLE passing");
  EXPECT_EQ(after_refresh("sums"), (Rows{"1|6", "9|3"}));
}

TEST_F(Freezing, NotWritesToAPartitionThatLeftEarlier) {
  run(R"(CREATE TABLE tick(at timestamptz, device int, n int) PARTITION BY RANGE (at);
         CREATE TABLE near PARTITION OF tick FOR VALUES FROM (MINVALUE) TO (MAXVALUE))");
  run(frozen_call("sums", kSums, "at < now()"));
  run("ALTER TABLE tick DETACH PARTITION near CONCURRENTLY");
  refresh("sums");
  run("INSERT INTO near VALUES (now(), 1, 1)");
  refresh("sums");
  EXPECT_EQ(run("TABLE sums"), Rows{});
}

TEST_F(Freezing, ADeleteElsewhereKeepsNothingFromThem) {
  create_all({{"lists", kLists}});
  write();
  run("DELETE FROM far WHERE n = 1");
  EXPECT_EQ(after_refresh("lists"), (Rows{"1|{1,2,4,10}", "2|{10}", "9|{2}"}));
}

TEST_F(Freezing, ARebuildOnlyAddsTheKeysThatTheyLack) {
  create_all({{"sums", kSums}});
  write();
  run("DELETE FROM tick WHERE n < 3; ALTER TABLE near DISABLE TRIGGER ALL");
  EXPECT_EQ(after_refresh("sums", "REINITIALIZE"), (Rows{"1|6", "2|10"}));
}

TEST_F(Freezing, WaitsForAPausedTableUpstream) {
  create_all({{"a_sums", kSums},
              {"b_totals", "SELECT at, 0 AS device, sum(total) AS total FROM a_sums GROUP BY 1"}});
  run("UPDATE moment SET at = now()");
  write();
  run("SELECT pgtrickle.pause_stream_table('a_sums')");
  refresh("b_totals");
  run("SELECT pgtrickle.resume_stream_table('a_sums')");
  refresh("b_totals");
  EXPECT_EQ(value("SELECT total FROM b_totals JOIN moment USING (at)"), "20");
}

TEST_F(Freezing, AnErasedRowStaysErasedAfterARestore) {
  create_all({{"sums", kSums}});
  refresh("sums");
  run("DELETE FROM sums WHERE device = 1");
  const auto target = Cluster::create();
  shell(fmt::format("pg_dump '{}' | psql --no-psqlrc --set=ON_ERROR_STOP=1 '{}'", conninfo(),
                    target->conninfo()));
  EXPECT_EQ(target->connect().run(refresh_call("sums") + "; SELECT device FROM sums"), Rows{"9"});
}

}  // namespace
}  // namespace pg_trickle::test
