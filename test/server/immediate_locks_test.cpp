// A read of an IMMEDIATE table locks and opens what a view's reader would.
#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

class ImmediateLocks : public ImmediateTest {
 protected:
  static constexpr const char* kDaily =
      "SELECT day, sum(v) AS total, max(v) AS most FROM parted GROUP BY day";

  void create_daily() {
    run(R"(CREATE TABLE parted(day int, v int) PARTITION BY RANGE (day);
           DO $$ BEGIN FOR i IN 1..80 LOOP
             EXECUTE format('CREATE TABLE part_%s PARTITION OF parted FOR VALUES FROM (%1$s) TO (%s)', i, i + 1);
           END LOOP; END $$;
           INSERT INTO parted SELECT i % 80 + 1, i FROM generate_series(0, 239) i)");
    create("daily", kDaily, "IMMEDIATE");
  }

  // In the session's open transaction.
  static std::string locked(Session& session, const std::string& pattern,
                            const std::string& mode = "AccessShareLock") {
    return session.value(fmt::format(
        "SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_locks JOIN pg_class c ON c.oid = relation "
        "WHERE pid = pg_backend_pid() AND relname ~ '^({})$' AND mode = '{}'",
        pattern, mode));
  }
};

TEST_F(ImmediateLocks, AReadThatComesDuringARetypingWaitsForIt) {
  create("above", "SELECT total FROM sums WHERE g = 1", "IMMEDIATE");
  Session keeper = connect();
  keeper.run(
      "SELECT pg_advisory_lock(1); CREATE FUNCTION held(n int) RETURNS int LANGUAGE sql AS "
      "'SELECT pg_advisory_xact_lock_shared(1); SELECT n'");
  db().send("ALTER TABLE src ALTER v TYPE numeric USING held(v)");
  wait_until_blocked(keeper, db());
  Session near = connect();
  Session far = connect();
  near.send("SELECT total FROM sums WHERE g = 1");
  far.send("TABLE above");
  for (const Session* reader : {&near, &far}) wait_until_blocked(keeper, *reader);
  keeper.run("SELECT pg_advisory_unlock(1)");
  EXPECT_NO_THROW(db().finish());
  for (Session* reader : {&near, &far}) EXPECT_EQ(reader->finish(), Rows{"970"});
}

TEST_F(ImmediateLocks, ARetypingGivesWayToAWriterThatGoesOnToRead) {
  Session writer = connect();
  writer.run("BEGIN; SET deadlock_timeout = '1 min'; UPDATE src SET v = 2 WHERE id = 1");
  db().send("ALTER TABLE src ALTER v TYPE numeric");
  wait_until_blocked(writer, db());
  EXPECT_EQ(writer.value("SELECT total FROM sums WHERE g = 1"), "971");
  writer.run("COMMIT");
  db().finish();
  EXPECT_EQ(value("SELECT total, pg_typeof(total) FROM sums WHERE g = 1"), "971|numeric");
}

TEST_F(ImmediateLocks, ARetypingPassesTheWritersThatItHasKeptOut) {
  Session first = connect();
  Session second = connect();
  first.run("BEGIN; UPDATE src SET v = 2 WHERE id = 1");
  db().send("ALTER TABLE src ALTER v TYPE numeric");
  wait_until(first,
             "SELECT count(*) = 1 FROM pg_locks WHERE relation = 'src'::regclass AND mode = 'ShareLock'");
  second.send("BEGIN; UPDATE src SET v = 7 WHERE id = 6");
  wait_until_blocked(first, second);
  first.run("COMMIT");
  db().finish();
  second.finish();
  EXPECT_EQ(second.value("SELECT total, pg_typeof(total) FROM sums WHERE g = 1"), "972|numeric");
}

