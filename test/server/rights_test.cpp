// No role gains a right, or sees a row, through a stream table.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Rights : public DatabaseTest {
 protected:
  Rows store_relations(const std::string& condition) {
    return run(
        "SELECT oid::regclass FROM pg_class WHERE relnamespace = 'pgtrickle_store'::regnamespace AND " +
        condition);
  }
};

TEST_F(Rights, ATriggerOnAStageNeverRunsAsASuperuser) {
  Session owner = connect_as_new_role("keeper");
  connect_as_new_role("keepers");
  run("GRANT keepers TO keeper");
  owner.run(R"(CREATE TABLE t(g int); INSERT INTO t VALUES (1), (1), (2); GRANT ALL ON t TO keepers;
               CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 RAISE WARNING 'a trigger on a stage ran as %', current_user; RETURN NULL;
               END $$)");
  const std::string query = "SELECT max(n) FROM (SELECT count(*) AS n FROM t GROUP BY g) counts";
  owner.run(create_call("s", query));
  remember("s", query);
  const Rows stages = store_relations("relkind = 'r' AND relname NOT LIKE 'buffer%'");
  ASSERT_FALSE(stages.empty());
  for (const std::string& stage : stages) {
    // Refusing the trigger is right too.
    owner.run(fmt::format(R"(DO $$ BEGIN
                               CREATE TRIGGER tell BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {0}
                                 EXECUTE FUNCTION tell();
                               ALTER TABLE {0} ENABLE ALWAYS TRIGGER tell;
                             EXCEPTION WHEN insufficient_privilege THEN END $$)",
                          stage));
  }
  owner.run("ALTER TABLE s OWNER TO keepers; INSERT INTO t VALUES (1)");
  EXPECT_TRUE(refreshes("s", "REINITIALIZE"));
  EXPECT_EQ(cluster().log().find("a trigger on a stage ran as postgres"), std::string::npos);
}

TEST_F(Rights, TheQuerysViewIsNoWayIntoAClosedSchemaOrFunction) {
  Session reader = connect_as_new_role("outsider");
  run(R"(CREATE SCHEMA hid; CREATE TABLE hid.pay AS SELECT 100 AS amount; GRANT SELECT ON hid.pay TO outsider;
         CREATE FUNCTION hid.payroll() RETURNS SETOF int SECURITY DEFINER LANGUAGE sql AS 'TABLE hid.pay')");
  create("by_table", "TABLE hid.pay");
  create("by_function", "SELECT * FROM hid.payroll()", "FULL");
  const Rows views = store_relations(
      "relkind = 'v' AND pg_get_viewdef(oid) LIKE '%hid.pay%' AND pg_get_viewdef(oid) NOT LIKE '% AS "
      "schedule%'");
  ASSERT_EQ(views.size(), 2);
  for (const std::string& view : views) EXPECT_TRUE(fails(reader, "TABLE " + view, "42501")) << view;
}

// A role that may read every table, and a source whose values all contain the word "secret".
class ReadAllData : public Rights {
 protected:
  static constexpr const char* kProtect = "ALTER TABLE t ENABLE ROW LEVEL SECURITY";

  void SetUp() override {
    Rights::SetUp();
    connect_as_new_role("auditor");
    run("GRANT pg_read_all_data TO auditor; CREATE TABLE t(note text)");
    run("INSERT INTO t SELECT 'secret' || i % 5 FROM generate_series(1, 20) i");
  }

  void fill_stages_and_buffers() {
    create("kinds", "SELECT count(*) FROM (SELECT DISTINCT note FROM t) notes", "AUTO");
    create("copied", "TABLE t", "AUTO");
    for (int i = 0; i < 5; ++i) run(fmt::format("INSERT INTO t VALUES ('secret{}')", i));
    run("ANALYZE");
  }

  void expect_no_secret_in_the_store() {
    Session auditor = connect("auditor");
    Rows relations = store_relations("relkind IN ('r', 'p', 'v', 'm', 't')");
    relations.emplace_back("(SELECT * FROM pg_stats WHERE schemaname = 'pgtrickle_store')");
    for (const std::string& relation : relations) {
      try {
        // The second pattern is the word as a bytea shows it.
        EXPECT_EQ(auditor.number(fmt::format(
                      "SELECT count(*) FROM {} r WHERE r::text ~ 'secret|736563726574'", relation)),
                  0)
            << relation;
      } catch (const SqlError& error) {
        // Denied, not populated, or a buffer segment that has just gone.
        EXPECT_THAT(error.sqlstate, testing::AnyOf("42501", "55000", "42P01")) << error.what();
      }
    }
  }
};

