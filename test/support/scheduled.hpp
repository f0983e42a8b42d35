// The fixture of the scheduler's tests: a source table, and no deferral, so that a busy machine changes
// nothing.
#pragma once

#include "support/database.hpp"

namespace pg_trickle::test {

class ScheduledTest : public DatabaseTest {
 protected:
  using DatabaseTest::DatabaseTest;

  static constexpr const char* kCreateSource =
      "CREATE TABLE src(id int PRIMARY KEY, v int); INSERT INTO src SELECT g, g FROM generate_series(1, 10) "
      "g";
  static constexpr const char* kCopy = "SELECT id, v FROM src";
  static constexpr const char* kChange = "UPDATE src SET v = v + 1";

  void SetUp() override {
    DatabaseTest::SetUp();
    set("pg_trickle.load_shed_threshold", "0");
    run(kCreateSource);
  }

  void schedule(const std::string& name, const std::string& when = "100ms",
                const std::string& query = kCopy) {
    create(name, query, "DIFFERENTIAL", when);
  }

  // A table whose refreshes run for as long as the one row of table `gate` is true.
  void schedule_gated(const std::string& name) {
    run("CREATE TABLE IF NOT EXISTS gate AS SELECT false AS closed;"
        "CREATE OR REPLACE FUNCTION pass_gate() RETURNS int LANGUAGE plpgsql AS $$ BEGIN "
        "WHILE (SELECT closed FROM public.gate) LOOP PERFORM pg_sleep(0.02); END LOOP; RETURN 1; END $$");
    create(name, "SELECT id, v, pass_gate() AS passed FROM src", "FULL", "100ms");
  }

  void wait_for_status(const std::string& name, const std::string& condition) {
    wait_until(
        db(), fmt::format("SELECT {} FROM pgtrickle.pgt_status() WHERE name = 'public.{}'", condition, name));
  }

  void wait_for_health(const std::string& check, const std::string& condition) {
    wait_until(db(), fmt::format("SELECT {} FROM pgtrickle.health_check() WHERE check_name = '{}'", condition,
                                 check));
  }

  // Returns the process that is refreshing the table and has been asleep in its query.
  std::string wait_for_sleeping_refresh(const std::string& name) {
    const std::string worker = fmt::format(
        "FROM pg_stat_activity WHERE query LIKE 'pg_trickle: refreshing public.{}%' "
        "AND state = 'active' AND datname = current_database()",
        name);
    wait_until(db(), "SELECT now() - xact_start > '0.1s' AND wait_event = 'PgSleep' " + worker);
    return value("SELECT pid " + worker);
  }

  std::int64_t history_count(const std::string& name, const std::string& condition) {
    return number(fmt::format("SELECT count(*) FROM pgtrickle.get_refresh_history('{}', 1000) WHERE {}", name,
                              condition));
  }
};

// For tests that restart the server or count across the whole cluster.
class ScheduledOwnClusterTest : public ScheduledTest {
 protected:
  ScheduledOwnClusterTest() : ScheduledTest(Settings{{"autovacuum", "off"}}) {}
};

}  // namespace pg_trickle::test
