// Making stream tables of views, and of tables that a schema tool has recreated.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Adoption : public DatabaseTest {
 protected:
  static constexpr const char* kFine = "SELECT g, sum(n) AS n FROM t GROUP BY g";

  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(g int, n int); INSERT INTO t VALUES (1, 1)");
    remember("fine", kFine);
    remember("coarse", "SELECT sum(n) AS n FROM t");
  }

  static std::string convert_call(const std::string& view) {
    return fmt::format("SELECT pgtrickle.convert_view('{}', 'DIFFERENTIAL', 'manual')", view);
  }
  void expect_deltas(const std::string& name) {
    EXPECT_TRUE(refreshes(name, ""));
    run("INSERT INTO t VALUES (2, 5)");
    EXPECT_TRUE(refreshes(name));
  }
};

TEST_F(Adoption, ADistributedTableIsRestoredWithoutCitus) {
  run(R"(CREATE TABLE fine(g int, n bigint);
         CREATE TRIGGER pgtrickle_definition BEFORE INSERT OR UPDATE OR DELETE ON fine EXECUTE FUNCTION
           pgtrickle_store.distributed_definition('query=TABLE public.t', 'view=fine_query', 'refresh_mode=IMMEDIATE'))");
  const char* named =
      "SELECT count(*) FROM pgtrickle.health_check() WHERE detail LIKE '%restored without%public.fine%'";
  EXPECT_EQ(number(named), 1);
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.refresh_stream_table('fine')", "42809",
                    "create_or_replace_stream_table"));
  run(fmt::format("SELECT pgtrickle.create_or_replace_stream_table('fine', '{}', 'manual', 'DIFFERENTIAL')",
                  kFine));
  expect_deltas("fine");
  EXPECT_EQ(number(named), 0);
}

TEST_F(Adoption, ChainsAreConvertedInAnyOrder) {
  for (const std::string kind : {"VIEW", "MATERIALIZED VIEW"}) {
    for (const auto& order : {Rows{"fine", "coarse"}, Rows{"coarse", "fine"}}) {
      SCOPED_TRACE(kind + " " + order[0]);
      run(fmt::format("CREATE {0} fine AS {1}; CREATE {0} coarse AS SELECT sum(n) AS n FROM fine", kind,
                      kFine));
      for (const std::string& name : order)
        run(kind == "VIEW" ? convert_call(name)
                           : "SELECT pgtrickle.convert_materialized_view('" + name + "', 'manual')");
      expect_deltas("coarse");
      EXPECT_TRUE(is_right("fine"));
      run("DROP TABLE coarse, fine");
    }
  }
}

TEST_F(Adoption, AViewIsConvertedAheadOfTheMaterializedViewThatItReads) {
  run(fmt::format("CREATE MATERIALIZED VIEW fine AS {}; CREATE VIEW coarse AS SELECT sum(n) AS n FROM fine",
                  kFine));
  run("SELECT pgtrickle.convert_view('coarse', schedule => 'manual')");
  EXPECT_THAT(db().take_notices(), HasSubstr("convert_materialized_view"));
  run("INSERT INTO t VALUES (3, 3); REFRESH MATERIALIZED VIEW fine");
  EXPECT_TRUE(is_right("coarse"));
  run("SELECT pgtrickle.convert_materialized_view('fine', 'manual')");
  expect_deltas("coarse");
}

TEST_F(Adoption, AViewKeepsItsGrantsCommentsAndDependants) {
  Session reader = connect_as_new_role("view_reader");
  run(fmt::format(R"(CREATE VIEW fine WITH (security_barrier) AS {}; GRANT SELECT ON fine TO view_reader;
                     COMMENT ON VIEW fine IS 'kept'; CREATE VIEW above AS TABLE fine;
                     CREATE MATERIALIZED VIEW snapshot AS TABLE fine; CREATE TABLE archive(entry fine);
                     CREATE FUNCTION rows() RETURNS SETOF fine BEGIN ATOMIC TABLE fine; END)",
                  kFine));
  reader.run("PREPARE early AS TABLE fine; EXECUTE early");
  run("BEGIN; " + convert_call("fine") + "; ROLLBACK");
  run(convert_call(" Public.\"fine\" "));
  expect_deltas("fine");
  run("REFRESH MATERIALIZED VIEW snapshot; INSERT INTO archive SELECT fine FROM fine");
  for (const char* dependant : {"above", "snapshot", "rows()", "archive"})
    EXPECT_EQ(number(fmt::format("SELECT count(*) FROM {}", dependant)), 2) << dependant;
  EXPECT_EQ(reader.run("EXECUTE early").size(), 2);
  EXPECT_EQ(value("SELECT relkind, obj_description(oid) FROM pg_class WHERE oid = 'fine'::regclass"),
            "r|kept");
  EXPECT_TRUE(fails(db(), "DELETE FROM fine", "42809"));
}

TEST_F(Adoption, AConvertedViewIsLikeAnyOtherTable) {
  const std::string query =
      "SELECT g, (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 999) i) AS long FROM t";
  create("made", query, "AUTO");
  run("CREATE VIEW converted AS " + query + "; SELECT pgtrickle.convert_view('converted', 'auto', 'manual')");
  const std::string catalog = R"(
    SELECT relkind, relam, relreplident, relhasrules, reltoastrelid <> 0, age(relfrozenxid) < 1000000, reloptions,
           attname, attnum, atttypid, attstorage, attlen, attnotnull
    FROM pg_class JOIN pg_attribute ON attrelid = oid WHERE relname = '{}' ORDER BY attnum)";
  EXPECT_EQ(run(fmt::format(fmt::runtime(catalog), "converted")),
            run(fmt::format(fmt::runtime(catalog), "made")));
  run("VACUUM FULL converted");
  remember("converted", query);
  EXPECT_TRUE(is_right("converted"));
}

