#include "pg_trickle/immediate/conditions.hpp"

#include "pg_trickle/pg/expression.hpp"

extern "C" {
#include <optimizer/restrictinfo.h>
}

namespace pg_trickle::immediate {
namespace {

Node* parameter_like(Node* value, int number) {
  Param* parameter = PG(makeNode(Param));
  parameter->paramkind = PARAM_EXTERN;
  parameter->paramid = number;
  parameter->paramtype = PG(exprType(value));
  parameter->paramtypmod = -1;
  parameter->paramcollid = PG(exprCollation(value));
  parameter->location = -1;
  return pg::node(parameter);
}

// Replaces each node with that tag.
template <class Kind>
Node* replace_each(Node* tree, NodeTag tag, const std::function<Node*(Kind*)>& change) {
  if (nodeTag(tree) == tag) return change(reinterpret_cast<Kind*>(tree));
  return pg::replace_children(tree, [&](Node* child) { return replace_each(child, tag, change); });
}

// Comparing arrays, ranges or records can fail, or call a user's function.
bool sorts(Oid op, Oid type) {
  const Oid family = PG(lookup_type_cache(getBaseType(type), TYPECACHE_BTREE_OPFAMILY))->btree_opf;
  const pg::CatalogRow<FormData_pg_operator> facts(OPEROID, op);
  const pg::CatalogRow<FormData_pg_proc> function(PROCOID, facts->oprcode);
  return family != InvalidOid && PG(op_in_opfamily(op, family) || op_in_opfamily(facts->oprnegate, family)) &&
         (facts->oprleft == ANYENUMOID || PG(get_typtype(facts->oprleft)) != TYPTYPE_PSEUDO) &&
         function->provolatile == PROVOLATILE_IMMUTABLE &&
         (function->prolang == INTERNALlanguageId || function->prolang == ClanguageId);
}

class SafetyCheck {
 public:
  SafetyCheck(PlannerInfo* root, int relation) : root_(root), relation_(relation) {}

  bool passes(Node* clause) const {
    if (is_value(clause)) return true;
    // A subquery that is guarded must not be run early, and no sub-transaction could undo its failure.
    if (IsA(clause, BoolExpr))
      return !has_inner_parameter(clause) && std::ranges::all_of(pg::items(castNode(BoolExpr, clause)->args),
                                                                 [&](Node* part) { return passes(part); });
    if (IsA(clause, NullTest))
      return !castNode(NullTest, clause)->argisrow &&
             column_in(pg::node(castNode(NullTest, clause)->arg)) != nullptr;
    if (IsA(clause, BooleanTest)) return passes(pg::node(castNode(BooleanTest, clause)->arg));
    if (IsA(clause, ScalarArrayOpExpr)) {
      const auto* call = castNode(ScalarArrayOpExpr, clause);
      return compares(call->opno, call->inputcollid, linitial(call->args), lsecond(call->args));
    }
    if (!IsA(clause, OpExpr) && !IsA(clause, DistinctExpr)) return column_in(clause) != nullptr;
    const auto* call = reinterpret_cast<OpExpr*>(clause);
    return list_length(call->args) == 2 &&
           (is_pattern_match(*call) ||
            compares(call->opno, call->inputcollid, linitial(call->args), lsecond(call->args)) ||
            compares(call->opno, call->inputcollid, lsecond(call->args), linitial(call->args)));
  }

  // The same for all of the scan's rows.
  bool is_value(Node* tree) const {
    return PG(!bms_is_member(relation_, pull_varnos(root_, tree)) && !contain_volatile_functions(tree) &&
              !contain_subplans(tree));
  }

 private:
  // A cast to the reader's domain could come to run the reader's code.
  const Var* column_in(Node* operand) const {
    Node* bare = IsA(operand, RelabelType) ? pg::node(castNode(RelabelType, operand)->arg) : operand;
    const Var* column = IsA(bare, Var) ? castNode(Var, bare) : nullptr;
    if (column == nullptr || column->varno != relation_ || column->varattno <= 0) return nullptr;
    return bare == operand || PG(get_typtype(exprType(operand))) != TYPTYPE_DOMAIN ? column : nullptr;
  }

  // A policy often compares the text of a key with a setting. That of these types never varies.
  bool is_text_of_key(Node* operand) const {
    static constexpr std::array<Oid, 4> kKeyTypes{UUIDOID, INT2OID, INT4OID, INT8OID};
    if (!IsA(operand, CoerceViaIO) || castNode(CoerceViaIO, operand)->resulttype != TEXTOID) return false;
    Node* key = pg::node(castNode(CoerceViaIO, operand)->arg);
    return IsA(key, Var) && column_in(key) != nullptr &&
           std::ranges::count(kKeyTypes, castNode(Var, key)->vartype) > 0;
  }

