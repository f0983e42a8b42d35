// Giving a stream table another query while it is in use.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class NewQuery : public DatabaseTest {
 protected:
  static constexpr const char* kOld = "SELECT id, g, note FROM t";
  static constexpr const char* kAppended = "SELECT id, g, note, gate(g) AS extra FROM t";

  // A fill that calls gate() stands still while another session holds the advisory lock.
  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(CREATE TABLE t(id int PRIMARY KEY, g int, note text);
           INSERT INTO t SELECT i, i % 5, 'n' || i FROM generate_series(1, 50) i;
           CREATE FUNCTION wait_at(bigint) RETURNS void IMMUTABLE LANGUAGE internal AS 'pg_advisory_xact_lock_shared_int8';
           CREATE FUNCTION gate(int) RETURNS int IMMUTABLE RETURN $1 + length(wait_at(1 + $1 * 0)::text))");
  }

  static std::string alter_call(const std::string& query) {
    return fmt::format("SELECT pgtrickle.alter_stream_table('s', {})", literal(query));
  }
  void alter(const std::string& query) {
    run(alter_call(query));
    remember("s", query);
  }
  void expect_a_delta() {
    run("UPDATE t SET g = g + 1 WHERE id = 7");
    EXPECT_TRUE(refreshes("s"));
  }
  void wait_for_event(const Session& session, const std::string& event) {
    wait_until(
        db(),
        fmt::format("SELECT EXISTS (SELECT FROM pg_locks WHERE pid = {} AND NOT granted AND locktype = '{}')",
                    session.pid(), event));
  }
  // Any wait for a lock fails it.
  Session impatient() {
    Session session = connect();
    session.run("SET lock_timeout = 1");
    return session;
  }
  std::string all_relations() {
    return value(
        "SELECT string_agg(oid::regclass::text, ' ' ORDER BY oid::regclass::text) FROM pg_class "
        "WHERE relnamespace NOT IN (11, 99, 'information_schema'::regnamespace) AND relname !~ "
        "'buffer|segment'");
  }
};

TEST_F(NewQuery, WhoeverPrintsTheQueryMeanwhileGetsTheNewOne) {
  Session changer = connect();
  Session reader = connect();
  const auto expect_printed = [&](const std::string& columns, const std::string& printing) {
    create("s", kOld);
    changer.run("BEGIN;" + alter_call("SELECT " + columns + " FROM t WHERE id <> 4242"));
    reader.send("CREATE TEMP TABLE printed AS " + printing);
    wait_for_event(reader, "relation");
    changer.run("COMMIT");
    reader.finish();
    EXPECT_TRUE(reader.is_true("SELECT bool_or(printed::text ~ '4242') FROM printed")) << printing;
    reader.run("DROP TABLE printed, s");
  };
  for (const char* columns : {"id, g, note", "id"}) {
    expect_printed(columns, "SELECT defining_query FROM pgtrickle.pgt_stream_tables");
    expect_printed(columns, "SELECT pgtrickle.get_stream_table_def('s')");
    expect_printed(columns, "SELECT * FROM pgtrickle.explain_st('s')");
  }
  // So does pg_dump, which gets the query of its own snapshot.
  expect_printed("id, g, note",
                 "SELECT 4242 WHERE pg_get_viewdef('pgtrickle_store.s_query'::regclass) ~ 'note'");
}

