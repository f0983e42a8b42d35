// Ordinary roles do everything with their own tables and nothing with others'.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Roles : public DatabaseTest {
 protected:
  static constexpr const char* kPay = "SELECT team, sum(pay) FROM staff GROUP BY team";

  void SetUp() override {
    DatabaseTest::SetUp();
    alice_ = connect_as_new_role("alice");
    bob_ = connect_as_new_role("bob");
    run(R"(CREATE TABLE staff(team text, pay int, secret text);
           INSERT INTO staff VALUES ('red', 1, 'hidden'), ('blue', 2, 'hidden');
           GRANT SELECT (team, pay), TRIGGER ON staff TO alice)");
    remember("pay", kPay);
  }

  Session& alice() { return *alice_; }
  Session& bob() { return *bob_; }

  // Everything that the session can read outside schema public and the system's own.
  static std::string all_internal_data(Session& session) {
    std::string data;
    for (const std::string& relation :
         session.run("SELECT oid::regclass FROM pg_class WHERE relnamespace::regnamespace::text LIKE "
                     "'pgtrickle%' AND relkind IN ('r', 'm', 'v')")) {
      try {
        data += fmt::format("{}", fmt::join(session.run("TABLE " + relation), "\n"));
      } catch (const SqlError& error) {
        // Refused, or a bookkeeping relation that SQL cannot read at all.
        EXPECT_THAT(error.sqlstate, testing::AnyOf("42501", "55000")) << error.what();
      }
    }
    return data;
  }

 private:
  std::optional<Session> alice_;
  std::optional<Session> bob_;
};

TEST_F(Roles, AnOwnerDoesEverything) {
  alice().run(create_call("pay", kPay));
  run("UPDATE staff SET pay = pay + 1");
  alice().run(refresh_call("pay"));
  EXPECT_TRUE(is_right("pay"));
  EXPECT_EQ(last_action(alice(), "pay"), "DIFFERENTIAL");
  for (const char* call :
       {"pause_stream_table('pay')", "resume_stream_table('pay')", "repair_stream_table('pay')",
        "verify_stream_table('pay')", "explain_st('pay')", "get_stream_table_def('pay')", "health_check()",
        "alter_stream_table('pay', 'SELECT max(pay) FROM staff', '1h')", "drop_stream_table('pay')"}) {
    EXPECT_NO_THROW(alice().run(fmt::format("SELECT pgtrickle.{}", call))) << call;
  }
}

TEST_F(Roles, ANewOwnerInheritsNothingThatTheTableDoesNotShow) {
  alice().run(create_call("pay", "SELECT count(*) FROM staff GROUP BY team"));
  EXPECT_THAT(all_internal_data(alice()), testing::HasSubstr("blue"));
  run("ALTER TABLE pay OWNER TO bob");
  EXPECT_THAT(all_internal_data(bob()), testing::Not(testing::HasSubstr("blue")));
}

TEST_F(Roles, OthersDoNothingAndSeeNothing) {
  alice().run(create_call("pay", kPay));
  for (const char* call :
       {"refresh_stream_table('pay')", "pause_stream_table('pay')", "resume_stream_table('pay')",
        "repair_stream_table('pay')", "verify_stream_table('pay')", "drop_stream_table('pay')",
        "alter_stream_table('pay', schedule => '1h')", "create_or_replace_stream_table('pay', 'SELECT 1')",
        "explain_st('pay')", "get_refresh_history('pay')"}) {
    EXPECT_TRUE(fails(bob(), fmt::format("SELECT pgtrickle.{}", call), "42501")) << call;
  }
  const auto reports = {"pgt_status()", "refresh_timeline()", "change_buffer_sizes()", "dependency_tree()",
                        "pg_stat_stream_tables"};
  for (const std::string report : reports)
    EXPECT_EQ(bob().run("SELECT * FROM pgtrickle." + report), Rows{}) << report;
  run("GRANT pg_monitor TO bob");
  for (const std::string report : reports)
    EXPECT_NE(bob().run("SELECT * FROM pgtrickle." + report), Rows{}) << report;
}

