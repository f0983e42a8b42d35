// Errors, plans and statistics tell a role nothing of the rows that it may not read.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class HiddenRows : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    other_ = connect_as_new_role("other_of_" + database());
    run("CREATE TABLE secret(id int, s text); INSERT INTO secret VALUES (1, 'plain'), (2, 'classified')");
    other().run("CREATE TABLE t(id int, v int); INSERT INTO t VALUES (2, 1)");
  }

  Session& other() { return other_.value(); }
  void expect_hidden(const std::string& migration, const std::string& sqlstate) {
    EXPECT_TRUE(fails(other(), migration, sqlstate, "stream table public.st"));
    other().run(fmt::format(R"(DO $$DECLARE detail text; context text; BEGIN {}; EXCEPTION WHEN others THEN
        GET STACKED DIAGNOSTICS detail = pg_exception_detail, context = pg_exception_context;
        RAISE NOTICE 'got % % %', sqlerrm, detail, context; END$$)",
                            migration));
    EXPECT_THAT(other().take_notices(), testing::AllOf(HasSubstr("got"), Not(HasSubstr("classified"))));
  }
  void define_picky() {
    run(R"(CREATE FUNCTION picky(s text, v numeric) RETURNS int IMMUTABLE LANGUAGE plpgsql
           SET search_path = public, pg_temp AS $$BEGIN
             IF v > 100 THEN RAISE feature_not_supported USING MESSAGE = s; END IF;
             IF v < 0 THEN RAISE serialization_failure USING MESSAGE = s; END IF;
             IF v = 0 THEN EXECUTE format('SELECT %I()', s); END IF;
             RETURN 1; END$$)");
  }

 private:
  std::optional<Session> other_;
};

TEST_F(HiddenRows, AMigrationIsNotToldWhyAnothersQueryFailed) {
  define_picky();
  create("st", "SELECT id, picky(s, v) FROM t JOIN secret USING (id)");
  expect_hidden("ALTER TABLE t ALTER v TYPE bigint USING v * 1000", "0A000");
  expect_hidden("ALTER TABLE t ALTER v TYPE bigint USING -v", "40001");
  expect_hidden("ALTER TABLE t ALTER v TYPE bigint USING v - 1", "42883");
  EXPECT_TRUE(fails(db(), "ALTER TABLE t ALTER v TYPE bigint USING v * 1000", "0A000", "classified"));
  EXPECT_TRUE(fails(other(), "ALTER TABLE t ALTER v TYPE text", "42883", "picky(text, text)"));
}

TEST_F(HiddenRows, NorWhyItsFrozenRowsCouldNotBeCaughtUp) {
  define_picky();
  other().run("ALTER TABLE t ADD day date NOT NULL DEFAULT current_date");
  run(R"(SELECT pgtrickle.create_stream_table('st', 'SELECT day, picky(s, v) FROM t JOIN secret USING (id)',
                                              'manual', frozen_where => 'day < current_date - 7'))");
  other().run("UPDATE t SET v = -1");
  expect_hidden("ALTER TABLE t ALTER v TYPE bigint", "40001");
}

TEST_F(HiddenRows, PlansAndStatisticsLeaveOutTheStoredRowsOfAnImmediateTable) {
  create("st", "SELECT s FROM secret WHERE id < 10", "IMMEDIATE");
  create("deferred", "SELECT s FROM secret");
  run(R"(GRANT SELECT ON st, deferred TO PUBLIC; CREATE INDEX ON st(s); ANALYZE st, deferred;
         UPDATE secret SET id = 20 WHERE id = 2)");
  other().run(R"(SET enable_seqscan = off;
                 PREPARE analysed AS SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_stats
                                     WHERE schemaname = 'public')");
  const auto plan = [&](const char* options) {
    return fmt::to_string(
        fmt::join(other().run(fmt::format("EXPLAIN ({}) SELECT * FROM st WHERE s < 'd'", options)), "\n"));
  };
  EXPECT_THAT(plan("ANALYZE, VERBOSE, COSTS OFF"),
              testing::AllOf(HasSubstr("rows=0"), Not(HasSubstr("rows=1"))));
  EXPECT_THAT(plan("COSTS OFF"), HasSubstr("st_s_idx"));
  EXPECT_EQ(other().value("EXECUTE analysed"), "deferred");
  run("GRANT SELECT ON secret TO PUBLIC");
  EXPECT_THAT(plan("ANALYZE, COSTS OFF"), HasSubstr("rows=1"));
  EXPECT_EQ(other().value("EXECUTE analysed"), "deferred st");
}

}  // namespace
}  // namespace pg_trickle::test