TEST_F(NewQuery, ReadersAndWritersGoOnDuringTheFill) {
  Session changer = connect();
  Session application = impatient();
  for (const char* mode : {"DIFFERENTIAL", "IMMEDIATE"}) {
    for (const char* query : {kAppended, "SELECT gate(g) AS extra, note, id FROM t",
                              "SELECT min(id) AS id, gate(g) AS g, note FROM t GROUP BY 2, 3"}) {
      SCOPED_TRACE(fmt::format("{} {}", mode, query));
      create("s", kOld, mode);
      create("below", "SELECT count(note) FROM s", "IMMEDIATE");
      run("CREATE UNIQUE INDEX by_id ON s (id); SELECT pg_advisory_lock(1)");
      changer.send(alter_call(query));
      wait_for_event(changer, "advisory");
      EXPECT_TRUE(equals_query(application, "s", kOld));
      EXPECT_EQ(application.number("TABLE below"), 50);
      application.run("SELECT * FROM pgtrickle.pgt_status(); SELECT * FROM pgtrickle.health_check()");
      application.run("UPDATE t SET note = note || '!' WHERE id = 3");
      EXPECT_EQ(application.number("SELECT count(*) FROM s WHERE id = 3"), 1);
      EXPECT_EQ(value("SELECT count(*) FROM pgtrickle.refresh_progress() WHERE name = 'public.s'"), "1");
      run("SELECT pg_advisory_unlock(1)");
      changer.finish();
      remember("s", query);
      EXPECT_TRUE(refreshes("s", ""));
      expect_a_delta();
      // The outdated row index has gone.
      EXPECT_EQ(number("SELECT count(*) FROM pg_index WHERE indrelid = 's'::regclass"), 2);
      run("DROP TABLE below, s");
    }
  }
}

TEST_F(NewQuery, WaitsForAnOpenReaderOutsideTheQueue) {
  create("s", kOld);
  Session reader = connect();
  Session changer = connect();
  Session refresher = connect();
  reader.run("BEGIN; TABLE s");
  changer.send(alter_call(kAppended));
  wait_for_event(changer, "virtualxid");
  refresher.send(refresh_call("s"));
  wait_until_blocked(db(), refresher);
  Session application = impatient();
  EXPECT_TRUE(equals_query(application, "s", kOld));
  application.run("DELETE FROM t WHERE id = 1");
  reader.run("COMMIT");
  changer.finish();
  refresher.finish();
  EXPECT_TRUE(equals_query(db(), "s", kAppended));
  EXPECT_EQ(last_action(db(), "s"), "DIFFERENTIAL");
}

TEST_F(NewQuery, AFailureOrACancelLeavesTheOldTable) {
  create("s", kOld);
  run("ALTER TABLE s ADD PRIMARY KEY (id), ADD CONSTRAINT small CHECK (g < 100); CREATE VIEW notes AS SELECT "
      "note FROM s");
  const std::string relations = all_relations();
  EXPECT_TRUE(
      fails(db(), alter_call("SELECT id, g, note, 1 / g AS extra FROM t"), "22012", "stream table public.s"));
  EXPECT_TRUE(fails(db(), alter_call("SELECT g AS id, g, note, 1 AS extra FROM t"), "23505", "s_pkey"));
  EXPECT_TRUE(
      fails(db(), alter_call("SELECT nullif(id, 1) AS id, g, note, 1 AS extra FROM t"), "23502", "\"s\""));
  EXPECT_TRUE(fails(db(), alter_call("SELECT id, g * 99 AS g, note, 1 AS extra FROM t"), "23514", "small"));
  EXPECT_TRUE(fails(db(), alter_call("SELECT *, 1 AS extra FROM s"), "42P19", "public.s"));

  Session reader = connect();
  Session changer = connect();
  reader.run("BEGIN; TABLE s");
  EXPECT_TRUE(fails(db(), alter_call("SELECT id, g FROM t"), "2BP01", "view notes"));
  EXPECT_TRUE(fails(db(),
                    "CREATE FUNCTION top() RETURNS int RETURN (SELECT max(g) FROM s); " +
                        alter_call("SELECT id, note FROM t"),
                    "2BP01", "function top()"));
  EXPECT_TRUE(fails(db(), "SET lock_timeout = 20; " + alter_call(kAppended), "55P03"));
  changer.send(alter_call(kAppended));
  wait_for_event(changer, "virtualxid");
  run(fmt::format("SELECT pg_cancel_backend({})", changer.pid()));
  EXPECT_TRUE(finish_fails(changer, "57014"));
  reader.run("COMMIT");
  run("BEGIN; " + alter_call(kAppended) + "; ROLLBACK");
  run("BEGIN; SAVEPOINT p; " + alter_call(kAppended) + "; ROLLBACK TO p; COMMIT");
  EXPECT_EQ(all_relations(), relations);
  expect_a_delta();
}