  // A driver may send a key as a decimal or a float, and the column is then cast to meet it.
  bool is_widened_key(Node* operand) const {
    static constexpr std::array<Oid, 9> kCasts{F_INT4_INT2,    F_INT8_INT2,    F_INT8_INT4,
                                               F_NUMERIC_INT2, F_NUMERIC_INT4, F_NUMERIC_INT8,
                                               F_FLOAT8_INT2,  F_FLOAT8_INT4,  F_FLOAT8_INT8};
    return IsA(operand, FuncExpr) && std::ranges::count(kCasts, castNode(FuncExpr, operand)->funcid) > 0 &&
           column_in(static_cast<Node*>(linitial(castNode(FuncExpr, operand)->args))) != nullptr;
  }

  // Equal texts are identical under such a collation, so no function of them tells a group's rows apart.
  bool is_plain_text(Node* operand, Oid collation) const {
    if (IsA(operand, FuncExpr)) {
      const auto* call = castNode(FuncExpr, operand);
      return (call->funcid == F_LOWER_TEXT || call->funcid == F_UPPER_TEXT) &&
             call->inputcollid == collation &&
             is_plain_text(static_cast<Node*>(linitial(call->args)), collation);
    }
    const Var* column = column_in(operand);
    const Oid type = column != nullptr ? PG(getBaseType(column->vartype)) : InvalidOid;
    return (type == TEXTOID || type == VARCHAROID) && collation == column->varcollid &&
           PG(get_collation_isdeterministic(collation));
  }

  // A pattern that ends in its escape character fails on some rows.
  bool is_pattern_match(const OpExpr& call) const {
    const RegProcedure function = PG(get_opcode(call.opno));
    if ((function != F_TEXTLIKE && function != F_TEXTICLIKE) || !IsA(lsecond(call.args), Const)) return false;
    const Const* pattern = lsecond_node(Const, call.args);
    return !pattern->constisnull &&
           !std::string_view(PG(TextDatumGetCString(pattern->constvalue))).ends_with('\\') &&
           is_plain_text(static_cast<Node*>(linitial(call.args)), call.inputcollid);
  }

  bool compares(Oid op, Oid collation, void* operand, void* value) const {
    if (!is_value(static_cast<Node*>(value))) return false;
    if (is_text_of_key(static_cast<Node*>(operand)))
      return collation == DEFAULT_COLLATION_OID && sorts(op, TEXTOID);
    if (is_widened_key(static_cast<Node*>(operand)))
      return sorts(op, PG(exprType(static_cast<Node*>(operand))));
    if (is_plain_text(static_cast<Node*>(operand), collation)) return sorts(op, TEXTOID);
    const Var* column = column_in(static_cast<Node*>(operand));
    return column != nullptr && collation == column->varcollid && sorts(op, column->vartype);
  }

