// Everyday views over large groups: a small change reads few rows, once the advised indexes exist.
#include "support/database.hpp"
#include "support/rows_read.hpp"

namespace pg_trickle::test {
namespace {

class Shapes : public DatabaseTest {
 protected:
  static constexpr int kFewRows = 1000;

  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(CREATE TABLE meter AS SELECT i AS id, 'Meter ' || i AS name, i % 2 = 0 AS active FROM generate_series(0, 3) i;
           CREATE TABLE rate AS SELECT id AS meter, '2024-01-01Z'::timestamptz + d * interval '1 day' AS since, d AS cents
             FROM meter, generate_series(0, 13) d;
           CREATE TABLE reading(id bigint PRIMARY KEY, meter int NOT NULL, at timestamptz NOT NULL, volts float8,
                                cost numeric(8, 2), tag text, parent bigint, noted text);
           CREATE PROCEDURE measure(first int, last int) LANGUAGE sql AS $$
             INSERT INTO reading
             SELECT i, i % 4, at, hashint4(i) % 4096 / 8.0, abs(hashint4(-i) % 100000) / 100.0, 'METER ' || i % 5000,
                    nullif(i / 8, 0), at
             FROM generate_series(first, last) i, LATERAL (SELECT '2024-01-01Z'::timestamptz + i * interval '1 min' AS at) t $$;
           CALL measure(1, 20000); ANALYZE meter, rate, reading;)");
  }

  std::int64_t rows_read_by_refresh() { return rows_read_by(db(), refresh_call("st")); }

  void expect_proportional(std::initializer_list<const char*> queries, const std::string& more = "") {
    for (const char* query : queries) {
      SCOPED_TRACE(query);
      create("st", query);
      take_advice("st");
      run("ANALYZE reading");
      run(fmt::format(
          R"(CALL measure({0} + 1, {0} + 8); DELETE FROM reading WHERE id BETWEEN {0} - 9 AND {0} - 6;
                         UPDATE reading SET cost = 1000 + id % 997, volts = volts + 1 WHERE id BETWEEN {0} - 3 AND {0}; {1})",
          last_, more));
      last_ += 8;
      EXPECT_LT(rows_read_by_refresh(), kFewRows);
      EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
      EXPECT_TRUE(is_right("st"));
      run("DROP TABLE st");
    }
  }

  std::string costs(const std::string& query) {
    return value(fmt::format(
        "SELECT string_agg(value, '; ') FROM pgtrickle.explain_query($q${}$q$) WHERE property LIKE '% cost'",
        query));
  }

 private:
  int last_ = 20000;
};

TEST_F(Shapes, Aggregates) {
  expect_proportional(
      {"SELECT meter, count(*) AS n, count(DISTINCT tag), sum(DISTINCT cost) FROM reading GROUP BY ROLLUP "
       "(meter)",
       "SELECT meter, count(DISTINCT (tag, cost)), array_agg(DISTINCT id % 3) FROM reading GROUP BY 1",
       "SELECT meter, sum(volts), avg(volts), avg(at - '2020-01-01Z') AS age, bool_and(cost > 0) FROM "
       "reading GROUP "
       "BY 1",
       "SELECT meter, stddev(cost), var_pop(id), corr(volts, id)::numeric(9, 6) FROM reading GROUP BY 1",
       "SELECT meter, percentile_cont(ARRAY[0.5, 0.99]) WITHIN GROUP (ORDER BY volts) FROM reading GROUP BY "
       "1"});
}

TEST_F(Shapes, ExtremesThatAreRemoved) {
  expect_proportional({"SELECT meter, min(id), count(*) FROM reading GROUP BY 1",
                       "SELECT name, min(r.id) FROM reading r JOIN meter m ON m.id = meter GROUP BY 1",
                       "SELECT date_trunc('hour', at), min(id) FROM reading GROUP BY 1"},
                      "DELETE FROM reading WHERE id = (SELECT min(id) FROM reading)");
}

TEST_F(Shapes, FirstRows) {
  expect_proportional({"SELECT DISTINCT ON (meter) meter, id FROM reading ORDER BY meter, at DESC",
                       "SELECT id FROM reading ORDER BY cost DESC, id LIMIT 10 OFFSET 5",
                       "SELECT * FROM (SELECT id, rank() OVER (PARTITION BY meter ORDER BY cost DESC) FROM "
                       "reading) r WHERE rank <= 3",
                       "SELECT * FROM (SELECT tag, dense_rank() OVER (ORDER BY sum(cost) DESC) AS r FROM "
                       "reading GROUP BY 1) r WHERE r < 9",
                       "SELECT name, r.id FROM meter m, LATERAL (SELECT id FROM reading WHERE meter = m.id "
                       "ORDER BY cost DESC, id LIMIT 3) r"});
}

