#include "support/scheduled.hpp"

namespace pg_trickle::test {
namespace {

using FailingRow = ScheduledTest;

TEST_F(FailingRow, IsNamedByItsKeyOrElseByItsValues) {
  run(R"(CREATE TABLE items("Id" int PRIMARY KEY, owner int, n int, word text, doc jsonb);
         INSERT INTO items SELECT i, 1 + i % 10, 1, '1', '[1]' FROM generate_series(1, 300) i;
         CREATE TABLE notes(owner int, word text); INSERT INTO notes VALUES (1, '1'))");
  struct Case {
    std::string query, sqlstate, detail, mode = "DIFFERENTIAL";
  };
  const std::string item = R"(public.items ("Id")=(177))";
  const std::vector<Case> cases{
      {"SELECT owner, avg(word::int) FROM items GROUP BY owner", "22P02", item},
      {"SELECT sum(1 / n) FROM items", "22012", item, "FULL"},
      {"SELECT owner FROM items WHERE 1 / n > 0", "22012", item, "IMMEDIATE"},
      {"SELECT string_agg((1 / n)::text, ',' ORDER BY owner) FROM items GROUP BY owner", "22012", item},
      {"SELECT owner, e FROM items, jsonb_array_elements(doc) e", "22023", item},
      {"SELECT v / n AS r FROM items JOIN src ON id = owner", "22012", item + " with public.src (id)=(8)"},
      {"SELECT v FROM items JOIN src ON id = owner WHERE v / n > 0", "22012",
       item + " with public.src (id)=(8)"},
      {"SELECT id, (SELECT sum(1 / n) FROM items WHERE owner = id) FROM src", "22012", item},
      {"SELECT owner, 1 / min(n) AS r FROM items GROUP BY owner", "22012", "public.items (owner)=(8)"},
      {"SELECT owner + 100 AS k, 1 / min(n) AS r FROM items GROUP BY 1", "22012", "public.st9 (k)=(108)"},
      {"SELECT id, (SELECT word FROM notes WHERE owner = id) FROM src", "21000", "public.src (id)=(1)"},
      {"SELECT owner, sum(word::int) FROM notes GROUP BY owner", "22P02",
       "public.notes (owner, word)=(1, one)"}};
  for (size_t i = 0; i < cases.size(); ++i) create(fmt::format("st{}", i), cases[i].query, cases[i].mode);
  run(R"(UPDATE items SET n = 0, word = 'x', doc = '1' WHERE "Id" = 177; INSERT INTO notes VALUES (1, 'one'))");
  for (size_t i = 0; i < cases.size(); ++i) {
    EXPECT_TRUE(fails(db(), refresh_call(fmt::format("st{}", i)), cases[i].sqlstate,
                      "DETAIL:  It fails on " + cases[i].detail + "."))
        << cases[i].query;
  }
  EXPECT_TRUE(fails(db(), create_call("new", cases[0].query), "22P02", item));
}

TEST_F(FailingRow, IsNamedInALargeLoad) {
  create("st", "SELECT id, 1 / v AS r FROM src");
  run("INSERT INTO src SELECT i, 30000 - i FROM generate_series(11, 40000) i");
  EXPECT_TRUE(fails(db(), refresh_call("st"), "22012", "It fails on public.src (id)=(30000)."));
  run("DELETE FROM src WHERE v = 0");
  EXPECT_TRUE(refreshes("st", ""));
}

TEST_F(FailingRow, IsShownToTheOwnerAloneAndOnlyByColumnsThatItMayRead) {
  Session owner = connect_as_new_role("failing_owner");
  Session reader = connect_as_new_role("failing_reader");
  run("CREATE TABLE people(secret text PRIMARY KEY, team text, n int); GRANT pg_monitor TO failing_reader;"
      "GRANT SELECT (team, n), TRIGGER ON people TO failing_owner");
  owner.run(create_call("st", "SELECT team, sum(1 / n) FROM people GROUP BY team", "AUTO", "100ms"));
  owner.run("GRANT SELECT ON st TO failing_reader");
  run("INSERT INTO people VALUES ('swordfish', 'crimson', 0)");
  wait_until(owner, "SELECT count(*) > 0 FROM pgtrickle.get_refresh_history('st') WHERE status = 'FAILED'");
  for (const char* report :
       {"SELECT last_error FROM pgtrickle.pgt_status()",
        "SELECT error_message FROM pgtrickle.get_refresh_history('st', 1)",
        "SELECT detail FROM pgtrickle.health_check() WHERE check_name = 'error_tables'"}) {
    EXPECT_THAT(owner.value(report),
                HasSubstr("division by zero. It fails on public.people (team, n)=(crimson, 0)."));
    EXPECT_THAT(reader.value(report), Not(HasSubstr("crimson")));
  }
}

// The failure takes 0.2 s or more. A slow machine only lengthens the rest that follows.
TEST_F(FailingRow, IsNotRetriedAtEachRefreshOfItsReaders) {
  run(R"(CREATE FUNCTION checked(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql SET search_path = pg_temp AS $$
         BEGIN IF n = 0 THEN PERFORM pg_sleep(0.05); END IF; RETURN 1 / n; END $$;
         CREATE TABLE ticks(n int))");
  schedule("base", "manual", "SELECT id, checked(v) FROM src");
  schedule("top", "100ms", "SELECT id FROM base UNION ALL TABLE ticks");
  run("UPDATE src SET v = 0 WHERE id = 1; INSERT INTO ticks VALUES (1)");
  EXPECT_TRUE(becomes_right("top"));
  run("UPDATE src SET v = 2 WHERE id = 1");
  EXPECT_TRUE(becomes_right("base"));
  EXPECT_TRUE(db().is_true(
      "SELECT (SELECT max(start_time) FROM pgtrickle.get_refresh_history('base')) - min(start_time) > '1 s' "
      "FROM pgtrickle.get_refresh_history('top') WHERE action = 'DIFFERENTIAL'"));
}

TEST_F(FailingRow, ThatBreaksAConstraintIsNamedAsTheServerDoes) {
  schedule("st");
  run("CREATE UNIQUE INDEX ON st (v); INSERT INTO src VALUES (11, 7)");
  wait_for_status("st", "last_error LIKE '%Key (v)=(7) already exists.'");
}

}  // namespace
}  // namespace pg_trickle::test
