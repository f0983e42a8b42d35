// UNION, INTERSECT and EXCEPT. All but UNION ALL become a count of each row on each side.
#include "pg_trickle/analyze/translator.hpp"

namespace pg_trickle::analyze {
namespace {

// The operands of a chain of unions, which need not be nested.
void add_operands(Node* operand, const SetOperationStmt& top, std::vector<Node*>& found) {
  PG(check_stack_depth());
  const auto* nested = IsA(operand, SetOperationStmt) ? castNode(SetOperationStmt, operand) : nullptr;
  if (nested == nullptr || nested->op != SETOP_UNION || (top.all && !nested->all) ||
      column_types(*nested) != column_types(top)) {
    return found.push_back(operand);
  }
  add_operands(nested->larg, top, found);
  add_operands(nested->rarg, top, found);
}

}  // namespace

std::vector<TypeId> column_types(const SetOperationStmt& operation) {
  std::vector<TypeId> types;
  types.reserve(list_length(operation.colTypes));
  for (int i = 0; i < list_length(operation.colTypes); ++i) {
    types.push_back({list_nth_oid(operation.colTypes, i), list_nth_int(operation.colTypmods, i),
                     list_nth_oid(operation.colCollations, i)});
  }
  return types;
}

Table Translator::set_operation(Level& level, Node* operation) {
  PG(check_stack_depth());
  if (IsA(operation, RangeTblRef)) {
    return subquery(rt_fetch(castNode(RangeTblRef, operation)->rtindex, level.query->rtable)->subquery,
                    &level);
  }
  auto* statement = castNode(SetOperationStmt, operation);
  if (statement->colTypes == NIL) throw Unsupported("a set operation without columns");
  if (statement->op != SETOP_UNION) {
    Table left = coerced(level, statement->larg, statement);
    return count_sides(statement, left, coerced(level, statement->rarg, statement));
  }
  std::vector<Node*> operands;
  add_operands(operation, *statement, operands);
  delta::Union all;
  std::vector<Rel> inputs;
  for (Node* operand : operands) {
    const Table branch = coerced(level, operand, statement);
    all.branches.push_back(branch.columns);
    inputs.push_back(branch.rows);
  }
  for (const TypeId& type : column_types(*statement)) all.columns.push_back(new_column(type));
  const Rel rows = delta::make(all, inputs);
  return {statement->all ? rows : delta::make(delta::Aggregate{all.columns, {}}, {rows}), all.columns};
}

Table Translator::coerced(Level& level, Node* operand, SetOperationStmt* operation) {
  Table table = set_operation(level, operand);
  const std::vector<TypeId> types = column_types(*operation);
  for (size_t i = 0; i < types.size(); ++i) {
    if (types_[table.columns[i]].type == types[i].type) continue;
    Node* value = placeholder(table.columns[i]);
    table.columns[i] =
        column(level, PG(coerce_to_common_type(nullptr, value, types[i].type, "UNION")), table.rows);
  }
  return table;
}

Table Translator::count_sides(SetOperationStmt* operation, Table left, Table right) {
  delta::Union both;
  for (const TypeId& type : column_types(*operation)) both.columns.push_back(new_column(type));
  delta::Aggregate counts{both.columns, {}};
  Table result{nullptr, both.columns};
  for (const Table* side : {&left, &right}) {
    for (Table* branch : {&left, &right}) {
      branch->columns.push_back(
          compute({BOOLOID}, {branch == side ? "true" : "NULL::boolean"}, branch->rows));
    }
    const ColumnId on_side = both.columns.emplace_back(new_column({BOOLOID}));
    counts.calls.push_back({new_column({INT8OID}),
                            {fmt::format("pg_catalog.count({})", delta::name(on_side)), {on_side}},
                            delta::AggregateCall::Count,
                            {on_side},
                            delta::Number::SmallInteger,
                            "count"});
  }
  // Where equal values can look different, the one shown must come from the left.
  const ColumnId on_left = both.columns[result.columns.size()];
  for (ColumnId& column : result.columns) {
    if (query_.type(column).exact) continue;
    counts.calls.push_back(any_value(new_column(TypeId(types_[column])), column,
                                     fmt::format(" FILTER (WHERE {})", delta::name(on_left))));
    column = counts.calls.back().column;
  }
  both.branches = {left.columns, right.columns};
  result.rows = delta::make(counts, {delta::make(both, {left.rows, right.rows})});

  const bool intersect = operation->op == SETOP_INTERSECT;
  const char* copies = intersect        ? "least({}, {})"
                       : operation->all ? "{} - {}"
                                        : "CASE WHEN {1} = 0 THEN {0} END";
  const ColumnId lefts = counts.calls[0].column;
  const ColumnId rights = counts.calls[1].column;
  const std::string count = fmt::format(fmt::runtime(copies), delta::name(lefts), delta::name(rights));
  if (operation->all) {
    const delta::Generate repeat{
        {"SELECT FROM pg_catalog.generate_series(1, " + count + ")", {lefts, rights}}, {}};
    result.rows = delta::make(delta::Join{}, {result.rows, delta::make(repeat)});
  } else {
    result.rows = delta::filter(result.rows, {{count + " > 0", {lefts, rights}}});
  }
  return result;
}

}  // namespace pg_trickle::analyze
