// What a refresh looks up and stores, and which indexes are worth it, on tables like those of order entry.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Economy : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(CREATE TABLE customer(id int PRIMARY KEY, name text, balance int) WITH (autovacuum_enabled = off);
           CREATE TABLE item(id int PRIMARY KEY, tag text) WITH (autovacuum_enabled = off);
           CREATE TABLE sale(id int PRIMARY KEY, customer int, state text) WITH (autovacuum_enabled = off);
           CREATE TABLE line(sale int, n int, item int, amount int, PRIMARY KEY (sale, n))
             WITH (autovacuum_enabled = off);
           INSERT INTO customer SELECT i, 'c' || i, i FROM generate_series(1, 10000) i;
           INSERT INTO item SELECT id, 'tag' || id % 50 FROM customer;
           INSERT INTO sale SELECT id, id, 'open' FROM customer;
           INSERT INTO line SELECT id, 0, id, 1 FROM sale)");
    analyze();
  }

  // Afterwards the server has counted all writes, and none is recent.
  void analyze() {
    run("SELECT pg_stat_force_next_flush()");
    run("ANALYZE customer, item, sale, line");
  }

  Rows explained(const std::string& property) {
    return run(fmt::format("SELECT value FROM pgtrickle.explain_st('st') WHERE property ~ '^{}$'", property));
  }

  // Of each table, in one refresh. A scan counts as a lookup for each row.
  std::vector<int64_t> lookups(const std::vector<std::string>& tables) {
    std::vector<int64_t> counts(tables.size());
    const auto add = [&](int sign) {
      for (size_t i = 0; i < tables.size(); ++i) {
        counts[i] +=
            sign * number(fmt::format(
                       "SELECT idx_scan + seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = '{}'",
                       tables[i]));
      }
    };
    run("BEGIN");
    add(-1);
    refresh("st");
    add(1);
    run("COMMIT");
    EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
    EXPECT_TRUE(is_right("st"));
    return counts;
  }

  // A count of the server's, over the stream table's stages, for one refresh.
  int64_t in_stages(const std::string& count) {
    const std::string total = fmt::format(
        "SELECT sum({}) FROM pg_stat_xact_all_tables WHERE relname ~ '^st(_query_\\d+)?$'", count);
    run("BEGIN");
    const int64_t before = number(total);
    refresh("st");
    const int64_t after = number(total);
    run("COMMIT");
    EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
    EXPECT_TRUE(is_right("st"));
    return after - before;
  }

  int64_t indexes_of_first_stage() {
    return number("SELECT count(*) FROM pg_indexes WHERE tablename = 'st_query_1'");
  }

  void refresh_after_each(int times, const std::string& change) {
    for (int i = 0; i < times; ++i) {
      run(change);
      refresh("st");
    }
  }
};

constexpr const char* kByTag = "SELECT tag, sum(amount) FROM line JOIN item ON id = item GROUP BY tag";

TEST_F(Economy, TheLinesOfOneSaleLookItAndItsCustomerUpOnce) {
  create("st",
         "SELECT name, sum(amount) FROM line JOIN sale ON sale.id = sale JOIN customer c ON c.id = customer "
         "GROUP BY name");
  run("INSERT INTO line SELECT s * 100, n, 1, 1 FROM generate_series(1, 20) s, generate_series(1, 10) n");
  EXPECT_THAT(lookups({"sale", "customer"}), testing::Each(testing::Lt(30)));
}

