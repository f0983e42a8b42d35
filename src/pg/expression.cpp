#include "pg_trickle/pg/expression.hpp"

extern "C" {
#include <parser/parse_collate.h>
#include <parser/parse_expr.h>
}

namespace pg_trickle::pg {
namespace {

// Raises errors the server's way.
Node* bound_column(ParseState* parser, ColumnRef* reference) {
  if (list_length(reference->fields) != 1 || !IsA(linitial(reference->fields), String)) return nullptr;
  for (const auto& [name, value] : *static_cast<const Bindings*>(parser->p_ref_hook_state)) {
    if (name == strVal(linitial(reference->fields))) return static_cast<Node*>(copyObjectImpl(value));
  }
  return nullptr;
}

Node* raw_expression(const std::string& text) {
  const std::string bare = text.substr(0, text.find_last_not_of("; \t\r\n") + 1);
  const List* parsed = PG(raw_parser(bare.c_str(), RAW_PARSE_PLPGSQL_EXPR));
  const auto* select = castNode(SelectStmt, linitial_node(RawStmt, parsed)->stmt);
  const std::initializer_list<const void*> clauses{
      select->distinctClause, select->fromClause,   select->whereClause, select->groupClause,
      select->havingClause,   select->windowClause, select->sortClause,  select->limitCount,
      select->limitOffset,    select->lockingClause};
  const auto* only =
      list_length(select->targetList) == 1 ? linitial_node(ResTarget, select->targetList) : nullptr;
  if (only == nullptr || only->name != nullptr || std::ranges::any_of(clauses, std::identity{}))
    throw Error(ERRCODE_SYNTAX_ERROR, "it is not one expression");
  return only->val;
}

}  // namespace

Node* column_of(TupleDesc row, int position) {
  const auto* column = TupleDescAttr(row, position);
  return node(PG(makeVar(1, static_cast<AttrNumber>(position + 1), column->atttypid, column->atttypmod,
                         column->attcollation, 0)));
}

Bindings columns_by_name(TupleDesc row) {
  Bindings names;
  for (int i = 0; i < row->natts; ++i) {
    if (!TupleDescAttr(row, i)->attisdropped)
      names[NameStr(TupleDescAttr(row, i)->attname)] = column_of(row, i);
  }
  return names;
}

Node* parameter_of(Oid type) {
  Param* parameter = PG(makeNode(Param));
  parameter->paramkind = PARAM_EXEC;
  parameter->paramtype = type;
  parameter->paramtypmod = -1;
  return node(parameter);
}

Node* parse_expression(const std::string& text, const Bindings& names) {
  Node* raw = raw_expression(text);
  return call([&] {
    ParseState* parser = make_parsestate(nullptr);
    parser->p_ref_hook_state = const_cast<Bindings*>(&names);
    parser->p_pre_columnref_hook = bound_column;
    Node* expression = transformExpr(parser, raw, EXPR_KIND_WHERE);
    assign_expr_collations(parser, expression);
    return expression;
  });
}

List* deparse_context(const std::vector<std::string>& names) {
  List* columns = NIL;
  for (const std::string& name : names) columns = PG(lappend(columns, makeString(pstrdup(name.c_str()))));
  return call([&] {
    RangeTblEntry* entry = makeNode(RangeTblEntry);
    entry->rtekind = RTE_VALUES;
    entry->eref = makeAlias("columns", columns);
    PlannedStmt* statement = makeNode(PlannedStmt);
    statement->rtable = lappend(NIL, entry);
    return deparse_context_for_plan_tree(statement, lappend(NIL, nullptr));
  });
}

Const* evaluate(Node* expression) {
  return castNode(
      Const, PG(evaluate_expr(expression_planner(reinterpret_cast<Expr*>(expression)), exprType(expression),
                              exprTypmod(expression), exprCollation(expression))));
}

RowExpression::RowExpression(Node* expression)
    : type_(PG(exprType(expression))),
      state_(PG(ExecInitExpr(expression_planner(reinterpret_cast<Expr*>(expression)), nullptr))),
      context_(PG(CreateStandaloneExprContext())) {
  context_->ecxt_param_exec_vals = static_cast<ParamExecData*>(PG(palloc0(sizeof(ParamExecData))));
}

std::optional<Datum> RowExpression::value(TupleTableSlot* row, Datum parameter) const {
  bool null = false;
  context_->ecxt_scantuple = row;
  context_->ecxt_param_exec_vals->value = parameter;
  const Datum result = call([&] {
    ResetExprContext(context_);
    return ExecEvalExprSwitchContext(state_, context_, &null);
  });
  return null ? std::nullopt : std::optional(result);
}

}  // namespace pg_trickle::pg
