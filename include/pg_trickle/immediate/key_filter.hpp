// Restricts a fold to the rows that a read asks for, by dropping the changes that cannot reach them.
// delta/relevance.hpp says which those are.
#pragma once

#include "pg_trickle/delta/relevance.hpp"
#include "pg_trickle/immediate/backlog.hpp"
#include "pg_trickle/immediate/conditions.hpp"

namespace pg_trickle::immediate {

// It must outlast the use of the backlog that it is applied to.
class KeyFilter {
 public:
  KeyFilter(const std::shared_ptr<refresh::Compiled>& compiled, const Conditions& asked);

  // Those of the read's that rule out changes to some source. The overlay is right for the rows that meet
  // them.
  [[nodiscard]] const Conditions& conditions() const { return conditions_; }
  // On the columns of a source: what holds for all of its rows that matter.
  [[nodiscard]] Conditions conditions_on(int source) const;
  // Whether ties decide which rows of some stage matter. Rows that a fold has left out can then come to
  // matter.
  [[nodiscard]] bool ties_stages() const;
  // Those that only a tie can rule out.
  [[nodiscard]] int64 tied_changes(const Backlog& backlog) const;

  // Makes the tests that only compare captured values.
  void compare(Backlog& backlog);
  // Makes the rest, and restricts the stages' deltas. It needs the owner's role, and the fold's context.
  void evaluate(Backlog& backlog, bool with_ties);

 private:
  using Uses = std::vector<delta::KeyTests>;

  [[nodiscard]] std::vector<delta::KeyTest> tests_of(delta::Input input) const;
  [[nodiscard]] bool is_tie(const delta::KeyTest& test) const;
  [[nodiscard]] Node* tree_of(const Uses& uses, const std::function<Node*(delta::ColumnId)>& column) const;
  void drop_changes(Backlog& backlog, int source) const;
  void look_up(const Backlog& backlog, int condition, Cost worth);
  [[nodiscard]] std::string sql_of(const delta::Tie& tie, ConditionPrinter& printer) const;

  refresh::Compiled& compiled_;
  Conditions conditions_;
  std::shared_ptr<const delta::Relevance> relevance_;
  std::vector<Node*>
      trees_;            // of the conditions and then the ties; null for a tie that has not been looked up
  std::set<int> tried_;  // ties
  bool compared_ = false;
  bool may_compute_ = false;
};

}  // namespace pg_trickle::immediate
