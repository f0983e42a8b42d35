// Changing, replacing, pausing, repairing and describing a stream table.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Alter : public DatabaseTest {
 protected:
  static constexpr const char* kSums = "SELECT g, sum(n) FROM t GROUP BY g";

  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(g int, n int); INSERT INTO t VALUES (1, 1), (1, 2), (2, 3)");
    create("s", kSums);
  }

  void call(const std::string& function) { run("SELECT pgtrickle." + function); }
  std::string properties() {
    return value("SELECT status, refresh_mode, schedule FROM pgtrickle.pgt_status()");
  }
  void alter_query(const std::string& query) {
    call(fmt::format("alter_stream_table('s', query => {})", literal(query)));
    remember("s", query);
  }
  void expect_a_delta() {
    run("INSERT INTO t VALUES (3, 4)");
    EXPECT_TRUE(refreshes("s"));
  }
  // Stands for damage from outside, such as a superuser's slip.
  void corrupt() {
    run("ALTER TABLE s DISABLE TRIGGER ALL; UPDATE s SET sum = 0 WHERE g = 1; ALTER TABLE s ENABLE TRIGGER "
        "ALL");
  }
};

TEST_F(Alter, LeavesAloneWhatIsNotNamed) {
  call("alter_stream_table('s', schedule => '1h')");
  EXPECT_EQ(properties(), "ACTIVE|DIFFERENTIAL|1h");
  call("alter_stream_table('s', refresh_mode => 'full', status => 'suspended')");
  EXPECT_EQ(properties(), "SUSPENDED|FULL|1h");
  call("alter_stream_table('s', status => 'Active', schedule => 'manual')");
  run("INSERT INTO t VALUES (5, 5)");
  EXPECT_TRUE(refreshes("s", ""));
  run("INSERT INTO t VALUES (5, 5)");
  EXPECT_TRUE(refreshes("s", "FULL"));
  call("alter_stream_table('s', refresh_mode => 'DIFFERENTIAL')");
  EXPECT_TRUE(refreshes("s", ""));
  expect_a_delta();
}

TEST_F(Alter, ARefusedChangeLeavesTheTableWorking) {
  for (const char* change :
       {"schedule => 'soon'", "status => 'ERROR'", "refresh_mode => 'x'", "query => 'TABLE nowhere'",
        "query => 'SELECT g, random() FROM t'", "query => 'SELECT 1 / (g - 1) AS g FROM t'"}) {
    EXPECT_TRUE(fails(db(), fmt::format("SELECT pgtrickle.alter_stream_table('s', {})", change), ""))
        << change;
  }
  EXPECT_EQ(properties(), "ACTIVE|DIFFERENTIAL|manual");
  expect_a_delta();
}

TEST_F(Alter, ANewQueryKeepsGrantsIndexesAndDependants) {
  Session reader = connect_as_new_role("reader");
  run("GRANT SELECT ON s TO reader; CREATE INDEX by_g ON s (g); CREATE INDEX by_sum ON s (sum); CREATE VIEW "
      "gs AS SELECT g FROM s");
  alter_query("SELECT g, max(n), count(*) FROM t GROUP BY g");
  EXPECT_TRUE(is_right("s"));
  EXPECT_EQ(reader.number("SELECT count(*) FROM s"), 2);
  EXPECT_EQ(value("SELECT to_regclass('by_g'), to_regclass('by_sum'), to_regclass('gs')"), "by_g||gs");
  expect_a_delta();
}

TEST_F(Alter, ANewQueryMayReorderAndRetypeColumns) {
  alter_query("SELECT sum(n)::text AS sum, g FROM t GROUP BY g");
  EXPECT_TRUE(is_right("s"));
  expect_a_delta();
}

TEST_F(Alter, ANewQueryReleasesTheOldSourceAndReachesDownstream) {
  create("downstream", "SELECT max(sum) FROM s");
  run("CREATE TABLE u AS SELECT 9 AS g, 9 AS n");
  alter_query("SELECT g, sum(n) FROM u GROUP BY g");
  run("DROP TABLE t; INSERT INTO u VALUES (9, 1)");
  EXPECT_TRUE(refreshes("downstream", ""));
  EXPECT_EQ(value("TABLE downstream"), "10");
}

TEST_F(Alter, IfNotExistsKeepsWhatIsThere) {
  call("create_stream_table_if_not_exists('s', 'SELECT 1')");
  EXPECT_EQ(properties(), "ACTIVE|DIFFERENTIAL|manual");
  expect_a_delta();
  call("create_stream_table_if_not_exists('fresh', 'SELECT 1')");
  EXPECT_EQ(value("TABLE fresh"), "1");
}

