// pg_dump and pg_restore: refreshing resumes with no manual step.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Dump : public DatabaseTest {
 protected:
  static constexpr const char* kByShop = "SELECT shop, avg(amount), count(*) FROM sale GROUP BY shop";
  static constexpr const char* kBusy = "SELECT shop FROM by_shop WHERE count > 1";

  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE sale(id serial PRIMARY KEY, shop int, amount int); INSERT INTO sale(shop, amount) "
        "VALUES (1, 10), (1, 20)");
    create("by_shop", kByShop, "DIFFERENTIAL", "100ms");
    create("busy", kBusy, "DIFFERENTIAL", "100ms");
    create("copied", "TABLE sale");
    // Still pending for the manual table when the dump is taken.
    run("CREATE INDEX mine ON by_shop (count); INSERT INTO sale(shop, amount) VALUES (2, 5)");
  }

  std::string dump(const std::string& format) {
    std::string file = fmt::format("{}/{}.dump", scratch_directory(), database());
    shell(fmt::format("pg_dump --format={} --file={} '{}'", format, file, conninfo()));
    return file;
  }

  static void expect_to_resume(Session restored) {
    restored.run("INSERT INTO sale(shop, amount) VALUES (2, 7)");
    wait_until(restored, "SELECT count(*) = 2 FROM busy");
    EXPECT_TRUE(equals_query(restored, "by_shop", kByShop));
    restored.run(refresh_call("copied"));
    EXPECT_TRUE(equals_query(restored, "copied", "TABLE sale"));
    EXPECT_TRUE(eventually([&] {
      restored.run("UPDATE sale SET amount = amount + 1; " + refresh_call("by_shop"));
      return AssertionResult(last_action(restored, "by_shop") == "DIFFERENTIAL");
    }));
    EXPECT_TRUE(equals_query(restored, "by_shop", kByShop));
    EXPECT_EQ(restored.value("SELECT to_regclass('mine')"), "mine");
    EXPECT_TRUE(fails(restored, "DELETE FROM busy", "", "busy"));

    restored.run("DROP TABLE busy, by_shop, copied");
    EXPECT_NO_THROW(restored.run("DROP TABLE sale")) << "the definitions must go with their tables";
  }
};

TEST_F(Dump, Plain) {
  const auto target = Cluster::create();
  EXPECT_THAT(shell(fmt::format("psql --no-psqlrc --set=ON_ERROR_STOP=1 --file={} '{}' 2>&1", dump("plain"),
                                target->conninfo())),
              Not(HasSubstr("WARNING")));
  expect_to_resume(target->connect());
}

TEST_F(Dump, AStageIndexedByText) {
  run("CREATE TABLE word AS SELECT 'a'::text AS w; CREATE TABLE banned(w text)");
  // With the equality alone, no row would be stored.
  const std::string query =
      "SELECT count(*) FROM word a LEFT JOIN banned b ON a.w = b.w AND a.w || b.w <> ''";
  create("st", query);
  const auto target = Cluster::create();
  shell(fmt::format("pg_restore --exit-on-error --dbname='{}' {}", target->conninfo(), dump("custom")));
  Session restored = target->connect();
  EXPECT_EQ(restored.value("SELECT count(*) FROM pg_index JOIN pg_opclass ON oid = indclass[0] WHERE opcname "
                           "= 'hashed_text_ops'"),
            "1");
  restored.run("INSERT INTO banned VALUES ('a'), ('a'); " + refresh_call("st"));
  EXPECT_TRUE(equals_query(restored, "st", query));
}

TEST_F(Dump, AStageThatARebuildHasDroppedDoesNotStopTheRestore) {
  run("ALTER TABLE pgtrickle_store.gone_query_1 ENABLE ROW LEVEL SECURITY");
  EXPECT_TRUE(fails(db(), "ALTER TABLE public.gone ENABLE ROW LEVEL SECURITY", "42P01", "does not exist"));
}

TEST_F(Dump, InParallel) {
  const auto target = Cluster::create();
  shell(fmt::format("pg_restore --exit-on-error --jobs=4 --dbname='{}' {}", target->conninfo(),
                    dump("directory")));
  expect_to_resume(target->connect());
}

TEST_F(Dump, CleanOverALiveDatabase) {
  const std::string file = dump("custom");
  run("DELETE FROM sale");
  shell(fmt::format("pg_restore --exit-on-error --clean --if-exists --dbname='{}' {}", conninfo(), file));
  expect_to_resume(connect());
}

TEST_F(Dump, UnderDefaultPrivileges) {
  run("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO pg_monitor; CREATE TABLE other(n int)");
  create("others", "SELECT sum(n) FROM other");
  const auto target = Cluster::create();
  shell(fmt::format("pg_restore --single-transaction --dbname='{}' {}", target->conninfo(), dump("custom")));
  expect_to_resume(target->connect());
}

TEST_F(Dump, SchemaOnly) {
  const auto target = Cluster::create();
  shell(fmt::format("pg_restore --exit-on-error --schema-only --dbname='{}' {}", target->conninfo(),
                    dump("custom")));
  Session restored = target->connect();
  restored.run("INSERT INTO sale(shop, amount) VALUES (1, 1), (1, 2), (2, 3)");
  expect_to_resume(std::move(restored));
}

TEST_F(Dump, OfOneSchemaIsReportedAndMendedInPlace) {
  const auto target = Cluster::create();
  Session restored = target->connect();
  restored.run("CREATE EXTENSION pg_trickle; DROP SCHEMA public");
  const std::string output =
      shell(fmt::format("pg_dump --schema=public '{}' | psql --no-psqlrc --set=ON_ERROR_STOP=1 '{}' 2>&1",
                        conninfo(), target->conninfo()));
  EXPECT_THAT(output, HasSubstr("stream table public.by_shop has no definition"));
  const std::string health =
      "SELECT severity, detail FROM pgtrickle.health_check() WHERE check_name = 'error_tables'";
  EXPECT_THAT(restored.value(health), testing::ContainsRegex("^ERROR.*public.by_shop"));

  const auto define = [&](const char* name, const char* query, const char* schedule) {
    restored.run(fmt::format("SELECT pgtrickle.create_or_replace_stream_table('{}', '{}', '{}')", name, query,
                             schedule));
  };
  define("by_shop", kByShop, "100ms");
  define("busy", kBusy, "100ms");
  define("copied", "TABLE sale", "manual");
  EXPECT_THAT(restored.value(health), testing::StartsWith("OK"));
  expect_to_resume(std::move(restored));
}

TEST_F(Dump, AGuardOnAPartitionedTableMakesNoStreamTable) {
  run("CREATE TABLE parted(n int) PARTITION BY LIST (n);"
      "CREATE TRIGGER pgtrickle_guard BEFORE INSERT ON parted EXECUTE FUNCTION pgtrickle_store.guard()");
  EXPECT_TRUE(
      fails(db(), "SELECT pgtrickle.create_or_replace_stream_table('parted', 'SELECT 1 AS n')", "42809"));
}

}  // namespace
}  // namespace pg_trickle::test
