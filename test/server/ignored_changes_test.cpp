// A backfill into frozen rows is counted and named, and recomputing them reads no more than it must.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class IgnoredChanges : public DatabaseTest {
 protected:
  void freeze(const std::string& name, const std::string& query, const std::string& condition,
              const std::string& mode = "AUTO") {
    run(fmt::format("SELECT pgtrickle.create_stream_table('{}', {}, 'manual', '{}', frozen_where => {})",
                    name, literal(query), mode, literal(condition)));
  }
  std::int64_t ignored_after_refresh(const std::string& name) {
    refresh(name);
    return number(fmt::format(
        "SELECT ignored_changes FROM pgtrickle.pg_stat_stream_tables WHERE relid = '{}'::regclass", name));
  }
  static std::string health(Session& session) {
    return session.value(
        "SELECT severity, detail FROM pgtrickle.health_check() WHERE check_name = 'frozen_rows'");
  }
  std::string health() { return health(db()); }

  void make_events() {
    run(R"(SET TimeZone = 'UTC';
           CREATE TABLE event(at timestamptz, n int, note text); CREATE INDEX ON event(at);
           INSERT INTO event SELECT timestamptz '2020-01-01' + i * interval '10 min', 1 FROM generate_series(0, 14399) i;
           ANALYZE event)");
  }
  static constexpr const char* kHourly =
      "SELECT date_trunc('hour', at) AS hour, sum(n) FROM event WHERE n > 0 GROUP BY 1";
  static constexpr const char* kOld = "hour < now() - interval '2 days'";
  static constexpr const char* kEventsRead =
      "SELECT pg_stat_get_xact_tuples_returned('event'::regclass) + "
      "pg_stat_get_xact_tuples_returned('event_at_idx'::regclass)";
};

TEST_F(IgnoredChanges, AreNamedUntilTheirRowsAreRecomputedOrAccepted) {
  make_events();
  create("notes", "SELECT count(note) FROM event");
  Session reader = connect_as_new_role("backfill_reader");
  for (const std::string mode : {"AUTO", "FULL", "IMMEDIATE"}) {
    freeze("hourly", kHourly, kOld, mode);
    run("GRANT SELECT ON hourly TO PUBLIC");
    // Retention, a row in time, and two changes that the query cannot see.
    run("DELETE FROM event WHERE at = (SELECT min(at) FROM event);"
        "INSERT INTO event VALUES (now(), 1), ('2020-02-01', 0);"
        "UPDATE event SET note = clock_timestamp() WHERE at = '2020-02-02'");
    EXPECT_EQ(ignored_after_refresh("hourly"), 0) << mode;
    EXPECT_THAT(health(), testing::StartsWith("OK"));

    run("INSERT INTO event VALUES ('2020-03-01 10:15', 5), ('2020-03-01 12:15', 5)");
    EXPECT_EQ(ignored_after_refresh("hourly"), 2) << mode;
    run("UPDATE event SET n = n + 1 WHERE at = '2020-03-01 08:00'");
    EXPECT_EQ(ignored_after_refresh("hourly"), 3) << mode;
    const std::string call =
        "SELECT pgtrickle.recompute_frozen('public.hourly', "
        "$$hour BETWEEN '2020-03-01 08:00:00+00' AND '2020-03-01 12:00:00+00'$$)";
    EXPECT_THAT(health(),
                testing::AllOf(testing::StartsWith("WARN"), HasSubstr("(3 changes: " + call + ")")));
    EXPECT_THAT(health(reader), testing::EndsWith("public.hourly (3 changes)"));
    run("SELECT pgtrickle.recompute_frozen('hourly', $$hour = '2020-03-01 10:00'$$)");
    EXPECT_THAT(health(), testing::StartsWith("WARN"));
    EXPECT_EQ(number(call), 2) << mode;
    EXPECT_THAT(health(), testing::StartsWith("OK"));

    run("INSERT INTO event VALUES ('2019-01-01', 1)");
    EXPECT_EQ(ignored_after_refresh("hourly"), 4) << mode;
    EXPECT_THAT(health(),
                HasSubstr("(1 change: SELECT pgtrickle.recompute_frozen('public.hourly', $$hour = '2019"));
    run("SELECT pgtrickle.accept_frozen('hourly')");
    EXPECT_THAT(health(), testing::StartsWith("OK"));
    run("DROP TABLE hourly");
  }
}

