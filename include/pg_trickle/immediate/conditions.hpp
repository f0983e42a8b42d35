// The conditions of a read that are *safe*: they compare columns with values by the operators that sort the
// columns' types. So they cannot fail, run nobody's code, mean the same under any settings, and do not tell
// apart the rows of a group. The owner's query may be given them, and a fold may test changes with them.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::immediate {

// Their columns are those of relation 1, and their values are constants. Copies share the trees, which last
// as long as any of them.
class Conditions {
 public:
  using Columns = std::vector<std::vector<AttrNumber>>;

  Conditions() = default;
  explicit Conditions(const std::vector<Node*>& trees);

  [[nodiscard]] const std::vector<Node*>& trees() const { return trees_; }
  [[nodiscard]] bool empty() const { return trees_.empty(); }
  // The columns_in() each.
  [[nodiscard]] Columns columns() const;
  // Then a row that meets these meets the others.
  [[nodiscard]] bool include(const Conditions& others) const;
  [[nodiscard]] Conditions shared_with(const Conditions& others) const;

 private:
  [[nodiscard]] bool has(const Node* tree) const;

  std::shared_ptr<MemoryContextData> memory_;
  std::vector<Node*> trees_;
};

// For the planner: the safe ones among a scan's `restrictions`. A value that is not a constant is appended to
// `values`, and a parameter with its place there, counted from 1, stands for it.
List* safe_conditions(PlannerInfo* root, RelOptInfo* rows, const List* restrictions, List*& values);
// Those of them for whose parameters `value_of` gives a constant.
Conditions with_values(const List* conditions, const std::function<Const*(const Param&)>& value_of);

// Such a value comes from a nested loop or a subquery, and is not there as the statement starts.
bool has_inner_parameter(Node* tree);
// The attribute numbers that a condition tests, in order.
std::vector<AttrNumber> columns_in(Node* condition);
// A copy with other expressions for those, whose types are kin to theirs.
Node* with_operands(Node* condition, const std::vector<Node*>& operands);

// Puts conditions into a statement. Their values travel as parameters, so that its plan can be kept.
class ConditionPrinter {
 public:
  // `names` are for columns_in(), and are not quoted.
  std::string print(Node* condition, const std::vector<std::string>& names);
  [[nodiscard]] ParamListInfo parameters() const;

 private:
  Node* with_parameters(Node* tree);

  std::vector<const Const*> values_;
};

}  // namespace pg_trickle::immediate
