// Aggregate calls: what each computes, as far as a rule can use that.
#include "pg_trickle/analyze/partial_aggregate.hpp"
#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/delta/moments.hpp"
#include "pg_trickle/delta/sql.hpp"

namespace pg_trickle::analyze {
namespace {

using delta::AggregateCall;
using delta::Number;

std::vector<Node*> arguments_of(const Aggref& call) {
  std::vector<Node*> values;
  for (const TargetEntry* entry : pg::items<TargetEntry>(call.args)) {
    if (!entry->resjunk) values.push_back(pg::node(entry->expr));
  }
  return values;
}

bool is_by_own_equality(const Aggref& call) {
  return std::ranges::all_of(pg::items<SortGroupClause>(call.aggdistinct), [&](SortGroupClause* clause) {
    const Node* value = PG(get_sortgroupclause_expr(clause, call.args));
    return clause->eqop == PG(lookup_type_cache(exprType(value), TYPECACHE_EQ_OPR))->eq_opr;
  });
}

// Whether it descends, for a percentile of one constant fraction in its type's own order.
std::optional<bool> percentile_order(const Aggref& call) {
  if (call.aggfnoid != F_PERCENTILE_CONT_FLOAT8_FLOAT8 &&
      call.aggfnoid != F_PERCENTILE_CONT_FLOAT8_INTERVAL &&
      call.aggfnoid != F_PERCENTILE_DISC_FLOAT8_ANYELEMENT)
    return std::nullopt;
  const Const* fraction = constant(pg::items(call.aggdirectargs)[0]);
  const double value = fraction != nullptr ? DatumGetFloat8(fraction->constvalue) : -1;
  const TypeCacheEntry* type = PG(lookup_type_cache(call.aggtype, TYPECACHE_LT_OPR | TYPECACHE_GT_OPR));
  const Oid op = linitial_node(SortGroupClause, call.aggorder)->sortop;
  if (value >= 0 && value <= 1 && (op == type->lt_opr || op == type->gt_opr)) return op == type->gt_opr;
  return std::nullopt;
}

AggregateCall::Kind kind_of(const Aggref& call, const std::string& name) {
  if (!is_builtin(call.aggfnoid) || !is_by_own_equality(call)) return AggregateCall::Other;
  if (percentile_order(call)) return AggregateCall::Percentile;
  if (call.aggkind != AGGKIND_NORMAL) return AggregateCall::Other;
  if (is_float_statistic(call.aggfnoid)) return AggregateCall::Moments;
  if (delta::Moments::order_for(name) == delta::Moments::Squares) return AggregateCall::Variance;
  const std::map<std::string, AggregateCall::Kind> kinds{
      {"count", AggregateCall::Count}, {"sum", AggregateCall::Sum},      {"avg", AggregateCall::Average},
      {"min", AggregateCall::Least},   {"max", AggregateCall::Greatest}, {"bool_and", AggregateCall::All},
      {"every", AggregateCall::All},   {"bool_or", AggregateCall::Any}};
  return kinds.contains(name) ? kinds.at(name) : AggregateCall::Other;
}

bool can_be_key(Node* value) {
  const delta::Type type = describe_type(type_of(value));
  return type.storable && type.tables.empty() && !type.equals.empty();
}

bool sees_order(const Aggref& call, AggregateCall::Kind kind) {
  const auto is_exact = [](const TargetEntry* entry) {
    return describe_type(type_of(pg::node(entry->expr))).exact;
  };
  const auto is_decided = [&](const TargetEntry* entry) {
    return IsA(entry->expr, Const) || (entry->ressortgroupref != 0 && is_exact(entry));
  };
  const std::vector<TargetEntry*> arguments = pg::items<TargetEntry>(call.args);
  if (call.aggfnoid == F_COUNT_ANY) return false;
  if (kind == AggregateCall::Other) return !std::ranges::all_of(arguments, is_decided);
  // These take one of several equal values.
  const bool picks = kind == AggregateCall::Least || kind == AggregateCall::Greatest ||
                     kind == AggregateCall::Percentile || call.aggdistinct != NIL;
  return picks && !std::ranges::all_of(arguments, is_exact);
}

}  // namespace

bool is_outer_only(const Aggref& call) {
  bool outer = false;
  bool own = false;
  pg::walk(pg::node(pg::list_of<Node>({pg::node(call.args), pg::node(call.aggfilter)})), [&](Node* node,
                                                                                             int depth) {
    const int up =
        IsA(node, Var) ? static_cast<int>(castNode(Var, node)->varlevelsup - call.agglevelsup) - depth : -1;
    outer = outer || up > 0;
    own = own || up == 0;
    return true;
  });
  return outer && !own;
}

std::optional<Number> Translator::number_of(ColumnId column) const {
  switch (PG(getBaseType(types_[column].type))) {
    case INT2OID:
    case INT4OID:
      return Number::SmallInteger;
    case INT8OID:
      return Number::BigInteger;
    case NUMERICOID:
      return query_.type(column).exact ? Number::FixedNumeric : Number::Numeric;
    case MONEYOID:
      return Number::Money;
    case INTERVALOID:
      return Number::Interval;
    case FLOAT4OID:
    case FLOAT8OID:
      return Number::Float;
    default:
      return std::nullopt;
  }
}

ColumnId Translator::kept_argument(Level& level, Node* value, ::Expr* filter, Rel& rows) {
  if (value == nullptr) value = PG(makeBoolConst(true, false));
  if (filter == nullptr) return column(level, value, rows);
  Node* kept = resolve(level, value, rows);
  Node* condition = resolve(level, pg::node(filter), rows);
  const TypeId type = type_of(value);
  // A NULL cast to a domain would have to pass its constraints.
  if (const Oid base = PG(getBaseType(type.type)); base != type.type)
    kept = pg::node(
        PG(makeRelabelType(reinterpret_cast<::Expr*>(kept), base, -1, type.collation, COERCE_EXPLICIT_CAST)));
  const ColumnId result = column(level, PG(pg::only_when(condition, kept)), rows);
  if (type.type == NUMERICOID && has_fixed_scale(kept)) query_.columns[result].type.exact = true;
  return result;
}

delta::AggregateCall Translator::aggregate_call(Level& level, Aggref* call, Rel& rows) {
  AggregateCall result{
      .column = new_column(type_of(pg::node(call))), .call = {}, .function = function_name(call->aggfnoid)};
  const AggregateCall::Kind kind = kind_of(*call, result.function);
  result.sees_order = sees_order(*call, kind);
  std::vector<Node*> values = arguments_of(*call);
  result.distinct = call->aggdistinct != NIL && kind != AggregateCall::Least &&
                    kind != AggregateCall::Greatest && kind != AggregateCall::All &&
                    kind != AggregateCall::Any;
  if (kind == AggregateCall::Other || (result.distinct && !std::ranges::all_of(values, can_be_key))) {
    result.distinct = result.distinct && distinct_call(level, call, result, rows);
    if (!result.distinct) other_call(level, call, result, rows);
    return result;
  }

  result.kind = kind;
  // To count whole rows, their marker will do.
  if (kind == AggregateCall::Count && !result.distinct && !values.empty() && IsA(values[0], Var))
    values[0] =
        placeholder(columns_of(level, *castNode(Var, values[0])).at(castNode(Var, values[0])->varattno));
  if (values.empty() && call->aggfilter != nullptr) values.push_back(nullptr);
  for (Node* value : values) result.arguments.push_back(kept_argument(level, value, call->aggfilter, rows));
  const delta::Expr arguments = values.empty() ? delta::Expr{"*"} : delta::as_expr(result.arguments);
  if (!values.empty()) result.number = number_of(result.arguments[0]).value_or(Number::SmallInteger);
  result.call =
      delta::sql("pg_catalog.{}({}{})", result.function, result.distinct ? "DISTINCT " : "", arguments);
  if (kind == AggregateCall::Percentile) {
    result.fraction =
        fmt::format("'{}'::float8", DatumGetFloat8(constant(pg::items(call->aggdirectargs)[0])->constvalue));
    result.descending = percentile_order(*call).value_or(false);
    result.call = delta::sql("pg_catalog.{}({}) WITHIN GROUP (ORDER BY {}{})", result.function,
                             result.fraction, arguments, result.descending ? " DESC" : "");
  }
  return result;
}

// Makes columns of all that the call uses, so that it can run over their distinct values. False if it cannot.
bool Translator::distinct_call(Level& level, Aggref* call, AggregateCall& result, Rel& rows) {
  call = pg::copy(call);
  std::vector<Node**> values;
  for (TargetEntry* entry : pg::items<TargetEntry>(call->args)) {
    List* fields = IsA(entry->expr, RowExpr) ? castNode(RowExpr, entry->expr)->args : NIL;
    for (int i = 0; i < list_length(fields); ++i)
      values.push_back(reinterpret_cast<Node**>(&lfirst(list_nth_cell(fields, i))));
    if (fields == NIL) values.push_back(reinterpret_cast<Node**>(&entry->expr));
  }
  std::erase_if(values, [](Node** value) { return IsA(*value, Const); });
  if (values.empty() || !is_by_own_equality(*call) ||
      !std::ranges::all_of(values, [](Node** value) { return can_be_key(*value); }))
    return false;
  // A row is counted even if all of its fields are NULL, so the first argument says only that there is one.
  if (call->aggfnoid == F_COUNT_ANY || call->aggfilter != nullptr) {
    result.arguments.push_back(kept_argument(level, nullptr, call->aggfilter, rows));
    call->aggfilter = reinterpret_cast<::Expr*>(placeholder(result.arguments[0]));
  }
  if (call->aggfnoid == F_COUNT_ANY) result.kind = AggregateCall::Count;
  for (Node** value : values)
    *value = placeholder(result.arguments.emplace_back(column(level, *value, rows)));
  result.call = deparse(pg::node(call));
  return true;
}

void Translator::other_call(Level& level, Aggref* original, AggregateCall& result, Rel& rows) {
  Aggref* call = pg::copy(original);
  // Over no rows these give NULL, as they do for a group that is not there.
  if (call->aggfilter != nullptr && is_builtin(call->aggfnoid) && call->aggkind != AGGKIND_HYPOTHETICAL &&
      call->aggfnoid != F_COUNT_ANY) {
    result.filter = column(level, pg::node(call->aggfilter), rows);
    call->aggfilter = reinterpret_cast<::Expr*>(placeholder(*result.filter));
  }
  // The direct arguments are not of any one row.
  auto* resolved = castNode(Aggref, pg::replace_children(pg::node(call), [&](Node* child) {
                              level.clock_in_place = child == pg::node(call->aggdirectargs);
                              return resolve(level, child, rows);
                            }));
  level.clock_in_place = false;
  // An aggregate without its own ORDER BY takes its rows in the order of the subquery that feeds it.
  for (const OrderedBy& key : ignores_row_order(*call) ? std::vector<OrderedBy>{} : level.input_order) {
    auto* value = reinterpret_cast<::Expr*>(placeholder(key.column));
    const auto position = static_cast<AttrNumber>(list_length(resolved->args) + 1);
    TargetEntry* entry = PG(makeTargetEntry(value, position, nullptr, true));
    SortGroupClause* clause = pg::copy(key.clause);
    clause->tleSortGroupRef = entry->ressortgroupref = position;
    resolved->args = PG(lappend(resolved->args, entry));
    resolved->aggorder = PG(lappend(resolved->aggorder, clause));
  }
  // Over a function's parameters alone, the server would take it for an aggregate of the calling query.
  if (is_outer_only(*original)) {
    Node* condition =
        resolved->aggfilter != nullptr ? pg::node(resolved->aggfilter) : PG(makeBoolConst(true, false));
    resolved->aggfilter = reinterpret_cast<::Expr*>(placeholder(column(level, condition, rows)));
  }
  result.call = deparse(pg::node(resolved));
  if (resolved->aggorder == NIL && resolved->aggdistinct == NIL && result.call.unstable.empty() &&
      can_combine({call->aggfnoid, pg::oids(call->aggargtypes), call->inputcollid}))
    describe_combined(*resolved, result);
}

void Translator::describe_combined(const Aggref& resolved, AggregateCall& result) {
  result.kind = AggregateCall::Combined;
  result.invocation = result.signature = {fmt::format(
      "{}::pg_catalog.regprocedure", PG(quote_literal_cstr(format_procedure_qualified(resolved.aggfnoid))))};
  for (Node* value : arguments_of(resolved)) {
    TypeId id = type_of(value);
    if (id.collation != InvalidOid) id.collation = resolved.inputcollid;
    const delta::Type type = describe_type(id);
    result.invocation = delta::sql("{}, {}", result.invocation, deparse(value));
    result.signature = delta::sql("{}, {}", result.signature, type.null + type.collate);
  }
  if (resolved.aggfilter != nullptr) result.condition = deparse(pg::node(resolved.aggfilter));
}

}  // namespace pg_trickle::analyze