TEST_F(NewQuery, WhatIsAttachedStaysAndFitsTheNewRows) {
  Session owner = connect_as_new_role("keeper");
  Session reader = connect_as_new_role("reader");
  run("CREATE EXTENSION amcheck; GRANT ALL ON t TO keeper;"
      "UPDATE t SET note = (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 300) i) WHERE id = "
      "5");
  owner.run(create_call("s", kOld));
  owner.run(R"(ALTER TABLE s ADD PRIMARY KEY (id), SET (fillfactor = 70), ENABLE ROW LEVEL SECURITY;
               CREATE INDEX by_note ON s (md5(note)) WHERE g >= 0; COMMENT ON INDEX by_note IS 'kept';
               CREATE POLICY low ON s USING (id <= 10); GRANT SELECT ON s TO reader;
               CREATE VIEW ids AS SELECT id FROM s)");
  create("below", "SELECT g, count(*), max(length(note)) FROM s GROUP BY g");
  create("current", "SELECT g, count(*) FROM s GROUP BY g", "IMMEDIATE");
  const std::string relations = all_relations();
  for (const char* query : {kAppended, "SELECT id, id * 2 AS twice, note, g FROM t WHERE id > 1",
                            "SELECT id, g + 1 AS g, note FROM t", kOld}) {
    SCOPED_TRACE(query);
    owner.run(alter_call(query));
    remember("s", query);
    EXPECT_TRUE(is_right("s"));
    EXPECT_TRUE(is_right("current"));
    run("SELECT bt_index_parent_check(indexrelid, true) FROM pg_index WHERE indrelid = 's'::regclass");
    EXPECT_EQ(reader.number("SELECT max(id) FROM s"), 10);
    EXPECT_EQ(value("SELECT obj_description('by_note'::regclass), max(id) FROM ids"), "kept|50");
    EXPECT_EQ(number("SELECT count(*) FROM pg_stats WHERE tablename = 's' AND attname = 'note'"), 1);
    EXPECT_EQ(last_action(db(), "s"), "REINITIALIZE");
    expect_a_delta();
    EXPECT_TRUE(refreshes("below", ""));
  }
  EXPECT_EQ(all_relations(), relations);
  EXPECT_EQ(number("SELECT count(*) FROM pg_class WHERE relrewrite <> 0"), 0);
  run("VACUUM FULL s");
  EXPECT_TRUE(is_right("s"));
}

// The key is second both times, but the column that was second stays and is now first.
TEST_F(NewQuery, TheRowIndexDoesNotStayWithAColumnThatMovesUp) {
  create("s", "SELECT g, id FROM t");
  run("CREATE PUBLICATION feed FOR TABLE s");
  alter("SELECT g AS id, id AS other FROM t");
  expect_a_delta();
}

