// A *key set* is the values that the rest of a statement allows in one of a scan's columns: those of an
// IN (SELECT ...), or those on the other side of a join. The scan may leave out any row with another value,
// so a set narrows a read as a list of constants would.
#pragma once

#include "pg_trickle/immediate/conditions.hpp"

namespace pg_trickle::immediate {

// As a plan stores it.
struct PlannedKeySet {
  Node* condition;  // a safe one, "column = ANY (NULL)"
  // Where the values come from: the number of a hashed subquery in the scan's own conditions, or else a
  // position among the scan's `custom_plans`.
  bool is_subquery;
  int number;
  // Worth finding before the first try at a fold. The others are found only if the query would have to run.
  bool is_cheap;

  [[nodiscard]] List* to_list() const;
  static PlannedKeySet from_list(const List* fields);
};

// For the planner, once the scan has its conditions. Returns a list of PlannedKeySet::to_list().
List* plan_key_sets(PlannerInfo* root, const Path& path, const List* restrictions, CustomScan* scan);

// Those of one scan, while its statement runs.
class KeySets {
 public:
  enum Which { None, Cheap, All };

  explicit KeySets(CustomScanState& scan);

  [[nodiscard]] bool has_cheap() const;
  [[nodiscard]] bool has_more_than(Which which) const;
  // A set that is too large, or whose values cannot be found, is left out.
  void add_conditions(Which which, bool with_joins, std::vector<Node*>& conditions);
  // Before a rescan.
  void forget_changed();

 private:
  struct Set : PlannedKeySet {
    bool is_tried = false;
    Conditions found{};
  };

  [[nodiscard]] Plan* plan_of(const Set& set) const;
  void find(Set& set);

  CustomScanState& scan_;
  std::vector<Set> sets_;
};

}  // namespace pg_trickle::immediate
