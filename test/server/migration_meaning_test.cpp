// A migration changes neither what a query means nor whose code its owner runs.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class MigrationMeaning : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(g varchar(3), n int, day date); INSERT INTO t VALUES ('a', 1250, '2026-03-01')");
  }
};

TEST_F(MigrationMeaning, AConvertedViewRefusesWhateverACastCouldUndo) {
  const std::map<std::string, std::string> changes{
      {"SELECT day::date, sum(n) FROM t GROUP BY 1", "day TYPE timestamp"},
      {"SELECT g::varchar(3) FROM t", "g TYPE text"},
      {"SELECT n::int FROM t", "n TYPE numeric"},
      {"SELECT sum(n)::bigint / 7 AS part FROM t", "n TYPE bigint"}};
  for (const auto& [query, change] : changes) {
    SCOPED_TRACE(query);
    run(fmt::format(
        "BEGIN; CREATE VIEW v AS {}; SELECT pgtrickle.convert_view('v', 'AUTO', 'manual'); SAVEPOINT s",
        query));
    EXPECT_TRUE(fails(db(), "ALTER TABLE t ALTER " + change, "0A000", "give it its query again"));
    run(fmt::format("ROLLBACK TO s; SELECT pgtrickle.alter_stream_table('v', {}); ALTER TABLE t ALTER {}",
                    literal(query), change));
    run("INSERT INTO t VALUES ('b', 2.4, '2026-03-01 10:00')");
    remember("v", query);
    EXPECT_TRUE(refreshes("v", ""));
    run("ROLLBACK");
  }
}

TEST_F(MigrationMeaning, AConvertedViewFollowsWiderIntegers) {
  remember("v", "SELECT g, sum(n), max(n) FROM t WHERE n IN (1, 1250) GROUP BY g");
  run("CREATE VIEW v AS SELECT g, sum(n), max(n) FROM t WHERE n IN (1, 1250) GROUP BY g");
  run("SELECT pgtrickle.convert_view('v', schedule => 'manual'); ALTER TABLE t ALTER n TYPE bigint");
  run("INSERT INTO t VALUES ('a', 1)");
  EXPECT_TRUE(is_right("v"));
  EXPECT_TRUE(refreshes("v", "REINITIALIZE"));
  run("INSERT INTO t VALUES ('b', 1)");
  EXPECT_TRUE(refreshes("v"));
}

TEST_F(MigrationMeaning, NewValuesShowAsSoonAsTheStatementEnds) {
  Session analyst = connect_as_new_role("using_analyst");
  create("totals", "SELECT g, sum(n) FROM t GROUP BY g");
  create("documents", "SELECT to_jsonb(t) FROM t");
  create("unconcerned", "SELECT g FROM t");
  run("GRANT SELECT, TRIGGER ON totals TO using_analyst");
  analyst.run(create_call("large", "SELECT count(*) FROM totals WHERE sum > 100"));
  remember("large", "SELECT count(*) FROM totals WHERE sum > 100");
  for (const char* change : {"numeric USING n / 100.0", "numeric USING n * 100"}) {
    run(fmt::format("ALTER TABLE t ALTER n TYPE {}", change));
    for (const char* name : {"totals", "documents", "large"}) EXPECT_TRUE(is_right(name)) << change;
  }
  EXPECT_EQ(number("SELECT count(*) FROM pgtrickle.get_refresh_history('unconcerned')"), 1);
  EXPECT_TRUE(refreshes("totals", ""));
  run("INSERT INTO t VALUES ('b', 1)");
  EXPECT_TRUE(refreshes("totals"));
}

TEST_F(MigrationMeaning, EachReaderTakesFewLocks) {
  constexpr int kReaders = 5;
  for (int i = 0; i < kReaders; ++i) create(fmt::format("st{}", i), "SELECT g, sum(n) FROM t GROUP BY g");
  run("BEGIN; ALTER TABLE t ALTER n TYPE bigint");
  EXPECT_LT(number("SELECT count(DISTINCT (locktype, relation, classid, objid, objsubid)) FROM pg_locks "
                   "WHERE pid = pg_backend_pid()"),
            25 * kReaders);
  run("COMMIT; INSERT INTO t VALUES ('a', 5000000000)");
  EXPECT_TRUE(refreshes("st0", "REINITIALIZE"));
}

TEST_F(MigrationMeaning, AnOldTypeCanBeDroppedAtOnce) {
  run("CREATE TYPE old AS ENUM ('a'); CREATE TYPE new AS ENUM ('a', 'b'); ALTER TABLE t ALTER g TYPE old "
      "USING g::old");
  create("st", "SELECT sum(total) FROM (SELECT g, max(n) AS total FROM t GROUP BY g) s");
  run("BEGIN; ALTER TABLE t ALTER g TYPE text; DROP TYPE old; ALTER TABLE t ALTER g TYPE new USING g::new; "
      "COMMIT");
  EXPECT_TRUE(refreshes("st", ""));
}

