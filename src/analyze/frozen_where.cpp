#include "pg_trickle/analyze/frozen_where.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/countable.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::analyze {
namespace {

// The value of the time that a node reads, if it is one that reads it.
Oid type_of_time(Node* node) {
  if (IsA(node, SQLValueFunction)) {
    const Oid type = castNode(SQLValueFunction, node)->type;
    return type == DATEOID || type == TIMESTAMPOID || type == TIMESTAMPTZOID ? type : InvalidOid;
  }
  const Oid function = IsA(node, FuncExpr) ? castNode(FuncExpr, node)->funcid : InvalidOid;
  return function == F_NOW || function == F_TRANSACTION_TIMESTAMP || function == F_STATEMENT_TIMESTAMP
             ? TIMESTAMPTZOID
             : InvalidOid;
}

bool is_timeless(Node* tree) { return stability(tree).why.empty(); }

bool has_columns(Node* tree) { return PG(contain_var_clause(tree)); }

bool rises_with_clock(Node* node) {
  if (type_of_time(node) != InvalidOid) return true;
  const auto call = as_rising_call(node);
  return call && rises_with_clock(call->rising);
}

// The lesser and the greater side of a comparison.
std::optional<std::pair<Node*, Node*>> ordered_sides(Node* clause) {
  if (!IsA(clause, OpExpr) || list_length(castNode(OpExpr, clause)->args) != 2) return std::nullopt;
  const std::vector<Node*> sides = pg::items(castNode(OpExpr, clause)->args);
  const std::string name = PG(get_opname(castNode(OpExpr, clause)->opno));
  if (name == "<" || name == "<=") return std::pair(sides[0], sides[1]);
  if (name == ">" || name == ">=") return std::pair(sides[1], sides[0]);
  return std::nullopt;
}

void require_built_in(Node* node) {
  if (IsA(node, SubLink) || IsA(node, Param)) refuse_frozen_where("It has a subquery.");
  if (IsA(node, CoerceToDomain) || !std::ranges::all_of(functions_called_by(node), is_builtin))
    refuse_frozen_where(
        "It uses a function, an operator or a domain that is not built in, and so could be redefined.");
}

Node* with_time(Node* node, Node* time) {
  const Oid type = type_of_time(node);
  if (type == InvalidOid)
    return pg::replace_children(node, [&](Node* child) { return with_time(child, time); });
  return PG(coerce_to_target_type(nullptr, time, TIMESTAMPTZOID, type, exprTypmod(node), COERCION_EXPLICIT,
                                  COERCE_EXPLICIT_CAST, -1));
}

Node* with_time(Node* node, TimestampTz time) {
  return with_time(node, pg::node(PG(makeConst(TIMESTAMPTZOID, -1, InvalidOid, sizeof time,
                                               TimestampTzGetDatum(time), false, true))));
}

bool is_bound_test(Node* clause) {
  const auto sides = ordered_sides(clause);
  return sides && !has_columns(sides->second);
}

// The condition with each of the tests that its ANDs and ORs join replaced.
Node* with_tests(Node* clause, const std::function<Node*(Node*)>& change) {
  if (!is_andclause(clause) && !is_orclause(clause)) return change(clause);
  List* parts = NIL;
  for (Node* part : pg::items(castNode(BoolExpr, clause)->args)) {
    Node* changed = with_tests(part, change);
    parts = PG(lappend(parts, changed));
  }
  return pg::node(PG(makeBoolExpr(castNode(BoolExpr, clause)->boolop, parts, -1)));
}

bool has_plain_input(Oid type) {
  const Oid element = PG(get_element_type(type));
  return is_builtin(type) || PG(type_is_enum(element != InvalidOid ? element : type));
}

}  // namespace

void refuse_frozen_where(const std::string& cause, int sqlstate) {
  throw pg::Error(sqlstate, "invalid frozen_where", cause,
                  "Compare a column that the query groups by with the clock, as in: day < current_date - 7");
}

