// A join or an IN (SELECT ...) narrows a read of an IMMEDIATE table, as a list of constants does.
#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

// Ada has groups 1 and 2, and Bob has 3 and 99.
class KeySets : public ImmediateTest {
 protected:
  static constexpr const char* kInverses = "SELECT id, g, 1000 / v AS inverse FROM src";

  void SetUp() override {
    ImmediateTest::SetUp();
    run(R"(CREATE TABLE people(id int PRIMARY KEY, name text); INSERT INTO people VALUES (1, 'ada'), (2, 'bob');
           CREATE TABLE members(person int, g bigint);
           INSERT INTO members VALUES (1, 1), (1, 2), (1, 2), (1, NULL), (2, 3), (2, 99); ANALYZE members, people)");
    create("inverses", kInverses, "IMMEDIATE");
    run("INSERT INTO src VALUES (200, 99, 0), (201, 1, 1), (202, 3, 1), (203, 4, 1)");
  }

  // With the division out of the oracle's way, which a view leaves to the plan.
  static void expect_rows(Session& reader, const std::string& read) {
    expect_as_view(reader, read, "inverses", "SELECT id, g, 1000 / nullif(v, 0) AS inverse FROM src");
  }
};

TEST_F(KeySets, NarrowAReadWhateverTheJoinsMethod) {
  for (const char* methods : {"SET enable_nestloop = off; SET enable_mergejoin = off",
                              "SET enable_nestloop = off; SET enable_hashjoin = off",
                              "SET enable_hashjoin = off; SET enable_mergejoin = off",
                              "SET default_transaction_isolation = serializable"}) {
    for (const std::string from :
         {"{} s JOIN members m ON m.g = s.g WHERE person = 1",
          "members m LEFT JOIN {} s ON s.g = m.g WHERE person = (SELECT 1)",
          "{} s JOIN members m USING (g) JOIN people p ON p.id = person WHERE name = 'ada'",
          "(SELECT * FROM {} i UNION ALL SELECT id, id, 0 FROM people) s JOIN members USING (g) WHERE person "
          "= 1",
          "{} s WHERE g IN (SELECT g FROM members WHERE person = 1)",
          "{} s WHERE EXISTS (SELECT FROM members m WHERE m.g = s.g AND person = 1)",
          "{} s JOIN (VALUES (0), (1)) v(k) ON g = k + 1", "{} s JOIN unnest(ARRAY[1, 2]) k ON g = k"}) {
      SCOPED_TRACE(fmt::format("{}; {}", methods, from));
      Session reader = connect();
      reader.run(methods);
      const std::string plan =
          plan_of(reader, fmt::format(fmt::runtime("SELECT s.* FROM " + from), "inverses"));
      const bool is_serializable = std::string_view(methods).ends_with("serializable");
      EXPECT_THAT(plan, HasSubstr(is_serializable ? by_query("") : folded(1)));
      EXPECT_EQ(plan.find(by_query("")) != std::string::npos, is_serializable);
      expect_rows(reader, "SELECT s.* FROM " + from + " ORDER BY 1, 2, 3");
    }
  }
  EXPECT_TRUE(fails(db(), "SELECT * FROM inverses JOIN members USING (g) WHERE person = 2", "22012"));
}

TEST_F(KeySets, ComeFromAPolicysSubquery) {
  Session member = connect_as_new_role("keyed_member");
  run("GRANT SELECT ON inverses, members TO keyed_member; ALTER TABLE inverses ENABLE ROW LEVEL SECURITY;"
      "CREATE POLICY own ON inverses USING (false)");
  for (const char* policy : {"g IN (SELECT g FROM members WHERE person = current_setting('app.person')::int)",
                             "EXISTS (SELECT FROM members m WHERE m.g = inverses.g AND person = "
                             "current_setting('app.person')::int)"}) {
    run(fmt::format("ALTER POLICY own ON inverses USING ({})", policy));
    member.run("SET app.person = 1");
    EXPECT_THAT(plan_of(member, "TABLE inverses"), HasSubstr("Changes Folded"));
    EXPECT_EQ(member.value("SELECT sum(inverse) FROM inverses"),
              value("SELECT sum(1000 / v) FROM src WHERE g IN (1, 2)"));
    EXPECT_EQ(member.value("SELECT count(*) FROM inverses WHERE inverse = 1000"), "2");
    member.run("SET app.person = 2");
    EXPECT_TRUE(fails(member, "TABLE inverses", "22012"));
  }
}

