// Each rule's stages and SQL for a small query, kept in test/unit/rules for people to read. After changing a
// rule, run these with PG_TRICKLE_ACCEPT=1 and review the difference.
#include <fstream>
#include <sstream>

#include "planning.hpp"

namespace pg_trickle::delta {
namespace {

class Rules : public Planning {
 protected:
  // `text` is the query that the tree stands for.
  void expect_as_shown(const std::string& rule, const std::string& text, const Rel& root,
                       const ColumnList& outputs) {
    Plan result = planned(root, outputs);
    for (size_t i = 0; i < result.stages.size(); ++i) result.stages[i].table = fmt::format("stage_{}", i + 1);
    result.stages.back().table = "stream_table";
    std::string shown = "-- " + text + "\n";
    for (const Stage& stage : result.stages) shown += describe(result, stage);
    EXPECT_THAT(shown, testing::HasSubstr("\n-- " + rule + ": "));

    const std::string path = fmt::format("{}/test/unit/rules/{}.sql", PG_TRICKLE_SOURCE_DIR, rule);
    if (std::getenv("PG_TRICKLE_ACCEPT") != nullptr) std::ofstream(path) << shown;
    std::ostringstream expected;
    expected << std::ifstream(path).rdbuf();
    EXPECT_EQ(shown, expected.str());
  }

  static std::string describe(const Plan& result, const Stage& stage) {
    Strings columns;
    for (const ColumnId column : stage.columns) columns.push_back(name(column));
    return fmt::format("\n-- {} stores {}\n-- {}\n{};\n", stage.table, joined(columns),
                       stage.rule.explanation(stage), explained_sql(result, stage));
  }

  static Expr equality(ColumnId a, ColumnId b) {
    return {name(a) + " = " + name(b), {a, b}, {}, {{a, b}}, {a, b}};
  }

  // Columns 0 and 1, and 2 and 3.
  Rel orders = source("orders", "id", "customer");
  Rel payments = source("payments", "order_id", "amount");
};

TEST_F(Rules, Weights) {
  expect_as_shown("weights", "SELECT customer, amount FROM orders JOIN payments ON order_id = id",
                  filter(make(Join{}, {orders, payments}), {equality(2, 0)}), {1, 3});
}

TEST_F(Rules, Reach) {
  expect_as_shown("reach",
                  "SELECT id FROM orders WHERE NOT EXISTS (SELECT FROM payments WHERE order_id = id)",
                  anti_join(orders, payments, {equality(2, 0)}), {0});
}

TEST_F(Rules, Accumulate) {
  const ColumnId total = integer();
  expect_as_shown("accumulate", "SELECT customer, sum(id) FROM orders GROUP BY customer",
                  make(Aggregate{{1}, {{total, sql("sum({})", 0), AggregateCall::Sum, {0}}}}, {orders}),
                  {1, total});
}

TEST_F(Rules, Rederive) {
  const ColumnId bits = integer();
  expect_as_shown("rederive", "SELECT customer, bit_xor(id) FROM orders GROUP BY customer",
                  make(Aggregate{{1}, {{bits, sql("bit_xor({})", 0)}}}, {orders}), {1, bits});
}

TEST_F(Rules, Top) {
  query.sources[0].indexes = {{{{"customer"}, {"id"}}}};
  expect_as_shown("top", "SELECT DISTINCT ON (customer) customer, id FROM orders ORDER BY customer, id",
                  make(Order{{{1}, {0}}, {1}, {}, Top{1}}, {orders}), {1, 0});
}

TEST_F(Rules, Percentile) {
  query.sources[1].indexes = {{{{"amount"}}}};
  const AggregateCall median{.column = integer(),
                             .call = sql("percentile_disc(0.5) WITHIN GROUP (ORDER BY {})", 3),
                             .kind = AggregateCall::Percentile,
                             .arguments = {3},
                             .function = "percentile_disc",
                             .fraction = "0.5"};
  expect_as_shown("percentile", "SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY amount) FROM payments",
                  make(Aggregate{{}, {median}}, {payments}), {median.column});
}

TEST_F(Rules, Frames) {
  query.sources[0].indexes = {{{{"id"}}}};
  const WindowCall lag{.column = integer(),
                       .call = sql("lag({})", 1),
                       .order = {{0}},
                       .tells_peers_apart = true,
                       .extent = WindowCall::Rows,
                       .before = 1};
  expect_as_shown("frames", "SELECT id, lag(customer) OVER (ORDER BY id) FROM orders",
                  make(Window{{}, {lag}}, {orders}), {0, lag.column});
}

TEST_F(Rules, Recursion) {
  const Named working{"working", {integer()}, integer()};
  const Recursive chain{{{integer()}, {{1}, {3}}}, working, false};
  const Rel step = filter(make(Join{}, {make(working), payments}), {equality(2, working.columns[0])});
  expect_as_shown("recursion",
                  "WITH RECURSIVE r(n) AS (SELECT customer FROM orders UNION SELECT amount FROM r JOIN "
                  "payments ON order_id = n) TABLE r",
                  make(chain, {orders, step}), chain.rows.columns);
}

TEST_F(Rules, Clock) {
  const BoundTest recent{integer(), 0, ">", ">=", "<=", integer()};
  const Rel now = make(Generate{
      .select = {"SELECT extract(epoch FROM now())::int"}, .columns = {recent.bound}, .clock = true});
  expect_as_shown("clock", "SELECT id FROM orders WHERE id > extract(epoch FROM now())::int",
                  filter(make(recent, {orders, now}), {reference(recent.column)}), {0});
}

TEST_F(Rules, Recompute) {
  expect_as_shown("recompute", "SELECT id FROM orders WHERE random() < 0.5",
                  filter(orders, {{"random() < 0.5", {}, {"random()"}}}), {0});
}

}  // namespace
}  // namespace pg_trickle::delta
