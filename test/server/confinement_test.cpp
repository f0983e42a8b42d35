// The owner's code runs in other roles' sessions. Neither side gets anything of the other's.
#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

// A superuser's IMMEDIATE table over a function of theirs, with a change pending, and a role that may read
// it.
class Confinement : public ImmediateTest {
 protected:
  static constexpr const char* kSafePath = "SET search_path = public, pg_temp";
  static constexpr const char* kRefusal = "cannot safely run as postgres";

  void SetUp() override {
    ImmediateTest::SetUp();
    connect_as_new_role("guest");
  }

  void define(const std::string& name, const std::string& clauses, const std::string& body,
              const std::string& variables = "") {
    run(
        fmt::format("CREATE OR REPLACE FUNCTION {}(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql {} AS $$ "
                    "DECLARE note text := n; {} BEGIN {} END $$",
                    name, clauses, variables, body));
  }

  void create_over(const std::string& function) {
    query_ = fmt::format("SELECT id, {}(v) AS v FROM src", function);
    create("st", query_, "IMMEDIATE");
    run("GRANT SELECT ON st TO guest; INSERT INTO src VALUES (1000, 0, 7)");
  }

  // Its check fails unless it runs as the guest.
  static void plant_domain(Session& guest, const std::string& schema = "pg_temp") {
    guest.run(fmt::format("CREATE DOMAIN {}.text AS pg_catalog.text CHECK (current_user = 'guest')", schema));
  }

  static std::string pending_value(Session& session) {
    return session.value("SELECT v FROM st WHERE id = 1000");
  }

  std::string query_;
};

TEST_F(Confinement, AFunctionThatTheReaderHasCompiledIsRefused) {
  define("f", "", "RETURN n;");
  create_over("f");
  Session guest = connect("guest");
  plant_domain(guest);
  guest.run("SELECT f(1)");
  EXPECT_TRUE(fails(guest, "TABLE st", "42501", kRefusal));
  EXPECT_TRUE(fails(guest, "BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE st", "42501", kRefusal));
  guest.run("ROLLBACK");
  run(fmt::format("ALTER FUNCTION f {}", kSafePath));
  EXPECT_EQ(pending_value(guest), "7");
}

TEST_F(Confinement, OneThatSheHasNotCompiledRuns) {
  define("f", "", "RETURN n;");
  create_over("f");
  Session guest = connect("guest");
  plant_domain(guest);
  EXPECT_EQ(pending_value(guest), "7");
  EXPECT_THAT(plan_of(guest, "TABLE st"), HasSubstr(folded(1)));
}

TEST_F(Confinement, OneThatMeansTheSameToHerRunsForBoth) {
  define("f", "", "RETURN n;");
  create_over("f");
  Session guest = connect("guest");
  guest.run("CREATE FUNCTION hers() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END'");
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(guest.value("SELECT f(1)"), "1");
    EXPECT_EQ(pending_value(guest), "7");
  }
}

TEST_F(Confinement, ACallUnderAnotherCollationDoesNotVouchForTheUsualOne) {
  run("CREATE FUNCTION g(t text) RETURNS int IMMUTABLE LANGUAGE plpgsql AS "
      "'DECLARE note text := t; BEGIN RETURN note; END'");
  create("st", "SELECT id, g(v::text) AS v FROM src", "IMMEDIATE");
  run("GRANT SELECT ON st TO guest; INSERT INTO src VALUES (1000, 0, 7)");
  Session guest = connect("guest");
  guest.run("SELECT g('1' COLLATE \"C\")");
  plant_domain(guest);
  guest.run("SELECT g('1'); ALTER DOMAIN pg_temp.text RENAME TO harmless");
  EXPECT_TRUE(fails(guest, "TABLE st", "42501", kRefusal));
}

TEST_F(Confinement, NeitherSideGetsPlansMadeInTheOthersTimeZone) {
  run("SET TimeZone = 'UTC'");
  define("f", kSafePath, "RETURN (extract(epoch FROM timestamptz '1970-01-01') / 3600)::int + n;");
  create_over("f");
  Session guest = connect("guest");
  guest.run("SET TimeZone = 'Etc/GMT+8'");
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(pending_value(guest), "7");
    EXPECT_EQ(guest.value("SELECT f(v) FROM (VALUES (7), (7)) t(v) LIMIT 1"), "15");
  }
}