TEST_F(Roles, CreatingNeedsSelectTriggerAndCreate) {
  EXPECT_TRUE(fails(alice(), create_call("s", "SELECT secret FROM staff"), "42501", "staff"));
  EXPECT_TRUE(fails(
      alice(), "SELECT pgtrickle.create_stream_table('s', 'SELECT secret FROM staff', initialize => false)",
      "42501"));
  run("GRANT SELECT ON staff TO bob; CREATE SCHEMA closed");
  EXPECT_TRUE(fails(bob(), create_call("s", kPay), "42501", "staff"));
  EXPECT_TRUE(fails(alice(), create_call("closed.s", kPay), "42501", "closed"));
}

TEST_F(Roles, WritersNeedNoExtraGrants) {
  alice().run(create_call("pay", kPay));
  run("GRANT INSERT ON staff TO bob");
  bob().run("INSERT INTO staff VALUES ('red', 5)");
  EXPECT_TRUE(refreshes("pay"));
}

TEST_F(Roles, ALaterRevokeStopsRefreshes) {
  alice().run(create_call("pay", kPay));
  run("REVOKE SELECT (pay) ON staff FROM alice; INSERT INTO staff VALUES ('green', 9)");
  EXPECT_TRUE(fails(alice(), refresh_call("pay"), "42501", "staff"));
  EXPECT_TRUE(fails(db(), refresh_call("pay"), "42501", "staff"));
  run("GRANT SELECT (pay) ON staff TO alice");
  EXPECT_TRUE(refreshes("pay", ""));
}

TEST_F(Roles, RowSecurityAppliesToTheOwnerEvenWhenEnabledLater) {
  alice().run(create_call("pay", kPay, "AUTO"));
  run("ALTER TABLE staff ENABLE ROW LEVEL SECURITY; CREATE POLICY red_only ON staff USING (team = 'red')");
  for (int round = 0; round < 2; ++round) {
    run("UPDATE staff SET pay = pay + 1");
    refresh("pay");
    EXPECT_TRUE(equals_query(alice(), "pay", kPay));
    EXPECT_EQ(value("SELECT team FROM pay"), "red");
  }
}

TEST_F(Roles, AViewGivesOnlyWhatItShows) {
  run("CREATE VIEW red WITH (security_barrier) AS SELECT pay FROM staff WHERE team = 'red'; "
      "GRANT SELECT ON red TO bob; GRANT TRIGGER ON staff TO bob");
  bob().run(
      "CREATE FUNCTION shown(int) RETURNS bool IMMUTABLE COST 0.001 LANGUAGE plpgsql AS "
      "$$ BEGIN RAISE NOTICE 'saw %', $1; RETURN true; END $$");
  bob().run(create_call("s", "SELECT pay FROM red WHERE shown(pay)", "AUTO"));
  run("INSERT INTO staff VALUES ('red', 111), ('blue', 777)");
  bob().run(refresh_call("s"));
  EXPECT_THAT(bob().take_notices(), testing::AllOf(HasSubstr("saw 111"), Not(HasSubstr("saw 777"))));
  EXPECT_TRUE(equals_query(bob(), "s", "TABLE red"));
}

TEST_F(Roles, ARefreshRunsAsTheOwnerWhoeverAsks) {
  alice().run(
      "CREATE FUNCTION who(int) RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RETURN current_user; END "
      "$$");
  alice().run(create_call("manual", "SELECT who(pay) FROM staff"));
  alice().run(create_call("scheduled", "SELECT who(pay) FROM staff", "DIFFERENTIAL", "100ms"));
  run("INSERT INTO staff VALUES ('green', 9)");
  refresh("manual");
  wait_until(db(), "SELECT count(*) = 3 FROM scheduled");
  EXPECT_EQ(value("TABLE manual UNION TABLE scheduled"), "alice");
}

