#include "policies.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"

extern "C" {
#include <rewrite/rowsecurity.h>
}

namespace pg_trickle::api {
namespace {

struct ReadersPolicy {
  Oid table;
  std::string name;
};

// The policies that the latest query was given. A node from one has, for its place in the statement's text,
// kFirstMark less that policy's position here. Copies keep it, and comparisons ignore it.
std::vector<ReadersPolicy> added_policies;
constexpr int kFirstMark = -2;

int* location_of(Node* value) {
  if (IsA(value, FuncExpr)) return &castNode(FuncExpr, value)->location;
  return IsA(value, SQLValueFunction) ? &castNode(SQLValueFunction, value)->location : nullptr;
}

[[noreturn]] void refuse_policy(const ReadersPolicy& policy, const std::string& why) {
  throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                  fmt::format("cannot accelerate the query because of policy {} on {}",
                              pg::quote_name(policy.name), pg::relation_name(policy.table)),
                  why,
                  "Write the policy as an equality, such as tenant = current_setting('app.tenant')::uuid, or "
                  "add the columns that it tests to the query's GROUP BY.");
}

Node* condition_of(const RowSecurityPolicy& policy, Oid table, int position) {
  const ReadersPolicy named{table, policy.policy_name};
  Node* condition = pg::node(pg::copy(policy.qual));
  if (!pg::relations_in(condition).empty())
    refuse_policy(named, "It has a subquery, so it cannot become a key.");
  if (PG(contain_volatile_functions(condition))) refuse_policy(named, "It calls a volatile function.");
  const int mark = kFirstMark - static_cast<int>(added_policies.size());
  added_policies.push_back(named);
  pg::walk(condition, [&](Node* node, int) {
    if (int* location = location_of(node)) *location = mark;
    const FuncExpr* call = IsA(node, FuncExpr) ? castNode(FuncExpr, node) : nullptr;
    if (call != nullptr && call->funcid >= FirstNormalObjectId && PG(contain_var_clause(node)) &&
        PG(func_volatile(call->funcid)) != PROVOLATILE_IMMUTABLE) {
      refuse_policy(named, fmt::format("It passes a column to {}, so it cannot become a key.",
                                       PG(format_procedure(call->funcid))));
    }
    return true;
  });
  PG(ChangeVarNodes(condition, 1, position, 0));
  return condition;
}

// A policy that lets some role see every row needs no key: that role's queries add the keys' groups up.
bool restricts_reading(const RowSecurityPolicy* policy) {
  return (policy->polcmd == '*' || policy->polcmd == ACL_SELECT_CHR) && policy->qual != nullptr &&
         !IsA(policy->qual, Const);
}

// In the server's order: each restrictive policy, and then any one of the permissive ones.
List* conditions_on(Oid table, int position) {
  const pg::OpenRelation relation(table, AccessShareLock);
  std::vector<Node*> conditions;
  std::vector<Node*> alternatives;
  for (const auto* policy : pg::items<RowSecurityPolicy>(relation->rd_rsdesc->policies)) {
    if (!restricts_reading(policy)) continue;
    Node* condition = condition_of(*policy, table, position);
    std::vector<Node*>& list = policy->permissive ? alternatives : conditions;
    if (std::ranges::none_of(list, [&](Node* other) { return PG(equal(other, condition)); }))
      list.push_back(condition);
  }
  if (List* any = pg::list_of(alternatives))
    conditions.push_back(alternatives.size() == 1 ? alternatives[0] : pg::node(PG(make_orclause(any))));
  return pg::list_of(conditions);
}

}  // namespace

void add_readers_policies(Query* query) {
  added_policies.clear();
  pg::walk(pg::node(query), [](Node* node, int) {
    Query* level = IsA(node, Query) ? castNode(Query, node) : nullptr;
    int position = 0;
    for (auto* entry : pg::items<RangeTblEntry>(level != nullptr ? level->rtable : NIL)) {
      ++position;
      if (entry->rtekind != RTE_RELATION || !pg::has_flag(entry->relid, &FormData_pg_class::relrowsecurity))
        continue;
      // Under a view that is not security_invoker, every reader has its owner's policies.
      if (PG(pg::compat::checked_as(level, entry)) != InvalidOid) continue;
      entry->securityQuals = conditions_on(entry->relid, position);
      level->hasSubLinks = level->hasSubLinks || PG(checkExprHasSubLink(pg::node(entry->securityQuals)));
    }
    return true;
  });
}

void blame_policy(Node* value) {
  const int* location = location_of(value);
  if (location == nullptr || *location > kFirstMark) return;
  refuse_policy(
      added_policies.at(kFirstMark - *location),
      "To become a key, a policy must equate a column with the reader's value, with no OR, and be the "
      "table's only permissive one. One such table must be in every row of the result, and not only in "
      "a subquery or on the nullable side of an outer join.");
}

}  // namespace pg_trickle::api