TEST_F(Economy, TheLinesOfANewSaleAreJoinedOnce) {
  create("st",
         "SELECT state, tag, sum(amount) FROM sale JOIN line ON sale.id = sale JOIN item ON item.id = item "
         "GROUP BY 1, 2");
  run("INSERT INTO sale SELECT -s, s, 'new' FROM generate_series(1, 10) s;"
      "INSERT INTO line SELECT -s, n, s * 100 + n, 1 FROM generate_series(1, 10) s, generate_series(1, 5) n");
  EXPECT_THAT(lookups({"item"}), ElementsAre(testing::Lt(60)));

  run(R"(UPDATE sale SET state = 'paid' WHERE id IN (-1, -2); UPDATE sale SET id = -20 WHERE id = -3;
         DELETE FROM sale WHERE id IN (-4, -5); DELETE FROM line WHERE sale IN (-2, -4);
         INSERT INTO sale VALUES (-21, 1, 'new'); UPDATE item SET tag = 'other' WHERE id IN (101, 601);
         INSERT INTO line SELECT s, 9, 601, 7 FROM generate_series(-22, 3) s)");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Economy, ATieInEveryArmOfAnOrIsAJoin) {
  create("st",
         "SELECT sum(amount) FROM line, item "
         "WHERE (id = item AND tag = 'tag1' AND n = 0) OR (id = item AND tag = 'tag2' AND n = 1)");
  EXPECT_THAT(explained("index advice"), ElementsAre("CREATE INDEX ON public.line (item);"));
}

TEST_F(Economy, NothingIsStoredTwice) {
  const auto stages = [&](const std::string& query) {
    create("st", query);
    run("UPDATE line SET amount = amount + 5, item = item + 1 WHERE sale = 7; DELETE FROM item WHERE id = 9");
    EXPECT_TRUE(refreshes("st"));
    const size_t count = explained("stage \\d+").size();
    run("DROP TABLE st");
    return count;
  };
  EXPECT_EQ(stages("SELECT sale, tag FROM line JOIN item ON id = mod(item * 7, 10000)"), 1);
  EXPECT_EQ(stages("SELECT sale, n, tag FROM line LEFT JOIN item ON id = item"), 1);
  const std::string totals = "(SELECT item, sum(amount) AS total FROM line GROUP BY item)";
  EXPECT_EQ(
      stages(fmt::format("SELECT a.total - b.total AS step FROM {0} a JOIN {0} b USING (item)", totals)), 2);
}

TEST_F(Economy, RowsThatTestWhetherAKeyExistsAreAddedUpWithoutACopy) {
  run(R"(CREATE TABLE a(k int, v int); CREATE TABLE b(k bigint, v int); CREATE TABLE indexed(k int, v int);
         CREATE INDEX ON indexed (k); INSERT INTO a SELECT nullif(i % 7, 0), i % 3 FROM generate_series(1, 30) i)");
  const std::vector<std::string> inputs{
      "a WHERE EXISTS (SELECT FROM b WHERE b.k = a.k AND b.v > 0)",
      "a WHERE NOT EXISTS (SELECT FROM indexed i WHERE (i.k, i.v) = (a.k, a.v)) AND k IN (SELECT k FROM b)",
      "a WHERE k + 1 NOT IN (SELECT k FROM b WHERE v > 0)",
      "a WHERE (k IN (SELECT k FROM indexed)) IS NULL OR EXISTS (SELECT FROM a other WHERE other.v = a.k)",
      "a LEFT JOIN indexed i ON i.k = a.k AND i.v > 0"};
  for (size_t i = 0; i < inputs.size(); ++i) {
    create(fmt::format("st{}", i), "SELECT a.v, count(*), sum(a.k) FROM " + inputs[i] + " GROUP BY 1");
    EXPECT_EQ(number(fmt::format("SELECT count(*) FROM pg_tables WHERE tablename ~ '^st{}_query'", i)), 1)
        << inputs[i];
  }
  for (const char* change :
       {"INSERT INTO {0} VALUES (2, 1), (2, 1), (3, 0), (4, 2)", "INSERT INTO {0} VALUES (2, 1), (NULL, 1)",
        "DELETE FROM {0} WHERE k IS NULL OR k = 4", "UPDATE {0} SET k = k + 1, v = 1 - v",
        "DELETE FROM {0}"}) {
    for (const char* table : {"b", "indexed"}) run(fmt::format(fmt::runtime(change), table));
    run("UPDATE a SET k = nullif((coalesce(k, 0) + 3) % 7, 0) WHERE v = 1; INSERT INTO a VALUES (3, 2)");
    for (size_t i = 0; i < inputs.size(); ++i)
      EXPECT_TRUE(refreshes(fmt::format("st{}", i))) << inputs[i] << " after " << change;
  }

  create("st", "SELECT state, count(*) FROM sale WHERE EXISTS (SELECT FROM line WHERE sale = id) GROUP BY 1");
  run("INSERT INTO line VALUES (1, 1, 1, 1); DELETE FROM line WHERE sale = 2");
  EXPECT_THAT(lookups({"sale", "line"}), testing::Each(testing::Lt(5)));
}

