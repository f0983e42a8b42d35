// Aggregates with a combine function: new rows join each group's stored state, and only a removal reads the
// group again. test/integration/sketches.sh has those of hll and tdigest.
#include "support/immediate.hpp"
#include "support/rows_read.hpp"

namespace pg_trickle::test {
namespace {

// `distinct_of` has functions that were left VOLATILE, and `mean` an internal state.
constexpr const char* kAggregates = R"(
    CREATE FUNCTION unite(int[], int[]) RETURNS int[] LANGUAGE sql
      AS 'SELECT ARRAY(SELECT DISTINCT unnest($1 || $2) ORDER BY 1)';
    CREATE FUNCTION admit(int[], int) RETURNS int[] LANGUAGE plpgsql AS 'BEGIN RETURN unite($1, ARRAY[$2]); END';
    CREATE AGGREGATE distinct_of(int) (SFUNC = admit, STYPE = int[], COMBINEFUNC = unite, INITCOND = '{}');
    CREATE AGGREGATE union_of(int[]) (SFUNC = unite, STYPE = int[], COMBINEFUNC = unite);
    CREATE AGGREGATE mean(numeric) (SFUNC = numeric_avg_accum, STYPE = internal, COMBINEFUNC = numeric_avg_combine,
      SERIALFUNC = numeric_avg_serialize, DESERIALFUNC = numeric_avg_deserialize, FINALFUNC = numeric_avg);
    CREATE AGGREGATE tally(*) (SFUNC = int8inc, STYPE = bigint, COMBINEFUNC = int8pl, INITCOND = 0);
    CREATE FUNCTION later(anyelement, anyelement) RETURNS anyelement LANGUAGE sql IMMUTABLE STRICT
      AS 'SELECT greatest($1, $2)';
    CREATE FUNCTION boxed(anyelement, anyelement) RETURNS anyarray LANGUAGE sql IMMUTABLE AS 'SELECT ARRAY[$1]';
    CREATE AGGREGATE latest(anyelement) (SFUNC = later, STYPE = anyelement, COMBINEFUNC = later,
      FINALFUNC = boxed, FINALFUNC_EXTRA);
    CREATE FUNCTION capped(int, int) RETURNS int LANGUAGE sql IMMUTABLE STRICT
      AS 'SELECT CASE WHEN $2 < 5000 THEN greatest($1, $2) END';
    CREATE AGGREGATE unless_huge(int) (SFUNC = capped, STYPE = int, COMBINEFUNC = int4larger);
    CREATE FUNCTION plus(int, int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT $1 + $2';
    CREATE AGGREGATE unless_null(int) (SFUNC = plus, STYPE = int, COMBINEFUNC = int4pl, INITCOND = 0);
    CREATE AGGREGATE added(int) (SFUNC = int4pl, STYPE = int, COMBINEFUNC = plus);
    CREATE AGGREGATE from_ten(int) (SFUNC = int4pl, STYPE = int, COMBINEFUNC = int4pl, INITCOND = 10))";

class CombinedStates : public ImmediateTest {
 protected:
  void SetUp() override {
    ImmediateTest::SetUp();
    run(kAggregates);
  }
  std::int64_t cost_of_refresh(const std::string& table) { return rows_read_by(db(), refresh_call(table)); }
  // So that a scan of a source would show.
  static constexpr int kFewRows = 60;
};

TEST_F(CombinedStates, FollowEveryKindOfChange) {
  run("INSERT INTO src SELECT i, i % 5, i % 7 FROM generate_series(101, 400) i;"
      "CREATE TABLE kind AS SELECT i % 5 AS g, i % 2 AS parity FROM generate_series(1, 20) i");
  // Those of the first list take an insert without reading a group.
  const std::vector<std::string> cheap{
      R"(SELECT g, distinct_of(v % 9), mean(v), tally(*), count(*), sum(v), max(v), bit_xor(v), unless_null(v),
                added(v) FROM src GROUP BY g)",
      "SELECT distinct_of(v % 9), mean(v), tally(*), unless_huge(v) FROM src",
      R"(SELECT g, distinct_of(60 / v) FILTER (WHERE v > 3), tally(*) FILTER (WHERE v = 77), unless_huge(v),
                latest(v::text COLLATE "POSIX") AS t, latest(v) FROM src GROUP BY g HAVING tally(*) > 1)",
      "SELECT g % 2 AS odd, mean(v), count(DISTINCT v) FROM src GROUP BY ROLLUP (1)"};
  const std::vector<std::string> others{
      "SELECT parity, mean(v), tally(*) FROM src JOIN (SELECT DISTINCT * FROM kind) k USING (g) GROUP BY 1",
      "SELECT parity, mean(v), tally(*) FROM kind LEFT JOIN src USING (g) GROUP BY 1",
      "SELECT g, (SELECT tally(*) FROM src WHERE src.g = kind.g + 3) FROM kind",
      "SELECT g, mean(v), array_agg(v ORDER BY id), mean(DISTINCT v) AS d, from_ten(v) FROM src GROUP BY g",
      "SELECT g, from_ten(v) FROM src GROUP BY g"};
  std::vector<std::string> all = cheap;
  all.insert(all.end(), others.begin(), others.end());
  for (size_t i = 0; i < all.size(); ++i) create(fmt::format("t{}", i), all[i]);
  create("current", all[0], "IMMEDIATE");

