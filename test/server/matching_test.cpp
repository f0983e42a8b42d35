// Which queries a stream table answers, and that it answers them as its sources would.
#include "support/rewrites.hpp"

namespace pg_trickle::test {
namespace {

class Matching : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(
      SET TimeZone = 'UTC';
      CREATE TABLE shops (id int PRIMARY KEY, region text, boss int, rate numeric);
      CREATE TABLE sales (id int PRIMARY KEY, shop int, item varchar(9), n int NOT NULL, price numeric, span interval,
                          at timestamptz);
      CREATE TABLE notes (sale int, shop int, body text);
      INSERT INTO shops SELECT g, nullif('r' || g % 3, 'r0'), g / 2, g % 2 + 1.000 FROM generate_series(1, 6) g;
      INSERT INTO sales
      SELECT g, nullif(g % 8, 0), 'i' || g % 3, g % 5, CASE WHEN g % 7 > 0 THEN round(g % 2 + 1, g % 3) END,
             g * interval '7 min', timestamptz '2024-03-08' + g * interval '101 min' FROM generate_series(1, 60) g;
      INSERT INTO notes SELECT g * 3 % 40, g % 4, 'n' || g % 3 FROM generate_series(1, 30) g)");
  }

  // The table has changes pending, and is the only one while the queries run.
  void check(const std::string& table, const std::vector<std::string>& answered,
             const std::vector<std::string>& unanswered) {
    const std::string name = "kept" + std::to_string(++tables_);
    SCOPED_TRACE(table);
    run(offer_call(name, table));
    run("UPDATE sales SET n = n + 1 WHERE id = 9");
    for (const std::string& query : answered) EXPECT_TRUE(is_answered(db(), query, name));
    for (const std::string& query : unanswered) {
      EXPECT_TRUE(is_answered(db(), query, ""));
      EXPECT_THAT(verdict_on(db(), query, name), Not(HasSubstr("SQLSTATE"))) << query;
    }
    run(fmt::format("SELECT pgtrickle.alter_stream_table('{}', rewrite => false)", name));
  }

 private:
  int tables_ = 0;
};

TEST_F(Matching, GroupsRollUp) {
  check(
      "SELECT shop, item, count(*) AS rows, sum(n) AS n, sum(price) AS price, count(price) AS prices, "
      "sum(span) AS span, "
      "count(span) AS spans, min(at), max(item), count(DISTINCT n) AS kinds FROM sales GROUP BY shop, item",
      {"SELECT item, shop, count(*) FROM sales s GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 LIMIT 5",
       "SELECT shop, sum(n), pg_typeof(sum(n)), sum(price), min(at), max(item) FROM sales GROUP BY shop",
       "SELECT item, avg(n), avg(price), avg(span), sum(n) / count(*) FROM sales GROUP BY item",
       "SELECT count(*), count(price), sum(n), avg(price) FROM sales WHERE shop = 99",
       "SELECT count(*) FROM sales WHERE user = ''",
       "SELECT sum(shop), count(shop), avg(shop), count(DISTINCT shop), min(shop), sum(1) FROM sales",
       "SELECT sum(n) FILTER (WHERE item = 'i1'), count(*) FILTER (WHERE shop > 99) FROM sales",
       "SELECT shop % 2, count(*) FROM sales WHERE item IN ('i0', 'i2') GROUP BY 1 HAVING sum(n) > 3",
       "SELECT shop, item, grouping(shop, item), count(*) FROM sales GROUP BY CUBE (shop, item) HAVING shop "
       "IS NULL",
       "SELECT shop, count(*) FROM sales WHERE item = 'none' GROUP BY ROLLUP (shop)",
       "SELECT DISTINCT item FROM sales",
       "SELECT (SELECT sum(h.id) + count(*) FROM sales) FROM shops h",
       "SELECT shop, rank() OVER (ORDER BY sum(n)) FROM sales GROUP BY shop",
       "SELECT shop, count(DISTINCT n) FROM sales WHERE item = 'i1' GROUP BY shop HAVING 10 / count(*) > 1",
       "SELECT count(DISTINCT n) + 1, max(item) FROM sales WHERE item = 'i1' AND shop = 1",
       "SELECT count(DISTINCT n) + 1, max(item) FROM sales WHERE item = 'i1' AND shop = 99",
       "SELECT region, sum(n), count(*), sum(rate), max(boss) FROM sales JOIN shops ON shops.id = shop GROUP "
       "BY 1",
       "SELECT region, count(*), count(boss) FROM sales LEFT JOIN shops ON shops.id = shop AND boss > 1 "
       "GROUP BY 1",
       "SELECT id, (SELECT sum(n) FROM sales WHERE shop = shops.id) FROM shops",
       "SELECT id, c FROM shops, LATERAL (SELECT item, count(*) AS c FROM sales WHERE shop = shops.id GROUP "
       "BY 1) s",
       "WITH t AS MATERIALIZED (SELECT shop, sum(n) FROM sales GROUP BY 1) SELECT * FROM t a JOIN t b USING "
       "(sum)"},
      {"SELECT shop, count(DISTINCT n) FROM sales GROUP BY shop",
       "SELECT shop, sum(n) FROM sales WHERE n > 1 GROUP BY 1",
       "SELECT shop, max(n) FROM sales GROUP BY shop", "SELECT n, count(*) FROM sales GROUP BY n",
       "SELECT shop, item FROM sales", "SELECT sum(n) FILTER (WHERE id > 5) FROM sales",
       "SELECT shop, array_agg(item ORDER BY item) FROM sales GROUP BY shop",
       "SELECT region, count(*) FROM shops LEFT JOIN sales ON shops.id = shop GROUP BY 1",
       "SELECT count(*) FROM sales TABLESAMPLE BERNOULLI (50) REPEATABLE (1)",
       "SELECT count(*) FROM sales WHERE random() < 2", "SELECT count(*) FROM sales WHERE ctid < '(0,9)'",
       "SELECT count(*) FROM (SELECT FROM sales FOR SHARE) s", "SELECT count(*) FROM ONLY sales"});
  check("SELECT count(*), sum(n) FROM sales WHERE n > 50",
        {"SELECT sum(n), count(*) + 1 FROM sales WHERE 50 < n",
         "SELECT count(*) FROM sales WHERE n > 50 AND user = ''"},
        {"SELECT count(*) FROM sales WHERE n > 50 GROUP BY true::text",
         "SELECT max(1) FROM sales WHERE n > 50", "SELECT count(*) FROM sales"});
}