TEST_F(NewQuery, FrozenRowsStayAndOlderSnapshotsSeeRows) {
  const std::string frozen = "frozen_where => 'g < 2'";
  const std::string counts = "SELECT g, count(*) FROM t GROUP BY g";
  const std::string sums = "SELECT g, sum(id), count(*) FROM t GROUP BY g";
  Session old = connect();
  for (const std::string& setup :
       {std::string("SELECT"),
        std::string("SELECT pgtrickle.alter_stream_table('s', refresh_mode => 'IMMEDIATE')"),
        std::string("CREATE PUBLICATION feed FOR TABLE s"),
        "SELECT pgtrickle.alter_stream_table('s', " + frozen + ")"}) {
    SCOPED_TRACE(setup);
    create("s", counts);
    run(setup);
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    alter(sums);
    EXPECT_EQ(old.value("SELECT count(*), sum(count) FROM s"), "5|50");
    old.run("COMMIT");
    if (!setup.ends_with(frozen + ")")) run("DROP TABLE s");
  }
  run("UPDATE s SET count = 99 WHERE g = 0; DELETE FROM t WHERE g IN (1, 2)");
  Session changer = connect();
  run("SELECT pg_advisory_lock(1)");
  changer.send(alter_call("SELECT g, sum(id), count(*), max(gate(id)) FROM t GROUP BY g"));
  wait_for_event(changer, "advisory");
  EXPECT_EQ(impatient().number("SELECT count FROM s WHERE g = 0"), 99);
  run("SELECT pg_advisory_unlock(1)");
  changer.finish();
  run("DELETE FROM t WHERE g IN (0, 3)");
  refresh("s");
  EXPECT_EQ(last_action(db(), "s"), "DIFFERENTIAL");
  EXPECT_EQ(run("TABLE s ORDER BY g"), (Rows{"0||99|", "1||10|", "4|265|10|49"}));
}

TEST_F(NewQuery, ATriggerIsLeftWithTheNewRowsAndNoOthers) {
  create("s", kOld);
  run(R"(CREATE TABLE mirror(id int);
         INSERT INTO mirror SELECT id FROM s;
         CREATE FUNCTION follow() RETURNS trigger LANGUAGE plpgsql SET search_path = public, pg_temp AS $$ BEGIN
           IF TG_OP = 'TRUNCATE' THEN RAISE 'truncated'; END IF;
           DELETE FROM mirror WHERE id = OLD.id;
           INSERT INTO mirror SELECT NEW.id WHERE TG_OP <> 'DELETE';
           RETURN NULL; END $$;
         CREATE TRIGGER follow AFTER INSERT OR UPDATE OR DELETE ON s FOR EACH ROW EXECUTE FUNCTION follow();
         CREATE TRIGGER never AFTER TRUNCATE ON s EXECUTE FUNCTION follow())");
  db().take_notices();
  alter("SELECT id, g, note FROM t WHERE id > 5");
  EXPECT_THAT(db().take_notices(), Not(HasSubstr("will wait")));
  for (const char* query :
       {"SELECT id, g, note, 1 AS one FROM t WHERE id > 6", "SELECT g, id FROM t WHERE id < 9"}) {
    alter(query);
    EXPECT_THAT(db().take_notices(),
                testing::AllOf(HasSubstr("readers of public.s will wait"), HasSubstr("trigger follow")));
    EXPECT_TRUE(is_right("s"));
    EXPECT_TRUE(equals_query(db(), "mirror", "SELECT id FROM s"));
  }
  expect_a_delta();
}

TEST_F(NewQuery, ACachedPlanThatTheTableAnswersNeitherWaitsNorGoesWrong) {
  const std::string counts = "SELECT g, count(*) FROM t GROUP BY g";
  create("s", counts, "IMMEDIATE");
  run("SELECT pgtrickle.alter_stream_table('s', rewrite => true)");
  Session application = impatient();
  application.run("SET pg_trickle.rewrite = always; PREPARE counts AS " + counts + " ORDER BY g");
  const auto is_answered = [&] {
    return fmt::to_string(fmt::join(application.run("EXPLAIN EXECUTE counts"), " ")).find(" on s ") !=
           std::string::npos;
  };
  const Rows expected = application.run("EXECUTE counts");
  EXPECT_TRUE(is_answered());
  for (const std::string where : {"WHERE id > 20", ""}) {
    run("BEGIN; " + alter_call(fmt::format("SELECT sum(id) AS {}, count(*), g FROM t {} GROUP BY g",
                                           where.empty() ? "total" : "part", where)));
    EXPECT_EQ(application.run("EXECUTE counts"), expected);
    run("COMMIT");
    EXPECT_EQ(application.run("EXECUTE counts"), expected);
    EXPECT_EQ(is_answered(), where.empty());
  }
}

