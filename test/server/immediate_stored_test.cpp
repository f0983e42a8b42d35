// Who gets the stored rows of an IMMEDIATE table, and who the current ones.
#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

class ImmediateStored : public ImmediateTest {
 protected:
  static constexpr const char* kTotal = "SELECT sum(total) FROM sums";
  static constexpr const char* kKey =
      "ALTER TABLE child ADD CONSTRAINT to_sums FOREIGN KEY (g) REFERENCES sums(g)";

  std::string as_role(const std::string& role, const std::string& command) {
    return shell(fmt::format("{} '{}'", command, cluster().conninfo(database(), role)));
  }

  Session stranger(const std::string& privileges) {
    Session session = connect_as_new_role("stored_stranger");
    run(fmt::format("GRANT {} ON sums TO stored_stranger", privileges));
    return session;
  }
};

TEST_F(ImmediateStored, OnlyARoleThatMayDumpTheSourcesCopiesTheStoredRows) {
  create("above", "SELECT g, total FROM sums", "IMMEDIATE");
  stranger("SELECT");
  run("GRANT SELECT ON above TO stored_stranger; DELETE FROM src WHERE g = 0; INSERT INTO src VALUES (200, "
      "9, 777777)");
  const auto expect_copies = [&](const char* seen, const char* unseen) {
    for (const char* command :
         {"psql -Xc 'COPY sums TO STDOUT'",
          "psql -Xc 'COPY above(total) TO STDOUT (FORMAT csv, FORCE_QUOTE (total))'",
          "psql -Xc 'BEGIN; DECLARE _pg_dump_cursor CURSOR FOR TABLE sums; FETCH ALL _pg_dump_cursor'"})
      EXPECT_THAT(as_role("stored_stranger", command),
                  testing::AllOf(HasSubstr(seen), Not(HasSubstr(unseen))))
          << command;
  };
  expect_copies("777777", "1050");
  run("GRANT SELECT ON src TO stored_stranger");
  expect_copies("1050", "777777");
  run("ALTER TABLE src ENABLE ROW LEVEL SECURITY");
  expect_copies("777777", "1050");
}

TEST_F(ImmediateStored, AForeignKeyToItIsRefused) {
  run("CREATE UNIQUE INDEX ON sums(g); CREATE TABLE child(g int)");
  EXPECT_TRUE(fails(db(), kKey, "0A000", "HINT"));
  EXPECT_TRUE(fails(db(), "CREATE TABLE other(g int REFERENCES sums(g))", "0A000"));
  run(fmt::format("SELECT pgtrickle.alter_stream_table('sums', refresh_mode => 'AUTO'); {}", kKey));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.alter_stream_table('sums', refresh_mode => 'IMMEDIATE')", "0A000",
                    "to_sums on public.child"));
}

TEST_F(ImmediateStored, AForeignKeyInADumpIsRestoredAndReported) {
  run("CREATE UNIQUE INDEX ON sums(g); CREATE TABLE child(g int) PARTITION BY LIST (g);"
      "CREATE TABLE first PARTITION OF child FOR VALUES IN (1); INSERT INTO child VALUES (1);"
      "DELETE FROM src WHERE g = 1; CREATE TABLE second(g int)");
  run(fmt::format("SET check_function_bodies = off; {}; RESET check_function_bodies", kKey));
  EXPECT_THAT(db().take_notices(), HasSubstr("should not refer to IMMEDIATE"));
  EXPECT_THAT(value("SELECT string_agg(detail, '') FROM pgtrickle.health_check() WHERE severity <> 'OK'"),
              HasSubstr("to_sums on public.child"));
  EXPECT_TRUE(fails(db(), "ALTER TABLE child ATTACH PARTITION second FOR VALUES IN (2)", "0A000"));
  EXPECT_TRUE(sums_read(folded(20)));
}

TEST_F(ImmediateStored, AnotherOwnersRecomputeIsCurrent) {
  Session other = stranger("SELECT, TRIGGER");
  other.run(create_call("whole", kTotal, "FULL"));
  run("CREATE VIEW over_sums AS TABLE sums; GRANT SELECT ON over_sums TO stored_stranger");
  other.run(create_call("viewed", "SELECT sum(total) FROM over_sums", "FULL"));
  // The second change leaves nothing for the stored rows to take in.
  for (const char* change :
       {"INSERT INTO src VALUES (200, 1, 7)",
        "DELETE FROM src WHERE id = 200; SELECT pgtrickle.refresh_stream_table('sums')"}) {
    run(change);
    for (const char* table : {"viewed", "whole"}) {
      other.run(refresh_call(table));
      EXPECT_TRUE(equals_query(other, table, kTotal)) << change;
    }
  }
}

TEST_F(ImmediateStored, AnotherOwnersDeltasFollowTheStoredRowsAndVerificationSaysSo) {
  Session other = stranger("SELECT, TRIGGER");
  other.run(create_call("total", kTotal));
  remember("total", kTotal);
  const std::string verify = "SELECT * FROM pgtrickle.verify_stream_table('total')";
  run("INSERT INTO src VALUES (200, 1, 7)");
  EXPECT_EQ(other.value(verify), "1|1");
  other.run("SELECT pgtrickle.repair_stream_table('total')");
  EXPECT_TRUE(is_right("total"));
  EXPECT_EQ(other.value(verify), "0|0");
  refresh("sums");
  run("INSERT INTO src VALUES (201, 1, 7)");
  refresh("total");
  refresh("sums");
  EXPECT_TRUE(refreshes("total"));
}

TEST_F(ImmediateStored, ARecomputeIsCurrentThroughAFunctionOrAPausedTable) {
  run("CREATE FUNCTION grand_total() RETURNS numeric LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT sum(total) "
      "FROM public.sums); END'");
  create("called", "SELECT grand_total()", "AUTO");
  create("middle", "SELECT g, total FROM sums", "IMMEDIATE");
  create("whole", "SELECT sum(total) FROM middle", "FULL");
  run("INSERT INTO src VALUES (200, 1, 7)");
  EXPECT_TRUE(refreshes("called", "FULL"));
  run("SELECT pgtrickle.pause_stream_table('sums')");
  EXPECT_TRUE(refreshes("whole", "FULL"));
  EXPECT_EQ(value("SELECT * FROM pgtrickle.verify_stream_table('middle')"), "0|0");
}

TEST_F(ImmediateStored, AnUnfilledTableWithFrozenRowsIsReadInAParallelPlan) {
  run("SELECT pgtrickle.create_stream_table('unfilled', 'TABLE src', 'manual', 'IMMEDIATE', initialize => "
      "false, frozen_where => 'id < 0');"
      "CREATE TABLE big AS SELECT i AS id FROM generate_series(1, 1000) i;"
      "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0");
  const std::string read = "SELECT (SELECT count(*) FROM big), count(*) FROM unfilled";
  EXPECT_THAT(plan_of(db(), read), HasSubstr("Gather"));
  EXPECT_EQ(value(read), "1000|100");
}

TEST_F(ImmediateStored, IndexingItLeavesConstraintExclusionAlone) {
  run("ALTER TABLE sums ADD CHECK (n > 0); SET constraint_exclusion = on");
  for (const char* statement :
       {"CREATE INDEX by_g ON sums(g)", "CLUSTER sums USING by_g", "REINDEX TABLE sums"}) {
    run(statement);
    EXPECT_EQ(value("SHOW constraint_exclusion"), "on") << statement;
  }
}

}  // namespace
}  // namespace pg_trickle::test
