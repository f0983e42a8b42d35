// One level of a query in normal form, with its FROM and WHERE in a shape that does not depend on the order
// of its joins.
#pragma once

#include "pg_trickle/matching/normal_form.hpp"

namespace pg_trickle::matching {

struct Condition {
  Node* test;
  int policy_of = 0;  // the entry whose row security it is
};

struct OuterJoin;

// The product of some relations and full joins. Each left join then extends its rows, and the conditions
// filter them. What an outer join's unpadded side has of all these is taken as this join's own.
struct Join {
  std::vector<int> relations;
  std::vector<OuterJoin> outer_joins;
  std::vector<Condition> conditions;
};

struct OuterJoin {
  JoinExpr* node;
  // Those that it pads. Where that is only one, the ON is among its conditions.
  std::vector<Join> sides;
};

struct Level {
  explicit Level(Query* level);

  [[nodiscard]] RangeTblEntry* entry(int number) const { return rt_fetch(number, query->rtable); }
  // Offers each way to give every one of `wanted` a relation of its kind, until `take` returns true. There
  // may be too many ways to offer them all.
  void assign(const std::vector<uint64>& wanted,
              const std::function<bool(const std::vector<int>&)>& take) const;

  Query* query;
  Join join;
  // All of the join's, at any depth, in the order of their kinds.
  std::vector<int> relations;
  // Relations of different kinds cannot have the same rows.
  std::vector<uint64> kinds;
};

// Whether the level's reader can tell that a subquery among `relations` is sorted. Without `by_its_rows`,
// only what the level computes from that order counts.
bool shows_order(const Level& level, const std::vector<int>& relations, bool by_its_rows);

}  // namespace pg_trickle::matching
