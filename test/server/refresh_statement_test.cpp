// REFRESH MATERIALIZED VIEW goes on working once the view is a stream table, from triggers too.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class RefreshStatement : public DatabaseTest {
 protected:
  static constexpr const char* kQuery = "SELECT g, sum(n) FROM t GROUP BY g";

  void SetUp() override {
    DatabaseTest::SetUp();
    run(fmt::format(
        R"(CREATE TABLE t(g int, n int) PARTITION BY LIST (g); CREATE TABLE rest PARTITION OF t DEFAULT;
                       CREATE MATERIALIZED VIEW v AS {}; SELECT pgtrickle.convert_materialized_view('v', 'manual'))",
        kQuery));
    remember("v", kQuery);
  }

  void on_write(const std::string& when, const std::string& statement) {
    run(fmt::format(R"(CREATE OR REPLACE FUNCTION again() RETURNS trigger LANGUAGE plpgsql AS
                         $$ BEGIN {}; RETURN NULL; END $$;
                       CREATE OR REPLACE TRIGGER again {} INSERT OR UPDATE OR DELETE OR TRUNCATE ON t
                         EXECUTE FUNCTION again())",
                    statement, when));
  }
};

TEST_F(RefreshStatement, AppliesTheChanges) {
  refresh("v");
  for (const char* form : {"v", "CONCURRENTLY public.v WITH DATA"}) {
    run("INSERT INTO t VALUES (1, 5)");
    EXPECT_EQ(shell(fmt::format("psql --no-psqlrc -c 'REFRESH MATERIALIZED VIEW {}' '{}'", form, conninfo())),
              "REFRESH MATERIALIZED VIEW\n");
    EXPECT_TRUE(is_right("v"));
    EXPECT_EQ(last_action(db(), "v"), "DIFFERENTIAL");
  }
}

TEST_F(RefreshStatement, RefusesWhatItMust) {
  Session reader = connect_as_new_role("may_not_refresh");
  run("GRANT SELECT ON v TO may_not_refresh");
  EXPECT_TRUE(fails(reader, "REFRESH MATERIALIZED VIEW v", "42501"));
  EXPECT_TRUE(fails(db(), "REFRESH MATERIALIZED VIEW v WITH NO DATA", "0A000", "TRUNCATE"));
  EXPECT_TRUE(fails(db(), "REFRESH MATERIALIZED VIEW rest", "", "not a materialized view"));
  EXPECT_TRUE(fails(db(), "REFRESH MATERIALIZED VIEW nowhere", "42P01"));
  EXPECT_TRUE(fails(db(), "SET transaction_read_only = on; REFRESH MATERIALIZED VIEW v", "25006"));
}

TEST_F(RefreshStatement, WorksAfterEachStatementOnASource) {
  for (const char* statement :
       {"REFRESH MATERIALIZED VIEW v", "PERFORM pgtrickle.refresh_stream_table('v')"}) {
    on_write("AFTER", statement);
    for (const char* write :
         {"INSERT INTO t VALUES (1, 5), (2, 6)", "UPDATE t SET n = n + 1", "DELETE FROM t WHERE g = 1",
          "INSERT INTO t VALUES (3, 1); INSERT INTO t VALUES (3, 2); TRUNCATE t"}) {
      run(write);
      EXPECT_TRUE(is_right("v")) << write;
    }
    db().copy_in("COPY t FROM STDIN", "4\t4\n");
    EXPECT_TRUE(is_right("v"));
    EXPECT_TRUE(refreshes("v", ""));
    run("INSERT INTO rest VALUES (4, 1)");
    EXPECT_TRUE(refreshes("v"));
  }
}

TEST_F(RefreshStatement, BeforeAStatementLosesNoneOfItsRows) {
  on_write("BEFORE", "REFRESH MATERIALIZED VIEW v");
  run("INSERT INTO t VALUES (1, 5)");
  run("INSERT INTO t VALUES (1, 6)");
  EXPECT_EQ(value("TABLE v"), "1|5");
  EXPECT_TRUE(refreshes("v", ""));
}

}  // namespace
}  // namespace pg_trickle::test
