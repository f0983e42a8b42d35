// FORCE ROW LEVEL SECURITY on a source does not empty the stream tables of its owner.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class ForcedSecurity : public DatabaseTest {
 protected:
  static constexpr const char* kCounts = "SELECT tenant, count(*) FROM docs GROUP BY tenant";
  static constexpr const char* kForce = "ALTER TABLE docs FORCE ROW LEVEL SECURITY";

  void SetUp() override {
    DatabaseTest::SetUp();
    connect_as_new_role("landlord").run(R"(
        CREATE TABLE docs(tenant text); INSERT INTO docs VALUES ('a'), ('b'); ALTER TABLE docs ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON docs USING (tenant = (SELECT current_setting('app.tenant', true)) OR tenant = 'public'))");
    remember("counts", kCounts);
  }
};

TEST_F(ForcedSecurity, RefreshesFailAndKeepTheRowsUntilTheOwnerBypassesIt) {
  set("pg_trickle.load_shed_threshold", "0");
  Session owner = connect("landlord");
  owner.run("INSERT INTO docs VALUES ('public');" + create_call("counts", kCounts, "AUTO", "100ms"));
  run(std::string(kForce) + "; INSERT INTO docs VALUES ('c')");
  EXPECT_TRUE(fails(owner, refresh_call("counts"), "42501", "BYPASSRLS"));
  wait_until(
      owner,
      "SELECT detail LIKE '%BYPASSRLS%' FROM pgtrickle.health_check() WHERE check_name = 'error_tables'");
  EXPECT_EQ(value("SELECT count(*) FROM counts"), "3");
  run("ALTER ROLE landlord BYPASSRLS");
  owner.run(refresh_call("counts"));
  EXPECT_TRUE(is_right("counts"));
}

TEST_F(ForcedSecurity, AnImmediateReadFailsToo) {
  Session owner = connect("landlord");
  owner.run(create_call("counts", kCounts, "IMMEDIATE") + ";" + kForce);
  EXPECT_TRUE(fails(owner, "TABLE counts", "42501", "BYPASSRLS"));
}

TEST_F(ForcedSecurity, ANewTableThatWouldSeeNothingIsRefused) {
  Session owner = connect("landlord");
  owner.run(kForce);
  EXPECT_TRUE(fails(owner, create_call("counts", kCounts, "AUTO"), "42501", "BYPASSRLS"));
}

TEST_F(ForcedSecurity, ARepairAcceptsWhatTheOwnerMaySee) {
  Session owner = connect("landlord");
  owner.run(create_call("counts", kCounts, "AUTO") + ";" + kForce);
  owner.run("SELECT pgtrickle.repair_stream_table('counts'); INSERT INTO docs VALUES ('public')");
  owner.run(refresh_call("counts"));
  EXPECT_EQ(value("TABLE counts"), "public|1");
}

TEST_F(ForcedSecurity, HoweverTheSourceIsRead) {
  Session owner = connect("landlord");
  Session other = connect_as_new_role("tenant_report");
  owner.run(
      R"(CREATE TABLE ids AS SELECT 1 AS id; CREATE VIEW shown AS TABLE docs; GRANT SELECT ON shown TO PUBLIC;
      CREATE FUNCTION named() RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM docs); END';
      CREATE FUNCTION built() RETURNS bigint STABLE LANGUAGE plpgsql AS $$DECLARE n bigint; BEGIN
        EXECUTE format('SELECT count(*) FROM %I', 'do' || 'cs') INTO n; RETURN n; END$$;)" +
      create_call("by_name", "SELECT named() FROM ids", "AUTO") + ";" +
      create_call("by_execute", "SELECT built() FROM ids", "AUTO"));
  other.run(create_call("by_view", "SELECT count(*) FROM shown", "AUTO"));
  owner.run(kForce);
  for (const std::string table : {"by_name", "by_execute", "by_view"}) {
    EXPECT_TRUE(fails(db(), refresh_call(table), "42501", "BYPASSRLS")) << table;
    EXPECT_EQ(value("TABLE " + table), "2");
    run(fmt::format("SELECT pgtrickle.repair_stream_table('{}')", table));
    refresh(table);
    EXPECT_EQ(value("TABLE " + table), "0");
  }
}

}  // namespace
}  // namespace pg_trickle::test
