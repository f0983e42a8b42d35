#include "pg_trickle/delta/stage_sql.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "pg_trickle/delta/reach.hpp"

namespace pg_trickle::delta {
namespace {

using fmt::format;

constexpr const char* kNoRow = "NULL::tid";

// The pieces of one statement.
struct Statement {
  Strings with{};
  Strings selects{};

  [[nodiscard]] std::string unsorted(const Stage& stage) const {
    return format("{}{}\nSELECT *, {} FROM (\n{}\n) changes({})", with.empty() ? "" : "WITH ",
                  joined(with, ",\n"), joined(identity(stage)), union_all(selects),
                  joined(names(stage.columns) + Strings{"w", "stored"}));
  }

  [[nodiscard]] std::string sorted(const Stage& stage) const {
    Strings order = identity(stage);
    for (size_t i = 0; i < order.size(); ++i) order[i] = std::to_string(stage.columns.size() + 3 + i);
    return format("{} ORDER BY {}, w DESC", unsorted(stage), joined(order));
  }

  static Strings identity(const Stage& stage) {
    return locate(stage.identity.kind, names(stage.identity.columns));
  }
};

Strings row(const Stage& stage, const std::string& weight, const std::string& stored = kNoRow) {
  return names(stage.columns) + Strings{weight, stored};
}

// The stage's table as a FROM item, with its columns called cN<suffix>.
std::string stored_rows(const Stage& stage, const std::string& suffix = "") {
  Strings items{"r.ctid AS stored"};
  for (const ColumnId column : stage.columns) {
    items.push_back(format("r.{} AS {}{}", stored_name(stage, column), name(column), suffix));
  }
  return format("(SELECT {} FROM {} r) stored_rows", joined(items), stage.table);
}

// The body, with the state columns that the stage keeps beside it.
Rel with_state(const Stage& stage, const Rel& input) {
  if (stage.rule != Rule::Accumulate) return make(stage.body->op, {input});
  Aggregate aggregate{group_keys(*stage.body), {}};
  for (const Accumulator& state : stage.accumulators)
    aggregate.calls.push_back({state.column, {state.whole}});
  return make(aggregate, {input});
}

std::string equal(const Type& type, const std::string& a, const std::string& b) {
  return format("{0}{1} {2} {3}{1}", a, type.compare_as, type.equals, b);
}

// Unlike IS NULL, this is false for a composite whose fields are all NULL.
std::string is_null(const std::string& value) { return value + " IS NOT DISTINCT FROM NULL"; }

std::string same_group(const Plan& plan, const ColumnList& keys, const std::string& a, const std::string& b) {
  Strings tests{locate(Locator::KeyHash, names(keys, a))[0] + " = " +
                locate(Locator::KeyHash, names(keys, b))[0]};
  for (const ColumnId key : keys) {
    const std::string x = name(key) + a;
    const std::string y = name(key) + b;
    tests.push_back(
        format("coalesce({}, {} AND {})", equal(plan.query.type(key), x, y), is_null(x), is_null(y)));
  }
  return joined(tests, " AND ");
}

// Evaluates the stage for the groups in `affected`, whose columns are cN_key. In a source, groups with a NULL
// in their key are matched apart, so that the others can use indexes and hashing.
void rederive_groups(const Plan& plan, const Stage& stage, Statement& statement) {
  const ColumnList& keys = group_keys(*stage.body);
  const Expr any{"EXISTS (SELECT FROM affected)"};
  const auto add = [&](const std::vector<Expr>& conditions) {
    const Rel groups = with_state(stage, filter(stage.body->inputs[0], conditions));
    statement.selects.push_back(select(plan, filter(groups, {conditions[0]}), row(stage, "1")));
  };
  if (keys.empty()) return add({any});
  if (stage_holding_keys(*stage.body)) {
    const Rel pairs = make(Join{}, {make(Generate{{"SELECT * FROM affected"}, {}}), stage.body->inputs[0]});
    const Rel groups = with_state(stage, filter(pairs, {{same_group(plan, keys, "", "_key")}}));
    return statement.selects.push_back(select(plan, filter(groups, {any}), row(stage, "1")));
  }
  Strings equalities;
  Strings nulls;
  Strings affected_nulls;
  for (const ColumnId key : keys) {
    equalities.push_back(equal(plan.query.type(key), name(key), name(key) + "_key"));
    nulls.push_back(is_null(name(key)));
    affected_nulls.push_back(is_null(name(key) + "_key"));
  }
  add({any, {format("EXISTS (SELECT FROM affected WHERE {})", joined(equalities, " AND "))}});
  add({{format("EXISTS (SELECT FROM affected WHERE {})", joined(affected_nulls, " OR "))},
       {joined(nulls, " OR ")},
       {format("EXISTS (SELECT FROM affected WHERE {})", same_group(plan, keys, "", "_key"))}});
}

// The changes to a Blocking stage's input, with the weight w.
std::string input_changes(const Plan& plan, const Stage& stage, const Changed& changed,
                          const ColumnSet& columns) {
  Weights weights(plan, changed);
  Strings selects;
  for (const Weights::Term& term : weights.terms(stage.body->inputs[0])) {
    selects.push_back(select(plan, term.rows, names(list_of(columns)) + Strings{term.weight() + " AS w"}));
  }
  return "(" + union_all(selects) + ") input_changes";
}

Strings renamed(const ColumnList& keys, const std::string& suffix) {
  Strings items;
  for (const ColumnId key : keys) items.push_back(format("{0} AS {0}{1}", name(key), suffix));
  return items;
}

std::string per_group(const ColumnList& keys) {
  return keys.empty() ? "HAVING count(*) > 0" : "GROUP BY " + joined(names(keys));
}

Statement rederive(const Plan& plan, const Stage& stage, const Changed& changed) {
  const ColumnList& keys = group_keys(*stage.body);
  Statement statement;
  statement.with.push_back(format("affected AS MATERIALIZED (SELECT {} FROM {} {})",
                                  joined(renamed(keys, "_key")),
                                  input_changes(plan, stage, changed, set_of(keys)), per_group(keys)));
  statement.selects.push_back(
      format("SELECT {} FROM affected, LATERAL (SELECT * FROM {} WHERE {} OFFSET 0) old",
             joined(row(stage, "-1", "stored")), stored_rows(stage), same_group(plan, keys, "", "_key")));
  rederive_groups(plan, stage, statement);
  return statement;
}

Statement accumulate(const Plan& plan, const Stage& stage, const Changed& changed) {
  const ColumnList& keys = group_keys(*stage.body);
  Strings sums = renamed(keys, "_key") + Strings{"bool_or(w < 0) AS removals"};
  Strings merged{"*"};
  Strings doubts;
  for (const ColumnId key : keys) {
    merged.push_back(format("CASE WHEN stored IS NULL THEN {0}_key ELSE {0}_old END AS {0}", name(key)));
  }
  for (const Accumulator& state : stage.accumulators) {
    if (!state.added.empty()) sums.push_back(format("{} AS {}_added", state.added, name(state.column)));
    if (!state.removed.empty()) sums.push_back(format("{} AS {}_removed", state.removed, name(state.column)));
    std::string value = state.merged;
    if (!state.doubt.empty() && keys.empty()) {
      // The one group is the whole input. Alone in a subquery, an extreme is read from the end of an index.
      value = format("CASE WHEN {} THEN ({}) ELSE {} END", state.doubt,
                     select(plan, stage.body->inputs[0], {state.whole}), value);
    } else if (!state.doubt.empty()) {
      doubts.push_back("(" + state.doubt + ")");
    }
    merged.push_back(format("{} AS {}", value, name(state.column)));
  }
  merged.push_back(format("({}) IS TRUE AS doubt", doubts.empty() ? "false" : joined(doubts, " OR ")));
  // Without GROUP BY there is a row even for no input.
  const std::string alive = keys.empty() ? "true" : name(stage.accumulators[0].column) + " > 0";

  Statement statement;
  statement.with.push_back(
      format("merged AS MATERIALIZED (SELECT {} FROM (SELECT {} FROM {} {}) sums "
             "LEFT JOIN LATERAL (SELECT * FROM {} WHERE {} LIMIT 1) old ON true)",
             joined(merged), joined(sums), input_changes(plan, stage, changed, uses(stage.body->op)),
             per_group(keys), stored_rows(stage, "_old"), same_group(plan, keys, "_old", "_key")));
  statement.selects = {
      format("SELECT {}, -1, stored FROM merged WHERE stored IS NOT NULL",
             joined(names(stage.columns, "_old"))),
      format("SELECT {} FROM merged WHERE {} AND NOT doubt", joined(row(stage, "1")), alive)};
  if (doubts.empty()) return statement;
  statement.with.push_back(format("affected AS MATERIALIZED (SELECT {} FROM merged WHERE {} AND doubt)",
                                  joined(names(keys, "_key")), alive));
  rederive_groups(plan, stage, statement);
  return statement;
}

struct ReachTest {
  std::vector<Expr> reached;
  Expr not_reached;
};

ReachTest test_reach(const Plan& plan, const Reach& reach, Statement& statement) {
  const std::string changes = format("{}{}", kChangedRowsPrefix, statement.with.size() + 1);
  ColumnSet columns;
  Strings ties;
  Strings own;
  for (const Expr& condition : reach.conditions) {
    ColumnSet tied = condition.uses & reach.changes->columns;
    (tied.empty() ? own : ties).push_back("(" + condition.sql + ")");
    columns.merge(tied);
  }
  statement.with.push_back(format("{} AS MATERIALIZED ({})", changes,
                                  select(plan, prune(reach.changes, columns), names(list_of(columns)))));
  const auto exists = [&](const Strings& where) {
    return format("EXISTS (SELECT FROM {}{}{})", changes, where.empty() ? "" : " WHERE ",
                  joined(where, " AND "));
  };
  ReachTest test{{{exists({})}}, {"NOT " + exists(ties + own)}};
  for (const std::string& condition : own) test.reached.push_back({condition});
  if (ties.empty()) {
    test.not_reached.sql = format("({}) IS NOT TRUE", joined(own + Strings{exists({})}, " AND "));
  } else {
    test.reached.push_back({exists(ties)});
  }
  return test;
}

// The rows that each change reaches are evaluated again and replace the stored ones. For all other rows
// whatever they look up is as it was, so weights give their delta.
Statement weigh_and_reach(const Plan& plan, const Stage& stage, const Changed& changed) {
  Weights weights(plan, changed);
  Statement statement;
  std::vector<Expr> not_reached_so_far;
  for (const Reach& reach : find_reaches(plan, weights, stage.body)) {
    ReachTest test = test_reach(plan, reach, statement);
    test.reached.insert(test.reached.end(), not_reached_so_far.begin(), not_reached_so_far.end());
    Strings where;
    for (const Expr& condition : test.reached) where.push_back(condition.sql);
    statement.selects.push_back(select(plan, filter(reach.body, test.reached), row(stage, "1")));
    statement.selects.push_back(format("SELECT {} FROM {} WHERE {}", joined(row(stage, "-1", "stored")),
                                       stored_rows(stage), joined(where, " AND ")));
    not_reached_so_far.push_back(test.not_reached);
  }
  for (const Weights::Term& term : weights.terms(stage.body)) {
    statement.selects.push_back(
        select(plan, filter(term.rows, not_reached_so_far), row(stage, term.weight())));
  }
  return statement;
}

}  // namespace

std::string delta_sql(const Plan& plan, const Stage& stage, const Changed& changed) {
  if (stage.rule == Rule::Accumulate) return accumulate(plan, stage, changed).sorted(stage);
  if (stage.rule == Rule::Rederive) return rederive(plan, stage, changed).sorted(stage);
  return weigh_and_reach(plan, stage, changed).sorted(stage);
}

bool passes_rows_through(const Stage& stage) {
  return stage.rule == Rule::Weights && scan_under(stage.body) != nullptr;
}

std::string append_sql(const Plan& plan, const Stage& stage) {
  return weigh_and_reach(plan, stage, stage.inputs).unsorted(stage);
}

std::string recompute_sql(const Plan& plan, const Stage& stage) {
  const Rel body = stage.rule == Rule::Accumulate ? with_state(stage, stage.body->inputs[0]) : stage.body;
  return replace_sql(stage, select(plan, body, names(stage.columns)));
}

std::string replace_sql(const Stage& stage, const std::string& query) {
  return Statement{
      .selects = {format("SELECT *, 1, {} FROM ({}) query", kNoRow, query),
                  format("SELECT {} FROM {}", joined(row(stage, "-1", "stored")), stored_rows(stage))}}
      .sorted(stage);
}

}  // namespace pg_trickle::delta
