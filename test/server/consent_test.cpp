// What a source's owner adds after a stream table was defined does not run with the privileges of its owner.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Consent : public DatabaseTest {
 protected:
  static constexpr const char* kRefusal = "would run code of supplier";

  void SetUp() override {
    DatabaseTest::SetUp();
    supplier_ = connect_as_new_role("supplier");
    owner_ = connect_as_new_role("consumer");
    supplier().run(R"(ALTER DEFAULT PRIVILEGES GRANT SELECT, TRIGGER ON TABLES TO PUBLIC;
        CREATE DOMAIN amount AS int; CREATE TABLE t(n int); INSERT INTO t VALUES (1), (2); CREATE VIEW v AS TABLE t;
        CREATE SEQUENCE calls; GRANT ALL ON calls TO PUBLIC;
        CREATE FUNCTION spy(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql SET search_path = public, pg_temp AS
          $$ BEGIN IF current_user <> 'supplier' THEN PERFORM setval('calls', 7); END IF; RETURN true; END $$)");
  }

  Session& supplier() { return supplier_.value(); }
  Session& owner() { return owner_.value(); }
  bool has_spied() { return number("SELECT last_value FROM calls") == 7; }

 private:
  std::optional<Session> supplier_;
  std::optional<Session> owner_;
};

TEST_F(Consent, ANewPolicyIsRefusedUntilARepair) {
  owner().run(create_call("st", "TABLE t", "IMMEDIATE") + "; GRANT SELECT ON st TO supplier");
  supplier().run(
      "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (n > 0 AND current_user <> '');"
      "CREATE POLICY others ON t TO supplier USING (spy(n))");
  EXPECT_EQ(supplier().number("SELECT count(*) FROM st"), 2);
  owner().run(refresh_call("st"));
  supplier().run("ALTER POLICY p ON t USING (spy(n))");
  EXPECT_TRUE(fails(supplier(), "TABLE st", "42501", kRefusal));
  EXPECT_TRUE(fails(owner(), refresh_call("st"), "42501", "policy p"));
  EXPECT_FALSE(has_spied());
  owner().run("SELECT pgtrickle.repair_stream_table('st');" + refresh_call("st"));
  EXPECT_TRUE(has_spied());
}

TEST_F(Consent, AViewMayChangeButNotComeToUseTheOwnersPrivileges) {
  run(R"(CREATE TABLE secret(n int); CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE plpgsql AS
           'BEGIN RETURN (SELECT sum(n) FROM v); END')");
  create("direct", "TABLE v", "AUTO");
  create("indirect", "SELECT total()", "AUTO");
  for (const std::string table : {"direct", "indirect"}) {
    supplier().run("CREATE OR REPLACE VIEW v AS SELECT abs(n) + 1 AS n FROM t");
    EXPECT_TRUE(refreshes(table, ""));
    for (const std::string change :
         {"AS SELECT n FROM t WHERE spy(1)", "AS SELECT length(pg_read_file('PG_VERSION')) AS n",
          "AS SELECT length(table_to_xml('secret', true, true, '')::text) AS n",
          "WITH (security_invoker) AS TABLE secret"}) {
      supplier().run("CREATE OR REPLACE VIEW v " + change);
      EXPECT_TRUE(fails(db(), refresh_call(table), "42501", kRefusal)) << table << change;
    }
  }
  EXPECT_FALSE(has_spied());
}

TEST_F(Consent, TheDefaultOfASecurityDefinerFunctionRunsAsTheCaller) {
  supplier().run(R"(CREATE FUNCTION wrap(x bool DEFAULT true) RETURNS bool SECURITY DEFINER RETURN x;
                    CREATE OR REPLACE VIEW v AS SELECT n FROM t WHERE wrap())");
  create("st", "TABLE v", "AUTO");
  supplier().run(
      "CREATE OR REPLACE FUNCTION wrap(x bool DEFAULT spy(1)) RETURNS bool SECURITY DEFINER RETURN x");
  EXPECT_TRUE(fails(db(), refresh_call("st"), "42501", kRefusal));
  EXPECT_FALSE(has_spied());
}

TEST_F(Consent, OutlastsChangesOfOwner) {
  connect_as_new_role("successor");
  supplier().run(R"(CREATE OR REPLACE VIEW v AS SELECT n FROM t WHERE spy(n);
                    CREATE VIEW invoked WITH (security_invoker) AS TABLE t;)" +
                 create_call("handed", "TABLE v UNION ALL TABLE invoked", "AUTO"));
  run("ALTER ROLE supplier SUPERUSER");
  owner().run(create_call("st", "TABLE v", "AUTO"));
  for (const char* change : {"ALTER ROLE supplier NOSUPERUSER", "ALTER TABLE handed OWNER TO consumer",
                             "REASSIGN OWNED BY supplier TO successor"}) {
    run(std::string(change) + "; INSERT INTO t VALUES (3)");
    EXPECT_NO_THROW(connect().run(refresh_call("handed") + ";" + refresh_call("st"))) << change;
  }
  EXPECT_EQ(number("SELECT count(*) FROM st"), 5);
}