FrozenWhere::FrozenWhere(const std::string& text, TupleDesc columns) : width_(columns->natts) {
  pg::Bindings names;
  for (int i = 0; i < width_; ++i)
    names[NameStr(TupleDescAttr(columns, i)->attname)] = pg::column_of(columns, i);
  try {
    tree_ = pg::parse_expression(text, names);
  } catch (const pg::Error& error) {
    if (!pg::is_query_error(error)) throw;
    refuse_frozen_where(
        fmt::format("It cannot be read as a condition on the table's columns: {}.", error.what()),
        error.sqlstate());
  }
  if (PG(exprType(tree_)) != BOOLOID)
    refuse_frozen_where("It is not of type boolean.", ERRCODE_DATATYPE_MISMATCH);
  pg::walk(tree_, [&](Node* node, int) {
    require_built_in(node);
    return true;
  });
  find_positions();
  if (positions_.empty()) refuse_frozen_where("It uses none of the table's columns.");
  check_clause(tree_);
}

void FrozenWhere::find_positions() {
  std::set<int> used;
  pg::walk(tree_, [&](Node* node, int) {
    if (IsA(node, Var)) used.insert(castNode(Var, node)->varattno - 1);
    return true;
  });
  positions_.assign(used.begin(), used.end());
}

void FrozenWhere::refuse_foreign_input() const {
  const auto is_foreign = [](Node* node, int) {
    return (IsA(node, CoerceViaIO) || IsA(node, Const)) && !has_plain_input(PG(exprType(node)));
  };
  if (pg::contains(tree_, is_foreign))
    refuse_frozen_where(
        "It casts to a type that is neither built in nor an enum, and so could be redefined.");
}

void FrozenWhere::check_clause(Node* clause) {
  const Stability moves = stability(clause);
  if (moves.why.empty()) return;
  if (!moves.only_clock)
    refuse_frozen_where(fmt::format("It could turn false again, because of {}.", moves.why.words));
  if (is_andclause(clause) || is_orclause(clause)) {
    for (Node* part : pg::items(castNode(BoolExpr, clause)->args)) check_clause(part);
    return;
  }
  const auto sides = ordered_sides(clause);
  if (!sides || !is_timeless(sides->first) || has_columns(sides->second) ||
      !rises_with_clock(sides->second)) {
    refuse_frozen_where(
        "It could turn false again as time passes. The clock must stand alone on the greater side of < or "
        "<=, in a value that only rises.");
  }
  bounds_.push_back(sides->second);
}

std::string FrozenWhere::text(const std::vector<std::string>& names) const {
  const pg::LocalSettings settings;
  pg::print_exactly(settings.set("search_path", "pg_catalog, pg_temp"));
  List* context = pg::deparse_context(names);
  return PG(deparse_expression(tree_, context, false, false));
}

bool FrozenWhere::is_threshold() const {
  const auto sides = ordered_sides(tree_);
  return sides && IsA(sides->first, Var) && !has_columns(sides->second);
}

std::optional<FrozenWhere> FrozenWhere::clock_threshold() const {
  if (bounds_.size() != 1) return std::nullopt;
  FrozenWhere only = *this;
  with_tests(tree_, [&](Node* test) { return is_timeless(test) ? test : only.tree_ = test; });
  only.find_positions();
  return only.is_threshold() ? std::optional(only) : std::nullopt;
}

bool FrozenWhere::tests_state() const {
  bool found = false;
  with_tests(tree_, [&](Node* test) {
    found = found || !is_bound_test(test);
    return test;
  });
  return found;
}

bool FrozenWhere::holds_by_state() const {
  const std::function<bool(Node*)> can_hold = [&](Node* clause) {
    if (!is_andclause(clause) && !is_orclause(clause)) return !is_bound_test(clause);
    const std::vector<Node*> parts = pg::items(castNode(BoolExpr, clause)->args);
    return is_andclause(clause) ? std::ranges::all_of(parts, can_hold) : std::ranges::any_of(parts, can_hold);
  };
  return can_hold(tree_);
}

bool FrozenWhere::computes() const {
  return pg::contains(tree_, [](Node* node, int) {
    const bool is_call = IsA(node, FuncExpr) || IsA(node, CoerceViaIO) ||
                         (IsA(node, OpExpr) && castNode(OpExpr, node)->opresulttype != BOOLOID);
    return is_call && has_columns(node);
  });
}