TEST_F(Confinement, TheReadersCursorsLocksAndSeedAreOutOfReach) {
  define("f", kSafePath,
         "PERFORM setseed(0.5); IF n = 8 THEN FETCH c INTO n; END IF; "
         "IF n = 9 THEN PERFORM pg_advisory_unlock_all(); END IF; RETURN n;",
         "c refcursor := 'hers';");
  run("UPDATE src SET v = 1");
  create_over("f");
  const std::string seeded = value("SELECT random() FROM setseed(0.5)");
  Session guest = connect("guest");
  guest.run("DECLARE hers CURSOR WITH HOLD FOR SELECT 42; SELECT pg_advisory_lock(99)");
  EXPECT_EQ(pending_value(guest), "7");
  EXPECT_NE(guest.value("SELECT random()"), seeded);
  for (const int deed : {8, 9}) {
    run(fmt::format("UPDATE src SET v = {} WHERE id = 1000", deed));
    EXPECT_TRUE(fails(guest, "TABLE st", deed == 8 ? "55000" : "42501"));
  }
  EXPECT_EQ(guest.value("FETCH hers"), "42");
  EXPECT_EQ(guest.value("SELECT pg_advisory_unlock(99)"), "t");
}

TEST_F(Confinement, ASourcesOwnerCannotSlipInAFunctionThatRunsAsTheTablesOwner) {
  Session guest = connect("guest");
  guest.run("CREATE TABLE hers(n int); INSERT INTO hers VALUES (1); GRANT ALL ON hers TO PUBLIC");
  create("of_superuser", "SELECT to_jsonb(hers) ->> 'e' AS e FROM hers");
  Session author = connect_as_new_role("author");
  author.run(create_call("of_author", "SELECT to_jsonb(hers) ->> 'e' AS e FROM hers"));
  guest.run(R"(CREATE TYPE e AS ENUM ('a');
      CREATE FUNCTION who(e) RETURNS json LANGUAGE sql AS 'SELECT to_json(current_user)';
      CREATE CAST (e AS json) WITH FUNCTION who(e); ALTER TABLE hers ADD e e DEFAULT 'a';
      CREATE FUNCTION is_guest() RETURNS int IMMUTABLE LANGUAGE plpgsql AS
        $$ BEGIN ASSERT current_user = 'guest'; RETURN 1; END $$)");
  EXPECT_TRUE(fails(author, refresh_call("of_author"), "42501", "SECURITY DEFINER"));
  guest.run("CREATE INDEX ON hers ((n + is_guest()))");
  connect().run(refresh_call("of_superuser"));
  EXPECT_EQ(value("TABLE of_superuser"), "guest");
}

TEST_F(Confinement, ARefreshLeavesLastvalAlone) {
  create("st", "TABLE src");
  run("CREATE SEQUENCE hers START 500; SELECT nextval('hers'); DELETE FROM src WHERE id = 1");
  EXPECT_TRUE(refreshes("st"));
  EXPECT_EQ(value("SELECT lastval()"), "500");
  EXPECT_EQ(value("SELECT count(DISTINCT refresh_id) FROM pgtrickle.get_refresh_history('st', 9)"), "2");
}

TEST_F(Confinement, TheReaderIsNeverTheSessionUser) {
  define("f", kSafePath, "RETURN length(session_user);");
  create_over("f");
  Session guest = connect("guest");
  const auto release = number("SHOW server_version_num");
  if (release == 150008 || release == 160004) {
    EXPECT_TRUE(fails(guest, "TABLE st", "0A000", "Upgrade"));
  } else {
    EXPECT_EQ(pending_value(guest), value("SELECT length(session_user)"));
  }
}

TEST_F(Confinement, TheValidatorCompilesToo) {
  define("f", "", "RETURN n;");
  create_over("f");
  Session guest = connect("guest");
  plant_domain(guest);
  guest.run("SELECT plpgsql_validator('f'::regproc)");
  EXPECT_TRUE(fails(guest, "TABLE st", "42501", kRefusal));
}

TEST_F(Confinement, ASafeFunctionCannotCallAnUnsafeOne) {
  define("inner_one", "", "RETURN n;");
  define("f", kSafePath, "RETURN inner_one(n); EXCEPTION WHEN OTHERS THEN RETURN -1;");
  create_over("f");
  Session guest = connect("guest");
  guest.run("CREATE TEMP TABLE scratch(); SET search_path = pg_temp, public, pg_catalog");
  plant_domain(guest);
  // Within a transaction the outer function keeps its lookup of the inner.
  EXPECT_TRUE(fails(guest, "BEGIN; SELECT public.inner_one(1), public.f(1); TABLE st", "42501", "inner_one"));
}

TEST_F(Confinement, APathThatLeavesOutTheTemporarySchemaIsRefusedBesideOne) {
  run("CREATE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE sql SET search_path = '' AS 'SELECT "
      "n::text::int'");
  create_over("f");
  Session guest = connect("guest");
  guest.run("CREATE TEMP TABLE scratch(n int)");
  EXPECT_EQ(pending_value(guest), "7");
  plant_domain(guest);
  EXPECT_TRUE(fails(guest, "TABLE st", "42501", "temporary objects"));
}

