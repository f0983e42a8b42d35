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

bool rises_with_column(Node* node) {
  if (IsA(node, Var)) return true;
  const auto call = as_rising_call(node);
  return call && rises_with_column(call->rising);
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

std::string printed(Node* tree, const std::vector<std::string>& names) {
  const pg::LocalSettings settings;
  pg::print_exactly(settings.set("search_path", "pg_catalog, pg_temp"));
  List* context = pg::deparse_context(names);
  return PG(deparse_expression(tree, context, false, false));
}

delta::Expr with_keys(Node* tree, const std::vector<int>& positions, const delta::ColumnList& keys) {
  std::vector<std::string> names(positions.empty() ? 0 : positions.back() + 1, "unused");
  for (size_t i = 0; i < keys.size(); ++i) names[positions[i]] = delta::name(keys[i]);
  return {fmt::format("({})", printed(tree, names)), delta::set_of(keys)};
}

Node* parsed_frozen_where(const std::string& text, TupleDesc columns) {
  Node* tree = nullptr;
  const auto error =
      pg::query_error_in([&] { tree = pg::parse_expression(text, pg::columns_by_name(columns)); });
  if (!error) return tree;
  refuse_frozen_where(
      fmt::format("It cannot be read as a condition on the table's columns: {}.", error->what()),
      error->sqlstate());
}

// A comparison of a constant with a value that rises with a column.
struct ColumnBound {
  Node* column;
  Node* bound;
  bool is_lower;
  bool is_upper;
  bool strict;
};

std::optional<ColumnBound> as_column_bound(Node* test) {
  if (!IsA(test, OpExpr) || !is_builtin(castNode(OpExpr, test)->opno)) return std::nullopt;
  auto sides = ordered_sides(test);
  const std::string name = PG(get_opname(castNode(OpExpr, test)->opno));
  if (name == "=")
    sides = {pg::items(castNode(OpExpr, test)->args)[0], pg::items(castNode(OpExpr, test)->args)[1]};
  if (!sides) return std::nullopt;
  const bool is_upper = rises_with_column(sides->first);
  Node* column = is_upper ? sides->first : sides->second;
  Node* bound = is_upper ? sides->second : sides->first;
  if (!rises_with_column(column) || has_columns(bound) || PG(contain_volatile_functions(bound)))
    return std::nullopt;
  return ColumnBound{column, bound, !is_upper || name == "=", is_upper || name == "=", !name.ends_with('=')};
}

// None unless it is an OR, or a comparison with any of a constant list.
std::vector<Node*> alternatives_of(Node* test) {
  if (is_orclause(test)) return pg::items(castNode(BoolExpr, test)->args);
  if (!IsA(test, ScalarArrayOpExpr) || !castNode(ScalarArrayOpExpr, test)->useOr) return {};
  const auto* any = castNode(ScalarArrayOpExpr, test);
  Node* list = pg::items(any->args)[1];
  if (has_columns(list) || PG(contain_volatile_functions(list))) return {};
  const Const* values = pg::evaluate(list);
  if (values->constisnull) return {};
  ArrayType* array = PG(DatumGetArrayTypeP(values->constvalue));
  const TypeCacheEntry* type = PG(lookup_type_cache(ARR_ELEMTYPE(array), 0));
  ArrayIterator elements = PG(array_create_iterator(array, 0, nullptr));
  std::vector<Node*> found;
  for (NullableDatum each{}; PG(array_iterate(elements, &each.value, &each.isnull));) {
    if (each.isnull) continue;
    Const* value = PG(
        makeConst(type->type_id, -1, values->constcollid, type->typlen, each.value, false, type->typbyval));
    found.push_back(
        pg::node(PG(make_opclause(any->opno, BOOLOID, false, static_cast<::Expr*>(linitial(any->args)),
                                  &value->xpr, InvalidOid, any->inputcollid))));
  }
  return found;
}

std::vector<Node*> flat_conjuncts(Node* tree) {
  return conjuncts(pg::node(PG(expression_planner(reinterpret_cast<::Expr*>(tree)))));
}

}  // namespace

void refuse_frozen_where(const std::string& cause, int sqlstate) {
  throw pg::Error(sqlstate, "invalid frozen_where", cause,
                  "Compare a column that the query groups by with the clock, as in: day < current_date - 7");
}

