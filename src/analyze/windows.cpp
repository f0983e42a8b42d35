// Window functions. The server prints a window only inside its query, so this file prints them.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/delta/keys.hpp"
#include "pg_trickle/delta/sql.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::analyze {
namespace {

using delta::WindowCall;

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
      "{} BETWEEN {} AND {}{}",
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

// The most by which adding the interval's days and months can put two times out of order: a month's last days
// all lead to the end of a shorter one, and some zones have moved their clocks by over a day.
int64 disorder(const Interval& span, Oid ordered) {
  const bool zoned = ordered == TIMESTAMPTZOID && (span.month != 0 || span.day != 0);
  return (span.month != 0 ? 4 * USECS_PER_DAY : 0) + (zoned ? 26 * USECS_PER_HOUR : 0);
}

// In place of days and months, whose lengths vary, so that reaches can be compared and keep the order.
std::string fixed_span(int64 microseconds) { return fmt::format("interval '{} microseconds'", microseconds); }

// Null unless the offset is an interval that only leads one way, by less than centuries.
const Interval* plain_span(Node* offset) {
  constexpr int kMaxDays = 100'000;
  const Const* value = constant(offset);
  if (value == nullptr || value->consttype != INTERVALOID) return nullptr;
  const Interval* span = DatumGetIntervalP(value->constvalue);
  const auto fits = [](int64 amount, int64 most) { return amount >= 0 && amount < most; };
  return fits(span->month, kMaxDays / 31) && fits(span->day, kMaxDays) &&
                 fits(span->time, kMaxDays * USECS_PER_DAY)
             ? span
             : nullptr;
}

// How far a RANGE offset can reach at most. Empty if that is not known.
std::string reach_of(Node* offset, Oid ordered, const std::string& sql) {
  const Const* value = constant(offset);
  if (value == nullptr) return "";
  if (ordered == INT2OID || ordered == INT4OID || ordered == INT8OID) return sql + "::bigint";
  if (ordered == NUMERICOID) return PG(numeric_is_inf(DatumGetNumeric(value->constvalue))) ? "" : sql;
  const Interval* span = plain_span(offset);
  if (span == nullptr || (ordered != DATEOID && ordered != TIMESTAMPOID && ordered != TIMESTAMPTZOID))
    return "";
  return fixed_span((int64{span->month} * 31 + span->day) * USECS_PER_DAY + span->time +
                    disorder(*span, ordered));
}

// Leaves the extent at Partition unless the frame is bounded on both sides.
void find_frame_extent(const WindowClause& window, Oid ordered, const std::array<std::string, 2>& offsets,
                       WindowCall& call) {
  const int options = window.frameOptions;
  constexpr int kUnbounded = FRAMEOPTION_START_UNBOUNDED_PRECEDING | FRAMEOPTION_END_UNBOUNDED_FOLLOWING;
  if ((options & (kUnbounded | FRAMEOPTION_GROUPS | FRAMEOPTION_EXCLUDE_GROUP | FRAMEOPTION_EXCLUDE_TIES)) !=
      0)
    return;
  const bool back = (options & FRAMEOPTION_START_OFFSET_PRECEDING) != 0;
  const bool ahead = (options & FRAMEOPTION_END_OFFSET_FOLLOWING) != 0;
  if ((options & FRAMEOPTION_ROWS) != 0) {
    call.before = back ? constant_integer(window.startOffset).value_or(-1) : 0;
    call.after = ahead ? constant_integer(window.endOffset).value_or(-1) : 0;
    if (call.before >= 0 && call.after >= 0) call.extent = WindowCall::Rows;
    return;
  }
  call.offset_before = back ? reach_of(window.startOffset, ordered, offsets[0]) : "";
  call.offset_after = ahead ? reach_of(window.endOffset, ordered, offsets[1]) : "";
  if (back == call.offset_before.empty() || ahead == call.offset_after.empty()) return;
  // The server never moves an end of a frame backwards. So where offsets are out of order, a row's frame
  // depends on the rows just before it.
  int64 behind = 0;
  for (Node* offset : {window.startOffset, window.endOffset}) {
    if (offset == nullptr || PG(exprType(offset)) != INTERVALOID) continue;
    const Interval* span = plain_span(offset);
    if (span == nullptr) return;
    behind = std::max(behind, disorder(*span, ordered));
  }
  if (behind > 0)
    call.offset_before =
        back ? fmt::format("greatest({}, {})", call.offset_before, fixed_span(behind)) : fixed_span(behind);
  call.extent = WindowCall::Range;
}

// For the functions that ignore the frame. False for the others.
bool find_own_extent(const WindowFunc& function, WindowCall& call) {
  const std::string name =
      is_builtin(function.winfnoid) && !function.winagg ? function_name(function.winfnoid) : "";
  if (name == "lag" || name == "lead") {
    const auto offset = list_length(function.args) > 1 ? constant_integer(pg::items(function.args)[1]) : 1;
    if (offset) ((name == "lag") == (*offset > 0) ? call.before : call.after) = std::abs(*offset);
    if (offset) call.extent = WindowCall::Rows;
  } else if (name == "row_number" || name == "rank" || name == "dense_rank") {
    call.extent = name == "rank"         ? WindowCall::Rank
                  : name == "dense_rank" ? WindowCall::DenseRank
                                         : WindowCall::RowNumber;
  }
  call.tells_peers_apart = call.extent == WindowCall::Rows || call.extent == WindowCall::RowNumber;
  // A window function of the user's can read any row.
  return !function.winagg && !name.ends_with("_value");
}

bool is_running(int options) {
  return (options & FRAMEOPTION_START_UNBOUNDED_PRECEDING) != 0 &&
         (options & FRAMEOPTION_END_CURRENT_ROW) != 0 && (options & FRAMEOPTION_EXCLUSION) == 0;
}

// Calls share a stage if one rule can evaluate them together, or if one of them reads the whole partition
// anyway.
Rel with_windows(Rel rows, const ColumnList& keys, const std::vector<WindowCall>& calls) {
  const bool whole = std::ranges::count(calls, WindowCall::Partition, &WindowCall::extent) > 0;
  std::map<std::pair<delta::SortKeys, bool>, std::vector<WindowCall>> alike;
  for (const WindowCall& call : calls)
    alike[{whole ? delta::SortKeys{} : call.order, !whole && call.extent == WindowCall::Range}].push_back(
        call);
  for (const auto& entry : alike) rows = delta::make(delta::Window{keys, entry.second}, {rows});
  return rows;
}

}  // namespace