TEST_F(Confinement, ARoleThatIsOnlySetCountsAsAnother) {
  define("f", "", "RETURN n;");
  create_over("f");
  Session shared = connect();
  shared.run("SET ROLE guest");
  plant_domain(shared);
  shared.run("SELECT f(1)");
  EXPECT_TRUE(fails(shared, "TABLE st", "42501", kRefusal));
}

TEST_F(Confinement, TheOwnerCannotLeaveTheReaderAnotherVersionOfAFunction) {
  define("trusted", "", "RETURN n;");
  connect_as_new_role("author").run(R"(
      CREATE TABLE own(n int); CREATE DOMAIN public.text AS pg_catalog.text CHECK (current_user = 'author');
      CREATE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql SET search_path = public, pg_catalog, pg_temp
        AS $$ BEGIN RETURN trusted(n); END $$;)" +
                                    create_call("st", "SELECT f(n) FROM own", "IMMEDIATE") +
                                    "; INSERT INTO own VALUES (1)");
  Session superuser = connect();
  EXPECT_TRUE(fails(superuser, "TABLE st", "42501", "trusted"));
  EXPECT_TRUE(fails(superuser, refresh_call("st"), "42501", "trusted"));
  EXPECT_EQ(superuser.value("SELECT trusted(1)"), "1");
}

TEST_F(Confinement, AWorkerThatHasCompiledAFunctionForOneOwnerIsReplacedForAnother) {
  set("pg_trickle.load_shed_threshold", "0");
  set("pg_trickle.max_refresh_workers", "1");
  run(R"(CREATE DOMAIN label AS text; GRANT CREATE ON DATABASE )" + database() + R"( TO guest;
         CREATE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS
           $$ DECLARE note label := n; BEGIN RETURN n; END $$;
         GRANT SELECT, TRIGGER ON src TO guest)");
  const std::string query = "SELECT id, f(v) FROM src";
  connect("guest").run(
      "CREATE SCHEMA hers; CREATE DOMAIN hers.label AS text CHECK (current_user = 'guest');"
      "SET search_path = hers, public;" +
      create_call("public.hers", query, "DIFFERENTIAL", "100ms"));
  remember("hers", query);
  run("INSERT INTO src VALUES (1000, 0, 1)");
  ASSERT_TRUE(becomes_right("hers"));
  create("ours", query, "DIFFERENTIAL", "100ms");
  run("INSERT INTO src VALUES (1001, 0, 1)");
  EXPECT_TRUE(becomes_right("ours"));
  EXPECT_TRUE(becomes_right("hers"));
  EXPECT_EQ(value("SELECT count(*) FROM pgtrickle.refresh_timeline() WHERE status = 'FAILED'"), "0");
}

TEST_F(Confinement, NoMessageReachesTheReader) {
  define("f", kSafePath, "RAISE INFO 'secret'; RAISE WARNING 'secret'; RAISE DEBUG 'secret'; RETURN n;");
  create_over("(SELECT f(1)) * 0 + f");
  Session guest = connect("guest");
  guest.run("SET client_min_messages = debug1");
  EXPECT_EQ(pending_value(guest), "7");
  guest.run("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE st; COMMIT; DO $$ BEGIN RAISE INFO 'her own'; END $$");
  EXPECT_THAT(guest.take_notices(), testing::AllOf(Not(HasSubstr("secret")), HasSubstr("her own")));
  db().take_notices();
  run("TABLE st");
  EXPECT_THAT(db().take_notices(), HasSubstr("secret"));
}

TEST_F(Confinement, NoCursorOrLockStaysWithTheReader) {
  define("f", kSafePath,
         "OPEN c FOR SELECT 'secret'; PERFORM pg_advisory_lock(n), pg_advisory_xact_lock_shared(n); "
         "RETURN 7 / (n - 113) * 0 + n;",
         "c refcursor;");
  create_over("f");
  run("SELECT pg_advisory_unlock_all()");
  Session guest = connect("guest");
  const std::string held =
      "SELECT string_agg(objid::text, ',') FROM pg_locks WHERE locktype = 'advisory' AND pid = "
      "pg_backend_pid()";
  guest.run("BEGIN; DECLARE hers CURSOR FOR SELECT 1; SELECT pg_advisory_lock(-1)");
  const std::string hers = guest.value(held);
  EXPECT_EQ(pending_value(guest), "7");
  EXPECT_EQ(guest.value("SELECT name FROM pg_cursors"), "hers");
  EXPECT_EQ(guest.value(held), hers);
  guest.run("COMMIT");
  run("INSERT INTO src VALUES (1001, 0, 113)");
  EXPECT_TRUE(fails(guest, "TABLE st", "22012"));
  EXPECT_EQ(guest.value(held), hers);
}