TEST_F(KeySets, KeepAnotherKeysImportOutOfARead) {
  run("INSERT INTO src SELECT i, i, 1 FROM generate_series(1001, 1100) i; SELECT "
      "pgtrickle.refresh_stream_table('sums'); ANALYZE sums;"
      "INSERT INTO src SELECT i, 0, 1 FROM generate_series(2001, 2500) i; INSERT INTO src VALUES (300, 2, "
      "1)");
  Session reader = connect();
  EXPECT_THAT(plan_of(reader, "SELECT * FROM sums JOIN members USING (g) WHERE person = 1"),
              HasSubstr(folded(1)));
  expect_as_view(reader, "SELECT s.* FROM {} s JOIN members USING (g) WHERE person = 1 ORDER BY g");
}

TEST_F(KeySets, FollowTheOuterQuerysRow) {
  run("UPDATE members SET g = 4 WHERE g = 99; SET enable_nestloop = off");
  expect_rows(db(),
              "SELECT name, (SELECT sum(inverse) FROM {} s JOIN members USING (g) WHERE person = p.id) "
              "FROM people p ORDER BY 1");
  expect_rows(db(),
              "SELECT name, (SELECT sum(inverse) FROM {} s WHERE (g IN (SELECT g FROM members WHERE "
              "person = p.id)) = true) FROM people p ORDER BY 1");
}

TEST_F(KeySets, LeaveOutNoRowThatTheStatementNeeds) {
  run("DELETE FROM src WHERE v = 0; SET enable_nestloop = off");
  for (const char* level : {"'read committed'", "serializable"}) {
    for (const char* from :
         {"{} s LEFT JOIN members m ON m.g = s.g AND person = 1", "{} s FULL JOIN members m ON m.g = s.g",
          "{} s WHERE NOT EXISTS (SELECT FROM members m WHERE m.g = s.g)",
          "{} s WHERE g NOT IN (SELECT g FROM members WHERE g > 0)", "{} s JOIN members m ON m.g < s.g",
          "{} s WHERE g IN (SELECT g FROM members) OR id > 200",
          "{} s LEFT JOIN (members m JOIN people p ON p.id = person) ON m.g = s.g",
          "people p LEFT JOIN (members m JOIN {} s USING (g)) ON p.id = person",
          "members m LEFT JOIN people p ON p.id = m.g JOIN {} s ON s.g = coalesce(p.id, 4)",
          "members m LEFT JOIN people p ON p.id = m.g LEFT JOIN {} s ON s.g = coalesce(p.id, 4)",
          "{} s JOIN members m ON m.g = s.g AND (person > 0 OR person = (SELECT id FROM people))"}) {
      Session reader = connect();
      reader.run(fmt::format("SET default_transaction_isolation = {}", level));
      expect_rows(reader, fmt::format("SELECT s::text FROM {} ORDER BY 1", from));
    }
  }
}

TEST_F(KeySets, RunNoVolatileFunctionAgain) {
  run("DELETE FROM src WHERE v = 0; CREATE SEQUENCE turns; SET enable_nestloop = off;"
      "SET default_transaction_isolation = serializable;"
      "SELECT FROM inverses JOIN members USING (g) WHERE person + nextval('turns') > 0");
  EXPECT_EQ(value("SELECT currval('turns')"), value("SELECT count(*) FROM members"));
}