TEST_F(Alter, ReplacingWithTheSameDefinitionDoesNothing) {
  const std::string state =
      "SELECT tableoid, xmin, (SELECT count(*) FROM pgtrickle.get_refresh_history('s')) FROM s";
  const Rows before = run(state);
  call(
      "create_or_replace_stream_table('s', 'select g, SUM(n)  from t group by g;', 'manual', "
      "'differential')");
  EXPECT_EQ(run(state), before);
  expect_a_delta();
}

TEST_F(Alter, ReplacingChangesAStreamTableButNoOtherTable) {
  call("create_or_replace_stream_table('s', 'SELECT n FROM t', '1h')");
  EXPECT_TRUE(equals_query(db(), "s", "SELECT n FROM t"));
  EXPECT_EQ(properties(), "ACTIVE|AUTO|1h");
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.create_or_replace_stream_table('t', 'SELECT 1')", "42", "\"t\""));
}

TEST_F(Alter, PausingStopsScheduledRefreshes) {
  create("witness", kSums, "DIFFERENTIAL", "100ms");
  call("alter_stream_table('s', schedule => '100ms'), pgtrickle.pause_stream_table('s')");
  for (int round = 0; round < 3; ++round) {
    run("INSERT INTO t VALUES (3, 4)");
    EXPECT_TRUE(becomes_right("witness"));
  }
  EXPECT_FALSE(is_right("s"));
  call("resume_stream_table('s')");
  EXPECT_TRUE(becomes_right("s"));
}

TEST_F(Alter, VerifyRefreshesAndThenCountsDifferences) {
  const std::string verify = "SELECT missing_rows, extra_rows FROM pgtrickle.verify_stream_table('s')";
  run("INSERT INTO t VALUES (3, 4)");
  EXPECT_EQ(value(verify), "0|0");
  // Nothing shows that this function is not immutable.
  run("CREATE FUNCTION backend() RETURNS int IMMUTABLE LANGUAGE internal AS 'pg_backend_pid'");
  alter_query("SELECT n + backend() AS n FROM t WHERE g = 1 ORDER BY 1 LIMIT 1");
  reconnect();
  EXPECT_EQ(value(verify), "1|1");
  call("repair_stream_table('s')");
  EXPECT_EQ(value(verify), "0|0");
}

TEST_F(Alter, RepairRebuildsADamagedTable) {
  corrupt();
  ASSERT_FALSE(is_right("s"));
  call("repair_stream_table('s')");
  EXPECT_TRUE(is_right("s"));
  expect_a_delta();
}

TEST_F(Alter, ConstraintsSurviveANewColumnInFront) {
  run("CREATE TABLE known(id int PRIMARY KEY); INSERT INTO known VALUES (1), (2)");
  create("copy", "SELECT id FROM known");
  run("CREATE UNIQUE INDEX by_id ON copy (id); ALTER TABLE copy ALTER id SET NOT NULL, REPLICA IDENTITY "
      "USING INDEX by_id,"
      "ADD CONSTRAINT listed FOREIGN KEY (id) REFERENCES known; COMMENT ON CONSTRAINT listed ON copy IS "
      "'kept'");
  call("alter_stream_table('copy', 'SELECT 0 AS first, id FROM known')");
  EXPECT_EQ(value("SELECT indisreplident FROM pg_index WHERE indexrelid = 'by_id'::regclass"), "t");
  EXPECT_EQ(value("SELECT obj_description(oid) FROM pg_constraint WHERE conname = 'listed'"), "kept");
}

TEST_F(Alter, AConstraintKeepsItsConstantsUnderAnySettings) {
  alter_query("SELECT to_timestamp(n) AS at, n::float8 FROM t");
  run("ALTER TABLE s ADD CONSTRAINT bounds CHECK (at < '2020-01-01 00:00Z' AND n > '0.123456789012345')");
  const std::string bounds = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conname = 'bounds'";
  const std::string before = value(bounds);
  run("BEGIN; SET LOCAL DateStyle = 'SQL, DMY'; SET LOCAL TimeZone = 'Asia/Kolkata'; SET LOCAL "
      "extra_float_digits = -10");
  alter_query("SELECT g, to_timestamp(n) AS at, n::float8 FROM t");
  run("COMMIT");
  EXPECT_EQ(value(bounds), before);
}

