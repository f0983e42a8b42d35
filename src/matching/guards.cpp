#include "pg_trickle/matching/guards.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::matching {
namespace {

// Whether all of its guards are policies on one role's tables.
bool has_one_guardian(Query* level) {
  std::set<Oid> owners;
  const bool has_barrier = pg::contains(pg::node(level), [&](Node* node, int) {
    return std::ranges::any_of(analyze::range_table(node), [&](const RangeTblEntry* entry) {
      if (entry->securityQuals != NIL) owners.insert(pg::relation_owner(entry->relid));
      return entry->rtekind == RTE_SUBQUERY && entry->security_barrier;
    });
  });
  return !has_barrier && owners.size() < 2;
}

bool leaks_itself(Node* condition) { return PG(contain_leaked_vars(condition)); }

bool put_leak_last(std::vector<Node*>& guards, Query* level, const std::function<bool(Node*)>& leaks) {
  if (guards.size() < 2 || has_one_guardian(level)) return true;
  const auto leaking = std::stable_partition(guards.begin(), guards.end(), std::not_fn(leaks));
  return guards.end() - leaking < 2;
}

}  // namespace

bool order_guards(std::vector<Node*>& guards, Query* level) {
  return put_leak_last(guards, level, leaks_itself);
}

bool order_guards(lifting::Keyed& keyed, Query* level, const Query& rows) {
  std::vector<Node*> guards = pg::items(keyed.security_conditions);
  if (guards.empty()) return true;
  const auto leaks_by_column = [&](Node* condition) {
    return pg::contains(condition, [&](Node* node, int) {
      return IsA(node, Var) &&
             leaks_itself(pg::node(
                 list_nth_node(TargetEntry, rows.targetList, castNode(Var, node)->varattno - 1)->expr));
    });
  };
  // The first has all the keys, the reader's among them. Comparing them reveals nothing, but computing one
  // may.
  std::vector<Node*> keys;
  if (!keyed.keys.empty()) {
    keys = analyze::conjuncts(guards.front());
    guards.erase(guards.begin());
    std::ranges::copy_if(keys, std::back_inserter(guards), leaks_by_column);
    if (std::erase_if(keys, leaks_by_column) > 1) return false;
  }
  if (!put_leak_last(guards, level,
                     [&](Node* guard) { return leaks_itself(guard) || leaks_by_column(guard); }))
    return false;
  if (List* stored = pg::list_of(keys))
    guards.insert(guards.begin(), pg::node(PG(make_ands_explicit(stored))));
  keyed.security_conditions = pg::list_of(guards);
  return true;
}

}  // namespace pg_trickle::matching