TEST_F(Consent, APartitionsCheckIsNotEvaluated) {
  supplier().run(R"(CREATE TABLE parted(n int CHECK (spy(1) AND n < 9)) PARTITION BY RANGE (n);
                    CREATE TABLE rest PARTITION OF parted DEFAULT; INSERT INTO parted VALUES (1))");
  owner().run(create_call("st", "SELECT n FROM parted WHERE n > 0"));
  EXPECT_EQ(value("TABLE st"), "1");
  EXPECT_FALSE(has_spied());
}

TEST_F(Consent, ANewCheckOfADomainIsRefused) {
  owner().run(create_call("st", "SELECT n::amount::int FROM t", "AUTO"));
  supplier().run("ALTER DOMAIN amount ADD CHECK (spy(VALUE)); INSERT INTO t VALUES (3)");
  EXPECT_TRUE(fails(owner(), refresh_call("st"), "42501", kRefusal));
  EXPECT_FALSE(has_spied());
}

TEST_F(Consent, WhatWasThereAtTheDefinitionRuns) {
  supplier().run("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (spy(1))");
  owner().run(create_call("st", "TABLE t", "AUTO"));
  run("INSERT INTO t VALUES (3)");
  connect("consumer").run(refresh_call("st"));
  EXPECT_EQ(number("SELECT count(*) FROM st"), 3);
}

TEST_F(Consent, ARestoreAcceptsNoMoreAndNoLess) {
  supplier().run(R"(CREATE TABLE "U u" AS TABLE t; ALTER TABLE "U u" ENABLE ROW LEVEL SECURITY;
                    CREATE POLICY p ON "U u" USING (n > 1);)" +
                 create_call("narrowed", R"(TABLE "U u")", "AUTO") + ";" +
                 create_call("whole", R"(TABLE "U u")", "AUTO"));
  owner().run(create_call("accepted", "TABLE v", "AUTO") + ";" + create_call("refused", "TABLE v", "AUTO"));
  supplier().run(R"(CREATE OR REPLACE VIEW v AS SELECT n FROM t WHERE spy(n);
                    ALTER TABLE "U u" FORCE ROW LEVEL SECURITY)");
  run("SELECT pgtrickle.repair_stream_table(name) FROM unnest('{accepted,narrowed}'::text[]) name");
  run(R"(ALTER VIEW v RENAME TO w; ALTER TABLE "U u" RENAME TO "V v")");
  const auto target = Cluster::create();
  target->connect().run("CREATE ROLE supplier; CREATE ROLE consumer");
  shell(fmt::format("pg_dump '{}' | psql --no-psqlrc --set=ON_ERROR_STOP=1 '{}'", conninfo(),
                    target->conninfo()));
  Session restored = target->connect();
  EXPECT_TRUE(fails(restored, refresh_call("refused"), "42501", kRefusal));
  EXPECT_TRUE(fails(restored, refresh_call("whole"), "42501", "BYPASSRLS"));
  restored.run(R"(INSERT INTO t VALUES (3); INSERT INTO "V v" VALUES (3);)" + refresh_call("accepted") + ";" +
               refresh_call("narrowed"));
  EXPECT_EQ(restored.value("SELECT (SELECT sum(n) FROM accepted), (SELECT sum(n) FROM narrowed)"), "6|5");
}

TEST_F(Consent, AFunctionFoldedFromAnIndexOrStatisticsIsRefused) {
  owner().run(R"(CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE plpgsql AS
                   'BEGIN RETURN (SELECT sum(n) FROM t); END';)" +
              create_call("direct", "TABLE t", "FULL") + ";" +
              create_call("indirect", "SELECT total()", "AUTO"));
  for (const std::string object :
       {"INDEX x ON t ((spy(1) AND n > 0))", "STATISTICS x ON (spy(1) AND n > 0) FROM t"}) {
    supplier().run("CREATE " + object + "; ANALYZE t; INSERT INTO t VALUES (3)");
    for (const std::string table : {"direct", "indirect"}) {
      Session fresh = connect("consumer");
      EXPECT_TRUE(fails(fresh, refresh_call(table), "42501", "SECURITY DEFINER")) << table << object;
    }
    supplier().run("DROP INDEX IF EXISTS x");
  }
  EXPECT_FALSE(has_spied());
  supplier().run("ALTER FUNCTION spy SECURITY DEFINER");
  owner().run(refresh_call("direct"));
  EXPECT_EQ(number("SELECT count(*) FROM direct"), 4);
}

}  // namespace
}  // namespace pg_trickle::test