TEST_F(ReadAllData, SeesNoValueThatRowSecurityHides) {
  run(kProtect);
  fill_stages_and_buffers();
  expect_no_secret_in_the_store();
}

TEST_F(ReadAllData, SeesNoValueOnceRowSecurityIsEnabled) {
  fill_stages_and_buffers();
  run(kProtect);
  expect_no_secret_in_the_store();
  run("ANALYZE");
  expect_no_secret_in_the_store();
  EXPECT_TRUE(refreshes("kinds", ""));
}

TEST_F(ReadAllData, CanDumpADatabaseWithoutRowSecurity) {
  fill_stages_and_buffers();
  EXPECT_THAT(shell(fmt::format("pg_dump '{}'", cluster().conninfo(database(), "auditor"))),
              HasSubstr("COPY public.kinds"));
}

// Two tenants share a table, and a policy tells their rows apart.
class OwnersRows : public DatabaseTest {
 protected:
  static constexpr const char* kBySetting = "tenant = current_setting('app.tenant', true)";
  static constexpr const char* kBySessionUser = "pg_has_role(session_user, tenant, 'member')";

  void SetUp() override {
    DatabaseTest::SetUp();
    connect_as_new_role("acme");
    connect_as_new_role("zenith");
    run("CREATE TABLE docs(tenant name, n int); INSERT INTO docs VALUES ('acme', 1), ('zenith', 2);"
        "GRANT SELECT, TRIGGER ON docs TO acme; ALTER TABLE docs ENABLE ROW LEVEL SECURITY");
  }

  void create_under(const std::string& policy, const std::string& schedule) {
    run(fmt::format("CREATE POLICY own ON docs USING ({})", policy));
    connect("acme").run(create_call("mine", "SELECT * FROM docs", "AUTO", schedule));
    run("INSERT INTO docs VALUES ('acme', 3), ('zenith', 4)");
  }

  AssertionResult holds_the_owners_rows() {
    return equals_query(db(), "mine", "SELECT * FROM docs WHERE tenant = 'acme'");
  }

  void expect_scheduled_refresh_under(const std::string& policy) {
    set("pg_trickle.load_shed_threshold", "0");
    create_under(policy, "100ms");
    EXPECT_TRUE(eventually([&] { return holds_the_owners_rows(); }));
  }

  void expect_manual_refresh_under(const std::string& policy) {
    create_under(policy, "manual");
    run("SET app.tenant = 'zenith'; BEGIN");
    refresh("mine");
    const std::string caller = "SELECT current_setting('app.tenant'), session_user, current_user";
    EXPECT_EQ(value(caller), "zenith|postgres|postgres");
    run("COMMIT");
    EXPECT_EQ(value(caller), "zenith|postgres|postgres");
    EXPECT_TRUE(holds_the_owners_rows());
  }
};

TEST_F(OwnersRows, AScheduledRefreshHasTheOwnerAsSessionUser) {
  expect_scheduled_refresh_under(kBySessionUser);
}

TEST_F(OwnersRows, AManualRefreshHasTheOwnerAsSessionUser) { expect_manual_refresh_under(kBySessionUser); }

TEST_F(OwnersRows, AScheduledRefreshHasTheOwnersSettings) {
  run("ALTER ROLE acme SET app.tenant = 'acme'");
  expect_scheduled_refresh_under(kBySetting);
}

TEST_F(OwnersRows, AManualRefreshHasTheOwnersSettings) {
  run(fmt::format("ALTER DATABASE {} SET app.tenant = 'zenith'; ALTER ROLE acme SET app.tenant = 'acme'",
                  database()));
  expect_manual_refresh_under(kBySetting);
}

TEST_F(OwnersRows, AManualRefreshHasTheDatabasesSettings) {
  run(fmt::format("ALTER DATABASE {} SET app.tenant = 'acme'", database()));
  expect_manual_refresh_under(kBySetting);
}

}  // namespace
}  // namespace pg_trickle::test