TEST_F(KeySets, AreGivenUpIfTheOtherSideFailsOnARowThatTheJoinNeverReads) {
  run(R"(CREATE TABLE notes(g int PRIMARY KEY, n int); INSERT INTO notes SELECT i, 900 - i FROM generate_series(0, 999) i;
         ANALYZE notes; DELETE FROM src WHERE v = 0; SET default_transaction_isolation = serializable;
         SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_material = off)");
  db().take_notices();
  expect_rows(db(), "SELECT s.* FROM {} s JOIN notes USING (g) WHERE 1000 / n > 0 ORDER BY id");
  EXPECT_EQ(db().take_notices(), "");
}

TEST_F(KeySets, MayComeFromATableThatThePlanDoesNotScan) {
  run("DELETE FROM src WHERE v = 0; SET enable_nestloop = off; SET default_transaction_isolation = "
      "serializable");
  db().take_notices();
  expect_rows(db(),
              "SELECT s.* FROM people p LEFT JOIN (members m JOIN src USING (g)) ON false "
              "LEFT JOIN {} s ON s.g = coalesce(m.g, 4) ORDER BY s.id");
  expect_rows(db(),
              "SELECT s.* FROM people p LEFT JOIN (members m JOIN src USING (g)) ON false "
              "LEFT JOIN {} s ON s.g = m.g AND s.id = p.id");
  EXPECT_EQ(db().take_notices(), "");
}

// The server hashes the subquery for the stored rows, but not for the few that it expects to be pending.
TEST_F(KeySets, ServeBothHalvesOfAScanInOrder) {
  Session member = connect_as_new_role("ordered_member");
  run(R"(DELETE FROM src WHERE v = 0; INSERT INTO src SELECT i, i % 20, 1 FROM generate_series(1001, 20000) i;
         SELECT pgtrickle.refresh_stream_table('inverses'); CREATE INDEX ON inverses (id);
         INSERT INTO members SELECT 3 + i % 1000, i % 3 FROM generate_series(1, 20000) i;
         CREATE INDEX ON members (g); ANALYZE members, inverses, src;
         GRANT SELECT ON inverses, members TO ordered_member; ALTER TABLE inverses ENABLE ROW LEVEL SECURITY;
         CREATE POLICY own ON inverses USING (EXISTS (SELECT FROM members m WHERE m.g = inverses.g AND person = 4));
         INSERT INTO src SELECT i, 50, 1 FROM generate_series(30001, 36000) i)");
  member.run("SET random_page_cost = 1");
  const std::string read = "SELECT id FROM inverses ORDER BY id LIMIT 500";
  EXPECT_THAT(plan_of(member, read), HasSubstr("Part: pending rows"));
  EXPECT_EQ(member.run(read), db().run("SELECT id FROM src WHERE g < 3 ORDER BY id LIMIT 500"));
}

TEST_F(KeySets, ComeFromATableThatIsReadInParallel) {
  run(R"(INSERT INTO members SELECT 3, i FROM generate_series(1, 20000) i; ANALYZE members; SET enable_nestloop = off;
         SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0; SET max_parallel_workers_per_gather = 2)");
  const std::string read = "SELECT s.* FROM {} s JOIN members USING (g) WHERE person = 1 ORDER BY s.id";
  EXPECT_THAT(plan_of(db(), fmt::format(fmt::runtime(read), "inverses")), HasSubstr("Gather"));
  expect_rows(db(), read);
}

TEST_F(KeySets, RiskNoErrorInAParallelQuery) {
  run(R"(CREATE TABLE notes(g int PRIMARY KEY, n int); INSERT INTO notes SELECT i, 900 - i FROM generate_series(0, 999) i;
         CREATE TABLE big AS SELECT generate_series(1, 20000) i; ANALYZE notes, big; DELETE FROM src WHERE v = 0;
         SET default_transaction_isolation = serializable; SET max_parallel_workers_per_gather = 2;
         SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_material = off;
         SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 10)");
  const std::string read =
      "SELECT s.*, (SELECT count(*) FROM big) FROM {} s JOIN notes USING (g) WHERE 1000 / n > 0 ORDER BY id";
  EXPECT_THAT(plan_of(db(), fmt::format(fmt::runtime(read), "inverses")), HasSubstr("Gather"));
  expect_rows(db(), read);
}

}  // namespace
}  // namespace pg_trickle::test