TEST_F(IgnoredChanges, AnUpdateCountsOnceAndNamesBothOfItsRows) {
  make_events();
  run("INSERT INTO event VALUES ('2020-02-01 10:15', 0)");
  freeze("hourly", kHourly, kOld);
  run("UPDATE event SET n = 1 WHERE n = 0");
  EXPECT_EQ(ignored_after_refresh("hourly"), 1);
  run("UPDATE event SET at = '2020-02-03 05:00' WHERE at = '2020-02-02 00:00'");
  EXPECT_EQ(ignored_after_refresh("hourly"), 2);
  EXPECT_THAT(health(), HasSubstr("hour BETWEEN '2020-02-01 10:00:00+00' AND '2020-02-03 05:00:00+00'"));

  const auto recompute = [](const std::string& condition) {
    return fmt::format("SELECT pgtrickle.recompute_frozen('hourly', {})", literal(condition));
  };
  EXPECT_TRUE(fails(db(), recompute(""), "42601"));
  EXPECT_EQ(number(recompute("hour::date IN ('2020-02-01', '2020-02-03')")), 2);
  EXPECT_EQ(number(recompute("hour::date = '2020-02-01'")), 0);
  EXPECT_THAT(health(), testing::StartsWith("WARN"));
  EXPECT_EQ(number(recompute(" HOUR::date between '2020-02-01' and '2020-02-03'; ")), 1);
  EXPECT_THAT(health(), testing::StartsWith("OK"));
}

TEST_F(IgnoredChanges, RecomputingTakesNoDayOfAnotherZone) {
  make_events();
  freeze("hourly", kHourly, kOld);
  run("UPDATE event SET n = 2 WHERE at >= '2020-03-01' AND at < '2020-03-04'; SET TimeZone = "
      "'America/New_York'");
  for (const char* day : {"hour::date = '2020-03-02'", "date_trunc('day', hour) = '2020-03-02'"})
    EXPECT_TRUE(
        fails(db(), fmt::format("SELECT pgtrickle.recompute_frozen('hourly', {})", literal(day)), "22023"));
  run("SELECT pgtrickle.recompute_frozen('hourly', $$hour >= '2020-03-02' AND hour < '2020-03-03'$$)");
  EXPECT_EQ(run("SELECT hour::date, count(*) FROM hourly WHERE sum = 12 GROUP BY 1"), Rows{"2020-03-02|24"});
}

TEST_F(IgnoredChanges, PassDownAChainOfFrozenTables) {
  make_events();
  freeze("hourly", kHourly, kOld);
  freeze("daily", "SELECT date_trunc('day', hour) AS day, sum(sum) FROM hourly GROUP BY 1",
         "day < now() - interval '5 days'");
  create("total", "SELECT sum(sum) FROM daily");
  run("INSERT INTO event VALUES ('2020-03-01 10:15', 5); SELECT pgtrickle.recompute_frozen('hourly')");
  EXPECT_EQ(ignored_after_refresh("daily"), 1);
  EXPECT_THAT(health(), HasSubstr("recompute_frozen('public.daily', $$day = '2020-03-01 00:00:00+00'$$)"));
  run("SELECT pgtrickle.recompute_frozen('daily', $$day = '2020-03-01'$$)");
  EXPECT_TRUE(refreshes("total"));
  EXPECT_EQ(number("TABLE total"), 14405);
  EXPECT_THAT(health(), testing::StartsWith("OK"));
}

TEST_F(IgnoredChanges, IncludeAnAttachedPartitionButNoClosing) {
  run(R"(CREATE TABLE ticket(id int PRIMARY KEY, status text, n int); INSERT INTO ticket VALUES (1, 'open', 1);
         CREATE TABLE reading(day date, n int) PARTITION BY RANGE (day);
         CREATE TABLE found AS SELECT date '2019-01-01' + i AS day, 1 AS n FROM generate_series(0, 2) i)");
  freeze("tickets", "TABLE ticket", "status = 'closed'");
  freeze("daily", "SELECT day, sum(n) FROM reading GROUP BY 1", "day < current_date");
  run("UPDATE ticket SET status = 'closed'; INSERT INTO ticket VALUES (2, 'closed', 1)");
  EXPECT_EQ(ignored_after_refresh("tickets"), 0);
  run("UPDATE ticket SET n = 2 WHERE id = 1; UPDATE ticket SET status = 'open' WHERE id = 2");
  EXPECT_EQ(ignored_after_refresh("tickets"), 2);
  run("ALTER TABLE reading ATTACH PARTITION found FOR VALUES FROM ('2019-01-01') TO ('2020-01-01')");
  EXPECT_EQ(ignored_after_refresh("daily"), 3);
  EXPECT_THAT(health(), HasSubstr("$$day BETWEEN '2019-01-01' AND '2019-01-03'$$"));
  run("SELECT pgtrickle.recompute_frozen('daily'), pgtrickle.accept_frozen('tickets')");
  EXPECT_THAT(health(), testing::StartsWith("OK"));
}

