// A small change reads few rows, of the sources and of the stages.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Proportion : public DatabaseTest {
 protected:
  static constexpr int kFewRows = 1000;
  bool takes_advice = false;

  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(CREATE TABLE visit AS
           SELECT i AS id, i % 5000 AS guest, '2024-01-01Z'::timestamptz + i * interval '1 min' AS at,
                  jsonb_build_object('ref', i) AS doc, ARRAY[i / 4] AS tags
           FROM generate_series(1, 20000) i;
           ALTER TABLE visit ADD PRIMARY KEY (id); ANALYZE visit)");
  }

  void expect_few_rows_read(const std::string& query, const std::string& change, int few = kFewRows) {
    SCOPED_TRACE(query);
    create("st", query);
    if (takes_advice) take_advice("st");
    run(change);
    const std::string rows_read =
        "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables";
    run("BEGIN");
    const auto before = number(rows_read);
    refresh("st");
    EXPECT_LT(number(rows_read) - before, few);
    run("COMMIT");
    EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
    EXPECT_TRUE(is_right("st"));
    run("DROP TABLE st");
  }

  void expect_few_rows_read_by_url(const std::string& type) {
    run(fmt::format(R"(CREATE TABLE page(url {0}); CREATE TABLE link(url {0});
                       INSERT INTO page SELECT 'Page ' || id FROM visit;
                       INSERT INTO page SELECT string_agg(md5(id::text), '') FROM visit;
                       CREATE INDEX ON page USING hash (url); ANALYZE page, link)",
                    type));
    expect_few_rows_read("SELECT md5(page.url), link.url FROM page LEFT JOIN link USING (url)",
                         "INSERT INTO link SELECT url FROM page WHERE length(url) > 10 "
                         "UNION ALL VALUES ('Page 7'), ('PAGE 8'), (NULL)");
  }
};

TEST_F(Proportion, AnAggregateWithoutGroups) {
  run("ALTER TABLE visit ADD x numeric; UPDATE visit SET x = CASE id WHEN 20000 THEN 'NaN'::numeric ELSE id "
      "END");
  expect_few_rows_read("SELECT count(*), min(id), max(id), sum(x), avg(x) FROM visit",
                       "DELETE FROM visit WHERE id >= 19999");
  takes_advice = true;
  expect_few_rows_read("SELECT count(*), max(id + guest) FROM visit", "DELETE FROM visit WHERE id >= 19997");
}

TEST_F(Proportion, GroupsWithComputedKeys) {
  takes_advice = true;
  for (const char* query :
       {"SELECT date_trunc('hour', at), count(DISTINCT guest) FROM visit GROUP BY 1",
        "SELECT id, rank() OVER (PARTITION BY to_char(at, 'DDD HH24') ORDER BY guest) FROM visit",
        "SELECT DISTINCT ON (nullif(guest, 7)) id FROM visit ORDER BY nullif(guest, 7), id",
        "SELECT k, count(DISTINCT id) FROM (SELECT guest + 1, id FROM visit UNION ALL SELECT -guest, id FROM "
        "visit) u(k) GROUP BY k",
        "SELECT tag, array_agg(id ORDER BY id) FROM visit, unnest(tags) tag GROUP BY tag"}) {
    expect_few_rows_read(query,
                         "DELETE FROM visit WHERE id = (SELECT min(id) FROM visit); UPDATE visit SET id = id "
                         "+ 1e5 WHERE guest = 7");
  }
}

TEST_F(Proportion, KeysWithoutAHashFunction) {
  run("CREATE EXTENSION ltree");
  for (const char* key : {"id::money", "id::bit(16)", "id::text::tsvector", "('top.' || id)::ltree"}) {
    expect_few_rows_read(
        fmt::format("SELECT {} AS key, count(*) FROM visit GROUP BY 1", key),
        "UPDATE visit SET id = (SELECT max(id) + 1 FROM visit) WHERE id = (SELECT min(id) FROM visit)");
  }
}

// Probing the bills of all 2,000 changed guests, and not only of the 400 that count, would read 8,000 more.
TEST_F(Proportion, ManyChangedKeysAreFilteredBeforeTheyProbe) {
  run("CREATE TABLE guest AS SELECT i AS id, i <= 400 AS vip FROM generate_series(1, 5000) i;"
      "CREATE TABLE bill AS SELECT id, guest FROM visit; CREATE INDEX ON bill (guest); ANALYZE guest, bill");
  expect_few_rows_read(
      "SELECT b.id FROM bill b JOIN guest g ON g.id = guest "
      "WHERE vip AND b.id < (SELECT avg(id) FROM bill WHERE guest = g.id)",
      "INSERT INTO bill SELECT -i, i FROM generate_series(1, 2000) i", 26000);
}

TEST_F(Proportion, AnOuterJoinOnTextOfAnyLength) { expect_few_rows_read_by_url("text"); }

TEST_F(Proportion, AnOuterJoinOnTextOfAnyLetterCase) {
  if (!has_icu()) GTEST_SKIP() << "this server has no ICU";
  run("CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)");
  expect_few_rows_read_by_url("varchar COLLATE any_case");
}

TEST_F(Proportion, StoringAnotherCopyOfATextKeyReadsFewPages) {
  run("CREATE TABLE sale AS SELECT id, 'paid'::text AS status FROM visit; CREATE TABLE label(status text)");
  create("st", "SELECT id, label.status FROM sale LEFT JOIN label USING (status)");
  run("INSERT INTO sale VALUES (0, 'paid')");
  const std::string pages_read =
      "SELECT sum(pg_stat_get_xact_blocks_fetched(indexrelid)) FROM pg_stat_user_indexes WHERE relname = "
      "'st_query_1'";
  run("BEGIN");
  const auto before = number(pages_read);
  EXPECT_TRUE(refreshes("st"));
  EXPECT_THAT(number(pages_read) - before, testing::AllOf(testing::Gt(0), testing::Lt(25)));
  run("COMMIT");
}

TEST_F(Proportion, AnOuterJoinOfAColumnToAnExpression) {
  run("CREATE TABLE remark(about jsonb); CREATE INDEX ON remark (((about->>'id')::int))");
  expect_few_rows_read("SELECT id, about FROM visit LEFT JOIN remark ON (about->>'id')::int = id",
                       R"(INSERT INTO remark VALUES ('{"id": 5}'))");
}

}  // namespace
}  // namespace pg_trickle::test