TEST_F(NewQuery, AWarningNamesTheTableThatTheUserKnows) {
  create("s", "SELECT id, note FROM t");
  run("SELECT pgtrickle.alter_stream_table('s', frozen_where => $$note = 'closed'$$)");
  db().take_notices();
  alter("SELECT id, note, g FROM t");
  EXPECT_THAT(db().take_notices(), HasSubstr("stream table public.s may lack frozen rows"));
}

TEST_F(NewQuery, AnIndexOnTheWholeRowIsBuiltInPlace) {
  create("s", kOld);
  run("CREATE FUNCTION id_of(s) RETURNS int IMMUTABLE RETURN $1.id; CREATE INDEX whole ON s (id_of(s))");
  alter(kAppended);
  EXPECT_THAT(db().take_notices(), HasSubstr("will wait"));
  EXPECT_EQ(value("SET enable_seqscan = off; SELECT note FROM s WHERE id_of(s) = 4"), "n4");
}

TEST_F(NewQuery, WhatAFailedIndexBuildLeftIsDropped) {
  create("s", kOld);
  const auto expect_dropped = [&](const std::function<void()>& change) {
    EXPECT_TRUE(fails(db(), "CREATE UNIQUE INDEX CONCURRENTLY repeats ON s (g)", "23505"));
    EXPECT_TRUE(fails(db(), "CREATE INDEX CONCURRENTLY divides ON s ((1 / g))", "22012"));
    change();
    EXPECT_THAT(db().take_notices(), HasSubstr("dropping invalid index public.repeats"));
    EXPECT_EQ(number("SELECT count(*) FROM pg_index WHERE indrelid = 's'::regclass"), 1);
    EXPECT_TRUE(refreshes("s", ""));
  };
  expect_dropped([&] { alter(kAppended); });
  expect_dropped([&] { run("ALTER TABLE t ALTER id TYPE bigint"); });
  run("CREATE PUBLICATION feed FOR TABLE s");
  expect_dropped([&] { alter("SELECT note, g, id FROM t"); });
}

TEST_F(NewQuery, AColumnThatMovesKeepsItsDefault) {
  create("s", kOld);
  run("ALTER TABLE s ALTER note SET DEFAULT 'imported'");
  alter("SELECT id, 1 AS extra, g, note FROM t");
  EXPECT_EQ(value("SELECT column_default FROM information_schema.columns "
                  "WHERE table_name = 's' AND column_name = 'note'"),
            "'imported'::text");
}

TEST_F(NewQuery, RowsThatAnotherTableStoresKeepTheirValues) {
  create("s", kOld);
  for (const char* held : {"s", "ARRAY[s]"}) {
    run(fmt::format("CREATE TABLE audit AS SELECT {} AS old FROM s", held));
    EXPECT_TRUE(fails(db(), alter_call("SELECT id, note, g FROM t"), "2BP01", "column old of table audit"));
    alter(kAppended);
    alter(kOld);
    run("DROP TABLE audit");
  }
}

class NewQueryOnItsOwn : public DatabaseTest {
 protected:
  NewQueryOnItsOwn() : DatabaseTest(Settings{{"wal_level", "logical"}}) {}
};