TEST_F(IgnoredChanges, RecomputingADayReadsItsSourceRowsAndNoOthers) {
  make_events();
  freeze("hourly", kHourly, kOld);
  create("daily", "SELECT hour::date AS day, sum(sum) FROM hourly GROUP BY 1");
  int of_the_day = 144;
  // For a range that lies beyond the rows, the planner may look at the ends of the index.
  for (const auto& [day, probes] : std::vector<std::pair<const char*, int>>{
           {"hour >= '2020-03-01' AND hour < '2020-03-02'", 0},
           {"hour::date = '2020-03-01'", 0},
           {"hour BETWEEN '2020-03-01 00:00' AND '2020-03-01 23:00'", 0},
           {"date_trunc('day', hour) = '2020-03-01'", 0},
           {"hour::date IN ('2020-03-01', '2019-01-01', NULL)", 2},
           {"hour::date = '2020-03-01' OR (hour > '2021-01-01' AND hour < '2022-01-01')", 2}}) {
    run("INSERT INTO event VALUES ('2020-03-01 10:15', 5), ('2020-03-02 10:15', 5)");
    refresh("daily");
    run("BEGIN");
    const auto before = number(kEventsRead);
    EXPECT_EQ(number(fmt::format("SELECT pgtrickle.recompute_frozen('hourly', {})", literal(day))), 1) << day;
    const auto others = number(kEventsRead) - before - ++of_the_day;
    EXPECT_GE(others, 0) << day;
    EXPECT_LE(others, probes) << day;
    run("COMMIT");
    EXPECT_TRUE(refreshes("daily"));
    EXPECT_EQ(run("SELECT sum FROM daily WHERE day IN ('2020-03-01', '2020-03-02') ORDER BY day"),
              (Rows{std::to_string(144 + 5 * (of_the_day - 144)), "144"}));
  }
}

TEST_F(IgnoredChanges, RecomputingADayReadsLittleOfASourceThatIsNamedTwice) {
  make_events();
  int minute = 0;
  for (const char* query :
       {"SELECT date_trunc('hour', at) AS hour, sum(n) FROM (SELECT at, n FROM event WHERE n < 3 "
        "UNION ALL SELECT at, 2 * n FROM event WHERE n >= 3) both_kinds GROUP BY 1",
        "SELECT date_trunc('hour', a.at) AS hour, sum(a.n + coalesce(b.n, 7)) FROM event a "
        "LEFT JOIN LATERAL (SELECT n FROM event WHERE at < a.at ORDER BY at DESC LIMIT 1) b ON true GROUP BY "
        "1",
        "SELECT date_trunc('hour', at) AS hour, count(*) FROM event a "
        "WHERE NOT EXISTS (SELECT FROM event b WHERE b.at = a.at AND b.n > a.n) GROUP BY 1"}) {
    SCOPED_TRACE(query);
    freeze("hourly", query, kOld);
    run(fmt::format("INSERT INTO event VALUES ('2020-03-01 00:0{}', 5)", ++minute));
    refresh("hourly");
    run("BEGIN");
    const auto before = number(kEventsRead);
    EXPECT_EQ(number("SELECT pgtrickle.recompute_frozen('hourly', $$hour::date = '2020-03-01'$$)"), 1);
    EXPECT_LT(number(kEventsRead) - before, 4 * 144);
    run("COMMIT");
    EXPECT_TRUE(equals_query(db(), "hourly", query));
    run("DROP TABLE hourly");
  }
}

TEST_F(IgnoredChanges, RecomputingRemovesARowThatHasLostItsPlaceButNotItsSourceRows) {
  const std::string sums = "SELECT day, item, sum(n) AS n FROM sale GROUP BY 1, 2";
  const std::string ranked = "SELECT *, rank() OVER (PARTITION BY day ORDER BY n) FROM (" + sums + ") s";
  for (const std::string& query : {
           sums + " HAVING sum(n) < 2",
           sums + " HAVING max(n) + 1 < 3",
           "SELECT * FROM (" + ranked + ") r WHERE rank = 1",
           "SELECT day, item, name FROM (" + ranked + ") r JOIN item ON id = item WHERE rank = 1",
           std::string("SELECT day, item FROM (SELECT *, min(n) OVER (PARTITION BY day) FROM (") + sums +
               ") s) w WHERE n = min",
       }) {
    for (const char* mode : {"DIFFERENTIAL", "FULL"}) {
      SCOPED_TRACE(query + " " + mode);
      run(R"(CREATE TABLE item(id int PRIMARY KEY, name text); INSERT INTO item VALUES (1, 'a'), (2, 'b');
             CREATE TABLE sale(day date, item int, n int);
             INSERT INTO sale SELECT date '2020-01-01' + d, i, i FROM generate_series(0, 2) d, generate_series(1, 2) i)");
      freeze("lowest", query, "day < current_date - 7", mode);
      run("INSERT INTO sale SELECT DISTINCT day, 1, 5 FROM sale; UPDATE sale SET n = 1 WHERE item = 2;"
          "DELETE FROM sale WHERE day = '2020-01-01'");
      run("SELECT pgtrickle.recompute_frozen('lowest', $$day < '2020-01-03'$$)");
      EXPECT_EQ(run("SELECT item FROM lowest ORDER BY day"), (Rows{"1", "2", "1"}));
      run("DROP TABLE lowest, sale, item");
    }
  }
}

}  // namespace
}  // namespace pg_trickle::test