// The source's owner has a function that counts, in a sequence, its calls under any other role.
class MigrationTrust : public MigrationMeaning {
 protected:
  void SetUp() override {
    MigrationMeaning::SetUp();
    app_ = connect_as_new_role(role());
    run(fmt::format("ALTER TABLE t OWNER TO {}", role()));
    app().run(fmt::format(R"(
      CREATE SEQUENCE calls;
      CREATE FUNCTION noted() RETURNS bool LANGUAGE plpgsql AS
        $$ BEGIN IF current_user <> '{}' THEN PERFORM nextval('public.calls'); END IF; RETURN true; END $$;
      CREATE DOMAIN checked AS int CHECK (noted()))",
                          role()));
    run("CREATE FUNCTION f(n numeric, list text DEFAULT '') RETURNS int IMMUTABLE RETURN 1");
  }

  std::string role() { return "app_of_" + database(); }
  Session& app() { return app_.value(); }
  void expect_refused(const std::string& change, const std::string& object) {
    EXPECT_TRUE(fails(app(), "ALTER TABLE t ALTER " + change, "0A000", object));
    EXPECT_EQ(value("SELECT is_called FROM calls"), "f");
  }

 private:
  std::optional<Session> app_;
};

TEST_F(MigrationTrust, ADomainOfTheSourcesOwner) {
  create("st", "SELECT n FROM t");
  expect_refused("n TYPE checked", "type checked");
  app().run("ALTER TABLE t ALTER n TYPE bigint");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
}

TEST_F(MigrationTrust, ALiteralIsNotReadAsHisDomain) {
  app().run("ALTER TABLE t ADD list int[]");
  create("st", "SELECT count(*) FROM t WHERE list = '{1}'");
  expect_refused("list TYPE checked[]", "checked");
  run("DROP TABLE st");
  create("st", "SELECT f(n, '{1}') FROM t");
  app().run("CREATE FUNCTION f(n bigint, list checked[]) RETURNS int IMMUTABLE RETURN 2");
  expect_refused("n TYPE bigint", "belongs to");
}

TEST_F(MigrationTrust, AnOverloadedFunctionOrOperator) {
  run("CREATE OPERATOR ### (function = numeric_add, leftarg = numeric, rightarg = numeric)");
  create("st", "SELECT f(n), n ### 0.5 AS more FROM t");
  app().run("CREATE FUNCTION f(n bigint) RETURNS int IMMUTABLE RETURN noted()::int");
  expect_refused("n TYPE bigint", "function f(bigint)");
  app().run(
      R"(DROP FUNCTION f(bigint); CREATE FUNCTION plus(bigint, numeric) RETURNS int IMMUTABLE RETURN noted()::int;
               CREATE OPERATOR ### (function = plus, leftarg = bigint, rightarg = numeric))");
  expect_refused("n TYPE bigint", "belongs to");
  EXPECT_TRUE(fails(db(), "ALTER TABLE t ALTER n TYPE bigint", "0A000", "belongs to"));
}

TEST_F(MigrationTrust, AnOverloadThatAnIndexWouldFind) {
  run("CREATE FUNCTION half(n int) RETURNS int IMMUTABLE RETURN n / 2");
  create("st", "SELECT n FROM t");
  run("CREATE INDEX ON st (half(n))");
  app().run("CREATE FUNCTION half(n bigint) RETURNS int IMMUTABLE RETURN noted()::int");
  expect_refused("n TYPE bigint", "half(bigint)");
}

TEST_F(MigrationTrust, ACastFromHisType) {
  app().run("CREATE TYPE grade AS ENUM ('a'); ALTER TABLE t ALTER g TYPE grade USING g::grade");
  create("st", "SELECT g FROM t");
  app().run(R"(CREATE FUNCTION shown(grade) RETURNS text RETURN noted()::text;
               CREATE CAST (grade AS text) WITH FUNCTION shown AS ASSIGNMENT)");
  expect_refused("g TYPE text", "shown");
}

TEST_F(MigrationTrust, TheOwnerMayChooseAnothersType) {
  app().run("CREATE TYPE grade AS ENUM ('a')");
  create("st", "SELECT g FROM t WHERE g IN ('a', 'a')");
  expect_refused("g TYPE grade USING g::grade", "grade");
  run("ALTER TABLE t ALTER g TYPE grade USING g::grade");
  EXPECT_TRUE(is_right("st"));
}

}  // namespace
}  // namespace pg_trickle::test