void Translator::windows(Level& level, Rel& rows) {
  const std::vector<WindowClause*> clauses = pg::items<WindowClause>(level.query->windowClause);
  std::map<delta::ColumnSet, std::vector<WindowCall>> by_partition;
  std::vector<std::pair<Node*, ColumnId>> results;
  delta::Map averages;
  for (Node* node : find_all(pg::node(level.query->targetList), T_WindowFunc)) {
    auto* function = castNode(WindowFunc, node);
    WindowClause* window = *std::ranges::find(clauses, function->winref, &WindowClause::winref);
    delta::ColumnSet keys;
    for (const OrderedBy& key : clause_columns(level, window->partitionClause, rows)) keys.insert(key.column);
    WindowCall call = window_call(level, function, window, rows);
    results.emplace_back(node, call.column);
    // A running average is a running sum over a running count.
    if (call.extent == WindowCall::Sum && call.argument && function_name(function->winfnoid) == "avg") {
      WindowCall count = call;
      count.extent = WindowCall::Count;
      count.number = delta::Number::SmallInteger;
      count.column = new_column({INT8OID});
      count.call = delta::sql("pg_catalog.count({})", *call.argument);
      by_partition[keys].push_back(count);
      const ColumnId sum =
          new_column({call.number == delta::Number::SmallInteger ? INT8OID : function->wintype});
      call.call = delta::sql("pg_catalog.sum({})", *call.argument);
      averages.columns.push_back(
          {call.column, delta::sql("{}::{} / {}", sum, query_.type(call.column).name, count.column)});
      call.column = sum;
    }
    by_partition[keys].push_back(call);
  }
  for (const auto& [keys, calls] : by_partition) rows = with_windows(rows, delta::list_of(keys), calls);
  if (!averages.columns.empty()) rows = delta::make(averages, {rows});
  level.computed.insert(level.computed.end(), results.begin(), results.end());
}

