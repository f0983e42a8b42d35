// A change to one row does not read its group or its ties, whatever the keys and the order are.
#include "support/database.hpp"
#include "support/rows_read.hpp"

namespace pg_trickle::test {
namespace {

class LargeGroups : public DatabaseTest {
 protected:
  using Statements = std::initializer_list<const char*>;
  static constexpr int kFewRows = 200;

  // Each pair of x and y, NULLs included, has 400 rows.
  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(CREATE TABLE item(id int PRIMARY KEY, x int, y numeric, code text, born timestamptz, v int, unread int);
           INSERT INTO item SELECT i, nullif(i % 3, 0), nullif(i / 3 % 3, 0), nullif(i % 3, 0),
                                   '2000-01-01Z'::timestamptz + nullif(i % 3, 0) * interval '1 day', i
           FROM generate_series(1, 3600) i; ANALYZE item)");
  }

  void expect_right_after(const std::string& change) {
    SCOPED_TRACE(change);
    run(change);
    EXPECT_TRUE(refreshes("st"));
  }

  void expect_few_rows_read_after(const std::string& change) {
    SCOPED_TRACE(change);
    run(change);
    EXPECT_LT(rows_read_by(db(), refresh_call("st")), kFewRows);
    EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
    EXPECT_TRUE(is_right("st"));
  }