TEST_F(Alter, AReplicaIdentityThatLosesItsColumnIsFullAgain) {
  run("ALTER TABLE s ADD PRIMARY KEY (g); ALTER TABLE s REPLICA IDENTITY USING INDEX s_pkey");
  alter_query("SELECT sum(n) FROM t");
  EXPECT_EQ(value("SELECT relreplident FROM pg_class WHERE oid = 's'::regclass"), "f");
}

TEST_F(Alter, AForeignKeyToTheTableStopsAChangeOfColumns) {
  run("ALTER TABLE s ADD PRIMARY KEY (g); CREATE TABLE referrer(g int REFERENCES s)");
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.alter_stream_table('s', 'TABLE t')", "2BP01", "referrer"));
}

TEST_F(Alter, ACheckThatNoRefreshCouldRunIsRefused) {
  run("ALTER TABLE s ADD PRIMARY KEY (g); CREATE TABLE other(g int PRIMARY KEY);"
      "ALTER TABLE other ADD CONSTRAINT link FOREIGN KEY (g) REFERENCES s DEFERRABLE;"
      "CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'");
  for (const char* ddl : {"ALTER TABLE s ADD FOREIGN KEY (g) REFERENCES other INITIALLY DEFERRED NOT VALID",
                          "CREATE TABLE referrer(g int REFERENCES s INITIALLY DEFERRED)",
                          "ALTER TABLE other ALTER CONSTRAINT link INITIALLY DEFERRED",
                          "CREATE CONSTRAINT TRIGGER late AFTER INSERT ON s INITIALLY DEFERRED FOR EACH ROW "
                          "EXECUTE FUNCTION nothing()"}) {
    reconnect();
    EXPECT_TRUE(fails(db(), ddl, "0A000", "INITIALLY DEFERRED")) << ddl;
  }
}

TEST_F(Alter, TheDefinitionHasTheColumnsPresentNames) {
  for (const char* query : {"TABLE t", "TABLE t UNION ALL TABLE t", "VALUES (1, 2)"}) {
    SCOPED_TRACE(query);
    run("DROP TABLE s");
    create("s", query);
    run(fmt::format(
        "ALTER TABLE s RENAME {} TO renamed",
        value("SELECT min(attname) FROM pg_attribute WHERE attrelid = 's'::regclass AND attnum = 1")));
    const Rows before = run("SELECT renamed FROM s ORDER BY 1");
    run("DROP TABLE s; " + value("SELECT pgtrickle.get_stream_table_def('s')"));
    EXPECT_EQ(run("SELECT renamed FROM s ORDER BY 1"), before);
  }
}

TEST_F(Alter, TheDefinitionRecreatesTheTable) {
  call("alter_stream_table('s', schedule => '2h', visibility => 'progressive')");
  const std::string definition = value("SELECT pgtrickle.get_stream_table_def('s')");
  EXPECT_THAT(definition, HasSubstr("progressive"));
  call("drop_stream_table('s')");
  run(definition);
  EXPECT_EQ(properties(), "ACTIVE|DIFFERENTIAL|2h");
  EXPECT_EQ(value("SELECT pgtrickle.get_stream_table_def('s')"), definition);
  expect_a_delta();
}

TEST_F(Alter, TheDefinitionCarriesThePinnedSettings) {
  run("CREATE TABLE event(at timestamptz); INSERT INTO event VALUES ('2020-01-01 20:00+00')");
  Session tokyo = connect();
  tokyo.run("SET TimeZone = 'Asia/Tokyo'; " + create_call("days", "SELECT at::date FROM event"));
  for (Session* asked : {&tokyo, &db()}) {
    run("DROP TABLE days; " + asked->value("SELECT pgtrickle.get_stream_table_def('days')"));
    EXPECT_EQ(value("TABLE days"), "2020-01-02");
    EXPECT_EQ(value("SHOW TimeZone"), "UTC");
  }
}

TEST_F(Alter, TheTimelineListsEveryTableNewestFirst) {
  create("other", "TABLE t");
  run("INSERT INTO t VALUES (3, 4)");
  refresh("other");
  refresh("s");
  EXPECT_EQ(run("SELECT stream_table, action, status FROM pgtrickle.refresh_timeline(2)"),
            (Rows{"public.s|DIFFERENTIAL|COMPLETED", "public.other|DIFFERENTIAL|COMPLETED"}));
}

}  // namespace
}  // namespace pg_trickle::test