TEST_F(Roles, ARefreshUsesTheSettingsOfItsCreation) {
  run("CREATE TABLE visit(at timestamptz)");
  create("days", "SELECT at::date AS day, count(*) FROM visit GROUP BY 1");
  connect().run(
      "SET timezone = 'Pacific/Auckland'; SET search_path = ''; "
      "INSERT INTO public.visit VALUES ('2030-01-01 01:00Z'), ('2030-01-01 22:00Z'); " +
      refresh_call("public.days"));
  EXPECT_EQ(value("TABLE days"), "2030-01-01|2");
}

TEST_F(Roles, InternalObjectsShowOthersNothing) {
  create("secrets", "SELECT secret, avg(pay) FROM staff GROUP BY secret");
  alice().run(create_call("pay", kPay));
  run("INSERT INTO staff VALUES ('red', 3, 'hidden')");
  const auto secret = testing::AnyOf(HasSubstr("hidden"), HasSubstr(value("SELECT encode('hidden', 'hex')")));
  EXPECT_THAT(all_internal_data(db()), secret);
  EXPECT_THAT(all_internal_data(alice()), Not(secret));
  run("GRANT pg_monitor TO bob");
  EXPECT_THAT(all_internal_data(bob()), Not(secret));
}

TEST_F(Roles, ErrorTextShowsAMonitorNoData) {
  run("GRANT pg_monitor TO bob");
  create("numbers", "SELECT secret::int FROM staff WHERE pay > 5", "AUTO", "100ms");
  run("INSERT INTO staff VALUES ('red', 9, 'hidden')");
  wait_until(db(), "SELECT last_error LIKE '%hidden%' FROM pgtrickle.pgt_status()");
  for (const std::string report :
       {"pgt_status()", "refresh_timeline()", "health_check()", "pg_stat_stream_tables"}) {
    EXPECT_THAT(bob().run("SELECT * FROM pgtrickle." + report), testing::Each(Not(HasSubstr("hidden"))))
        << report;
  }
}

TEST_F(Roles, ANewOwnerTakesOverCompletely) {
  alice().run(create_call("pay", kPay));
  run("ALTER TABLE pay OWNER TO bob; UPDATE staff SET pay = 7");
  EXPECT_TRUE(fails(bob(), refresh_call("pay"), "42501", "staff"));
  run("GRANT SELECT, TRIGGER ON staff TO bob; DROP OWNED BY alice; DROP ROLE alice");
  bob().run(refresh_call("pay"));
  EXPECT_TRUE(is_right("pay"));
}

TEST_F(Roles, ReassignedAndDroppedWithTheirOwner) {
  alice().run(create_call("pay", kPay));
  run("GRANT SELECT, TRIGGER ON staff TO bob; REASSIGN OWNED BY alice TO bob; UPDATE staff SET pay = 7");
  EXPECT_TRUE(refreshes("pay", ""));
  run("DROP OWNED BY bob; DROP ROLE bob; UPDATE staff SET pay = 8");
  EXPECT_EQ(number("SELECT count(*) FROM pgtrickle.pgt_status()"), 0);
}

using OwnersCode = DatabaseTest;

TEST_F(OwnersCode, SeesTheOwnersSessionInADeltaToo) {
  Session tenant = connect_as_new_role("tenant");
  tenant.run(R"(CREATE TABLE t(n int);
                CREATE FUNCTION who(int) RETURNS text IMMUTABLE LANGUAGE plpgsql AS
                  $$ BEGIN RETURN concat(session_user, current_setting('app.tenant', true)); END $$)");
  tenant.run(create_call("st", "SELECT who(n) FROM t"));
  tenant.run("INSERT INTO t VALUES (1)");
  run("SET app.tenant = 'other'; " + refresh_call("st"));
  EXPECT_EQ(value("TABLE st"), "tenant");
  EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
}

TEST_F(OwnersCode, LeavesNoStageToWhomItIsReassigned) {
  connect_as_new_role("giver").run("CREATE TABLE t AS SELECT 1 AS n; " +
                                   create_call("st", "SELECT sum(n) FROM t"));
  connect_as_new_role("taker");
  run("REASSIGN OWNED BY giver TO taker");
  EXPECT_EQ(value("SELECT to_regclass('pgtrickle_store.st_query_1')"), "");
}

}  // namespace
}  // namespace pg_trickle::test
