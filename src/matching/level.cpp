#include "pg_trickle/matching/level.hpp"

#include "pg_trickle/analyze/scalar.hpp"

namespace pg_trickle::matching {
namespace {

// Enough for a table that is joined to itself four times.
constexpr int kMaxAssignments = 24;

void add_conditions(Node* condition, int policy_of, Join& join) {
  for (Node* test : analyze::conjuncts(condition)) join.conditions.push_back({test, policy_of});
}

void add_to_join(const Query& query, Node* tree, Join& join, std::vector<int>& relations) {
  PG(check_stack_depth());
  if (IsA(tree, RangeTblRef)) {
    const int number = castNode(RangeTblRef, tree)->rtindex;
    join.relations.push_back(number);
    relations.push_back(number);
    for (Node* policy : pg::items(rt_fetch(number, query.rtable)->securityQuals))
      add_conditions(policy, number, join);
    return;
  }
  if (IsA(tree, FromExpr)) {
    for (Node* item : pg::items(castNode(FromExpr, tree)->fromlist))
      add_to_join(query, item, join, relations);
    return add_conditions(castNode(FromExpr, tree)->quals, 0, join);
  }
  JoinExpr* node = castNode(JoinExpr, tree);
  OuterJoin outer{node, {}};
  for (Node* side : {node->larg, node->rarg}) {
    const bool is_padded =
        node->jointype == JOIN_FULL || node->jointype == (side == node->larg ? JOIN_RIGHT : JOIN_LEFT);
    add_to_join(query, side, is_padded ? outer.sides.emplace_back() : join, relations);
  }
  if (node->jointype != JOIN_FULL)
    add_conditions(node->quals, 0, outer.sides.empty() ? join : outer.sides[0]);
  if (!outer.sides.empty()) join.outer_joins.push_back(std::move(outer));
}

uint64 kind_of(const RangeTblEntry& entry) {
  constexpr int kOidBits = 32;
  uint32 tables = entry.rtekind == RTE_RELATION ? entry.relid : 0;
  if (entry.rtekind == RTE_SUBQUERY) {
    for (const uint64 kind : Level(entry.subquery).kinds) tables += static_cast<uint32>(kind);
  }
  return uint64{entry.rtekind} << kOidBits | tables;
}

bool is_sorted(const Query& query, const RangeTblEntry& entry) {
  PG(check_stack_depth());
  const Query* rows = entry.rtekind == RTE_SUBQUERY ? entry.subquery : nullptr;
  for (const auto* with : pg::items<CommonTableExpr>(entry.rtekind == RTE_CTE ? query.cteList : NIL)) {
    if (entry.ctelevelsup == 0 && std::strcmp(with->ctename, entry.ctename) == 0)
      rows = castNode(Query, with->ctequery);
  }
  if (rows == nullptr) return false;
  return rows->sortClause != NIL ||
         (!pg::is_aggregated(*rows) &&
          std::ranges::any_of(pg::items<RangeTblEntry>(rows->rtable),
                              [&](const auto* below) { return is_sorted(*rows, *below); }));
}

}  // namespace

Level::Level(Query* level) : query(level) {
  std::vector<int> found;
  add_to_join(*query, pg::node(query->jointree), join, found);
  std::multimap<uint64, int> by_kind;
  for (const int number : found) by_kind.emplace(kind_of(*entry(number)), number);
  for (const auto& [kind, number] : by_kind) {
    kinds.push_back(kind);
    relations.push_back(number);
  }
}

void Level::assign(const std::vector<uint64>& wanted,
                   const std::function<bool(const std::vector<int>&)>& take) const {
  if (!std::ranges::includes(kinds, wanted)) return;
  std::vector<int> chosen;
  int offers = 0;
  const std::function<bool()> extend = [&] {
    if (chosen.size() == wanted.size()) return take(chosen) || ++offers == kMaxAssignments;
    for (size_t i = 0; i < relations.size(); ++i) {
      if (kinds[i] != wanted[chosen.size()] || std::ranges::count(chosen, relations[i]) > 0) continue;
      chosen.push_back(relations[i]);
      if (extend()) return true;
      chosen.pop_back();
    }
    return false;
  };
  extend();
}

// SQL promises no such order, but applications count on it wherever no join stands in between.
bool shows_order(const Level& level, const std::vector<int>& relations, bool by_its_rows) {
  const Query& query = *level.query;
  if (std::ranges::none_of(relations, [&](int number) { return is_sorted(query, *level.entry(number)); }))
    return false;
  if (pg::contains(pg::node(query.targetList), [](Node* node, int depth) {
        return depth == 0 && IsA(node, Aggref) && !analyze::ignores_row_order(*castNode(Aggref, node));
      }))
    return true;
  if (pg::is_aggregated(query) || level.relations.size() > 1) return false;
  const bool chooses = pg::is_limited(query) || query.hasDistinctOn;
  return query.hasWindowFuncs || (query.sortClause == NIL && (by_its_rows || chooses));
}

}  // namespace pg_trickle::matching