void Translator::find_running_extent(Level& level, WindowFunc* call, WindowCall& result, Rel& rows) {
  const std::string name = is_builtin(call->winfnoid) ? function_name(call->winfnoid) : "";
  if (name == "min" || name == "max")
    result.extent = name == "min" ? WindowCall::Least : WindowCall::Greatest;
  if (name != "count" && name != "sum" && name != "avg") return;
  result.extent = name == "count" ? WindowCall::Count : WindowCall::Sum;
  if (call->winstar && call->aggfilter == nullptr) return;
  Node* value = call->winstar ? nullptr : pg::items(call->args)[0];
  if (name == "avg" && PG(exprType(value)) == FLOAT4OID)
    value = PG(coerce_to_common_type(nullptr, value, FLOAT8OID, "avg"));
  result.argument = kept_argument(level, value, call->aggfilter, rows);
  if (name != "count") result.number = number_of(*result.argument).value_or(result.number);
  result.call = delta::sql("pg_catalog.{}({})", name, *result.argument);
}

WindowCall Translator::window_call(Level& level, WindowFunc* call, WindowClause* window, Rel& rows) {
  if (PG(checkExprHasSubLink(window->startOffset) || checkExprHasSubLink(window->endOffset)))
    throw Unsupported("a subquery in a window frame");
  WindowCall result{new_column(type_of(pg::node(call))), {}};
  result.order = sort_keys(clause_columns(level, window->orderClause, rows), types_);
  WindowClause framed = *window;
  int& options = framed.frameOptions;
  if (result.order.empty() && !level.input_order.empty() && !ranks_peers(call->winfnoid)) {
    // Such a window takes its rows in the subquery's order, and all of them are peers.
    if ((options & (FRAMEOPTION_EXCLUDE_GROUP | FRAMEOPTION_EXCLUDE_TIES)) != 0)
      throw Unsupported("a window that excludes peers and takes its order from a subquery");
    result.order = sort_keys(level.input_order, types_);
    if ((options & FRAMEOPTION_ROWS) == 0)
      options = kWholePartition | (options & FRAMEOPTION_EXCLUDE_CURRENT_ROW);
  } else if (result.order.empty() && call->winfnoid == F_ROW_NUMBER) {
    // Any order is right, and in that of the key an edited row keeps its number.
    for (const ColumnId column : delta::source_key(query_, rows).value_or(ColumnList{}))
      result.order.push_back({column});
  }

  const auto offset = [&](Node* tree) {
    return tree != nullptr ? delta::sql("({})", with_clock_in_place(level, tree, rows)) : delta::Expr{};
  };
  const delta::Expr start = offset(window->startOffset);
  const delta::Expr end = offset(window->endOffset);
  result.frame = delta::sql("{}{}", start, end);
  result.frame.sql = frame(options, start.sql, end.sql);
  if (!result.order.empty() && !find_own_extent(*call, result)) {
    const Oid ordered = PG(getBaseType(types_[result.order[0].column].type));
    is_running(options) ? find_running_extent(level, call, result, rows)
                        : find_frame_extent(framed, ordered, {start.sql, end.sql}, result);
    result.tells_peers_apart = (options & FRAMEOPTION_ROWS) != 0 && result.extent != WindowCall::Partition;
  }
  if (result.argument) return result;

  const auto text = [&](Node* tree) {
    return tree != nullptr ? expression(level, tree, rows) : delta::Expr{};
  };
  const delta::Expr arguments = call->winstar ? delta::Expr{"*"} : text(pg::node(call->args));
  result.call =
      delta::sql(call->aggfilter != nullptr ? "{}({}) FILTER (WHERE {})" : "{}({})",
                 pg::qualified_name(PG(get_func_namespace(call->winfnoid)), function_name(call->winfnoid)),
                 arguments, text(pg::node(call->aggfilter)));
  WindowFunc bare = *call;
  bare.args = NIL;
  bare.aggfilter = nullptr;
  if (result.call.unstable.empty()) result.call.unstable = stability(pg::node(&bare)).why;
  return result;
}

}  // namespace pg_trickle::analyze
