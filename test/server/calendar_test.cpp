// Days and months have no fixed length, and "today" is no fixed day.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Calendar : public DatabaseTest {
 protected:
  // A table of each frame follows the loss and the return of each of the `rows`.
  void expect_frames_follow(const std::vector<std::string>& windows, const std::string& rows) {
    for (size_t i = 0; i < windows.size(); ++i)
      create(fmt::format("st{}", i), fmt::format("SELECT at, {} FROM tick", windows[i]));
    for (const auto& row : run("SELECT at FROM tick WHERE " + rows + " ORDER BY at")) {
      for (const char* change : {"DELETE FROM tick WHERE at = '{}'", "INSERT INTO tick VALUES ('{}')"}) {
        run(fmt::format(fmt::runtime(change), row));
        for (size_t i = 0; i < windows.size(); ++i)
          ASSERT_TRUE(refreshes(fmt::format("st{}", i))) << windows[i] << " at " << row;
      }
    }
  }
};

TEST_F(Calendar, FramesOfDaysCrossAChangeOfClocks) {
  run(R"(SET TimeZone = 'Europe/Berlin'; CREATE TABLE tick(at timestamptz PRIMARY KEY);
         INSERT INTO tick SELECT generate_series(timestamptz '2025-03-27', '2025-04-02', '25 min');
         INSERT INTO tick SELECT generate_series(timestamptz '2025-10-24', '2025-10-29', '25 min'))");
  expect_frames_follow({"count(*) OVER (ORDER BY at RANGE '1 day' PRECEDING) a, count(*) OVER (ORDER BY at "
                        "RANGE '48 hours' PRECEDING) b",
                        "count(*) OVER (ORDER BY at RANGE BETWEEN CURRENT ROW AND '1 day' FOLLOWING)",
                        "count(*) OVER (ORDER BY at DESC RANGE BETWEEN CURRENT ROW AND '1 day' FOLLOWING)"},
                       "at BETWEEN '2025-03-29 02:00' AND '2025-03-29 03:30' OR at BETWEEN '2025-10-26 "
                       "02:00+02' AND '2025-10-26 02:30+01'");
}

TEST_F(Calendar, FramesOfMonthsMeetAShorterMonth) {
  run(R"(CREATE TABLE tick(at timestamp PRIMARY KEY);
         INSERT INTO tick VALUES ('2025-03-30 22:00'), ('2025-03-31 02:00'), ('2025-04-30 09:00'),
           ('2025-05-30 20:00'), ('2025-05-31 03:00'))");
  expect_frames_follow(
      {"count(*) OVER (ORDER BY at RANGE BETWEEN CURRENT ROW AND '1 month' FOLLOWING)",
       "count(*) OVER (ORDER BY at RANGE BETWEEN '1 month' FOLLOWING AND '2000 hours' FOLLOWING)",
       "count(*) OVER (ORDER BY at DESC RANGE BETWEEN CURRENT ROW AND '1 month' FOLLOWING)",
       "count(*) OVER (ORDER BY at RANGE '1 month' PRECEDING)"},
      "true");
}

TEST_F(Calendar, AnArrayOfTextIsRecomputedWhileItReadsTheClock) {
  run(R"(CREATE TABLE note(words text[], short varchar(20)[]); CREATE DOMAIN moment AS timestamptz;
         INSERT INTO note VALUES ('{2020-01-01,NULL}', '[0:0]={2020-01-02}'), (NULL, NULL))");
  create("plain", "SELECT words::timestamptz[] FROM note");
  create("domains", "SELECT short::moment[] FROM note");
  run("INSERT INTO note VALUES ('{{2021-01-01}}', '{}')");
  for (const char* name : {"plain", "domains"}) EXPECT_TRUE(refreshes(name)) << name;
  run("INSERT INTO note VALUES ('{now}', '{NOW}')");
  for (const char* name : {"plain", "domains"}) {
    refresh(name);
    run("BEGIN");
    EXPECT_TRUE(refreshes(name, "REINITIALIZE")) << name;
    run("COMMIT");
  }
}

TEST_F(Calendar, OtherWaysToReadNowAreRecomputed) {
  run(R"(CREATE TABLE note(word text); INSERT INTO note VALUES ('now'); CREATE TYPE pair AS (at timestamptz);
         CREATE FUNCTION opened() RETURNS timestamptz STABLE LANGUAGE sql AS $$SELECT timestamptz 'now'$$)");
  int tables = 0;
  for (const char* query :
       {"SELECT ('[' || word || ',)')::tstzrange FROM note", "SELECT ('(' || word || ')')::pair FROM note",
        "SELECT ('{' || word || '}')::timestamptz[] FROM note", "SELECT word, opened() FROM note",
        "SELECT jsonb_populate_record(NULL::pair, jsonb_build_object('at', word)) FROM note",
        "SELECT to_jsonb(jsonb_populate_record(ROW(to_timestamp(0)), jsonb_build_object('f1', word))) FROM "
        "note",
        "SELECT timestamptz_in(textout(word), 0, -1) FROM note"}) {
    const std::string name = fmt::format("st{}", ++tables);
    create(name, query, "AUTO");
    run("BEGIN");
    EXPECT_TRUE(refreshes(name, "FULL")) << query;
    run("COMMIT");
  }
}

}  // namespace
}  // namespace pg_trickle::test
