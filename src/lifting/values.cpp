#include "values.hpp"

namespace pg_trickle::lifting {
namespace {

// As in (SELECT auth.uid()), which policies use to have a function called only once.
bool is_bare_subquery(Node* node) {
  return castNode(SubLink, node)->subLinkType == EXPR_SUBLINK && !pg::contains(node, [](Node* part, int) {
           return IsA(part, Var) || (IsA(part, Query) && castNode(Query, part)->rtable != NIL);
         });
}

bool is_outside_value(Node* node) {
  if (IsA(node, Param)) return castNode(Param, node)->paramkind == PARAM_EXTERN;
  if (IsA(node, SQLValueFunction)) return castNode(SQLValueFunction, node)->type == NAMEOID;
  if (!IsA(node, FuncExpr)) return false;
  const Oid function = castNode(FuncExpr, node)->funcid;
  if (function == F_CURRENT_SETTING_TEXT || function == F_CURRENT_SETTING_TEXT_BOOL ||
      function == F_CURRENT_USER || function == F_SESSION_USER)
    return true;
  return function >= FirstNormalObjectId && PG(func_volatile(function)) != PROVOLATILE_IMMUTABLE &&
         is_value(node);
}

bool equates_by_bytes(Oid collation) {
  return collation == InvalidOid || PG(get_collation_isdeterministic(collation));
}

bool equate_alike(Oid a, Oid b) { return a == b || (equates_by_bytes(a) && equates_by_bytes(b)); }

void add_qualifications(Node* item, std::vector<Node**>& found) {
  if (IsA(item, FromExpr)) {
    found.push_back(&castNode(FromExpr, item)->quals);
    for (Node* child : pg::items(castNode(FromExpr, item)->fromlist)) add_qualifications(child, found);
  } else if (IsA(item, JoinExpr)) {
    found.push_back(&castNode(JoinExpr, item)->quals);
    add_qualifications(castNode(JoinExpr, item)->larg, found);
    add_qualifications(castNode(JoinExpr, item)->rarg, found);
  }
}

// Of this level and those below. The second argument is true for those of a HAVING.
void for_each_condition(Query* query, const std::function<void(Node*, bool)>& visit) {
  for (Query* level : queries_in(pg::node(query))) {
    for (Node** place : qualifications_of(level)) {
      for (Node* condition : analyze::conjuncts(*place)) visit(condition, false);
    }
    for (Node* condition : analyze::conjuncts(level->havingQual)) visit(condition, true);
  }
}

}  // namespace

std::vector<Query*> queries_in(Node* root) {
  std::vector<Query*> found;
  pg::walk(root, [&](Node* node, int) {
    if (IsA(node, Query)) found.push_back(castNode(Query, node));
    return true;
  });
  return found;
}

std::vector<int> entries_in(Node* item) {
  std::vector<int> found;
  pg::walk(item, [&](Node* node, int) {
    if (IsA(node, RangeTblRef)) found.push_back(castNode(RangeTblRef, node)->rtindex);
    return IsA(node, FromExpr) || IsA(node, JoinExpr) || IsA(node, List);
  });
  return found;
}

std::vector<Node**> qualifications_of(Query* level) {
  std::vector<Node**> found;
  add_qualifications(pg::node(level->jointree), found);
  return found;
}

bool is_value(Node* expression) {
  return is_portable(expression) && !pg::contains(expression, [](Node* node, int) {
           return IsA(node, Var) || IsA(node, Aggref) || IsA(node, WindowFunc) || IsA(node, GroupingFunc);
         });
}

Node* outside_value_in(Node* tree) {
  Node* found = nullptr;
  pg::walk(tree, [&](Node* node, int) {
    if (found == nullptr && is_outside_value(node)) found = node;
    return found == nullptr;
  });
  return found;
}

bool is_portable(Node* expression) {
  bool portable = !PG(expression_returns_set(expression));
  pg::walk(expression, [&](Node* node, int) {
    if (IsA(node, SubLink) && !is_bare_subquery(node)) portable = false;
    return portable && !IsA(node, Aggref) && !IsA(node, WindowFunc);
  });
  return portable;
}

SortGroupClause* grouping_for(Node* expression, Index reference) {
  const TypeCacheEntry* type =
      PG(lookup_type_cache(exprType(expression), TYPECACHE_EQ_OPR | TYPECACHE_LT_OPR | TYPECACHE_HASH_PROC));
  SortGroupClause* clause = PG(makeNode(SortGroupClause));
  clause->tleSortGroupRef = reference;
  clause->eqop = type->eq_opr;
  clause->sortop = type->lt_opr;
  clause->hashable = type->hash_proc != InvalidOid;
  return clause;
}

bool respects_groups(Oid comparison, Oid collation, Node* key) {
  const SortGroupClause* grouping = grouping_for(key, 0);
  // One between a timestamp and a timestamptz is only stable, and not even transitive.
  return grouping->sortop != InvalidOid && PG(comparison_ops_are_compatible(comparison, grouping->eqop)) &&
         PG(op_volatile(comparison)) == PROVOLATILE_IMMUTABLE &&
         equate_alike(collation, PG(exprCollation(key)));
}

bool has_one_spelling(Node* expression) {
  static constexpr std::array<Oid, 10> kTypes = {BOOLOID, INT2OID, INT4OID,      INT8OID,        UUIDOID,
                                                 DATEOID, TEXTOID, TIMESTAMPOID, TIMESTAMPTZOID, VARCHAROID};
  const Oid type = PG(getBaseType(exprType(expression)));
  return (std::ranges::count(kTypes, type) > 0 || PG(type_is_enum(type))) &&
         equates_by_bytes(PG(exprCollation(expression)));
}

Node* without_relabeling(Node* expression) {
  while (IsA(expression, RelabelType)) expression = pg::node(castNode(RelabelType, expression)->arg);
  return expression;
}

bool could_be_key(Node* operand) {
  const auto is_foreign = [](Node* node, int) {
    return IsA(node, SubLink) || IsA(node, Aggref) || IsA(node, GroupingFunc) ||
           (IsA(node, Var) && (castNode(Var, node)->varlevelsup > 0 || castNode(Var, node)->varattno <= 0));
  };
  return !is_value(operand) && !pg::contains(operand, is_foreign) && outside_value_in(operand) == nullptr;
}

std::optional<Equality> as_equality(Node* condition) {
  if (!IsA(condition, OpExpr)) return std::nullopt;
  auto* test = castNode(OpExpr, condition);
  const std::vector<Node*> sides = pg::items(test->args);
  if (sides.size() != 2 || PG(get_mergejoin_opfamilies(test->opno)) == NIL) return std::nullopt;
  std::array<Oid, 2> types{};
  PG(op_input_types(test->opno, types.data(), &types[1]));
  for (const size_t side : {0, 1}) {
    if (!is_value(sides[1 - side]) || !could_be_key(sides[side])) continue;
    for (Node* key : {without_relabeling(sides[side]), sides[side]}) {
      if (respects_groups(test->opno, test->inputcollid, key))
        return Equality{test, sides[side], key, without_relabeling(sides[1 - side]), types[side]};
    }
  }
  return std::nullopt;
}

Node* tie(const Equality& tied, const Equality& anchor, int depth) {
  const Oid collation = PG(exprCollation(tied.operand));
  if (!PG(equal(tied.value, anchor.value)) || collation != PG(exprCollation(anchor.operand)) ||
      !equate_alike(tied.test->inputcollid, collation) || !equate_alike(anchor.test->inputcollid, collation))
    return nullptr;
  for (const Oid family : pg::oids(PG(get_mergejoin_opfamilies(tied.test->opno)))) {
    const Oid op =
        PG(get_opfamily_member(family, tied.operand_type, anchor.operand_type, BTEqualStrategyNumber));
    if (op == InvalidOid || !PG(op_in_opfamily(anchor.test->opno, family)) ||
        PG(op_volatile(op)) != PROVOLATILE_IMMUTABLE)
      continue;
    OpExpr* test = pg::copy(tied.test);
    Node* outer = pg::copy(anchor.operand);
    PG(IncrementVarSublevelsUp(outer, depth, 0));
    test->opno = op;
    test->opfuncid = PG(get_opcode(op));
    test->inputcollid = collation;
    test->args = pg::list_of<Node>({pg::copy(tied.operand), outer});
    return pg::node(test);
  }
  return nullptr;
}

Openness::Outline::Outline(Node* condition, bool in_having)
    : equates(IsA(condition, OpExpr) &&
              PG(get_mergejoin_opfamilies(castNode(OpExpr, condition)->opno)) != NIL) {
  pg::walk(condition, [&](Node* node, int) {
    if (IsA(node, Const)) constants.push_back(node);
    // From PostgreSQL 18 on, a stored HAVING numbers the grouping columns in a way of its own.
    if (IsA(node, Var) && !in_having) columns.insert(castNode(Var, node)->varattno);
    return !IsA(node, Query);
  });
}

Openness::Openness(Query* stored) : matching_(stored != nullptr) {
  for_each_condition(stored,
                     [&](Node* condition, bool in_having) { stored_.emplace_back(condition, in_having); });
}

bool Openness::is_stored(Node* condition, bool in_having) const {
  const Outline outline(condition, in_having);
  return std::ranges::any_of(stored_, [&](const Outline& other) {
    return outline.equates == other.equates && outline.columns == other.columns &&
           std::ranges::equal(outline.constants, other.constants,
                              [](Node* a, Node* b) { return PG(equal(a, b)); });
  });
}

bool Openness::has_own_constant(Node* condition, bool in_having) const {
  return matching_ && !Outline(condition, in_having).constants.empty() && !is_stored(condition, in_having);
}

bool Openness::is_open(Node* condition, bool in_having) const {
  bool open = outside_value_in(condition) != nullptr || has_own_constant(condition, in_having);
  pg::walk(condition, [&](Node* node, int) {
    if (IsA(node, Query)) open = open || is_open(castNode(Query, node));
    return !open && !IsA(node, Query);
  });
  return open;
}

bool Openness::is_open(Query* query) const {
  bool open = outside_value_in(pg::node(query)) != nullptr;
  for (const Query* level : queries_in(pg::node(query))) {
    for (const auto* entry : pg::items<RangeTblEntry>(level->rtable))
      open = open || entry->securityQuals != NIL;
  }
  if (open || !matching_) return open;
  for_each_condition(
      query, [&](Node* condition, bool in_having) { open = open || has_own_constant(condition, in_having); });
  return open;
}

}  // namespace pg_trickle::lifting