TEST_F(ImmediateLocks, AnOpenCursorKeepsDdlFromItsSources) {
  create("above", "SELECT sum(total) FROM sums", "IMMEDIATE");
  run("INSERT INTO src VALUES (200, 1, 1)");
  for (const char* level : {"READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"}) {
    run(fmt::format("BEGIN ISOLATION LEVEL {}; DECLARE c CURSOR FOR TABLE above; SAVEPOINT s", level));
    for (const char* ddl : {"TRUNCATE src", "ALTER TABLE src ADD w float DEFAULT random()",
                            "CLUSTER src USING src_pkey", "DROP TABLE src CASCADE", "TRUNCATE sums"}) {
      EXPECT_TRUE(fails(db(), ddl, "55006")) << level;
      run("ROLLBACK TO s");
    }
    EXPECT_EQ(value("FETCH c"), "5051");
    run("CLOSE c; TRUNCATE src; ROLLBACK");
  }
}

TEST_F(ImmediateLocks, AnOpenCursorIsNotTakenForAWriter) {
  create("lagging", kSums);
  run("BEGIN; DECLARE c CURSOR FOR TABLE sums; INSERT INTO src VALUES (200, 1, 1)");
  EXPECT_TRUE(sums_read(folded(1)));
  EXPECT_TRUE(refreshes("lagging"));
}

TEST_F(ImmediateLocks, ACursorKeepsTheQueryThatItWillRun) {
  run("BEGIN ISOLATION LEVEL SERIALIZABLE; DECLARE c CURSOR FOR TABLE sums");
  Session other = connect();
  EXPECT_TRUE(fails(
      other,
      fmt::format("SET lock_timeout = 10; SELECT pgtrickle.alter_stream_table('sums', '{} HAVING false')",
                  kSums),
      "55P03"));
  EXPECT_EQ(run("FETCH ALL c").size(), 5);
}

TEST_F(ImmediateLocks, SourcesAreLockedInTheOrderOfTheQuery) {
  run("CREATE TABLE later(g int); CREATE VIEW inner_view AS TABLE src");
  create("joined", "SELECT id FROM later JOIN inner_view USING (g)", "IMMEDIATE");
  for (const char* first : {"LOCK later", "ALTER VIEW inner_view SET (security_barrier = false)"}) {
    Session loader = connect();
    loader.run(fmt::format("BEGIN; {}", first));
    db().send("TABLE joined");
    wait_until_blocked(loader, db());
    EXPECT_NO_THROW(loader.run("LOCK src NOWAIT")) << first;
    loader.run("COMMIT");
    EXPECT_EQ(db().finish(), Rows{});
  }
}

TEST_F(ImmediateLocks, TheTablesOfAFunctionAreSourcesToo) {
  run("CREATE FUNCTION all_rows() RETURNS SETOF src STABLE LANGUAGE sql AS 'TABLE public.src'");
  create("counted", "SELECT count(*) FROM all_rows()", "IMMEDIATE");
  Session loader = connect();
  loader.run("BEGIN; TRUNCATE src; INSERT INTO src VALUES (1, 1, 42)");
  db().send("TABLE counted");
  wait_until_blocked(loader, db());
  loader.run("COMMIT");
  EXPECT_EQ(db().finish(), Rows{"1"});
}

TEST_F(ImmediateLocks, AReadLocksOnlyThePartitionsThatItsConditionsLeave) {
  create_daily();
  create("above", "SELECT most, day AS d FROM daily", "IMMEDIATE");
  for (const char* change : {"SELECT", "DELETE FROM parted WHERE v IN (166, 200)"}) {
    run(change);
    for (const char* level : {"READ COMMITTED", "SERIALIZABLE"}) {
      Session reader = connect();
      reader.run(fmt::format("BEGIN ISOLATION LEVEL {}", level));
      EXPECT_EQ(reader.value("SELECT total FROM daily WHERE day = 7"), value("SELECT sum(v) FROM part_7"));
      EXPECT_EQ(locked(reader, "part_.*"), "part_7") << level;
      EXPECT_EQ(reader.run("SELECT most FROM above WHERE d >= 80 OR d IN (1, 2) ORDER BY d"),
                (Rows{"160", "161", "239"}));
      EXPECT_EQ(locked(reader, "part_.*"), "part_1 part_2 part_7 part_80") << level;
    }
  }
  EXPECT_THAT(plan_of(db(), "SELECT * FROM daily WHERE day = 7"), HasSubstr(folded(1)));
  run("PREPARE one(int) AS SELECT total FROM daily WHERE day = $1; BEGIN");
  run("COMMIT; BEGIN");
  for (int i = 0; i < 8; ++i) run("EXECUTE one(3); COMMIT; BEGIN");
  run("EXECUTE one(3)");
  EXPECT_EQ(locked(db(), "part_.*"), "part_3");
}