TEST_F(Confinement, NothingReachesTheRoleThatRunsAMigration) {
  Session guest = connect("guest");
  guest.run("CREATE TABLE hers(n int); INSERT INTO hers VALUES (1)");
  run(fmt::format(R"(ALTER ROLE postgres IN DATABASE {} SET app.tenant = 'secret';
      CREATE FUNCTION loud(bigint) RETURNS bigint IMMUTABLE LANGUAGE plpgsql {} AS $$ DECLARE c refcursor; BEGIN
        RAISE INFO 'secret'; OPEN c FOR SELECT 1; PERFORM pg_advisory_lock(5); RETURN $1; END $$)",
                  database(), kSafePath));
  create("st", "TABLE hers");
  run("CREATE INDEX ON st (loud(n)); SELECT pg_advisory_unlock_all()");
  guest.run("BEGIN; ALTER TABLE hers ALTER n TYPE bigint");
  EXPECT_THAT(guest.take_notices(), Not(HasSubstr("secret")));
  EXPECT_EQ(
      guest.value("SELECT (SELECT count(*) FROM pg_cursors), current_setting('app.tenant', true) IS NULL, "
                  "count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"),
      "0|t|0");
}

TEST_F(Confinement, NoSettingStaysWithTheReader) {
  run(fmt::format("ALTER ROLE postgres IN DATABASE {} SET app.tenant = 'secret'", database()));
  define("f", kSafePath,
         "PERFORM set_config('app.mark', 'secret', false), set_config('work_mem', '77kB', false); RETURN n;");
  create_over("f");
  Session guest = connect("guest");
  const std::string settings =
      "SELECT current_setting('app.tenant', true) IS NULL, current_setting('app.mark', true) IS NULL, "
      "current_setting('work_mem') = '77kB'";
  for (int round = 0; round < 3; ++round) {
    run("UPDATE src SET g = g + 1, v = v + 1 WHERE id = 1");
    EXPECT_EQ(pending_value(guest), "7");
    EXPECT_EQ(guest.value(settings), "t|t|f");
  }
  guest.run("SET app.tenant = 'hers'; SET app.mark = 'hers'");
  run("UPDATE src SET v = v + 1 WHERE id = 1");
  EXPECT_EQ(pending_value(guest), "7");
  EXPECT_EQ(guest.value("SELECT current_setting('app.tenant'), current_setting('app.mark')"), "hers|hers");
}

TEST_F(Confinement, NoSettingStaysAfterAnError) {
  define("f", kSafePath, "PERFORM set_config('app.mark', 'secret', false); RETURN 1 / (n - 113);");
  create_over("f");
  run("INSERT INTO src VALUES (1001, 0, 113)");
  Session guest = connect("guest");
  EXPECT_TRUE(fails(guest, "TABLE st", "22012"));
  EXPECT_TRUE(guest.is_true("SELECT current_setting('app.mark', true) IS NULL"));
}

// Without the setting, the policy lets the owner see every tenant.
class LackingSetting : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    connect_as_new_role("reporter");
    run(R"(CREATE TABLE docs(tenant text, n int); INSERT INTO docs VALUES ('a', 1), ('b', 2);
           GRANT SELECT, TRIGGER ON docs TO PUBLIC; ALTER TABLE docs ENABLE ROW LEVEL SECURITY;
           CREATE POLICY own ON docs USING (tenant = coalesce(current_setting('app.tenant', true), tenant)))");
    remember("every", "TABLE docs");
  }
};

TEST_F(LackingSetting, DoesNotExistInARefreshBySessionsThatHaveHadIt) {
  connect("reporter").run(create_call("every", "TABLE docs", "AUTO"));
  for (const std::string before : {"BEGIN; SET LOCAL app.tenant = 'a'; COMMIT", "SET app.tenant = 'a'"}) {
    run(before + "; INSERT INTO docs VALUES ('b', 3)");
    const std::string callers = value("SHOW app.tenant");
    EXPECT_TRUE(refreshes("every", "FULL"));
    EXPECT_EQ(value("SHOW app.tenant"), callers);
  }
}

TEST_F(LackingSetting, DoesNotExistInAWorkerThatHasServedAnotherOwner) {
  set("pg_trickle.load_shed_threshold", "0");
  set("pg_trickle.max_refresh_workers", "1");
  connect_as_new_role("tenant_a");
  run("ALTER ROLE tenant_a SET app.tenant = 'a'");
  connect("tenant_a").run(create_call("one", "TABLE docs", "AUTO", "100ms"));
  remember("one", "SELECT * FROM docs WHERE tenant = 'a'");
  connect("reporter").run(create_call("every", "TABLE docs", "AUTO", "100ms"));
  for (int round = 0; round < 3; ++round) {
    run("INSERT INTO docs VALUES ('a', 3), ('b', 4)");
    ASSERT_TRUE(becomes_right("one"));
    ASSERT_TRUE(becomes_right("every"));
  }
}

}  // namespace
}  // namespace pg_trickle::test
