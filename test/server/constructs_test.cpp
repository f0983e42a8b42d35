// Each construct of SQL that is maintained by deltas, through one series of changes.
#include <array>

#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

constexpr const char* kConstructTables = R"(
  SET timezone = 'UTC';
  CREATE TABLE team(k int PRIMARY KEY, name text, tags text[]);
  CREATE TABLE a(k int, dropped int, x int, at timestamptz);
  ALTER TABLE a DROP dropped;
  CREATE TABLE b(k int, y int);
  CREATE AGGREGATE product(numeric) (sfunc = numeric_mul, stype = numeric);
  INSERT INTO team VALUES (1, 'red', '{p,q}'), (2, 'blue', '{}'), (3, 'red', NULL);
  INSERT INTO a VALUES (1, 1, '2024-03-01 01:00Z'), (1, 1, '2024-03-01 23:00Z'), (2, 5, '2024-03-02 12:00Z'),
    (4, NULL, NULL), (NULL, 3, NULL);
  INSERT INTO b VALUES (2, 5), (2, 2), (5, 1))";

// Each step changes every table, and the writer's time zone is not the stream tables'.
constexpr std::array kConstructChanges{
    // First matches, several at once.
    R"(INSERT INTO b VALUES (1, 1), (1, 1), (1, 4);
       INSERT INTO a VALUES (3, 2, '2024-03-02 22:30Z'), (2, 5, '2024-03-02 00:30Z');
       INSERT INTO team VALUES (4, 'green', '{q,q,r}'))",
    // One of two duplicates goes, and NULLs arrive.
    R"(DELETE FROM b WHERE ctid = (SELECT min(ctid) FROM b WHERE (k, y) = (1, 1));
       INSERT INTO b VALUES (NULL, NULL), (3, NULL);
       UPDATE a SET k = k + 1, x = x + 3, at = at + '2 hours' WHERE k IN (2, 4);
       UPDATE team SET name = 'blue', tags = '{q,q,s}' WHERE k = 1;
       UPDATE team SET k = 5 WHERE k = 3)",
    // Last matches and extremes go.
    R"(DELETE FROM b WHERE k = 1 OR y IS NULL;
       DELETE FROM a WHERE x = 8 OR k IS NULL;
       DELETE FROM team WHERE k = 2)",
    R"(DELETE FROM b;
       INSERT INTO a VALUES (NULL, NULL, NULL), (5, 0, '2024-03-01 20:00Z');
       INSERT INTO team VALUES (2, NULL, '{NULL}'))",
    R"(DELETE FROM a;
       INSERT INTO b VALUES (4, 4), (NULL, 2);
       DELETE FROM team WHERE k = 1)",
};

class Constructs : public DatabaseTest {
 protected:
  void expect_maintained(const std::vector<std::string>& queries) {
    run(kConstructTables);
    std::map<std::string, std::string> created;
    for (const std::string& query : queries) {
      const std::string name = fmt::format("construct_{}", created.size());
      EXPECT_NO_THROW({
        create(name, query);
        created[name] = query;
      });
    }
    Session writer = connect();
    writer.run("SET timezone = 'Pacific/Auckland'");
    for (const char* change : kConstructChanges) {
      writer.run(change);
      for (const auto& table : created) {
        SCOPED_TRACE(table.second + "\nafter " + change);
        EXPECT_NO_THROW(EXPECT_TRUE(refreshes(table.first)));
      }
    }
  }
};

TEST_F(Constructs, OuterJoins) {
  expect_maintained({
      "SELECT a.k, x, y FROM a LEFT JOIN b ON a.k = b.k AND y >= x",
      "SELECT k, x, y FROM a RIGHT JOIN b USING (k)",
      "SELECT k, x, y FROM a NATURAL FULL JOIN b",
      "SELECT name, x, coalesce(y, -1) FROM team LEFT JOIN a USING (k) LEFT JOIN b ON y = x",
      "SELECT k, name, x, y FROM team FULL JOIN a USING (k) FULL JOIN b USING (k)",
      "SELECT name, count(x), sum(x) FROM team LEFT JOIN a USING (k) GROUP BY name",
      R"(WITH low AS (SELECT k, min(x) FROM a GROUP BY k), size AS (SELECT k, count(*) FROM a GROUP BY k)
         SELECT k, min, count FROM team LEFT JOIN low USING (k) LEFT JOIN size USING (k))",
  });
}