TEST_F(NewQueryOnItsOwn, IsDecodedWithoutATruncateAndSurvivesACrash) {
  const std::string wide =
      "SELECT id, (SELECT string_agg(md5(i::text), '') FROM generate_series(id, 300) i) FROM t";
  run("CREATE TABLE t AS SELECT generate_series(1, 3) AS id");
  const auto notices_of = [&](const char* table, const std::string& query) {
    db().take_notices();
    run(fmt::format("SELECT pgtrickle.alter_stream_table('{}', {})", table, literal(query)));
    return db().take_notices();
  };
  for (const char* table : {"published", "private", "decoded"}) create(table, "TABLE t", "AUTO");
  run("CREATE PUBLICATION feed FOR TABLE published; CREATE INDEX ON private (id)");
  run("SELECT pg_create_logical_replication_slot('subscriber', 'pgoutput')");
  const std::string narrow = "SELECT id, -id AS minus FROM t WHERE id = 1";
  EXPECT_THAT(notices_of("private", wide), Not(HasSubstr("will wait")));
  EXPECT_THAT(notices_of("published", narrow), HasSubstr("must reach publication feed"));
  EXPECT_EQ(value(R"(SELECT string_agg(chr(get_byte(data, 0)), '') FROM pg_logical_slot_get_binary_changes(
                       'subscriber', NULL, NULL, 'proto_version', '1', 'publication_names', 'feed')
                     WHERE chr(get_byte(data, 0)) IN ('I', 'U', 'D', 'T'))"),
            "DDDI");

  run("SELECT pg_create_logical_replication_slot('everything', 'test_decoding')");
  EXPECT_THAT(notices_of("decoded", narrow), HasSubstr("must reach replication slot everything"));
  EXPECT_EQ(
      run("SELECT data FROM pg_logical_slot_get_changes('everything', NULL, NULL) "
          "WHERE data ~ '^table ' AND data !~ '^table pgtrickle_store'"),
      (Rows{"table public.decoded: DELETE: id[integer]:1", "table public.decoded: DELETE: id[integer]:2",
            "table public.decoded: DELETE: id[integer]:3",
            "table public.decoded: INSERT: id[integer]:1 minus[integer]:-1"}));
  run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
  cluster().crash();
  cluster().start();
  reconnect();
  EXPECT_TRUE(equals_query(db(), "private", wide));
  EXPECT_EQ(number("SET enable_seqscan = off; SELECT count(*) FROM private WHERE id = 2"), 1);
}

using BulkWork = DatabaseTest;

// Each row says which process has computed it, and with how much memory.
TEST_F(BulkWork, FillsAndRebuildsGetParallelWorkersWithinTheBudget) {
  for (const char* setting : {"parallel_setup_cost", "parallel_tuple_cost", "min_parallel_table_scan_size"})
    run(fmt::format("ALTER DATABASE {} SET {} = 0", database(), setting));
  run(
      fmt::format("ALTER DATABASE {0} SET parallel_leader_participation = off;"
                  "ALTER DATABASE {0} SET maintenance_work_mem = '1GB'",
                  database()));
  set("pg_trickle.memory_budget_mb", "64");
  reconnect();
  run(R"(CREATE TABLE t AS SELECT generate_series(1, 5000) AS id, 'maintenance_work_mem' AS a, 'work_mem' AS b;
         ANALYZE t;
         CREATE FUNCTION pid(int) RETURNS int IMMUTABLE PARALLEL SAFE LANGUAGE internal AS 'pg_backend_pid';
         CREATE FUNCTION setting(text) RETURNS text IMMUTABLE PARALLEL SAFE LANGUAGE internal
           AS 'show_config_by_name')");
  const std::string query = "SELECT id, pid(id), setting(a) AS for_indexes, setting(b) AS for_sorts FROM t";
  const auto expect_workers = [&](const std::string& table) {
    EXPECT_EQ(value("SELECT count(*), min(for_indexes), min(for_sorts) FROM " + table), "5000|48MB|2MB");
    wait_until(db(), "SELECT NOT EXISTS (SELECT FROM pg_stat_activity JOIN " + table + " USING (pid))");
  };
  create("manual", query);
  expect_workers("manual");
  run("CREATE TABLE first_pids AS SELECT DISTINCT pid FROM manual; SELECT "
      "pgtrickle.repair_stream_table('manual')");
  EXPECT_EQ(number("SELECT count(*) FROM manual JOIN first_pids USING (pid)"), 0);
  expect_workers("manual");

  run(fmt::format("SELECT pgtrickle.create_stream_table('scheduled', {}, '100ms', initialize => false)",
                  literal(query)));
  wait_until(db(), "SELECT EXISTS (TABLE scheduled)");
  expect_workers("scheduled");
}

}  // namespace
}  // namespace pg_trickle::test
