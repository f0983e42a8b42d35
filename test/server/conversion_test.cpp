// A conversion leaves every reader with what they had, or is refused.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Conversion : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(CREATE TABLE t(g int, n int, s text, day date, at timestamptz, f float8, span interval, doc jsonb);
           INSERT INTO t VALUES (1, 1, 'a', '2026-03-01', '2026-03-01 23:30+00', 0.1, '1 day', '{}'),
                                (2, 5, 'b', '2026-04-02', '2026-04-02 01:00+00', 0.2, '2 hours', '{}'))");
  }

  static constexpr const char* kConvert = "SELECT pgtrickle.convert_view('v', 'AUTO', 'manual')";

  void expect_refused(const std::string& query, const std::string& reason) {
    run("CREATE VIEW v AS " + query);
    EXPECT_TRUE(fails(db(), kConvert, "0A000", reason)) << query;
    run(value("SELECT relkind FROM pg_class WHERE relname = 'v'") == "v" ? "DROP VIEW v" : "DROP TABLE v");
  }
  // For a reader whose settings are all different.
  void expect_kept(const std::string& query) {
    SCOPED_TRACE(query);
    run("CREATE VIEW v AS " + query);
    EXPECT_NO_THROW(run(kConvert));
    Session reader = connect();
    reader.run(
        "SET TimeZone = 'Asia/Kolkata'; SET DateStyle = 'German'; SET IntervalStyle = 'iso_8601';"
        "SET extra_float_digits = -3");
    EXPECT_TRUE(equals_query(reader, "v", query));
    run(value("SELECT relkind FROM pg_class WHERE relname = 'v'") == "v" ? "DROP VIEW v" : "DROP TABLE v");
  }
  void define(const std::string& signature, const std::string& language, const std::string& body) {
    run(fmt::format("CREATE FUNCTION {} IMMUTABLE LANGUAGE {} AS {}", signature, language, literal(body)));
  }
};

TEST_F(Conversion, AnOrderIsRefused) {
  run("CREATE VIEW sorted AS SELECT g, n FROM t ORDER BY n DESC");
  for (const char* query :
       {"SELECT g, sum(n) FROM t GROUP BY g ORDER BY 2", "SELECT g FROM t ORDER BY n LIMIT 5",
        "SELECT DISTINCT ON (g) g, n FROM t ORDER BY g, n", "SELECT g FROM sorted WHERE n > 0",
        "SELECT s FROM sorted JOIN t USING (g)", "WITH w AS (TABLE sorted) SELECT * FROM (TABLE w) s",
        "(SELECT g FROM t ORDER BY n) UNION ALL SELECT 0"})
    expect_refused(query, "have an order");
}

TEST_F(Conversion, AnOrderThatOnlyChoosesOrListsIsKept) {
  for (const char* query :
       {"SELECT g FROM t ORDER BY n DESC LIMIT 1",
        "SELECT string_agg(s, '') FROM (TABLE t ORDER BY n DESC) o",
        "SELECT g, rank() OVER (ORDER BY n), ARRAY(SELECT n FROM t ORDER BY n) FROM t",
        "SELECT g, m FROM t JOIN (SELECT DISTINCT ON (g) g, n AS m FROM t ORDER BY g, n) o USING (g)"})
    expect_kept(query);
}

TEST_F(Conversion, ASettingThatTheResultDependsOnIsRefused) {
  const std::map<std::string, Rows> uses{
      {"TimeZone",
       {"at::date", "date_trunc('day', at)", "date_trunc('month', day)", "extract(hour FROM at)",
        "at + interval '1 day'", "at + span", "at > day", "day = current_date", "to_char(at, 'YYYY')",
        "jsonb_build_object('at', at)", "(SELECT json_agg(r) FROM (SELECT at) r)", "age(at, at)",
        "count(*) OVER (ORDER BY at RANGE '1 day' PRECEDING)"}},
      {"DateStyle",
       {"day::text", "s || day", "concat(s, day)", "(doc ->> 'day')::date",
        "(SELECT d FROM jsonb_to_record(doc) r(d date))"}},
      {"IntervalStyle", {"span::text"}},
      {"extra_float_digits", {"f::text"}},
      {"bytea_output", {"sha256('')::text"}},
      {"lc_time", {"to_char(day::timestamp, 'TMMonth')"}},
      {"lc_numeric", {"to_char(n, '9G999')"}},
      {"lc_monetary", {"n::money"}},
      {"default_text_search_config", {"to_tsvector(s)"}}};
  for (const auto& [setting, expressions] : uses) {
    for (const std::string& expression : expressions)
      expect_refused(fmt::format("SELECT {} AS x FROM t", expression), setting);
  }
}

