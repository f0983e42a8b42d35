// Window functions. The server prints a window only inside its query, so this file prints them.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/delta/sql.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::analyze {
namespace {

using delta::operator|;

constexpr int kWholePartition = FRAMEOPTION_NONDEFAULT | FRAMEOPTION_ROWS |
                                FRAMEOPTION_START_UNBOUNDED_PRECEDING | FRAMEOPTION_END_UNBOUNDED_FOLLOWING;

bool ranks_peers(Oid function) {
  return function == F_RANK_ || function == F_DENSE_RANK_ || function == F_PERCENT_RANK_ ||
         function == F_CUME_DIST_;
}

std::string frame(int options, const std::string& start_offset, const std::string& end_offset) {
  if ((options & FRAMEOPTION_NONDEFAULT) == 0) return "";
  const auto pick = [&](std::initializer_list<std::pair<int, std::string>> choices) {
    for (const auto& [flag, text] : choices) {
      if ((options & flag) != 0) return text;
    }
    return std::string();
  };
  return fmt::format(
      " {} BETWEEN {} AND {}{}",
      pick({{FRAMEOPTION_RANGE, "RANGE"}, {FRAMEOPTION_ROWS, "ROWS"}, {FRAMEOPTION_GROUPS, "GROUPS"}}),
      pick({{FRAMEOPTION_START_UNBOUNDED_PRECEDING, "UNBOUNDED PRECEDING"},
            {FRAMEOPTION_START_CURRENT_ROW, "CURRENT ROW"},
            {FRAMEOPTION_START_OFFSET_PRECEDING, start_offset + " PRECEDING"},
            {FRAMEOPTION_START_OFFSET_FOLLOWING, start_offset + " FOLLOWING"}}),
      pick({{FRAMEOPTION_END_UNBOUNDED_FOLLOWING, "UNBOUNDED FOLLOWING"},
            {FRAMEOPTION_END_CURRENT_ROW, "CURRENT ROW"},
            {FRAMEOPTION_END_OFFSET_PRECEDING, end_offset + " PRECEDING"},
            {FRAMEOPTION_END_OFFSET_FOLLOWING, end_offset + " FOLLOWING"}}),
      pick({{FRAMEOPTION_EXCLUDE_CURRENT_ROW, " EXCLUDE CURRENT ROW"},
            {FRAMEOPTION_EXCLUDE_GROUP, " EXCLUDE GROUP"},
            {FRAMEOPTION_EXCLUDE_TIES, " EXCLUDE TIES"}}));
}

}  // namespace

// Calls with the same partition share a stage.
void Translator::windows(Level& level, Rel& rows) {
  const std::vector<WindowClause*> clauses = pg::items<WindowClause>(level.query->windowClause);
  std::map<delta::ColumnSet, std::vector<delta::Computed>> by_partition;
  std::vector<std::pair<Node*, ColumnId>> results;
  pg::walk(pg::node(level.query->targetList), [&](Node* node, int) {
    if (!IsA(node, WindowFunc)) return !IsA(node, Query);
    auto* call = castNode(WindowFunc, node);
    WindowClause* window = *std::ranges::find(clauses, call->winref, &WindowClause::winref);
    delta::ColumnSet keys;
    for (const OrderedBy& key : clause_columns(level, window->partitionClause, rows)) keys.insert(key.column);
    const delta::Expr value = window_call(level, call, window, rows);
    results.emplace_back(node, new_column(type_of(node)));
    by_partition[keys].push_back({results.back().second, value});
    return false;
  });
  for (const auto& [keys, calls] : by_partition)
    rows = delta::make(delta::Window{delta::list_of(keys), calls}, {rows});
  level.computed.insert(level.computed.end(), results.begin(), results.end());
}

delta::Expr Translator::window_call(Level& level, WindowFunc* call, WindowClause* window, Rel& rows) {
  delta::Expr result;
  const auto text = [&](Node* tree) {
    if (tree == nullptr) return std::string();
    const delta::Expr part = expression(level, tree, rows);
    result.uses = result.uses | part.uses;
    if (!part.unstable.empty()) result.unstable = part.unstable;
    return part.sql;
  };
  if (PG(checkExprHasSubLink(window->startOffset) || checkExprHasSubLink(window->endOffset))) {
    throw Unsupported("a subquery in a window frame");
  }
  std::vector<OrderedBy> order = clause_columns(level, window->orderClause, rows);
  int options = window->frameOptions;
  if (order.empty() && !level.input_order.empty() && !ranks_peers(call->winfnoid)) {
    // Such a window takes its rows in the subquery's order, and all of them are peers.
    if ((options & (FRAMEOPTION_EXCLUDE_GROUP | FRAMEOPTION_EXCLUDE_TIES)) != 0) {
      throw Unsupported("a window that excludes peers and takes its order from a subquery");
    }
    order = level.input_order;
    if ((options & FRAMEOPTION_ROWS) == 0)
      options = kWholePartition | (options & FRAMEOPTION_EXCLUDE_CURRENT_ROW);
  }
  delta::Strings partition;
  for (const OrderedBy& key : clause_columns(level, window->partitionClause, rows)) {
    partition.push_back(text(placeholder(key.column)));
  }
  delta::Strings sorted;
  for (const delta::SortKey& key : sort_keys(order, types_)) {
    sorted.push_back(text(placeholder(key.column)) + " " + key.direction);
  }
  const std::string arguments = call->winstar ? "*" : text(pg::node(call->args));
  const std::string only = text(pg::node(call->aggfilter));
  const std::string start = "(" + text(window->startOffset) + ")";
  const std::string end = "(" + text(window->endOffset) + ")";
  result.sql =
      fmt::format("{}({}){} OVER ({}{}{}{}{})",
                  pg::qualified_name(PG(get_func_namespace(call->winfnoid)), function_name(call->winfnoid)),
                  arguments, only.empty() ? "" : " FILTER (WHERE " + only + ")",
                  partition.empty() ? "" : "PARTITION BY ", delta::joined(partition),
                  sorted.empty() ? "" : " ORDER BY ", delta::joined(sorted), frame(options, start, end));
  WindowFunc bare = *call;
  bare.args = NIL;
  bare.aggfilter = nullptr;
  if (result.unstable.empty()) result.unstable = stability(pg::node(&bare)).why;
  return result;
}

}  // namespace pg_trickle::analyze
