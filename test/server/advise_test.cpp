// Which of the queries in pg_stat_statements are worth accelerating.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Advise : public DatabaseTest {
 protected:
  Advise() : DatabaseTest(Settings{{"shared_preload_libraries", "pg_trickle, pg_stat_statements"}}) {}
};

TEST_F(Advise, SaysWhenThereAreNoStatistics) {
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.advise()", "55000", "CREATE EXTENSION pg_stat_statements"));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.advise(-1)", "22023"));
}

TEST_F(Advise, WeighsEachQueryAgainstTheWritesToItsSources) {
  Session app = connect_as_new_role("advised_app");
  run(R"(CREATE EXTENSION pg_stat_statements;
    CREATE TABLE quiet AS SELECT n % 10 AS k, n, now() AS at FROM generate_series(1, 50000) n;
    CREATE UNLOGGED TABLE busy (k int);
    GRANT SELECT ON quiet, busy TO advised_app; ANALYZE quiet; SELECT pg_stat_statements_reset())");
  run("INSERT INTO busy SELECT 1 FROM generate_series(1, 300000)");
  app.run(
      R"(CREATE FUNCTION theirs(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$BEGIN RAISE NOTICE 'ran'; RETURN 1; END$$)");
  app.run("SELECT count(*) FROM busy WHERE k = 2");
  for (int i = 0; i < 5; ++i) {
    app.run(fmt::format("SELECT sum(n) FROM quiet WHERE k = {}", i));
    app.run("SELECT date_trunc('day', at), count(*) FROM quiet GROUP BY 1");
    app.run("SELECT max(n) FROM quiet WHERE at > now() - interval '1 day'");
    app.run("SELECT min(theirs(k)) FROM quiet WHERE n = 7");
    app.run("SELECT k FROM quiet WHERE n = 7");
    app.run("SELECT k FROM quiet WHERE at > now() + interval '1 day'");
    app.run("SELECT date_trunc('hour', at), sum(n) FROM quiet GROUP BY date_trunc('hour', at)");
  }
  const std::string objects = "SELECT count(*) FROM pg_class";
  const std::int64_t before = number(objects);
  EXPECT_THAT(
      run("SELECT query, calls, bytes > 0, statement IS NULL, note ~ 'real text', note ~ 'function theirs' "
          "FROM "
          "pgtrickle.advise() WHERE seconds_saved > seconds_of_upkeep"),
      testing::UnorderedElementsAre(
          "SELECT sum(n) FROM quiet WHERE k = $1|5|t|f||",
          "SELECT date_trunc($1, at), count(*) FROM quiet GROUP BY 1|5||t|t|f",
          "SELECT max(n) FROM quiet WHERE at > now() - interval $1|5||t|t|f",
          testing::MatchesRegex("SELECT date_trunc..1, at., sum.*[|]5[|][|]t[|]t[|]f"),
          "SELECT min(theirs(k)) FROM quiet WHERE n = $1|5||t|f|t"));
  EXPECT_THAT(db().take_notices(), Not(HasSubstr("ran")));
  EXPECT_EQ(number(objects), before);
  EXPECT_EQ(number("SELECT count(*) FROM pgtrickle.advise(2)"), 2);
  EXPECT_EQ(app.number("SELECT count(*) FROM pgtrickle.advise()"), 0);

  run(value("SELECT statement FROM pgtrickle.advise() WHERE statement IS NOT NULL"));
  EXPECT_EQ(number("SELECT count(statement) FROM pgtrickle.advise()"), 0);

  run("ALTER TABLE quiet ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY, OWNER TO advised_app");
  EXPECT_THAT(value("SELECT note FROM pgtrickle.advise() WHERE query ~ 'theirs'"), HasSubstr("bypasses it"));
}

}  // namespace
}  // namespace pg_trickle::test