TEST_F(Adoption, AViewWhoseMeaningATableCannotKeepIsRefused) {
  Session owner = connect_as_new_role("view_owner");
  run("ALTER TABLE t OWNER TO view_owner");
  owner.run(R"(CREATE FUNCTION tenant() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
               CREATE FUNCTION instead() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
               CREATE VIEW mine AS SELECT g, current_user FROM t; CREATE TABLE guarded(g int);
               ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY)");
  const std::map<std::string, std::string> reasons{
      {"AS TABLE t WITH CHECK OPTION", "check option"},
      {"AS TABLE t; GRANT UPDATE (n) ON v TO PUBLIC", "Another role may"},
      {"AS TABLE t; CREATE VIEW w AS TABLE v; CREATE VIEW x AS TABLE w; GRANT INSERT ON x TO PUBLIC",
       "View public.x passes writes on"},
      {"AS TABLE t; CREATE RULE r AS ON INSERT TO guarded DO INSTEAD INSERT INTO v VALUES (new.g)",
       "A rule of public.guarded"},
      {"AS TABLE t; ALTER VIEW v ALTER n SET DEFAULT 1", "default"},
      {"AS TABLE t; CREATE RULE r AS ON DELETE TO v DO INSTEAD NOTHING", "rule"},
      {"AS TABLE t; CREATE TRIGGER i INSTEAD OF INSERT ON v FOR EACH ROW EXECUTE FUNCTION instead()",
       "trigger"},
      {"WITH (security_invoker) AS TABLE t", "security_invoker"},
      {"AS SELECT g FROM t WHERE g IN (SELECT g FROM mine)", "current user"},
      {"AS SELECT g FROM t WHERE g = current_setting('app.tenant')::int", "current_setting"},
      {"AS SELECT g FROM t WHERE g = tenant()", "tenant()"},
      {"AS TABLE guarded", "Row security"}};
  for (const auto& [definition, reason] : reasons) {
    owner.run("CREATE VIEW v " + definition);
    EXPECT_TRUE(fails(owner, convert_call("v"), "0A000", reason)) << definition;
    owner.run("DROP VIEW v CASCADE");
  }
  owner.run(
      "CREATE VIEW v AS TABLE t; CREATE VIEW w AS SELECT * FROM t WHERE g IN (SELECT g FROM v);"
      "GRANT INSERT ON w TO PUBLIC; " +
      convert_call("v") + "; INSERT INTO w VALUES (1, 2)");
  EXPECT_EQ(number("SELECT count(*) FROM w"), 2);
  owner.run(fmt::format(
      "CREATE VIEW fine AS {}; CREATE VIEW x AS TABLE fine; ALTER VIEW x ALTER g SET DEFAULT 1; {}", kFine,
      convert_call("fine")));
  expect_deltas("fine");
}

TEST_F(Adoption, BadArgumentsChangeNothing) {
  run(fmt::format(
      "CREATE VIEW fine AS {}; CREATE TEMP VIEW brief AS SELECT 1; CREATE VIEW odd AS SELECT 1 AS xmin",
      kFine));
  EXPECT_TRUE(fails(db(), convert_call("t"), "42809", "not a view"));
  EXPECT_TRUE(fails(db(), convert_call("nowhere"), "42P01"));
  EXPECT_TRUE(fails(db(), convert_call("brief"), "0A000", "temporary"));
  EXPECT_TRUE(fails(db(), convert_call("odd"), "42701", "xmin"));
  EXPECT_TRUE(fails(db(), convert_call("pg_tables"), "0A000", "belongs to"));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.convert_materialized_view('fine')", "42809", "convert_view"));
  Session stranger = connect_as_new_role("not_the_owner");
  EXPECT_TRUE(fails(stranger, convert_call("fine"), "42501"));
  EXPECT_EQ(value("SELECT relkind FROM pg_class WHERE oid = 'fine'::regclass"), "v");
}

TEST_F(Adoption, ATableThatASchemaToolRecreated) {
  create("fine", kFine);
  const std::string index = value("SELECT indexdef FROM pg_indexes WHERE tablename = 'fine'");
  run("DROP TABLE fine; CREATE TABLE fine(g int PRIMARY KEY, n bigint); " + index);
  const std::string health =
      "SELECT severity, detail FROM pgtrickle.health_check() WHERE check_name = 'error_tables'";
  EXPECT_THAT(value(health), testing::MatchesRegex("ERROR.*create_or_replace_stream_table.*public.fine"));
  EXPECT_TRUE(fails(db(), refresh_call("fine"), "42809", "create_or_replace_stream_table"));
  run(fmt::format("SELECT pgtrickle.create_or_replace_stream_table('fine', '{}', 'manual')", kFine));
  expect_deltas("fine");
  EXPECT_THAT(value(health), testing::StartsWith("OK"));
  EXPECT_EQ(value("SELECT to_regclass('fine_pkey')"), "fine_pkey");
}

}  // namespace
}  // namespace pg_trickle::test