  // Each query has only its own advised indexes. The `large` changes may read much, since they alter much.
  void expect_proportional(Statements queries, Statements small, Statements large = {}) {
    for (const char* query : queries) {
      SCOPED_TRACE(query);
      create("st", query);
      take_advice("st");
      for (const char* change : small) expect_few_rows_read_after(change);
      for (const char* change : large) expect_right_after(change);
      run("DROP TABLE st");
      for (const std::string& index : run("SELECT indexrelid::regclass FROM pg_index WHERE indrelid = "
                                          "'item'::regclass AND NOT indisunique"))
        run("DROP INDEX " + index);
    }
  }
};

TEST_F(LargeGroups, FramesOverNullsAndMixedDirections) {
  expect_proportional({"SELECT id, lag(v) OVER (ORDER BY x, id) FROM item",
                       "SELECT id, lead(v, 2) OVER (ORDER BY born DESC, id) FROM item",
                       "SELECT id, sum(v) OVER (ORDER BY code NULLS FIRST, y DESC NULLS LAST, id DESC ROWS "
                       "BETWEEN 1 PRECEDING AND 1 FOLLOWING) FROM item",
                       "SELECT id, lag(v) OVER (PARTITION BY x ORDER BY y, id DESC) FROM item",
                       "SELECT id, lag(v) OVER (PARTITION BY y ORDER BY x, to_hex(id) DESC) FROM item",
                       "SELECT id, lag(v) OVER (ORDER BY x, id DESC) FROM item WHERE x > 0"},
                      // The rows at both ends of a run of ties have their neighbours in other runs.
                      {"UPDATE item SET v = v + 1 WHERE id IN (1, 3, 3599, 3600)",
                       "UPDATE item o SET (x, code, born) = (SELECT x, code, born FROM item WHERE id = "
                       "coalesce(o.x, 0) + 1) WHERE id IN (1800, 1802)"});
}

TEST_F(LargeGroups, AnIndexThatLeavesManyTiesIsNotEnough) {
  for (const char* columns : {"x", "x, id"}) {
    run(fmt::format("CREATE INDEX ON item ({})", columns));
    expect_proportional({"SELECT id, lag(v) OVER (ORDER BY x, id DESC) FROM item"},
                        {"UPDATE item SET v = v + 1 WHERE id = 1"});
  }
  run("CREATE INDEX ON item (x DESC, id); CREATE INDEX ON item (v)");
  for (const std::string order : {"x, id DESC", "v, id"}) {
    EXPECT_EQ(run("SELECT value FROM pgtrickle.explain_query('SELECT id FROM item ORDER BY " + order +
                  " LIMIT 3') WHERE property = 'index advice'"),
              Rows{});
  }
}

TEST_F(LargeGroups, ARunningSumStopsAmongTiesAndNulls) {
  expect_proportional({"SELECT id, sum(v) OVER (ORDER BY x DESC, id) FROM item"},
                      {"UPDATE item SET v = v + sign(1801 - id) WHERE id IN (1800, 1803)"},
                      {"DELETE FROM item WHERE id = 3600"});
}

TEST_F(LargeGroups, AFrameMeetsItsFirstNullAndLosesItsLast) {
  run("DELETE FROM item WHERE x IS NULL OR y IS NULL");
  expect_proportional({"SELECT id, lag(v) OVER (ORDER BY x, y, id) FROM item"},
                      {"INSERT INTO item VALUES (0, 1, NULL)",
                       "UPDATE item SET v = 0 WHERE id = 5 OR id = 3598", "DELETE FROM item WHERE id = 0"});
}

TEST_F(LargeGroups, ExtremesUnderNullKeys) {
  expect_proportional(
      {"SELECT x, min(v), max(v) FROM item GROUP BY 1", "SELECT code, y, max(v) FROM item GROUP BY 1, 2",
       "SELECT x, code, born, max(v::numeric) FROM item GROUP BY 1, 2, 3"},
      {"UPDATE item SET v = 1800 WHERE v IN (SELECT max(v) FROM item GROUP BY x)",
       "UPDATE item SET v = NULL WHERE v = (SELECT min(v) FROM item WHERE x IS NULL)"});
}

TEST_F(LargeGroups, NullKeysAreProbedInTheOrderOfTheUsersIndex) {
  for (const char* query : {"SELECT x, y, max(v) FROM item GROUP BY 1, 2",
                            "SELECT DISTINCT ON (x, y) id FROM item ORDER BY x, y, v DESC NULLS LAST"}) {
    run("CREATE INDEX ON item (y DESC, x NULLS FIRST, v NULLS FIRST)");
    expect_proportional({query}, {"DELETE FROM item WHERE v IN (SELECT max(v) FROM item GROUP BY x, y)"});
  }
}

TEST_F(LargeGroups, PercentilesByKeysThatCanLookDifferent) {
  expect_proportional(
      {"SELECT y, percentile_cont(0.5) WITHIN GROUP (ORDER BY v) FROM item GROUP BY 1",
       "SELECT x::float8, y, percentile_disc(0.9) WITHIN GROUP (ORDER BY v DESC) FROM item GROUP BY 1, 2"},
      {"UPDATE item SET v = v + 2000 WHERE id IN (3, 9)",
       "INSERT INTO item VALUES (-1, NULL, 7.0, '', NULL, 1)",
       "INSERT INTO item VALUES (-2, NULL, 7.00, '', NULL, 2); DELETE FROM item WHERE id = -1",
       "DELETE FROM item WHERE id = -2"});
}

TEST_F(LargeGroups, APercentileOfAGroupWithoutValues) {
  expect_proportional(
      {"SELECT y, percentile_disc(0.5) WITHIN GROUP (ORDER BY x) FROM item WHERE code IS NULL GROUP BY 1"},
      {"DELETE FROM item WHERE id = 3", "UPDATE item SET x = 5 WHERE id = 12",
       "UPDATE item SET x = NULL WHERE id = 12"});
}

TEST_F(LargeGroups, TopsWithManyTies) {
  expect_proportional({"SELECT * FROM (SELECT id, v, rank() OVER (ORDER BY x) FROM item) r WHERE rank = 1",
                       "SELECT * FROM (SELECT v, rank() OVER (PARTITION BY y ORDER BY born DESC) FROM item) "
                       "r WHERE rank <= 3",
                       "SELECT * FROM (SELECT id, v, dense_rank() OVER (ORDER BY code DESC, y) AS n "
                       "FROM item) r WHERE n < 5",
                       "SELECT id, v FROM item ORDER BY y NULLS FIRST FETCH FIRST 5 ROWS WITH TIES"},
                      {"UPDATE item SET v = v + 1 WHERE id IN (1, 2, 3)",
                       "INSERT INTO item SELECT -id, x, y, code, born FROM item WHERE id IN (1, 2, 3)",
                       "DELETE FROM item WHERE id < 0"},
                      {"INSERT INTO item VALUES (0, 0, 0, 'z')", "DELETE FROM item WHERE id = 0"});
}

TEST_F(LargeGroups, TiesThatNoLongerFillATop) {
  run("DELETE FROM item WHERE id > 9");
  expect_proportional(
      {"SELECT * FROM (SELECT id, rank() OVER (ORDER BY x) FROM item) r WHERE rank <= 2"},
      {"DELETE FROM item WHERE id = 1", "DELETE FROM item WHERE id = 4", "INSERT INTO item VALUES (1, 1)"});
}

TEST_F(LargeGroups, AnUnorderedListWhoseRowsHaveMoved) {
  run("CREATE TABLE part AS SELECT id / 2 AS item, id AS n, unread FROM item; ANALYZE part");
  int item = 0;
  for (const char* columns : {"id, v", "v"}) {
    // Two parts are in their order or the reverse, and either is right.
    create("st", fmt::format("SELECT {}, (SELECT json_agg(n) FROM part WHERE item = id) AS parts FROM item",
                             columns));
    take_advice("st");
    run(fmt::format("UPDATE part SET unread = 1 WHERE n = 2 * {0}; UPDATE item SET v = -v WHERE id = {0}",
                    ++item));
    EXPECT_LT(rows_read_by(db(), refresh_call("st")), kFewRows);
    EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
    const std::string sorted =
        "(SELECT v, ARRAY(SELECT json_array_elements_text(parts)::int ORDER BY 1) FROM st)";
    EXPECT_TRUE(equals_query(db(), sorted,
                             "SELECT v, ARRAY(SELECT n FROM part WHERE item = id ORDER BY 1) FROM item"));
    run("DROP TABLE st");
  }
}

TEST_F(LargeGroups, AnOrderMayRepeatAColumn) {
  for (const char* call :
       {"max(id) OVER (ORDER BY a NULLS FIRST, b)", "lag(id) OVER (ORDER BY a, b DESC, id)",
        "sum(id) OVER (PARTITION BY a ORDER BY b, id)", "rank() OVER (PARTITION BY a ORDER BY b)"}) {
    SCOPED_TRACE(call);
    create("st", fmt::format("SELECT id, {} FROM (SELECT id, nullif(v, 3) AS a, v AS b FROM item) t", call));
    create("twice", fmt::format("SELECT id, {} FROM (SELECT id, v AS a, v AS b FROM item) t", call));
    expect_right_after("UPDATE item SET v = v + 1 WHERE id < 4");
    EXPECT_TRUE(refreshes("twice"));
    run("DROP TABLE st, twice");
  }
}

TEST_F(LargeGroups, PinnedSettingsAreConstants) {
  run("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = German");
  create("st",
         "SELECT id, v, born AT TIME ZONE current_setting('timezone') AS born, current_setting('DateStyle', "
         "true) FROM item");
  expect_few_rows_read_after("UPDATE item SET v = 0 WHERE id = 1");
  connect().run("UPDATE item SET v = 0 WHERE id = 2; " + refresh_call("st"));
  EXPECT_TRUE(is_right("st"));
  for (const char* name : {"'work_mem'", "'Search_Path'", "code"})
    EXPECT_TRUE(fails(db(), create_call("other", fmt::format("SELECT current_setting({}) FROM item", name)),
                      "0A000", "current_setting"));
}

TEST_F(LargeGroups, AnAgeChangesWithTheDate) {
  // The date must not change during the test.
  run("SELECT set_config('TimeZone', (12 - extract(hour FROM now() AT TIME ZONE 'UTC'))::text, false)");
  expect_proportional({"SELECT id, v, age(born), age(born::timestamp) AS local FROM item",
                       "SELECT extract(year FROM age(born::date)), sum(v) FROM item GROUP BY 1",
                       "SELECT id, v, 'now'::text::date - born::date AS days FROM item"},
                      {"UPDATE item SET v = v + 1, born = born - interval '1 year' WHERE id = 1"});
  EXPECT_THAT(run("SELECT value FROM pgtrickle.explain_query('SELECT age(born) FROM item')"),
              testing::Contains(testing::StartsWith("clock: ")));
}

TEST_F(LargeGroups, TheTimeSpelledAsTextStillMoves) {
  create("st", "SELECT id, 'now'::text::timestamptz AS at FROM item WHERE id < 3");
  run("BEGIN");
  EXPECT_TRUE(refreshes("st"));
  run("COMMIT");
}

}  // namespace
}  // namespace pg_trickle::test
