#include "pg_trickle/matching/conditions.hpp"

#include "pg_trickle/analyze/scalar.hpp"

namespace pg_trickle::matching {
namespace {

// The btree families in which the test is an equality, and so is transitive.
std::vector<Oid> families_of(Node* test) {
  if (!IsA(test, OpExpr) || list_length(castNode(OpExpr, test)->args) != 2) return {};
  const Oid op = castNode(OpExpr, test)->opno;
  if (!PG(op_mergejoinable(op, exprType(get_leftop(test))) && op_volatile(op) == PROVOLATILE_IMMUTABLE))
    return {};
  return pg::oids(PG(get_mergejoin_opfamilies(op)));
}

// The classes of values that some conditions make equal. So two columns that equal one parameter equal each
// other.
class Equalities {
 public:
  void add(Node* test, Terms& terms) {
    for (const Oid family : families_of(test)) {
      const auto [left, right] = classes_of(test, family, terms);
      if (left != right) joined_[left] = right;
      compared_.insert(right);
    }
  }

  bool imply(Node* test, Terms& terms) const {
    return std::ranges::any_of(families_of(test), [&](Oid family) {
      const auto [left, right] = classes_of(test, family, terms);
      // A NULL does not equal itself.
      return left == right && compared_.contains(left);
    });
  }

 private:
  // A term, a family and a collation.
  using Member = std::tuple<Term, Oid, Oid>;

  std::pair<Member, Member> classes_of(Node* test, Oid family, Terms& terms) const {
    const auto class_of = [&](Node* value) {
      Member member{terms.of(value), family, castNode(OpExpr, test)->inputcollid};
      while (joined_.contains(member)) member = joined_.at(member);
      return member;
    };
    return {class_of(get_leftop(test)), class_of(get_rightop(test))};
  }

  std::map<Member, Member> joined_;
  std::set<Member> compared_;
};

const Var* unpadded_column(const Level& level, Node* value) {
  if (IsA(value, RelabelType)) value = pg::node(castNode(RelabelType, value)->arg);
  const Var* column = IsA(value, Var) ? castNode(Var, value) : nullptr;
  return column != nullptr && std::ranges::count(level.join.relations, column->varno) > 0 ? column : nullptr;
}

// Equal values need not be the same: they can differ in type, scale or case.
std::optional<std::pair<Term, Term>> identical_columns(Pairing& pairing, const OpExpr* equality) {
  const Var* left = unpadded_column(pairing.stored, get_leftop(equality));
  const Var* right = unpadded_column(pairing.stored, get_rightop(equality));
  if (left == nullptr || right == nullptr) return std::nullopt;
  const analyze::TypeId type{left->vartype, left->vartypmod, left->varcollid};
  if (type != analyze::TypeId{right->vartype, right->vartypmod, right->varcollid} ||
      !analyze::is_exact(type) || equality->inputcollid != type.collation ||
      equality->opno != PG(lookup_type_cache(getBaseType(type.type), TYPECACHE_EQ_OPR))->eq_opr)
    return std::nullopt;
  return std::pair(pairing.stored_terms.column_of(*left), pairing.stored_terms.column_of(*right));
}

bool can_be_reasoned_about(Node* test) {
  return !pg::contains(test, [](Node* node, int) {
    return IsA(node, SubLink) ||
           !std::ranges::all_of(analyze::functions_called_by(node), analyze::is_builtin);
  }) && !PG(contain_mutable_functions(test));
}

Node* folded(Node* test) {
  return pg::node(
      PG(canonicalize_qual(reinterpret_cast<Expr*>(eval_const_expressions(nullptr, test)), false)));
}

// As for a partial index.
bool follows(Pairing& pairing, Node* stored_test) {
  if (!can_be_reasoned_about(stored_test)) return false;
  Node* wanted = pg::copy(stored_test);
  const bool is_of_subquery = pg::contains(wanted, [&](Node* node, int) {
    if (!IsA(node, Var)) return false;
    Var* column = castNode(Var, node);
    if (unpadded_column(pairing.stored, node) == nullptr ||
        pairing.stored.entry(column->varno)->rtekind != RTE_RELATION)
      return true;
    column->varno = pairing.covered[pairing.stored_terms.place_of(column->varno) - 1];
    return false;
  });
  if (is_of_subquery) return false;
  if (families_of(stored_test).empty()) pairing.turns_on_constants = true;
  std::vector<Node*> premises;
  for (const Condition& condition : pairing.asked.join.conditions) {
    if (can_be_reasoned_about(condition.test)) premises.push_back(folded(condition.test));
  }
  List* given = pg::list_of(premises);
  List* conclusion = pg::list_of<Node>({folded(wanted)});
  return PG(predicate_implied_by(conclusion, given, false));
}

}  // namespace

std::optional<std::vector<Condition>> remaining_conditions(Pairing& pairing) {
  const std::vector<Condition>& asked = pairing.asked.join.conditions;
  const std::vector<Condition>& stored = pairing.stored.join.conditions;
  Equalities equalities;
  for (const Condition& condition : stored.empty() ? stored : asked)
    equalities.add(condition.test, pairing.asked_terms);
  std::vector<Node*> unproven;
  std::vector<std::pair<Term, Term>> identical;
  for (const Condition& condition : stored) {
    if (!equalities.imply(condition.test, pairing.stored_terms)) {
      unproven.push_back(condition.test);
    } else if (const auto columns = identical_columns(pairing, castNode(OpExpr, condition.test))) {
      identical.push_back(*columns);
    }
  }
  for (const auto& [one, other] : identical) {
    pairing.asked_terms.equate(one, other);
    pairing.stored_terms.equate(one, other);
  }
  TermSet given;
  for (const Condition& condition : asked) given.insert(pairing.asked_terms.of(condition.test));
  for (Node* test : unproven) {
    if (!given.contains(pairing.stored_terms.of(test)) && !follows(pairing, test)) return std::nullopt;
  }
  TermSet tested;
  for (const Condition& condition : stored) tested.insert(pairing.stored_terms.of(condition.test));
  std::vector<Condition> remaining;
  // Policies first, so that the query's own copy of one is what goes.
  for (const bool policies : {true, false}) {
    for (const Condition& condition : asked) {
      // That of a further table stays with the table.
      if ((condition.policy_of != 0) != policies || (policies && !pairing.covers(condition.policy_of)))
        continue;
      if (tested.insert(pairing.asked_terms.of(condition.test)).second) remaining.push_back(condition);
    }
  }
  return remaining;
}

bool fixes_key(Pairing& pairing, Node* condition, Node* stored_key, Oid equality) {
  if (families_of(condition).empty()) return false;
  const auto* test = castNode(OpExpr, condition);
  if (test->inputcollid != PG(exprCollation(stored_key)) ||
      !PG(equality_ops_are_compatible(test->opno, equality)))
    return false;
  const auto fixes = [&](Node* key, Node* value) {
    if (IsA(key, RelabelType) && !IsA(stored_key, RelabelType))
      key = pg::node(castNode(RelabelType, key)->arg);
    return pairing.asked_terms.of(key) == pairing.stored_terms.of(stored_key) &&
           !PG(contain_vars_of_level(value, 0));
  };
  return fixes(get_leftop(test), get_rightop(test)) || fixes(get_rightop(test), get_leftop(test));
}

}  // namespace pg_trickle::matching