TEST_F(Conversion, ASettingThatCannotMatterIsNoObstacle) {
  expect_kept("SELECT day, sum(n), max(at), avg(f) FROM t WHERE at > '2026-01-01' GROUP BY day");
  expect_kept(
      "SELECT date_trunc('month', day)::date AS month, to_char(day, 'YYYY-MM'), sum(n) FROM t GROUP BY 1, 2");
  expect_kept(R"(SELECT (at AT TIME ZONE 'UTC')::date AS a, date_trunc('day', at, 'Asia/Tokyo') AS b,
                        extract(epoch FROM at) AS c, at + n * interval '1 hour' AS d, at < now() AS e, s || n AS f,
                        to_char(n, 'FM000') AS g, to_tsvector('english', s) AS h, (doc ->> 'n')::int AS i,
                        to_json(day) AS j, day + span AS k, length(s) FROM t)");
  expect_kept(
      "SELECT json_agg(r ORDER BY g) AS a, json_agg(s ORDER BY (SELECT max(at) FROM t), g) AS b "
      "FROM (SELECT g, s, day FROM t) r");
}

TEST_F(Conversion, AFunctionThatAsksWhoReadsIsRefusedWhateverItsLabel) {
  define("in_sql() RETURNS text", "sql", "SELECT current_setting('app.tenant', true)");
  define("in_plpgsql() RETURNS text", "plpgsql", "BEGIN RETURN CURRENT_USER; END");
  define("nested() RETURNS text", "plpgsql", "BEGIN RETURN public.\"in_sql\"(); END");
  define("dynamic() RETURNS text", "plpgsql",
         "DECLARE r text; BEGIN EXECUTE 'SELECT 1' INTO r; RETURN r; END");
  define("reads() RETURNS int", "plpgsql", "BEGIN RETURN (SELECT max(n) FROM t); END");
  define("renamed(text) RETURNS text", "internal", "show_config_by_name");
  define("by_default(who name DEFAULT current_user) RETURNS name", "sql", "SELECT who");
  define("step(text, text) RETURNS text", "sql", "SELECT nested()");
  define("day_of(timestamptz) RETURNS date", "sql", "SELECT $1");
  define("hour_of(at timestamptz) RETURNS int", "plpgsql", "BEGIN RETURN extract(hour FROM at); END");
  run(R"(CREATE FUNCTION atomic() RETURNS text IMMUTABLE RETURN nested();
         CREATE OPERATOR ### (function = step, leftarg = text, rightarg = text);
         CREATE AGGREGATE folded(text) (sfunc = step, stype = text);
         CREATE FUNCTION unmarked(text, text) RETURNS text RETURN $2 || current_user;
         CREATE AGGREGATE signed(text) (sfunc = unmarked, stype = text);
         CREATE FUNCTION dice(text, text) RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN random(); END';
         CREATE AGGREGATE thrown(text) (sfunc = dice, stype = text))");
  for (const char* call :
       {"in_sql()", "in_plpgsql()", "nested()", "atomic()", "dynamic()", "reads()", "renamed('role')",
        "by_default()", "s ### s", "folded(s)", "signed(s)", "thrown(s)", "day_of(at)", "hour_of(at)"})
    expect_refused(fmt::format("SELECT {} AS x FROM t", call), "who reads it");
  for (const char* source : {"pg_stat_activity", "pg_settings", "pg_stats", "information_schema.tables"})
    expect_refused(fmt::format("SELECT count(*) FROM {}", source), "who reads it");
}

TEST_F(Conversion, AFunctionOfItsArgumentsAloneIsNoObstacle) {
  define("twice(anyelement) RETURNS anyelement", "sql", "SELECT $1 + $1");
  define("label(n int) RETURNS text", "plpgsql",
         "BEGIN /* for the user */ IF n > 1 THEN RETURN format('user %s', twice(n)); END IF; RETURN 'n' || "
         "n; END");
  define("utc_day(at timestamptz) RETURNS date SET TimeZone = 'UTC'", "plpgsql", "BEGIN RETURN at; END");
  expect_kept("SELECT twice(n), label(n), utc_day(at) FROM t");
}