// Before 18, the server itself loses the totals under this plan.
TEST_F(Matching, AFixedKeyOfGroupingSetsIsNoConstant) {
  run(offer_call("pairs", "SELECT shop, item FROM sales GROUP BY 1, 2"));
  run("SET pg_trickle.rewrite = always; SET enable_hashagg = off");
  EXPECT_EQ(run("SELECT DISTINCT item, shop FROM sales WHERE shop = 1 AND item < 'i1' GROUP BY ROLLUP (item, "
                "shop)"),
            (Rows{"i0|1", "i0|", "|"}));
  EXPECT_EQ(run("SELECT DISTINCT item, shop FROM (SELECT DISTINCT shop, item FROM sales OFFSET 0) s "
                "WHERE shop = 1 AND item < 'i1' GROUP BY ROLLUP (item, shop)"),
            (Rows{"i0|1", "i0|", "|"}));
}

TEST_F(Matching, EqualValuesAreNotSwapped) {
  check(
      "SELECT price, count(*) FROM sales GROUP BY price",
      {"SELECT count(*) FROM sales WHERE price = 1", "SELECT count(price), count(DISTINCT price) FROM sales"},
      {"SELECT count(*) FROM sales WHERE price::text = '1.0'", "SELECT sum(price) FROM sales",
       "SELECT scale(price), count(*) FROM sales GROUP BY 1"});
  check("SELECT s.id, price FROM sales s JOIN shops ON price = rate",
        {"SELECT price FROM shops, sales WHERE rate = price"},
        {"SELECT rate FROM sales JOIN shops ON price = rate"});
  check("SELECT s.id, shop FROM sales s JOIN shops h ON h.id = shop",
        {"SELECT h.id FROM sales JOIN shops h ON h.id = shop"},
        {"SELECT h.id FROM sales JOIN shops h ON h.boss = shop"});
  check("SELECT s.id, shop FROM sales s JOIN shops ON rate = shop",
        {"SELECT shop FROM sales JOIN shops ON rate = shop"},
        {"SELECT rate FROM sales JOIN shops ON rate = shop"});
  // Only the key as it is spelled is NULL outside of its set.
  const std::string sets = " FROM sales GROUP BY GROUPING SETS ((shop, n), (shop + n))";
  check("SELECT shop, n FROM sales GROUP BY 1, 2", {"SELECT shop + n" + sets}, {"SELECT n + shop" + sets});
  check("SELECT shop + n" + sets, {"SELECT shop + n" + sets}, {"SELECT n + shop" + sets});
  if (!has_icu()) return;
  run(R"(
    CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    CREATE TABLE tags (id int, tag text COLLATE any_case);
    INSERT INTO tags VALUES (1, 'a'), (2, 'A'))");
  check("SELECT tag, count(*) FROM tags GROUP BY tag", {"SELECT count(*) FROM tags WHERE tag = 'A'"},
        {"SELECT count(*) FROM tags WHERE tag = 'A' COLLATE \"C\"",
         "SELECT count(*) FROM tags WHERE ascii(tag) = 65"});
  check("SELECT a.id, a.tag FROM tags a JOIN tags b ON a.tag = b.tag", {},
        {"SELECT a.id, b.tag FROM tags a JOIN tags b ON a.tag = b.tag"});
}