  run("INSERT INTO src VALUES (401, 1, 77)");
  EXPECT_TRUE(reads(db(), "current", all[0], folded(1)));
  for (size_t i = 0; i < cheap.size(); ++i)
    EXPECT_LT(cost_of_refresh(fmt::format("t{}", i)), kFewRows) << all[i];
  for (const char* change :
       {"INSERT INTO src VALUES (402, 9, NULL), (403, NULL, 0), (404, NULL, 4), (405, 2, 4), (406, 2, 4)",
        "INSERT INTO src VALUES (407, 3, 1), (408, 3, 9000); INSERT INTO kind VALUES (1, 1), (1, 1), (9, 3)",
        "INSERT INTO src VALUES (409, 3, 2), (410, 9, 8)",
        "UPDATE src SET g = 4, v = v + 1 WHERE id % 50 = 8",
        "DELETE FROM src WHERE g = 1 OR id = 404; INSERT INTO src VALUES (411, 2, 4), (412, 2, 4)",
        "DELETE FROM src", "INSERT INTO src VALUES (1, 1, 5), (2, 1, 5)"}) {
    run(change);
    EXPECT_TRUE(is_right("current")) << change;
    for (size_t i = 0; i < all.size(); ++i)
      EXPECT_TRUE(refreshes(fmt::format("t{}", i))) << change << "\n" << all[i];
  }
}

TEST_F(CombinedStates, OneEventReadsLittleOfAHierarchy) {
  run(R"(CREATE TABLE event(at timestamp, visitor int);
         INSERT INTO event SELECT timestamp '2024-01-01' + i * interval '30 min', i % 11 FROM generate_series(0, 4000) i)");
  create("hourly",
         "SELECT date_trunc('hour', at) AS hour, distinct_of(visitor) AS seen FROM event GROUP BY 1");
  create("daily", "SELECT date_trunc('day', hour) AS day, union_of(seen) AS seen FROM hourly GROUP BY 1");
  create("monthly", "SELECT date_trunc('month', day) AS month, union_of(seen) AS seen FROM daily GROUP BY 1");
  run("INSERT INTO event VALUES ('2024-01-20 10:10', 99)");
  refresh("hourly");
  run("INSERT INTO event VALUES ('2024-01-20 10:20', 98)");
  const std::string billed = "SELECT sum(rows_read) FROM pgtrickle.pg_stat_stream_tables";
  refresh("monthly");
  run("INSERT INTO event VALUES ('2024-01-21 10:20', 97)");
  const auto before = number(billed);
  EXPECT_TRUE(refreshes("monthly"));
  EXPECT_LT(number(billed) - before, 100);
  EXPECT_EQ(value("SELECT seen[12:] FROM monthly WHERE month = '2024-01-01'"), "{97,98,99}");
}