Condition::Condition(Node* tree, TupleDesc columns)
    : tree_(tree), columns_(PG(CreateTupleDescCopy(columns))) {
  std::set<int> used;
  pg::walk(tree_, [&](Node* node, int) {
    if (IsA(node, Var)) used.insert(castNode(Var, node)->varattno - 1);
    return true;
  });
  positions_.assign(used.begin(), used.end());
}

std::string Condition::text(TupleDesc renamed) const {
  TupleDesc columns = renamed != nullptr ? renamed : columns_;
  std::vector<std::string> names(columns->natts);
  for (int i = 0; i < columns->natts; ++i) names[i] = NameStr(TupleDescAttr(columns, i)->attname);
  return printed(tree_, names);
}

delta::Expr Condition::test(const delta::ColumnList& keys) const {
  return with_keys(tree_, positions_, keys);
}

FrozenWhere::FrozenWhere(const std::string& text, TupleDesc columns)
    : Condition(parsed_frozen_where(text, columns), columns) {
  if (PG(exprType(tree_)) != BOOLOID)
    refuse_frozen_where("It is not of type boolean.", ERRCODE_DATATYPE_MISMATCH);
  pg::walk(tree_, [&](Node* node, int) {
    require_built_in(node);
    return true;
  });
  if (!has_columns(tree_)) refuse_frozen_where("It uses none of the table's columns.");
  check_clause(tree_);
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

bool FrozenWhere::is_threshold() const {
  const auto sides = ordered_sides(tree_);
  return sides && IsA(sides->first, Var) && !has_columns(sides->second);
}

std::optional<Condition> FrozenWhere::clock_threshold(TimestampTz time) const {
  if (bounds_.size() != 1) return std::nullopt;
  FrozenWhere only = *this;
  with_tests(tree_, [&](Node* test) { return is_timeless(test) ? test : only.tree_ = test; });
  return only.is_threshold() ? std::optional(Condition(only.at(time).tree_, columns_)) : std::nullopt;
}

bool FrozenWhere::tests_state() const { return has_columns(without_bounds().tree_) || holds_by_state(); }

bool FrozenWhere::holds_by_state() const {
  Node* rest = without_bounds().tree_;
  rest = PG(eval_const_expressions(nullptr, rest));
  return !IsA(rest, Const) || DatumGetBool(castNode(Const, rest)->constvalue);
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

delta::Expr FrozenWhere::test_at(const delta::ColumnList& keys, delta::ColumnId time) const {
  using delta::operator+;
  const auto after = static_cast<AttrNumber>(columns_->natts + 1);
  Node* timed = with_time(tree_, pg::node(PG(makeVar(1, after, TIMESTAMPTZOID, -1, InvalidOid, 0))));
  return with_keys(timed, positions_ + std::vector{after - 1}, keys + delta::ColumnList{time});
}

std::array<std::vector<Condition>, 2> Condition::thresholds() const {
  std::array<std::vector<Condition>, 2> found;
  const pg::LocalSettings settings;
  settings.set("search_path", "pg_catalog, pg_temp");
  for (Node* test : flat_conjuncts(tree_)) {
    const std::optional<ColumnBound> limit = as_column_bound(test);
    if (!limit || !pg::is_countable(PG(exprType(limit->column))) ||
        !pg::is_countable(PG(exprType(limit->bound))))
      continue;
    const pg::Bindings names{{"k", limit->column}, {"bound", pg::node(pg::evaluate(limit->bound))}};
    const auto threshold = [&](const char* comparison) {
      return Condition(pg::parse_expression(fmt::format("k {} bound", comparison), names), columns_);
    };
    if (limit->is_lower) found[0].push_back(threshold(limit->strict ? "<=" : "<"));
    if (limit->is_upper) found[1].push_back(threshold(limit->strict ? "<" : "<="));
  }
  return found;
}

std::vector<std::vector<Condition>> Condition::choices() const {
  std::vector<std::vector<Condition>> found;
  for (Node* test : flat_conjuncts(tree_)) {
    std::vector<Condition> choice;
    for (Node* alternative : alternatives_of(test)) choice.emplace_back(alternative, columns_);
    if (!choice.empty()) found.push_back(std::move(choice));
  }
  return found;
}

bool Condition::is_range_of(const std::string& column) const {
  if (positions_.size() != 1 || column != NameStr(TupleDescAttr(columns_, positions_[0])->attname))
    return false;
  return std::ranges::all_of(flat_conjuncts(tree_),
                             [](Node* test) { return as_column_bound(test).has_value(); });
}

}  // namespace pg_trickle::analyze