TEST_F(Shapes, FirstRowsOfAFewThatPass) {
  run("ALTER TABLE reading ADD state varchar(9); UPDATE reading SET state = 'open' WHERE id % 2500 = 0");
  expect_proportional(
      {"SELECT id FROM reading WHERE state IN ('open', 'new') AND NOT id < 0 ORDER BY at DESC LIMIT 5"},
      "UPDATE reading SET state = 'done' WHERE id = 17500");
}

TEST_F(Shapes, NoIndexIsAdvisedThatCouldFailAWrite) {
  run("CREATE TABLE pair(key text, value text); INSERT INTO pair VALUES ('size', '5')");
  create("st",
         "SELECT DISTINCT ON (key) key, value FROM pair WHERE key LIKE 's%' ORDER BY key, value::int DESC");
  take_advice("st");
  run("INSERT INTO pair VALUES ('colour', 'red'), ('size', '12')");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Shapes, ExistsByAKeyWithFewValues) {
  expect_proportional({"SELECT id FROM reading r WHERE EXISTS (SELECT FROM reading WHERE meter = r.meter)"});
}

TEST_F(Shapes, AJoinToAPeriod) {
  run("ALTER TABLE rate ADD until timestamptz; UPDATE rate SET until = since + '12 hours'");
  expect_proportional(
      {"SELECT id, cents FROM reading r JOIN rate p ON p.meter = r.meter AND at >= since AND at < until"},
      "UPDATE rate SET cents = 77 WHERE meter = 1 AND cents = 3");
}

TEST_F(Shapes, ATransitiveClosure) {
  expect_proportional(
      {"WITH RECURSIVE t(a, b) AS (SELECT id, parent FROM reading WHERE parent > 0 UNION SELECT a, parent "
       "FROM t JOIN reading ON id = b WHERE parent > 0) TABLE t"});
}

TEST_F(Shapes, Frames) {
  expect_proportional(
      {"SELECT id, lag(cost) OVER w, lead(cost, 2) OVER w FROM reading WINDOW w AS (PARTITION BY meter ORDER "
       "BY id)",
       "SELECT id, avg(cost) OVER (PARTITION BY meter ORDER BY id ROWS 6 PRECEDING) FROM reading",
       "SELECT id, max(cost) OVER (PARTITION BY meter ORDER BY at RANGE '30 min' PRECEDING) FROM reading",
       "SELECT id, sum(cost) OVER w, avg(volts) OVER w, rank() OVER w FROM reading WINDOW w AS (ORDER BY "
       "at)"});
}

TEST_F(Shapes, AFrameReachesRowsThatAnOuterJoinPadded) {
  create("st", "SELECT m.id, sum(m.id) OVER (ORDER BY r.id) FROM meter m LEFT JOIN reading r ON r.id = m.id");
  run("DELETE FROM reading WHERE id = 1; DELETE FROM meter WHERE id = 1");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Shapes, AnEditedRowKeepsAnUnorderedNumber) {
  create("st", "SELECT row_number() OVER (), id, cost FROM reading");
  run("UPDATE reading SET cost = -1 WHERE id = 10000");
  EXPECT_LT(rows_read_by_refresh(), kFewRows);
  EXPECT_EQ(number("SELECT rows_inserted + rows_updated FROM pgtrickle.get_refresh_history('st', 1)"), 1);
  EXPECT_EQ(value("SELECT count(DISTINCT row_number) || ' ' || min(cost) FROM st"), "20000 -1.00");
}

TEST_F(Shapes, Subqueries) {
  expect_proportional(
      {"SELECT name, (SELECT count(*) FROM reading WHERE meter = m.id AND cost > 5) FROM meter m",
       "SELECT id FROM reading WHERE meter IN (SELECT id FROM meter WHERE active)",
       "SELECT id FROM reading WHERE id > (SELECT max(id) - 100 FROM reading)",
       "SELECT name, count(r.id) FROM meter m LEFT JOIN reading r ON lower(tag) = lower(name) GROUP BY 1"});
}