TEST_F(Matching, JoinsTakeFurtherConditionsAndTables) {
  run("CREATE VIEW sold AS SELECT s.id AS sale, region, n * price AS total, n, span FROM sales s JOIN shops "
      "h ON h.id = shop");
  check("SELECT s.id, region, n * price AS total, n FROM shops h, sales s WHERE shop = h.id AND n > 1",
        {"SELECT sale, total + 1 FROM sold WHERE n > 1 ORDER BY sale",
         "SELECT sale FROM sold WHERE n IN (3, 4)",
         "SELECT region, sum(total), string_agg(n::text, ',' ORDER BY n) FROM sold WHERE n > 2 GROUP BY "
         "ROLLUP (region)",
         "SELECT sale, body FROM sold LEFT JOIN notes USING (sale) WHERE n > 1",
         "SELECT sale, body FROM notes RIGHT JOIN sold USING (sale) WHERE n > 1",
         "SELECT sale, g FROM sold, generate_series(1, n) g WHERE n = 2",
         "SELECT sale FROM sold WHERE n > 1 AND EXISTS (SELECT FROM notes WHERE notes.sale = sold.sale)",
         "SELECT sale, sum(n) OVER (PARTITION BY region ORDER BY sale) FROM sold WHERE n > 1"},
        {"SELECT sale FROM sold WHERE n > 0", "SELECT sale FROM sold WHERE n > 1 OR sale = 1",
         "SELECT sale FROM sold WHERE n > 1 AND span > '1 hour'", "SELECT sold FROM sold",
         "SELECT s.id FROM sales s LEFT JOIN shops h ON h.id = shop WHERE n > 1"});
  check("SELECT a.id, b.region FROM shops a JOIN shops b ON a.boss = b.id",
        {"SELECT x.region, y.id FROM shops x JOIN shops y ON y.boss = x.id"},
        {"SELECT x.id, y.region FROM shops x JOIN shops y ON y.boss = x.id"});
  check("SELECT s.id, n, region FROM sales s LEFT JOIN shops h ON h.id = shop AND boss > 1",
        {"SELECT s.id FROM shops h RIGHT JOIN sales s ON 1 < boss AND shop = h.id WHERE region IS NULL"},
        {"SELECT s.id, region FROM sales s JOIN shops h ON h.id = shop AND boss > 1",
         "SELECT s.id, region FROM sales s LEFT JOIN shops h ON h.id = shop WHERE boss > 1",
         "SELECT s.id, region FROM sales s LEFT JOIN shops h ON h.id = shop AND boss > 1 AND n > 2",
         "SELECT s.id, region FROM sales s FULL JOIN shops h ON h.id = shop AND boss > 1"});
}

TEST_F(Matching, DroppedRowsServeOnlyEqualQueries) {
  check("SELECT shop, item, sum(n) FROM sales GROUP BY 1, 2 HAVING sum(n) > 4",
        {"SELECT item FROM sales WHERE shop < 5 GROUP BY shop, item HAVING sum(n) > 4 AND sum(n) < 9"},
        {"SELECT shop, item, sum(n) FROM sales GROUP BY 1, 2",
         "SELECT shop FROM sales GROUP BY 1 HAVING sum(n) > 4"});
  check("SELECT DISTINCT shop, item FROM sales",
        {"SELECT DISTINCT shop FROM sales", "SELECT max(item) FROM sales"},
        {"SELECT shop, item FROM sales", "SELECT count(*) FROM sales"});
  check("SELECT id, n FROM sales ORDER BY n DESC, id LIMIT 7",
        {"SELECT n + 1, id FROM sales ORDER BY n DESC, id LIMIT 7"},
        {"SELECT id FROM sales ORDER BY n DESC, id LIMIT 8", "SELECT id FROM sales ORDER BY n, id LIMIT 7",
         "SELECT id FROM sales WHERE n < 4 ORDER BY n DESC, id LIMIT 7", "SELECT sum(n) FROM sales"});
  check("SELECT DISTINCT ON (shop) shop, id FROM sales ORDER BY shop, at DESC",
        {"SELECT DISTINCT ON (shop) id FROM sales ORDER BY shop, at DESC"},
        {"SELECT DISTINCT ON (shop) id FROM sales ORDER BY shop, at",
         "SELECT DISTINCT ON (shop) id FROM sales WHERE id < 30 ORDER BY shop, at DESC"});
  check("SELECT shop, item, count(*) FROM sales GROUP BY ROLLUP (shop, item)",
        {"SELECT count(*), shop FROM sales GROUP BY ROLLUP (shop, item)"},
        {"SELECT shop, count(*) FROM sales GROUP BY shop",
         "SELECT shop, item, count(*) FROM sales GROUP BY CUBE (shop, item)"});
  check("SELECT id, generate_series(1, n) FROM sales", {"SELECT generate_series(1, n) FROM sales"},
        {"SELECT id FROM sales"});
}