FrozenWhere FrozenWhere::without_bounds() const {
  FrozenWhere rest = *this;
  rest.tree_ = with_tests(
      tree_, [](Node* test) { return is_bound_test(test) ? PG(makeBoolConst(false, false)) : test; });
  rest.bounds_.clear();
  return rest;
}

bool FrozenWhere::advances(TimestampTz from, TimestampTz to) const {
  bool rose = false;
  for (Node* bound : bounds_) {
    const Const* before = pg::evaluate(with_time(bound, from));
    const Const* after = pg::evaluate(with_time(bound, to));
    if (before->constisnull || after->constisnull) continue;
    const int order = DatumGetInt32(
        PG(FunctionCall2(&lookup_type_cache(before->consttype, TYPECACHE_CMP_PROC_FINFO)->cmp_proc_finfo,
                         before->constvalue, after->constvalue)));
    if (order > 0) return false;
    rose = rose || order < 0;
  }
  return rose;
}

FrozenWhere FrozenWhere::at(TimestampTz time) const {
  const std::function<Node*(Node*)> fix = [&](Node* node) {
    return std::ranges::count(bounds_, node) > 0 ? pg::node(pg::evaluate(with_time(node, time)))
                                                 : pg::replace_children(node, fix);
  };
  FrozenWhere fixed = *this;
  fixed.tree_ = fix(tree_);
  fixed.bounds_.clear();
  return fixed;
}

delta::Expr FrozenWhere::test(const delta::ColumnList& keys) const {
  std::vector<std::string> names(width_, "unused");
  for (size_t i = 0; i < keys.size(); ++i) names[positions_[i]] = delta::name(keys[i]);
  return {fmt::format("(({}) IS TRUE)", text(names)), delta::set_of(keys)};
}

delta::Expr FrozenWhere::test(const delta::ColumnList& keys, delta::ColumnId time) const {
  FrozenWhere timed = *this;
  timed.positions_.push_back(timed.width_++);
  timed.tree_ = with_time(
      tree_,
      pg::node(PG(makeVar(1, static_cast<AttrNumber>(timed.width_), TIMESTAMPTZOID, -1, InvalidOid, 0))));
  delta::ColumnList columns = keys;
  columns.push_back(time);
  return timed.test(columns);
}

std::array<std::vector<FrozenWhere>, 2> thresholds_around(Node* condition, TupleDesc columns) {
  std::array<std::vector<FrozenWhere>, 2> found;
  const pg::LocalSettings settings;
  pg::print_exactly(settings.set("search_path", "pg_catalog, pg_temp"));
  Node* flat = pg::node(PG(expression_planner(reinterpret_cast<::Expr*>(condition))));
  for (Node* test : conjuncts(flat)) {
    if (!IsA(test, OpExpr) || !is_builtin(castNode(OpExpr, test)->opno)) continue;
    auto sides = ordered_sides(test);
    const std::string name = PG(get_opname(castNode(OpExpr, test)->opno));
    if (name == "=")
      sides = {pg::items(castNode(OpExpr, test)->args)[0], pg::items(castNode(OpExpr, test)->args)[1]};
    if (!sides) continue;
    const bool is_upper = IsA(sides->first, Var);
    Node* column = is_upper ? sides->first : sides->second;
    Node* bound = is_upper ? sides->second : sides->first;
    if (!IsA(column, Var) || has_columns(bound) || PG(contain_volatile_functions(bound)) ||
        !pg::is_countable(PG(exprType(column))) || !pg::is_countable(PG(exprType(bound))))
      continue;
    const auto threshold = [&](const char* comparison) {
      Node* constant = pg::node(pg::evaluate(bound));
      const char* value = PG(deparse_expression(constant, NIL, false, false));
      const char* left = NameStr(TupleDescAttr(columns, castNode(Var, column)->varattno - 1)->attname);
      return FrozenWhere(fmt::format("{} {} {}", pg::quote_name(left), comparison, value), columns);
    };
    const bool strict = !name.ends_with('=');
    if (!is_upper || name == "=") found[0].push_back(threshold(strict ? "<=" : "<"));
    if (is_upper || name == "=") found[1].push_back(threshold(strict ? "<" : "<="));
  }
  return found;
}

}  // namespace pg_trickle::analyze