TEST_F(Constructs, SubqueriesAsConditions) {
  expect_maintained({
      "SELECT k FROM a WHERE EXISTS (SELECT FROM b WHERE b.k = a.k)",
      "SELECT k FROM a WHERE NOT EXISTS (SELECT FROM b WHERE b.k = a.k AND y > x)",
      "SELECT x FROM a WHERE k IN (SELECT k FROM b)",
      "SELECT x FROM a WHERE k NOT IN (SELECT k FROM b)",
      "SELECT x FROM a WHERE x < ANY (SELECT y FROM b WHERE b.k = a.k)",
      "SELECT x FROM a WHERE x >= ALL (SELECT y FROM b)",
      "SELECT x FROM a WHERE x = 3 OR EXISTS (SELECT FROM b WHERE b.k = a.k)",
      "SELECT name FROM team WHERE k IN (SELECT k FROM a WHERE NOT EXISTS (SELECT FROM b WHERE y = x))",
      "SELECT k, sum(x) FROM a GROUP BY k HAVING sum(x) > (SELECT min(y) FROM b)",
      "SELECT name, x FROM team JOIN a ON a.k = team.k AND x IN (SELECT y FROM b)",
  });
}

TEST_F(Constructs, SubqueriesAsValues) {
  expect_maintained({
      "SELECT k, (SELECT count(*) FROM b WHERE b.k = a.k) FROM a",
      "SELECT x - (SELECT avg(y) FROM b) AS excess FROM a",
      "SELECT k, ARRAY(SELECT y FROM b WHERE b.k = team.k ORDER BY y) FROM team",
      "SELECT k, CASE WHEN x IN (SELECT y FROM b) THEN (SELECT name FROM team WHERE team.k = a.k) END FROM a",
      "SELECT (SELECT name FROM team WHERE team.k = a.k), count(*) FROM a GROUP BY 1",
  });
}

TEST_F(Constructs, LateralAndSetReturningFunctions) {
  expect_maintained({
      "SELECT k, total FROM team, LATERAL (SELECT sum(x) AS total FROM a WHERE a.k = team.k) s",
      R"(SELECT k, y FROM team
         LEFT JOIN LATERAL (SELECT y FROM b WHERE b.k = team.k ORDER BY y LIMIT 1) least ON true)",
      "SELECT k, tag FROM team CROSS JOIN unnest(tags) tag",
      "SELECT k, tag, place FROM team LEFT JOIN unnest(tags) WITH ORDINALITY u(tag, place) ON true",
      "SELECT k, generate_series(1, x) FROM a",
      "SELECT k, (jsonb_each(jsonb_build_object('name', name, 'tags', tags))).* FROM team",
      "SELECT (unnest(to_tsvector(name))).lexeme, count(*) FROM team GROUP BY 1",
  });
}

TEST_F(Constructs, WholeRows) {
  expect_maintained({
      "SELECT k, b, b IS NULL AS empty, to_jsonb(a) FROM a FULL JOIN b USING (k)",
      "SELECT k, jsonb_agg(b ORDER BY y) FROM team LEFT JOIN b USING (k) GROUP BY k",
      "SELECT name, count(a.*) AS of_a, count(b.*) AS of_b FROM team LEFT JOIN a USING (k) LEFT JOIN b USING "
      "(k) GROUP BY name",
      "SELECT to_jsonb(team), count(x), (SELECT to_jsonb(team) ->> 'name') AS name FROM team LEFT JOIN a ON "
      "a.k = team.k GROUP BY team.k",
      "SELECT b, count(*) FROM b GROUP BY b",
      "SELECT k, x FROM a WHERE a IS NOT NULL",
      "SELECT k, (SELECT count(*) FROM b WHERE to_jsonb(b) -> 'k' = to_jsonb(a) -> 'k') FROM a",
  });
}