  PlannerInfo* root_;
  int relation_;
};

Node* without_values(Node* tree, const SafetyCheck& check, List*& values) {
  if (IsA(tree, Const)) return tree;
  if (!IsA(tree, List) && check.is_value(tree)) {
    values = PG(lappend(values, tree));
    return parameter_like(tree, list_length(values));
  }
  if (!IsA(tree, Var))
    return pg::replace_children(tree, [&](Node* child) { return without_values(child, check, values); });
  const Var* column = castNode(Var, tree);
  return pg::node(PG(makeVar(1, column->varattno, column->vartype, column->vartypmod, column->varcollid, 0)));
}

// Of the types that are kin, only integers differ in how they are stored. One that does not fit equals none
// of the column's values, so any outcome is right for it. This may run under the reader's search path.
Node* as_column(Node* operand, const Var& column) {
  const Oid given = PG(getBaseType(exprType(operand)));
  const Oid wanted = PG(getBaseType(column.vartype));
  if (given == wanted || (wanted != INT2OID && wanted != INT4OID && wanted != INT8OID)) return operand;
  const int bytes = PG(get_typlen(wanted));
  std::string sql = fmt::format("k::pg_catalog.int{}", bytes);
  if (bytes < PG(get_typlen(given))) {
    sql =
        fmt::format("CASE WHEN k OPERATOR(pg_catalog.>=) -{0} AND k OPERATOR(pg_catalog.<) {0} THEN {1} END",
                    int64{1} << (8 * bytes - 1), sql);
  }
  return pg::parse_expression(sql, {{"k", operand}});
}

}  // namespace

Conditions::Conditions(const std::vector<Node*>& trees) {
  if (trees.empty()) return;
  memory_.reset(PG(AllocSetContextCreate(TopMemoryContext, "pg_trickle conditions", ALLOCSET_SMALL_SIZES)),
                MemoryContextDelete);
  const pg::AllocateIn kept(memory_.get());
  for (const Node* tree : trees) trees_.push_back(pg::copy(tree));
}

Conditions::Columns Conditions::columns() const {
  Columns all(trees_.size());
  std::ranges::transform(trees_, all.begin(), columns_in);
  return all;
}

bool Conditions::has(const Node* tree) const {
  return std::ranges::any_of(trees_, [&](const Node* own) { return PG(equal(own, tree)); });
}

bool Conditions::include(const Conditions& others) const {
  return std::ranges::all_of(others.trees_, [&](const Node* tree) { return has(tree); });
}

Conditions Conditions::shared_with(const Conditions& others) const {
  Conditions shared = *this;
  std::erase_if(shared.trees_, [&](const Node* tree) { return !others.has(tree); });
  return shared;
}

List* safe_conditions(PlannerInfo* root, RelOptInfo* rows, const List* restrictions, List*& values) {
  const SafetyCheck check(root, static_cast<int>(rows->relid));
  std::vector<Node*> safe;
  for (RestrictInfo* restriction : pg::items<RestrictInfo>(restrictions)) {
    Node* clause = pg::node(restriction->clause);
    if (PG(restriction_is_securely_promotable(restriction, rows)) && !check.is_value(clause) &&
        check.passes(clause))
      safe.push_back(without_values(clause, check, values));
  }
  return pg::list_of(safe);
}

Conditions with_values(const List* conditions, const std::function<Const*(const Param&)>& value_of) {
  std::vector<Node*> bound;
  for (Node* condition : pg::items(conditions)) {
    bool is_known = true;
    Node* tree = replace_each<Param>(condition, T_Param, [&](Param* parameter) {
      Const* value = value_of(*parameter);
      is_known = is_known && value != nullptr;
      return pg::node(value);
    });
    if (is_known) bound.push_back(tree);
  }
  return Conditions(bound);
}

bool has_inner_parameter(Node* tree) {
  return pg::contains(tree, [](Node* node, int) {
    return IsA(node, Param) && castNode(Param, node)->paramkind == PARAM_EXEC;
  });
}

std::vector<AttrNumber> columns_in(Node* condition) {
  std::set<AttrNumber> columns;
  pg::walk(condition, [&](Node* node, int) {
    if (IsA(node, Var)) columns.insert(castNode(Var, node)->varattno);
    return true;
  });
  return {columns.begin(), columns.end()};
}

Node* with_operands(Node* condition, const std::vector<Node*>& operands) {
  const std::vector<AttrNumber> columns = columns_in(condition);
  return replace_each<Var>(condition, T_Var, [&](Var* column) {
    return as_column(operands.at(std::ranges::find(columns, column->varattno) - columns.begin()), *column);
  });
}

Node* ConditionPrinter::with_parameters(Node* tree) {
  return replace_each<Const>(tree, T_Const, [&](Const* value) {
    values_.push_back(value);
    return parameter_like(pg::node(value), static_cast<int>(values_.size()));
  });
}

std::string ConditionPrinter::print(Node* condition, const std::vector<std::string>& names) {
  const std::vector<AttrNumber> columns = columns_in(condition);
  Node* numbered = replace_each<Var>(with_parameters(condition), T_Var, [&](Var* column) {
    const auto number =
        static_cast<AttrNumber>(std::ranges::find(columns, column->varattno) - columns.begin() + 1);
    return pg::node(PG(makeVar(1, number, column->vartype, column->vartypmod, column->varcollid, 0)));
  });
  List* context = pg::deparse_context(names);
  return PG(deparse_expression(numbered, context, false, true));
}

ParamListInfo ConditionPrinter::parameters() const {
  ParamListInfo list = PG(makeParamList(static_cast<int>(values_.size())));
  for (size_t i = 0; i < values_.size(); ++i)
    list->params[i] = {values_[i]->constvalue, values_[i]->constisnull, PARAM_FLAG_CONST,
                       values_[i]->consttype};
  return list;
}

}  // namespace pg_trickle::immediate
