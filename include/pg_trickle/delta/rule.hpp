// How a stage is maintained. Each rule is a file in src/delta/rules, and rule.cpp lists them.
#pragma once

#include <string_view>

#include "pg_trickle/delta/ir.hpp"

namespace pg_trickle::delta {

class Builder;
class Splitter;
class Steps;
struct Plan;
struct Stage;

// What is the same for every stage of a rule.
struct RuleTraits {
  std::string_view name;
  // Whether it has deltas. If not, its stage's SQL is run whole.
  bool has_deltas = true;
  // Whether that makes the refresh a recompute.
  bool recomputes = false;
  // Whether its rows are updated so often that pages should keep room for their next versions.
  bool updates_in_place = false;
  // Whether its delta follows from the changed rows, without their groups being read again.
  bool adds_up = false;
  // Whether its delta is made of ordered probes, for which no scan can be the better plan.
  bool probes = false;
};

// What a small change makes a stage read.
struct Cost {
  enum Extent { Change, Group, Input } extent;
  std::string words;
  bool cured_by_advice = false;
};

// rules/basics.hpp says what each of these does.
class Rule {
 public:
  // The first in the list that handles the stage.
  static Rule choose(Query& query, const Stage& stage);
  static Rel arrange_input(Splitter& splitter, const Rel& node);

  [[nodiscard]] const RuleTraits& traits() const;
  [[nodiscard]] ColumnSet state_columns(const Stage& stage) const;
  void choose_indexes(Plan& plan, Stage& stage) const;
  [[nodiscard]] Rel whole(const Plan& plan, const Stage& stage) const;
  std::optional<std::set<int>> prepare(const Plan& plan, const Stage& stage, Steps& steps) const;
  void write_delta(Builder& builder, const std::set<int>& variant) const;
  [[nodiscard]] Cost cost(const Plan& plan, const Stage& stage) const;
  [[nodiscard]] bool passes_rows_through(const Stage& stage) const;
  // Begins with the rule's name.
  [[nodiscard]] std::string explanation(const Stage& stage) const;

 private:
  struct Choice;
  std::shared_ptr<const Choice> choice_;
};

}  // namespace pg_trickle::delta