TEST_F(CombinedStates, OutlastPartitionsAndKeepFrozenRows) {
  run(R"(CREATE TABLE event(day date, g int, v int) PARTITION BY RANGE (day);
         CREATE TABLE old PARTITION OF event FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
         CREATE TABLE rest PARTITION OF event FOR VALUES FROM ('2020-01-01') TO (MAXVALUE);
         INSERT INTO event SELECT '2019-01-01', i % 2, 100 + i FROM generate_series(1, 4) i;
         INSERT INTO event SELECT '2999-01-01', i % 2, i % 3 FROM generate_series(1, 300) i)");
  create("by_group",
         "SELECT g, distinct_of(v), mean(v), tally(*) FILTER (WHERE v > 100), sum(v) FROM event GROUP BY g");
  run(R"(SELECT pgtrickle.create_stream_table('daily', 'SELECT day, distinct_of(v) FROM event GROUP BY 1', 'manual',
                                              frozen_where => 'day < current_date'))");
  for (const char* change :
       {"INSERT INTO event VALUES ('2019-01-01', 1, 7), ('2999-01-01', 1, 8)", "DROP TABLE old"}) {
    run(change);
    for (const char* table : {"by_group", "daily"}) {
      EXPECT_LT(cost_of_refresh(table), kFewRows) << table << ": " << change;
      EXPECT_EQ(last_action(db(), table), "DIFFERENTIAL");
    }
    EXPECT_TRUE(is_right("by_group"));
  }
  run("DELETE FROM event WHERE v = 0");
  EXPECT_TRUE(refreshes("by_group"));
  refresh("daily");
  EXPECT_EQ(run("TABLE daily ORDER BY 1"), (Rows{"2019-01-01|{101,102,103,104}", "2999-01-01|{1,2,8}"}));
}

TEST_F(CombinedStates, AnUpdateOfTheirExtensionIsAGap) {
  if (!db().is_true("SELECT count(*) = 1 FROM pg_available_extension_versions WHERE name = 'citext' AND "
                    "version = '1.5'"))
    GTEST_SKIP() << "the server lacks citext";
  run("CREATE EXTENSION citext VERSION '1.5'; ALTER EXTENSION citext ADD AGGREGATE mean(numeric)");
  create("means", "SELECT g, mean(v) FROM src GROUP BY g");
  run("INSERT INTO src VALUES (101, 1, 1)");
  EXPECT_TRUE(refreshes("means"));
  connect().run("ALTER EXTENSION citext UPDATE");
  EXPECT_TRUE(refreshes("means", "REINITIALIZE"));
  run("INSERT INTO src VALUES (102, 1, 1)");
  EXPECT_TRUE(refreshes("means"));
}

TEST_F(CombinedStates, SupportFunctionsRunAsTheOwnerAndAreWatched) {
  Session owner = connect_as_new_role("sketcher");
  run("GRANT SELECT, TRIGGER ON src TO sketcher");
  owner.run(R"(
      CREATE TABLE bonus AS SELECT 0 AS n;
      CREATE FUNCTION checked(int, int) RETURNS int LANGUAGE plpgsql STRICT AS
        $$ BEGIN ASSERT current_user = 'sketcher'; IF $1 + $2 > 9000 THEN CREATE TEMP TABLE left_behind(); END IF;
                 RETURN $1 + $2; END $$;
      CREATE AGGREGATE total(int) (SFUNC = int4pl, STYPE = int, COMBINEFUNC = checked);
      CREATE FUNCTION with_bonus(int) RETURNS int LANGUAGE sql AS 'SELECT $1 + n FROM bonus';
      CREATE AGGREGATE paid(int) (SFUNC = int4pl, STYPE = int, COMBINEFUNC = int4pl, FINALFUNC = with_bonus))");
  for (const std::string name : {"total", "paid"}) {
    remember(name + "s", fmt::format("SELECT g, {}(v) FROM src GROUP BY g", name));
    owner.run(create_call(name + "s", fmt::format("SELECT g, {}(v) FROM src GROUP BY g", name)));
  }
  run("INSERT INTO src VALUES (101, 1, 1)");
  EXPECT_TRUE(refreshes("totals"));
  run("INSERT INTO src VALUES (102, 1, 9000)");
  EXPECT_TRUE(refreshes("totals", "FULL"));
  EXPECT_THAT(value("SELECT refresh_reason FROM pgtrickle.get_refresh_history('totals', 1)"),
              HasSubstr("security-restricted"));
  run("UPDATE bonus SET n = 5");
  EXPECT_TRUE(refreshes("paids", "REINITIALIZE"));
  EXPECT_THAT(value("SELECT refresh_reason FROM pgtrickle.get_refresh_history('paids', 1)"),
              HasSubstr("with_bonus() is part of an aggregate, but reads public.bonus"));
}

