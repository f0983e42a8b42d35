// Lifts a level's open conditions out of it.
#pragma once

#include "values.hpp"

namespace pg_trickle::lifting {

class Lifter {
 public:
  explicit Lifter(const Openness& openness) : openness_(openness) {}

  // Changes the level, and gives conditions on its columns under which it has the rows that it had. What
  // cannot be lifted stays. With `keeps_where`, that is all but its HAVING. The caller of a level that gives
  // one row must see to that row, and else set `keeps_where`.
  std::vector<Node*> lift(Query* level, bool keeps_where);
  // Whether the condition came from a policy or through a security barrier.
  [[nodiscard]] bool is_secure(Node* condition) const { return secure_.contains(condition); }

 private:
  using Conditions = std::vector<Node*>;
  using Equalities = std::vector<Equality>;

  Conditions lift_subquery(Query* level);
  Conditions lift_set_operation(Query* level);
  void lift_having(Query* level, Conditions& lifted);
  Node* inherit(Node* condition, Node* from);

  void raise(Query* level, Node* item, bool lifts_subqueries, Conditions& raised);
  void raise_from_entry(Query* level, int position, bool lifts_subqueries, Conditions& raised);

  Equalities choose_anchors(Query* level, Conditions& conditions, Equalities& known);
  void tie_joins(Node* item, const Equalities& known);
  void tie_conditions(Node** place, const Equalities& known, int depth);
  void tie_nested(Node* tree, const Equalities& known, int depth);
  void tie_subqueries(Query* level, const Equalities& known);

  const Openness& openness_;
  std::set<Node*> secure_;
  int ties_ = 0;
};

}  // namespace pg_trickle::lifting