TEST_F(Economy, NewSalesWithTheirLinesMeetKeysThatComeAndGo) {
  run("CREATE TABLE blocked(customer int); INSERT INTO blocked VALUES (1), (2)");
  const std::vector<std::string> inputs{
      "(SELECT * FROM sale s WHERE EXISTS (SELECT FROM blocked b WHERE b.customer = s.customer)) s JOIN line "
      "ON sale = id",
      "sale JOIN line ON sale = id LEFT JOIN blocked USING (customer)",
      "sale JOIN line ON sale = id WHERE customer NOT IN (SELECT customer FROM blocked)"};
  for (size_t i = 0; i < inputs.size(); ++i)
    create(fmt::format("st{}", i), "SELECT state, count(*), sum(amount) FROM " + inputs[i] + " GROUP BY 1");
  run(R"(INSERT INTO sale SELECT -i, i % 5, 'new' FROM generate_series(1, 20) i;
         INSERT INTO line SELECT id, n, 1, n FROM sale, generate_series(1, 3) n WHERE id < 0;
         UPDATE blocked SET customer = 3 WHERE customer = 2)");
  for (size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(refreshes(fmt::format("st{}", i))) << inputs[i];
}

TEST_F(Economy, AnIndexOnASumLastsWhileItPays) {
  create("st",
         "WITH totals AS (SELECT item, sum(amount) AS total FROM line GROUP BY item) "
         "SELECT item FROM totals WHERE total = (SELECT max(total) FROM totals)");
  EXPECT_EQ(indexes_of_first_stage(), 2);
  const std::string many = "UPDATE line SET amount = amount + sale WHERE sale % 25 = 0";
  // As pg_dump does. A lock that conflicts with this one would cancel a dump on a standby.
  Session dump = connect();
  dump.run("BEGIN; LOCK pgtrickle_store.st_query_1 IN ACCESS SHARE MODE");
  // From PostgreSQL 16 on, a load leaves spare pages, and their scans count against giving it up.
  refresh_after_each(number("SHOW server_version_num") < 160000 ? 12 : 40, many);
  dump.run("COMMIT");
  EXPECT_EQ(indexes_of_first_stage(), 1);
  run(many);
  EXPECT_GT(in_stages("n_tup_hot_upd"), 350);

  const std::string one = "UPDATE line SET amount = amount - 1 WHERE sale = 10000";
  refresh_after_each(1, one);
  EXPECT_EQ(indexes_of_first_stage(), 2);
  run(one);
  EXPECT_LT(in_stages("seq_tup_read"), 50);
}

TEST_F(Economy, AnIndexOnASumThatWasJustGivenUpComesBackWhole) {
  create("st",
         "WITH totals AS (SELECT item % 2000 AS kind, sum(amount) AS total FROM line GROUP BY 1) "
         "SELECT kind FROM totals WHERE total = (SELECT max(total) FROM totals)");
  const std::string dead = "SELECT count(*) FROM pg_index WHERE NOT indislive";
  for (int i = 0; i < 5 && number(dead) == 0; ++i)
    refresh_after_each(1, "UPDATE line SET amount = amount + sale WHERE sale <= 2000");
  ASSERT_EQ(number(dead), 1);
  run("UPDATE line SET amount = 1000000 WHERE sale = 7; BEGIN;" + refresh_call("st") + "; ROLLBACK");
  EXPECT_EQ(number(dead), 1);
  run("UPDATE line SET amount = 2000000 WHERE sale = 8");
  run("SELECT pgtrickle.alter_stream_table('st', refresh_mode => 'IMMEDIATE')");
  EXPECT_EQ(number(dead), 0);
  EXPECT_EQ(indexes_of_first_stage(), 2);
  run("DELETE FROM line WHERE sale = 8");
  EXPECT_TRUE(is_right("st"));
}

// The command waits for readers twice, and in between marks the indexes that it has replaced as dead.
TEST_F(Economy, ARefreshLeavesAReplacedIndexToReindex) {
  create("st",
         "WITH totals AS (SELECT item % 2000 AS kind, sum(amount) AS total FROM line GROUP BY 1) "
         "SELECT kind FROM totals WHERE total = (SELECT max(total) FROM totals)",
         "IMMEDIATE");
  const std::string hold = "BEGIN; LOCK pgtrickle_store.st_query_1 IN ACCESS SHARE MODE";
  Session first = connect();
  Session holder = connect();
  Session reindexer = connect();
  first.run(hold);
  reindexer.send("REINDEX TABLE CONCURRENTLY pgtrickle_store.st_query_1");
  wait_until(db(), fmt::format("SELECT {} = ANY (pg_blocking_pids({}))", first.pid(), reindexer.pid()));
  holder.run(hold);
  first.run("COMMIT");
  wait_until(db(), "SELECT EXISTS (SELECT FROM pg_index WHERE NOT indislive)");
  run("SET lock_timeout = '2s'; UPDATE line SET amount = 1000000 WHERE sale = 7");
  EXPECT_TRUE(refreshes("st"));
  holder.run("COMMIT");
  reindexer.finish();
}

TEST_F(Economy, ASizeThatWaversAroundABoundaryKeepsItsPlan) {
  create("st", "SELECT id, balance FROM customer");
  const auto plans_after = [&](int rows) {
    run(fmt::format("DELETE FROM customer WHERE id IN (SELECT id FROM customer LIMIT {})", rows));
    EXPECT_TRUE(refreshes("st"));
    return number(
        "SELECT count(*) FROM pg_backend_memory_contexts WHERE name = 'CachedPlanSource' AND ident ~ "
        "'source_1_delta'");
  };
  const int64_t first = plans_after(60);
  for (const int rows : {70, 63, 64}) EXPECT_EQ(plans_after(rows), first) << rows;
  EXPECT_GT(plans_after(200), first);
}

// The planner works the factorial out, once for each of the delta's three terms. That takes far longer than
// running them, or than a recompute.
TEST_F(Economy, AutoDoesNotHoldPlanningAgainstADelta) {
  create("st",
         "SELECT state, count(*) FROM sale JOIN line ON sale = id AND amount + customer < "
         "length(factorial(9000)::text) GROUP BY 1",
         "AUTO");
  for (int round = 0; round < 2; ++round) {
    run("UPDATE sale SET state = state || '!' WHERE id <= 500; UPDATE line SET amount = amount + 1 WHERE "
        "sale <= 500");
    EXPECT_TRUE(refreshes("st")) << round;
  }
}

TEST_F(Economy, AWideJoinGoesRoundAScanWhereTheQueryDoes) {
  std::string query =
      "SELECT c.name, amount FROM customer c JOIN sale ON customer = c.id JOIN line ON sale = sale.id";
  for (int i = 0; i < 5; ++i) query += fmt::format(" JOIN item i{0} ON i{0}.id = item + {0}", i);
  create("st", query + " WHERE sale < 20");
  run("UPDATE customer SET name = 'renamed' WHERE id = 3");
  EXPECT_THAT(lookups({"sale"}), ElementsAre(testing::Lt(100)));
}

TEST_F(Economy, ExtremesOfAJoinAreKeptOnlyForTheGroupsThatAreAskedFor) {
  create("st",
         "SELECT item.id, line.sale FROM item JOIN line ON item = item.id JOIN ("
         "SELECT item AS of, min(amount) AS least FROM line JOIN sale ON id = sale + n AND state = 'open' "
         "GROUP BY item) cheapest ON of = item.id AND least = amount WHERE tag = 'tag7'");
  run("UPDATE line SET amount = 5 WHERE sale <= 400");
  EXPECT_LT(in_stages("n_tup_ins + n_tup_upd + n_tup_del"), 40);
  run("UPDATE item SET tag = CASE id WHEN 7 THEN 'other' ELSE 'tag7' END WHERE id IN (7, 8)");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Economy, ARowThatMovesInARankingIsUpdated) {
  create("st",
         "SELECT * FROM (SELECT name, balance, rank() OVER (ORDER BY balance DESC) FROM customer) r "
         "WHERE rank <= 20");
  run("UPDATE customer SET balance = 20000 WHERE id = 1");
  EXPECT_LE(in_stages("n_tup_ins + n_tup_del"), 4);
}

TEST_F(Economy, ARowThatANullKeepsOutOfAJoinLooksNothingUp) {
  create("st", "SELECT state, count(*) FROM sale JOIN line ON id = sale AND amount > customer GROUP BY 1");
  run("INSERT INTO line SELECT s, 1, 1, CASE WHEN s <= 5 THEN 9 END FROM generate_series(1, 50) s");
  EXPECT_THAT(lookups({"sale"}), ElementsAre(testing::Lt(10)));
}

TEST_F(Economy, ACostlyValueIsKeptUntilWhatItUsesChanges) {
  create("st",
         "SELECT id, state, to_tsvector('simple', customer || ' ' || "
         "(SELECT string_agg('i' || item, ' ' ORDER BY n) FROM line WHERE sale = id)) AS terms FROM sale");
  run("UPDATE sale SET state = 'paid' WHERE id <= 5");
  EXPECT_THAT(lookups({"line"}), ElementsAre(0));
  run("UPDATE sale SET state = 'sent' WHERE id <= 5; UPDATE sale SET customer = 0 WHERE id = 1;"
      "INSERT INTO line VALUES (2, 1, 77, 1); INSERT INTO sale VALUES (0, 0, 'new')");
  EXPECT_THAT(lookups({"line"}), ElementsAre(3));
}

TEST_F(Economy, AdviceFollowsHowOftenTheOtherTableChanges) {
  const std::string advice = "CREATE INDEX ON public.line (item);";
  const std::string new_lines =
      "INSERT INTO line SELECT id, (SELECT max(n) + 1 FROM line WHERE sale = 1), id, 1 FROM "
      "generate_series(1, 10) id";
  create("st", kByTag);
  EXPECT_THAT(explained("index advice"), ElementsAre(advice));
  EXPECT_THAT(explained("index advice reason"), ElementsAre(HasSubstr("not known yet")));

  refresh_after_each(10, new_lines);
  EXPECT_THAT(explained("index advice.*"), IsEmpty());

  refresh_after_each(3, "UPDATE item SET tag = tag || 'x' WHERE id = 5");
  EXPECT_TRUE(is_right("st"));
  EXPECT_THAT(explained("index advice.*"),
              ElementsAre(advice, HasSubstr("when public.item changes, as in 3 of the last 13 refreshes")));
  run(advice);
  EXPECT_THAT(explained("index.*"), IsEmpty());

  refresh_after_each(64, new_lines);
  EXPECT_THAT(explained("index not needed"), ElementsAre(testing::StartsWith("public.line_item_idx: ")));
}

TEST_F(Economy, ANewTableIsAdvisedByTheServersCounts) {
  run("UPDATE line SET amount = 2 WHERE sale <= 6000");
  analyze();
  create("st", kByTag);
  EXPECT_THAT(explained("index advice"), IsEmpty());

  run("DROP TABLE st");
  create("st", "SELECT sum(amount) FROM line JOIN item ON id = item WHERE tag = 'tag7'");
  EXPECT_THAT(explained("index advice"),
              ElementsAre("CREATE INDEX ON public.item (id) WHERE (tag = 'tag7'::text);"));
  take_advice("st");
  run("UPDATE line SET amount = 3 WHERE sale <= 500");
  EXPECT_THAT(lookups({"item"}), ElementsAre(testing::Lt(10)));
}

TEST_F(Economy, AdviceIsForTheFewestColumnsThatLeaveFewRows) {
  run("CREATE TABLE shelf(n int, item int, PRIMARY KEY (n, item)); CREATE INDEX ON line (n)");
  create("st", "SELECT amount FROM line JOIN shelf USING (n, item)");
  EXPECT_THAT(explained("index advice"), ElementsAre("CREATE INDEX ON public.line (item);"));
  run("CREATE INDEX ON line (item); CREATE INDEX ON line (item, n)");
  EXPECT_THAT(explained("index not needed"), ElementsAre(HasSubstr("line_item_idx: Another index begins")));
}

TEST_F(Economy, ATinyTableEarnsAnIndexOnlyOnALargeOneAndByChanging) {
  run("CREATE TABLE region(id int PRIMARY KEY, zone int); CREATE TABLE office AS SELECT id % 10 AS region "
      "FROM item LIMIT 100;"
      "INSERT INTO region SELECT id, id % 5 FROM item WHERE id <= 100; ANALYZE region, office");
  for (const bool is_large : {false, true}) {
    create("st", is_large ? "SELECT zone, amount FROM line JOIN region ON id = item"
                          : "SELECT zone FROM office JOIN region ON id = region");
    EXPECT_THAT(explained("index advice"), IsEmpty());
    refresh_after_each(10, "UPDATE region SET zone = zone + 1 WHERE id = 1");
    EXPECT_EQ(explained("index advice"), is_large ? Rows{"CREATE INDEX ON public.line (item);"} : Rows{});
    run("DROP TABLE st");
  }
}

TEST_F(Economy, ALoadThatWasNeverAnalysedIsNoSignOfChanges) {
  run("CREATE TABLE maker(id int PRIMARY KEY, name text) WITH (autovacuum_enabled = off);"
      "INSERT INTO maker TABLE item; UPDATE line SET amount = 2 WHERE sale <= 2000");
  analyze();
  create("st", "SELECT name, sum(amount) FROM line JOIN maker ON id = item GROUP BY name");
  EXPECT_THAT(explained("index advice"), IsEmpty());
}

TEST_F(Economy, TablesShareTheLongerOfTwoIndexes) {
  const std::string longer = "CREATE INDEX ON public.line (item, amount);";
  create("st", kByTag);
  create("lowest", "SELECT item, min(amount) FROM line GROUP BY item");
  EXPECT_THAT(explained("index advice.*"), ElementsAre(longer, HasSubstr("also serves public.lowest")));
  run(longer);
  EXPECT_THAT(explained("index advice"), IsEmpty());
}

TEST_F(Economy, AdviceNamesTheIndexThatItReplaces) {
  run("UPDATE line SET item = item % 10; CREATE INDEX ON line (item); ANALYZE line");
  create("st", "SELECT item, min(amount) FROM line GROUP BY item");
  refresh_after_each(10, "DELETE FROM line WHERE sale = (SELECT min(sale) FROM line)");
  EXPECT_THAT(explained("index advice reason"),
              ElementsAre(HasSubstr("begins as public.line_item_idx does")));
}

TEST_F(Economy, NoIndexIsAdvisedOnAValueThatFewOrStoredRowsAreSiftedBy) {
  create("st",
         "SELECT sale, n FROM line a WHERE NOT EXISTS (SELECT FROM line WHERE sale = a.sale AND amount > "
         "a.amount)");
  EXPECT_THAT(explained("index advice"), IsEmpty());
  run("DROP TABLE st; CREATE INDEX ON sale (customer)");
  create("st",
         "SELECT count(*) FROM customer c WHERE balance > (SELECT avg(balance) FROM customer) "
         "AND NOT EXISTS (SELECT FROM sale WHERE customer = c.id)");
  EXPECT_THAT(explained("index advice"), IsEmpty());
}

}  // namespace
}  // namespace pg_trickle::test