TEST_F(CombinedStates, OnlyTheirOwnAggregateReadsThem) {
  const auto result = [](const std::string& state, const std::string& type, const std::string& aggregate) {
    return fmt::format("SELECT pgtrickle_store.result_of({}, NULL::{}, {}) FROM src", state, type, aggregate);
  };
  const std::string mean = "'mean(numeric)'::regprocedure, NULL::numeric";
  const std::string of_mean = "pgtrickle_store.state_of(1, 'mean(numeric)'::regprocedure, v::numeric)";
  EXPECT_EQ(value(result(of_mean, "numeric", mean)), value("SELECT avg(v) FROM src"));
  EXPECT_TRUE(fails(db(), result(of_mean, "text", mean), "42804"));
  EXPECT_TRUE(fails(db(), result(of_mean, "bigint", "'tally()'::regprocedure"), "22000"));
  EXPECT_TRUE(
      fails(db(), result(of_mean + "::text::pgtrickle_store.aggregate_state", "numeric", mean), "22000"));
  for (const char* other :
       {"'mean(numeric)'::regprocedure, 1", "'abs(int)'::regprocedure, 1", "0::regprocedure"})
    EXPECT_TRUE(fails(db(), result("NULL", "numeric", other), "42809")) << other;
  run("REVOKE EXECUTE ON FUNCTION mean FROM PUBLIC; GRANT SELECT ON src TO PUBLIC");
  Session other = connect_as_new_role("not_a_sketcher");
  EXPECT_TRUE(fails(other, result(of_mean, "numeric", mean), "42501"));
  const std::string added = value("SELECT 'added(int)'::regprocedure::oid") + "::regprocedure, 1";
  other.run(result("NULL", "int", added));
  for (const char* revocation :
       {"CREATE SCHEMA hidden; ALTER AGGREGATE added(int) SET SCHEMA hidden",
        "GRANT USAGE ON SCHEMA hidden TO PUBLIC; REVOKE EXECUTE ON FUNCTION plus FROM PUBLIC;"
        "ALTER AGGREGATE hidden.added(int) OWNER TO not_a_sketcher"}) {
    run(revocation);
    EXPECT_TRUE(fails(other, result("NULL", "int", added), "42501")) << revocation;
  }
}

TEST_F(CombinedStates, AreRebuiltAfterARestore) {
  const std::string query = "SELECT g, mean(v), distinct_of(v % 3) FROM src GROUP BY g";
  create("means", query);
  run("CREATE DATABASE restored_states");
  shell(fmt::format("pg_dump '{}' | psql --no-psqlrc --set=ON_ERROR_STOP=1 '{}'", conninfo(),
                    cluster().conninfo("restored_states")));
  {
    Session restored = cluster().connect("restored_states");
    EXPECT_TRUE(eventually([&] {
      restored.run("INSERT INTO src SELECT max(id) + 1, 1, 7 FROM src; " + refresh_call("means"));
      return AssertionResult(last_action(restored, "means") == "DIFFERENTIAL");
    }));
    EXPECT_TRUE(equals_query(restored, "means", query));
  }
  run("DROP DATABASE restored_states WITH (FORCE)");
}

}  // namespace
}  // namespace pg_trickle::test