TEST_F(Conversion, WhatIsReadOrCheckedInTheReadersSessionIsRefused) {
  define("late(x timestamptz) RETURNS bool", "sql", "SELECT x >= '2026-03-02'");
  define("shifted(x int) RETURNS date", "sql", "SELECT date '01/02/2026' + x");
  define("within(x date) RETURNS bool", "sql", "SELECT x <@ '[2026-01-01,01/02/2027)'::daterange");
  define("after(x date) RETURNS bool", "plpgsql", "BEGIN RETURN x >= '01/02/2026'; END");
  define("start(d date) RETURNS numeric", "plpgsql",
         "BEGIN RETURN extract(epoch FROM date_trunc('month', d)); END");
  define("month(x timestamp) RETURNS int", "plpgsql", "BEGIN RETURN length(to_char(x, 'TMMonth')); END");
  run("CREATE DOMAIN mine AS text CHECK (VALUE <> current_user); CREATE DOMAIN ours AS mine");
  define("checked(x text) RETURNS text", "plpgsql", "DECLARE y ours = x; BEGIN RETURN y; END");
  define("listed() RETURNS int", "plpgsql",
         "BEGIN RETURN (SELECT max(n) FROM (SELECT 1) one, ONLY public.t); END");
  const std::map<std::string, std::string> reasons{
      {"late(at)", "TimeZone"},       {"shifted(n)", "DateStyle"},
      {"within(day)", "DateStyle"},   {"after(day)", "DateStyle"},
      {"start(day)", "TimeZone"},     {"month(day)", "lc_time"},
      {"s::ours", "current user"},    {"checked(s)", "current user"},
      {"listed()", "reads public.t"}, {"at AT TIME ZONE 'IST'", "timezone_abbreviations"}};
  for (const auto& [call, reason] : reasons)
    expect_refused(fmt::format("SELECT {} AS x FROM t", call), reason);
}

TEST_F(Conversion, PlainLiteralsPatternsAndNamesAreNoObstacle) {
  define("late(x timestamptz) RETURNS bool", "sql",
         "SELECT x - interval '-1 hour' BETWEEN '2026-03-02 00:00+00' AND 'infinity'");
  define("words(x text) RETURNS int", "sql",
         "SELECT length(to_tsvector('english', x)) + cardinality('{1}'::int[])");
  define("after(x date) RETURNS bool", "plpgsql", "BEGIN RETURN x >= '2026-03-02'; END");
  define("scaled(t int, d date) RETURNS numeric", "plpgsql",
         "BEGIN RETURN CASE WHEN 0 IS DISTINCT FROM t THEN t * extract(year FROM d) END; END");
  define("padded(t text) RETURNS text", "plpgsql",
         "BEGIN RETURN to_char(1, 'FM000') || trim(both FROM t); END");
  run("CREATE DOMAIN positive AS int CHECK (VALUE > 0)");
  expect_kept("SELECT late(at), words(s), after(day), scaled(n, day), padded(s), n::positive FROM t");
}

TEST_F(Conversion, ADateThatNeverMeetsAZoneIsNoObstacle) {
  define("cast_first(d date) RETURNS date", "plpgsql", "BEGIN RETURN date_trunc('month', d::timestamp); END");
  define("cast_back(d date) RETURNS date", "plpgsql", "BEGIN RETURN date_trunc('month', d)::date; END");
  define("local(d date, t timestamp) RETURNS bool", "plpgsql",
         "DECLARE u timestamp = d; BEGIN RETURN date_trunc('day', t) > date_trunc('day', u); END");
  define(
      "counted(d date, n int) RETURNS date", "plpgsql",
      "BEGIN RETURN (SELECT max(d + i + j) FROM generate_series(1, n) i, generate_series(n, 9, 2) j); END");
  define("days(d date) RETURNS numeric", "plpgsql",
         "BEGIN RETURN (SELECT max(extract(epoch FROM x)) FROM generate_series(d, d + 1, '1 day') x); END");
  expect_refused("SELECT days(day) FROM t", "TimeZone");
  expect_kept("SELECT cast_first(day), cast_back(day), local(day, day), counted(day, n) FROM t");
}

