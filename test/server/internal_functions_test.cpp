// Every function in pgtrickle_store gives an error or a harmless result, however it is called.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class InternalFunctions : public DatabaseTest {
 protected:
  // `calls` has a row for each function and each choice of values for its first three arguments.
  static constexpr const char* kCalls = R"(
      CREATE TABLE samples(type regtype, sample text);
      INSERT INTO samples VALUES
        ('int', '1'), ('int', '(-2147483648)::int'), ('numeric', '1.5'), ('numeric', '''NaN''::numeric'),
        ('text', '''a''::text'), ('bigint[]', '''{}''::bigint[]'), ('bigint[]', '''{1,NULL,3}''::bigint[]'),
        ('bigint[]', '''{{-1,2},{3,4}}''::bigint[]'), ('anyelement', '1'), ('anyelement', '''a''::text'),
        ('"any"', '''a'''), ('"any"', 'ROW(1, point(1, 1))'), ('"any"', 'VARIADIC ARRAY[1, NULL]');
      CREATE VIEW functions AS
        SELECT oid::regproc AS name, prorettype::regtype AS result, proargtypes::regtype[] AS types, pronargs
        FROM pg_proc WHERE pronamespace = 'pgtrickle_store'::regnamespace;
      CREATE FUNCTION samples_of(regtype) RETURNS SETOF text LANGUAGE sql AS $$
        SELECT sample FROM samples WHERE type = $1 UNION ALL SELECT CASE WHEN $1 IS NOT NULL THEN 'NULL' END $$;
      CREATE VIEW calls AS
        SELECT f.*, a, b, c, concat_ws(', ', a, b, c) || repeat(', NULL', pronargs - 3) AS arguments
        FROM functions f, samples_of(types[0]) a, samples_of(types[1]) b, samples_of(types[2]) c)";

  void SetUp() override {
    DatabaseTest::SetUp();
    connect_as_new_role("caller");
    run(kCalls);
    run("CREATE TABLE t(n int); INSERT INTO t VALUES (1); ALTER TABLE t OWNER TO caller");
    create("total", "SELECT sum(n) FROM t");
  }

  // The role can be dropped only once the server has recovered from a crash.
  void TearDown() override {
    EXPECT_TRUE(eventually([&] { return AssertionResult(connect().is_true("SELECT true")); }));
    DatabaseTest::TearDown();
  }

  // Runs each script that `generator` returns, as two kinds of role, in a transaction that is rolled back.
  void expect_to_survive(const std::string& generator) {
    const Rows scripts = run(generator);
    ASSERT_FALSE(scripts.empty());
    for (const char* role : {"caller", "postgres"}) {
      Session session = connect(role);
      for (const std::string& script : scripts) {
        try {
          session.run("BEGIN; " + script);
        } catch (const SqlError& error) {
          ASSERT_FALSE(error.sqlstate.starts_with("08")) << error.what();
        }
        session.run("ROLLBACK");
      }
    }
    run("INSERT INTO t VALUES (2)");
    EXPECT_TRUE(refreshes("total"));
  }
};

TEST_F(InternalFunctions, SurviveDirectCalls) {
  expect_to_survive(R"(SELECT format(shape, name, arguments) FROM calls,
                       unnest(ARRAY['SELECT %s(%s) IS NULL', 'SELECT FROM %s(%s)', 'SELECT %s(%s) OVER () FROM t']) shape)");
}

// The serial column makes a sequence first, so that event triggers' functions have a command to report.
TEST_F(InternalFunctions, SurviveCallsFromAColumnDefault) {
  expect_to_survive(R"(SELECT format('CREATE TEMP TABLE mine AS SELECT 1 AS n;
                                      ALTER TABLE mine ADD id serial, ADD x bool DEFAULT (%s(%s) IS NULL);
                                      INSERT INTO mine VALUES (2)', name, arguments) FROM calls)");
}

TEST_F(InternalFunctions, SurviveCallsFromAnotherEventTrigger) {
  expect_to_survive(R"(
      SELECT format('CREATE FUNCTION relay() RETURNS event_trigger LANGUAGE plpgsql AS
                       $$ BEGIN PERFORM %s() IS NULL; END $$;
                     CREATE EVENT TRIGGER mine ON %s EXECUTE FUNCTION %s();
                     CREATE TABLE mine(n int); ALTER TABLE mine ALTER n TYPE bigint; DROP TABLE mine',
                    name, event, called)
      FROM functions, unnest(ARRAY['ddl_command_start', 'ddl_command_end', 'sql_drop', 'table_rewrite']) event,
           unnest(ARRAY['relay', name::text]) called
      WHERE pronargs = 0)");
}

TEST_F(InternalFunctions, SurviveAsAUsersTriggers) {
  expect_to_survive(R"(
      SELECT format('CREATE TEMP TABLE mine AS TABLE t; CREATE VIEW shown AS TABLE t;
                     CREATE TRIGGER mine %s %s ON %s FOR EACH %s EXECUTE FUNCTION %s(%s); %s',
                    timing, event, target, level, name, arguments, format(statement, target))
      FROM functions, unnest(ARRAY['', '''x'', 0']) arguments, unnest(ARRAY['ROW', 'STATEMENT']) level,
           (VALUES ('BEFORE', 't'), ('AFTER', 't'), ('AFTER', 'mine'), ('INSTEAD OF', 'shown')) places(timing, target),
           (VALUES ('INSERT', 'INSERT INTO %s VALUES (1)'), ('UPDATE', 'UPDATE %s SET n = 2'),
                   ('DELETE', 'DELETE FROM %s'), ('TRUNCATE', 'TRUNCATE %s')) events(event, statement)
      WHERE result = 'trigger'::regtype)");
}

TEST_F(InternalFunctions, SurviveAsAUsersOperators) {
  expect_to_survive(R"(
      SELECT format('CREATE OPERATOR ### (FUNCTION = %s, RIGHTARG = %s); SELECT ### %s', name, types[0], a)
      FROM calls WHERE pronargs = 1
      UNION ALL
      SELECT format('CREATE OPERATOR ### (FUNCTION = %s, LEFTARG = %s, RIGHTARG = %s); SELECT %s ### %s',
                    name, types[0], types[1], a, b)
      FROM calls WHERE pronargs = 2)");
}

TEST_F(InternalFunctions, SurviveInAUsersAggregates) {
  expect_to_survive(R"(
      SELECT format('CREATE AGGREGATE mine(%s) (SFUNC = %s, STYPE = %s %s); SELECT mine(%s) %s FROM generate_series(1, 3)',
                    coalesce(nullif(array_to_string(types[1:], ', '), ''), '*'), name,
                    CASE WHEN pronargs = 1 THEN result ELSE types[0] END,
                    ', INITCOND = ' || substring(a FROM '''.*'''), coalesce(nullif(concat_ws(', ', b, c), ''), '*'), frame)
      FROM calls, unnest(ARRAY['', 'OVER (ROWS 1 PRECEDING)']) frame WHERE pronargs BETWEEN 1 AND 3
      UNION ALL
      SELECT format('CREATE AGGREGATE mine(int) (SFUNC = int4pl, STYPE = int, FINALFUNC = %s); SELECT mine(n) FROM t', name)
      FROM functions)");
}

}  // namespace
}  // namespace pg_trickle::test