TEST_F(Matching, EqualQueriesOfAnyShape) {
  check("SELECT id, shop, rank() OVER (PARTITION BY shop ORDER BY n) FROM sales",
        {"SELECT rank() OVER w, id FROM sales WINDOW w AS (PARTITION BY shop ORDER BY n) ORDER BY id",
         "SELECT id, rank() OVER (PARTITION BY shop ORDER BY n) FROM sales WHERE shop = 3",
         "SELECT id FROM sales WHERE id < 9"},
        {"SELECT id, rank() OVER (PARTITION BY shop ORDER BY n) FROM sales WHERE id < 30",
         "SELECT id, rank() OVER (PARTITION BY shop ORDER BY n DESC) FROM sales"});
  check(
      "SELECT id, (SELECT count(*) FROM notes a, notes b WHERE a.sale = s.id AND b.shop = a.sale) FROM sales "
      "s "
      "WHERE NOT EXISTS (SELECT FROM shops WHERE id = shop AND boss = 1)",
      {"SELECT (SELECT count(*) FROM notes y JOIN notes x ON x.sale = y.shop WHERE t.id = x.sale) FROM sales "
       "t "
       "WHERE NOT EXISTS (SELECT 1 FROM shops h WHERE boss = 1 AND shop = h.id)"},
      {"SELECT id FROM sales WHERE EXISTS (SELECT FROM shops WHERE id = shop AND boss = 1)",
       "SELECT id FROM sales WHERE NOT EXISTS (SELECT FROM shops WHERE id = shop AND boss = 2)"});
  check("SELECT shop FROM sales EXCEPT ALL SELECT shop FROM notes",
        {"SELECT shop AS s FROM sales EXCEPT ALL SELECT shop FROM notes ORDER BY 1 DESC LIMIT 9"},
        {"SELECT shop FROM sales EXCEPT SELECT shop FROM notes",
         "SELECT shop FROM notes EXCEPT ALL SELECT shop FROM sales"});
  const std::string chain =
      "WITH RECURSIVE up(id, boss) AS (SELECT id, boss FROM shops UNION SELECT up.id, h.boss FROM up JOIN "
      "shops h ON h.id = up.boss) ";
  check(chain + "SELECT * FROM up", {chain + "SELECT id, count(*) FROM up GROUP BY id"}, {});
  run("CREATE VIEW ranking AS SELECT shop, sum(n) FROM sales GROUP BY shop ORDER BY 2 DESC, 1");
  check("TABLE ranking", {"SELECT array_agg(shop) FROM ranking", "SELECT shop FROM ranking LIMIT 2"}, {});
}

TEST_F(Matching, DaysComeFromHoursWhereTheZoneAllows) {
  const std::string hours = "SELECT date_trunc('hour', at), count(*) FROM sales GROUP BY 1";
  const std::string days = "SELECT date_trunc('day', at), count(*) FROM sales GROUP BY 1";
  run("SET TimeZone = 'America/New_York'");
  check(hours, {days, "SELECT at::date, extract(dow FROM at), count(*) FROM sales GROUP BY 1, 2"},
        {"SELECT date_trunc('minute', at), count(*) FROM sales GROUP BY 1",
         "SELECT date_trunc('day', at, 'Asia/Kolkata'), count(*) FROM sales GROUP BY 1",
         "SELECT count(*) FROM sales WHERE at > '2024-03-09 10:30'"});
  // Its clocks went back at a minute past midnight, so this hour begins on the next day.
  run("SET TimeZone = 'America/St_Johns'; UPDATE sales SET at = '2006-10-28 23:30-03:30' WHERE id = 1");
  check(hours, {hours}, {days});
  check(days, {"SELECT date_trunc('month', at), count(*) FROM sales GROUP BY 1"}, {hours});
  check("SELECT date_trunc('week', at), count(*) FROM sales GROUP BY 1", {},
        {"SELECT date_trunc('month', at), count(*) FROM sales GROUP BY 1"});
}

}  // namespace
}  // namespace pg_trickle::test