TEST_F(Conversion, AFunctionThatAReaderMayNotExecuteIsRefused) {
  Session reader = connect_as_new_role("masked_reader");
  define("unmask(text) RETURNS text", "sql", "SELECT upper($1)");
  run("REVOKE EXECUTE ON FUNCTION unmask FROM PUBLIC; CREATE VIEW v AS SELECT unmask(s) FROM t;"
      "CREATE VIEW above AS TABLE v");
  for (const char* granted : {"SELECT ON v", "SELECT (unmask) ON v", "SELECT ON above"}) {
    run(fmt::format("GRANT {} TO masked_reader", granted));
    EXPECT_TRUE(fails(db(), kConvert, "0A000", "masked_reader may not execute")) << granted;
    run("REVOKE ALL ON v, above FROM masked_reader");
  }
  run("GRANT SELECT ON v TO masked_reader; GRANT EXECUTE ON FUNCTION unmask TO masked_reader");
  run(kConvert);
  EXPECT_EQ(reader.value("SELECT max(unmask) FROM v"), "B");
}

TEST_F(Conversion, APublicationThatWouldIncludeItIsRefused) {
  run("CREATE VIEW v AS SELECT sum(n) FROM t; CREATE MATERIALIZED VIEW m AS TABLE v");
  for (const char* scope : {"ALL TABLES", "TABLES IN SCHEMA public"}) {
    run(fmt::format("CREATE PUBLICATION feed FOR {}", scope));
    EXPECT_TRUE(fails(db(), kConvert, "0A000", "publication feed"));
    EXPECT_TRUE(fails(db(), "SELECT pgtrickle.convert_materialized_view('m')", "0A000", "publication feed"));
    run("DROP PUBLICATION feed");
  }
  run("CREATE PUBLICATION feed FOR TABLE t");
  EXPECT_NO_THROW(run(kConvert));
}

TEST_F(Conversion, NobodyGainsAPrivilege) {
  Session all = connect_as_new_role("granted_all");
  Session second = connect_as_new_role("granted_on");
  for (const std::string kind : {"VIEW", "MATERIALIZED VIEW"}) {
    run(
        fmt::format("CREATE {} v AS SELECT g, sum(n) FROM t GROUP BY g; GRANT ALL ON v TO granted_all WITH "
                    "GRANT OPTION; GRANT TRUNCATE, REFERENCES (g) ON v TO PUBLIC",
                    kind));
    all.run("GRANT TRIGGER, SELECT (g), REFERENCES (sum) ON v TO granted_on");
    run(kind == "VIEW" ? kConvert : "SELECT pgtrickle.convert_materialized_view('v', 'manual')");
    EXPECT_EQ(value(R"(SELECT bool_or(has_table_privilege(role, 'v', 'DELETE, TRUNCATE, TRIGGER') OR
                                      has_any_column_privilege(role, 'v', 'INSERT, UPDATE, REFERENCES'))
                       FROM unnest('{granted_all,granted_on}'::name[]) role)"),
              "f");
    EXPECT_TRUE(all.is_true("SELECT has_table_privilege('v', 'SELECT WITH GRANT OPTION')"));
    EXPECT_EQ(second.number("SELECT count(g) FROM v"), 2);
    run("DROP TABLE v");
  }
}

TEST_F(Conversion, MaterializedViewsThatWereNeverFilledAreConvertedFromTheTop) {
  run(R"(CREATE MATERIALIZED VIEW low AS SELECT g, sum(n) AS n FROM t GROUP BY g WITH NO DATA;
         CREATE VIEW between_them AS TABLE low;
         CREATE MATERIALIZED VIEW middle AS TABLE between_them WITH NO DATA;
         CREATE MATERIALIZED VIEW top AS SELECT sum(n) FROM middle WITH NO DATA)");
  remember("top", "SELECT sum(n)::numeric FROM t");
  for (const char* name : {"top", "middle", "low"}) {
    run(fmt::format("SELECT pgtrickle.convert_materialized_view('{}', 'manual')", name));
    EXPECT_TRUE(is_right("top")) << name;
  }
  EXPECT_TRUE(refreshes("top", ""));
  run("INSERT INTO t(g, n) VALUES (3, 4)");
  EXPECT_TRUE(refreshes("top"));
}

}  // namespace
}  // namespace pg_trickle::test