TEST_F(Shapes, AnAsOfJoinReadsUpToTheNextRate) {
  expect_proportional({"SELECT id, cents FROM reading r LEFT JOIN LATERAL (SELECT cents FROM rate "
                       "WHERE meter = r.meter AND since <= at ORDER BY since DESC LIMIT 1) p ON true"},
                      "INSERT INTO rate VALUES (1, '2024-01-03 22:00Z', 99)");
}

TEST_F(Shapes, JoinsAcrossTypes) {
  run("CREATE TABLE note(about numeric, code char(12)); ALTER TABLE reading ADD code varchar(12); UPDATE "
      "reading SET code = id");
  expect_proportional(
      {"SELECT id FROM reading JOIN note ON about = id", "SELECT id FROM reading JOIN note USING (code)",
       "SELECT id, about FROM reading FULL JOIN (SELECT about::bigint AS id, about FROM note) n USING (id) "
       "FULL JOIN meter USING (id)"},
      "INSERT INTO note VALUES (77, '77')");
}

TEST_F(Shapes, Recursion) {
  expect_proportional(
      {"WITH RECURSIVE t AS (SELECT id, 0 AS depth FROM reading WHERE parent IS NULL UNION ALL SELECT r.id, "
       "depth + 1 FROM reading r JOIN t ON parent = t.id) SELECT depth, count(*) FROM t GROUP BY 1",
       "WITH RECURSIVE t AS (SELECT id FROM reading WHERE parent IS NULL UNION SELECT r.id "
       "FROM reading r JOIN t ON parent = t.id) TABLE t"});
}

TEST_F(Shapes, TheClockFunctionsAndCasts) {
  run("CREATE EXTENSION unaccent; CREATE FUNCTION name_of(m int) RETURNS text LANGUAGE sql AS 'SELECT name "
      "FROM meter WHERE id = m'");
  expect_proportional(
      {"SELECT meter, current_date - max(at)::date AS idle FROM reading GROUP BY 1",
       "SELECT count(*) FROM reading WHERE at::date + 7 < current_date",
       "SELECT id FROM reading WHERE at > (SELECT now() - max(cents) * interval '1 day' FROM rate)",
       "SELECT d::date, count(id) FROM generate_series(current_date - 3, current_date, '1 day') d "
       "LEFT JOIN reading ON at::date = d::date GROUP BY 1",
       "SELECT noted::timestamptz::date AS day, count(*) FROM reading GROUP BY 1",
       "SELECT name_of(meter), count(unaccent(tag)) FROM reading GROUP BY 1"});
}

TEST_F(Shapes, TwentyJoinedTablesThatAllChange) {
  std::string query = "SELECT r.id FROM reading r";
  std::string changes;
  for (int i = 1; i < 20; ++i) {
    run(
        fmt::format("CREATE TABLE d{0} AS SELECT id, 1 AS v FROM reading WHERE id <= 3000; CREATE UNIQUE "
                    "INDEX ON d{0} (id); ANALYZE d{0}",
                    i));
    query += fmt::format(" JOIN d{0} ON d{0}.id = r.id AND d{0}.v > 0", i);
    changes += fmt::format("UPDATE d{0} SET v = 0 WHERE id = {0} / 2;", i);
  }
  expect_proportional({query.c_str()}, changes);
}

TEST_F(Shapes, AdviceIsTheFewestIndexes) {
  create("st",
         "SELECT r.id, (SELECT max(cost) FROM reading WHERE meter = r.meter AND at = r.at) FROM reading r "
         "JOIN rate p ON p.meter = r.meter AND p.since = r.at");
  EXPECT_EQ(
      value("SELECT string_agg(value, ' ' ORDER BY value) FROM pgtrickle.explain_st('st') WHERE property = "
            "'index advice'"),
      "CREATE INDEX ON public.rate (meter, since); CREATE INDEX ON public.reading (at, meter, cost DESC);");
}

TEST_F(Shapes, WhatReadsMoreSaysSo) {
  EXPECT_THAT(costs("SELECT meter, string_agg(tag, '' ORDER BY id) FROM reading GROUP BY 1"),
              HasSubstr("each changed group in full"));
  EXPECT_THAT(costs("SELECT id, now() - at AS age FROM reading"), HasSubstr("whole input"));
  EXPECT_THAT(costs("SELECT id FROM reading ORDER BY cost LIMIT 3"),
              HasSubstr("until the source gets the advised index"));
  EXPECT_THAT(costs("SELECT meter, count(DISTINCT tag), avg(volts) FROM reading GROUP BY 1"),
              Not(testing::ContainsRegex("whole|in full")));
}

}  // namespace
}  // namespace pg_trickle::test