TEST_F(ImmediateLocks, AReadWaitsForTheReloadOfItsOwnPartitionAlone) {
  create_daily();
  run("DELETE FROM parted WHERE v = 166; SET statement_timeout = '20s'");
  Session loader = connect();
  loader.run("BEGIN; TRUNCATE part_9; INSERT INTO part_9 VALUES (9, 42)");
  EXPECT_EQ(value("SELECT most FROM daily WHERE day = 7"), "86");
  db().send("SELECT total FROM daily WHERE day = 9");
  wait_until_blocked(loader, db());
  loader.run("COMMIT");
  EXPECT_EQ(db().finish(), Rows{"42"});
}

TEST_F(ImmediateLocks, AConditionOutsideAWindowOrALimitPrunesNothing) {
  create_daily();
  create("ranked", "SELECT day, v, rank() OVER (ORDER BY v) FROM parted", "IMMEDIATE");
  create("least", "SELECT day, v FROM parted ORDER BY v LIMIT 9", "IMMEDIATE");
  for (const char* table : {"ranked", "least"}) {
    run(fmt::format("BEGIN; SELECT * FROM {} WHERE day = 7", table));
    EXPECT_EQ(locked(db(), "part_80"), "part_80") << table;
    run("COMMIT");
  }
}

TEST_F(ImmediateLocks, AnInsertThroughTheParentIsSeenRowByRow) {
  run(R"(CREATE TABLE parted(day int, seen bigint) PARTITION BY LIST (day); CREATE TABLE other(i int);
         CREATE TABLE part PARTITION OF parted DEFAULT)");
  create("counted", "SELECT count(*) FROM part", "IMMEDIATE");
  run("CREATE FUNCTION so_far() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN (TABLE counted); END'");
  run("BEGIN; INSERT INTO other VALUES (1); INSERT INTO parted SELECT i, so_far() FROM generate_series(1, 3) "
      "i");
  EXPECT_EQ(run("SELECT seen FROM parted ORDER BY day"), (Rows{"0", "1", "2"}));
}

TEST_F(ImmediateLocks, LockTableGoesOnToTheSourcesWithTheOwnersRights) {
  Session owner = connect_as_new_role("locks_owner");
  Session user = connect_as_new_role("locks_user");
  run("GRANT SELECT, TRIGGER ON src TO locks_owner");
  owner.run(fmt::format(
      "CREATE VIEW slow AS {}; CREATE VIEW above AS TABLE slow; GRANT UPDATE ON above TO locks_user;"
      "SELECT pgtrickle.convert_view('slow', schedule => 'manual')",
      kSums));
  EXPECT_TRUE(fails(user, "BEGIN; LOCK above IN SHARE MODE", "42501", "src"));
  run("GRANT UPDATE ON src TO locks_owner");
  user.run("ROLLBACK; BEGIN; LOCK above IN SHARE MODE");
  EXPECT_EQ(locked(user, "src|slow", "ShareLock"), "slow src");
  user.run("COMMIT");
  run("BEGIN; DELETE FROM src WHERE id = 1");
  EXPECT_TRUE(fails(owner, "BEGIN; LOCK slow IN SHARE MODE NOWAIT", "55P03", "src"));
}

}  // namespace
}  // namespace pg_trickle::test