TEST_F(Constructs, SqlJson) {
  if (number("SHOW server_version_num") < 170000) GTEST_SKIP() << "JSON_VALUE came with PostgreSQL 17";
  expect_maintained({
      "SELECT json_object('k': k, 'at': at), json_array(k, x RETURNING jsonb), k::text IS JSON AS valid FROM "
      "a",
      "SELECT json_value(x::text::jsonb, '$ ? (@ > $k)' PASSING k AS k RETURNING int) "
      "FROM a",
      "SELECT k, json_arrayagg(y ORDER BY y), json_objectagg('k': k RETURNING jsonb) FROM b GROUP BY k",
  });
}

TEST_F(Constructs, SetOperations) {
  std::vector<std::string> queries{"(SELECT k FROM team UNION SELECT k FROM a) EXCEPT ALL SELECT k FROM b"};
  for (const char* operation : {"UNION", "UNION ALL", "INTERSECT", "INTERSECT ALL", "EXCEPT", "EXCEPT ALL"}) {
    queries.push_back(fmt::format("SELECT k, x FROM a {} SELECT k, y FROM b", operation));
  }
  expect_maintained(queries);
}

TEST_F(Constructs, Aggregates) {
  expect_maintained({
      "SELECT k, count(*) FILTER (WHERE x > 1), sum(x) FILTER (WHERE x < 5) FROM a GROUP BY k",
      "SELECT count(DISTINCT k), sum(DISTINCT x) FROM a",
      "SELECT k, array_agg(y ORDER BY y DESC) FROM b GROUP BY k",
      "SELECT k, percentile_cont(0.5) WITHIN GROUP (ORDER BY y), mode() WITHIN GROUP (ORDER BY y) FROM b "
      "GROUP BY k",
      "SELECT k, product(y) FROM b GROUP BY k",
      "SELECT k, x, count(*), grouping(k, x) FROM a GROUP BY GROUPING SETS (k, x, ())",
      "SELECT k, y, count(*) FROM b GROUP BY ROLLUP (k, y)",
      "SELECT k, k AS again, count(*) FROM b GROUP BY ROLLUP (1, 2)",
      "SELECT k + 1, k + 1 AS again, count(*) FROM b GROUP BY 1, ROLLUP (2)",
      "SELECT p, q, count(*) FROM (SELECT k AS p, k AS q FROM b) twice GROUP BY GROUPING SETS (p, q)",
      "SELECT a.k, l.y FROM a, LATERAL (SELECT p.y FROM b p LEFT JOIN b q ON q.y = p.y AND q.k = a.k) l",
      "SELECT k, x, max(at) FROM a GROUP BY CUBE (k, x)",
      "SELECT team.k, name, sum(x) FROM team JOIN a ON a.k = team.k GROUP BY team.k",
  });
}

TEST_F(Constructs, WindowsAndLimits) {
  expect_maintained({
      "SELECT k, y, row_number() OVER w, lag(y) OVER w FROM b WINDOW w AS (PARTITION BY k ORDER BY y)",
      "SELECT x, rank() OVER (ORDER BY x), sum(x) OVER (PARTITION BY k) FROM a",
      "SELECT k, sum(sum(x)) OVER (ORDER BY k ROWS 1 PRECEDING) FROM a GROUP BY k",
      "SELECT DISTINCT ON (k) k, y FROM b ORDER BY k, y DESC",
      "SELECT k, x FROM a ORDER BY x DESC NULLS LAST, k LIMIT 2",
      "SELECT k, sum(x) FROM a GROUP BY k ORDER BY 2, 1 LIMIT 2 OFFSET 1",
      "SELECT k, y FROM b ORDER BY k FETCH FIRST 1 ROW WITH TIES",
      "SELECT k, y FROM b ORDER BY y",
  });
}

TEST_F(Constructs, FunctionsOfPinnedSettings) {
  expect_maintained({
      "SELECT date_trunc('day', at) AS day, sum(x) FROM a GROUP BY day",
      "SELECT at::date, extract(hour FROM at), to_char(at, 'DD HH24') FROM a",
  });
}

}  // namespace
}  // namespace pg_trickle::test
