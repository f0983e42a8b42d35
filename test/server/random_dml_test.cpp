// Random transactions against the basic shapes of query. PG_TRICKLE_SEED and PG_TRICKLE_ROUNDS vary the run.
#include <array>
#include <random>

#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

constexpr std::array kRandomDmlShapes{
    "SELECT id, n * 2 AS twice, upper(s) FROM keyed WHERE n > 3 OR s IS NULL",
    "SELECT g, s FROM bag WHERE n IS DISTINCT FROM 2",
    "SELECT k.id, b.n FROM keyed k JOIN bag b USING (g)",
    "SELECT x.id, y.id AS other, b.s FROM keyed x JOIN keyed y ON y.id = x.n JOIN bag b ON b.g = y.g",
    "SELECT g, n FROM keyed UNION ALL SELECT n, g FROM bag",
    "SELECT DISTINCT g, s FROM bag",
    "SELECT g, count(*), count(n) AS known, sum(n), avg(n), min(s), max(n) FROM bag GROUP BY g",
    "SELECT count(*), sum(n), min(n) FROM positive",
    "SELECT k.s, sum(b.n) FROM keyed k JOIN bag b USING (g) GROUP BY k.s HAVING count(*) > 2",
    "SELECT g, string_agg(s, ',' ORDER BY s), bit_or(n) FROM bag GROUP BY g",
    "SELECT g, bit_xor(n), bit_or(n) FILTER (WHERE s IS NOT NULL), count(*) FROM bag GROUP BY g",
    "WITH top AS (SELECT g, max(n) AS n FROM bag GROUP BY g) SELECT id FROM keyed JOIN top USING (g, n)",
    "SELECT size, count(*) FROM (SELECT count(*) AS size FROM keyed GROUP BY g) groups GROUP BY size",
};

class RandomDml : public DatabaseTest, public testing::WithParamInterface<int> {
 protected:
  // Every transaction adds to both tables, so that each refresh has a delta to apply.
  std::string transaction() {
    std::string sql = "BEGIN; " + upsert();
    sql += insert();
    for (int left = below(5); left >= 0; --left) sql += statement();
    if (below(3) == 0) sql += "SAVEPOINT undone; " + statement() + "ROLLBACK TO undone; ";
    return sql + "COMMIT;\n";
  }

  const long seed_ = environment_number("PG_TRICKLE_SEED", 1);

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }
  std::string small_number() { return below(6) == 0 ? "NULL" : std::to_string(below(7)); }
  std::string short_text() { return below(5) == 0 ? "NULL" : fmt::format("'s{}'", below(3)); }
  std::string fields() {
    return fmt::format("{}", fmt::join(std::array{small_number(), small_number(), short_text()}, ", "));
  }

  std::string upsert() {
    const int first = below(20);
    return fmt::format(
        "INSERT INTO keyed SELECT id, {} FROM generate_series({}, {}) id ON CONFLICT (id) DO UPDATE "
        "SET g = coalesce(keyed.g + 1, 0) % 7, n = coalesce(keyed.n + 1, 0) % 7, s = excluded.s; ",
        fields(), first, first + 2);
  }

  std::string insert() {
    const int copies = 1 + below(4);
    return fmt::format("INSERT INTO bag SELECT {} FROM generate_series(1, {}); ", fields(), copies);
  }

  std::string statement() {
    const char* table = below(2) == 0 ? "keyed" : "bag";
    const int chosen = below(7);
    switch (below(7)) {
      case 0:
        return upsert();
      case 1:
        return insert();
      case 2:
        return fmt::format("UPDATE {} SET n = {} WHERE g = {}; ", table, small_number(), chosen);
      case 3:
        return fmt::format("UPDATE {} SET (g, n, s) = ({}) WHERE n = {}; ", table, fields(), chosen);
      case 4:
        return fmt::format("UPDATE {} SET g = n, n = g WHERE n IS NULL OR g > {}; ", table, chosen);
      case 5:
        return fmt::format("DELETE FROM {} WHERE g = {}; ", table, chosen);
      default:
        return fmt::format("DELETE FROM {0} WHERE ctid = (SELECT min(ctid) FROM {0}); ", table);
    }
  }

  std::mt19937 random_{static_cast<unsigned>(seed_ + GetParam())};
};

TEST_P(RandomDml, EveryRefreshIsRightAndDifferential) {
  std::string script = fmt::format(
      "SET pg_trickle.pipeline_batch_size = {};\n"
      "CREATE TABLE keyed(id int PRIMARY KEY, g int, n int, s text);\n"
      "CREATE TABLE bag(g int, n int, s text);\n"
      "CREATE VIEW positive AS SELECT n FROM bag WHERE n > 0;\n"
      "INSERT INTO keyed SELECT i, i % 5, i % 7, 's' || i % 3 FROM generate_series(1, 15) i;\n"
      "INSERT INTO bag SELECT g, n, s FROM keyed;\n",
      GetParam());
  run(script);
  const auto name = [](size_t shape) { return fmt::format("shape_{}", shape); };
  for (size_t i = 0; i < kRandomDmlShapes.size(); ++i) create(name(i), kRandomDmlShapes.at(i));

  for (long round = environment_number("PG_TRICKLE_ROUNDS", 8); round > 0; --round) {
    const std::string sql = transaction();
    script += sql;
    run(sql);
    for (size_t i = 0; i < kRandomDmlShapes.size(); ++i) {
      ASSERT_TRUE(refreshes(name(i))) << kRandomDmlShapes.at(i) << "\nseed " << seed_ << ":\n" << script;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(BatchSize, RandomDml, testing::Values(1, 7, 4096),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace pg_trickle::test
