// What a rule has. Besides these defaults it needs
//
//   static constexpr RuleTraits kTraits;
//   static bool handles(const Query&, const Stage&);   from the stage's body, and its `why`
//   std::string explanation(const Stage&) const;       for explain_st
//   Cost cost(const Plan&, const Stage&) const;         for explain_st, the notices and AUTO
#pragma once

#include <algorithm>

#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/delta/indexes.hpp"
#include "pg_trickle/delta/split.hpp"

namespace pg_trickle::delta::rules {

struct Basics {
  // A rule that stores state adds the columns for it to the query here.
  Basics(Query& /*query*/, const Stage& /*stage*/) {}

  // The input of a Blocking operator, with as much of it stored in stages of its own as the rule needs.
  static Rel arrange_input(Splitter& splitter, const Node& node) { return splitter.linear(node.inputs[0]); }

  // What the stage stores besides the columns that later stages read.
  [[nodiscard]] static ColumnSet state_columns(const Stage& /*stage*/) { return {}; }

  // May replace the stage's locators, and asks for the indexes by which its deltas look rows up.
  static void choose_indexes(Plan& plan, Stage& stage) { index_inputs(plan, stage); }

  // All of the stage's rows, state included, from the current contents of its inputs.
  [[nodiscard]] static Rel whole(const Plan& /*plan*/, const Stage& stage) { return stage.body; }

  // Runs any statements that must come before the delta's. Returns an empty variant if the stage does not
  // change, and nothing if recomputing it would be cheaper.
  static std::optional<Variant> prepare(const Plan& /*plan*/, const Stage& /*stage*/, Steps& /*steps*/) {
    return Variant{0};
  }

  // How the stage changes, given the deltas of the inputs in `builder.changed`. The inputs already hold their
  // new rows, and the stage still holds its old ones.
  static void write_delta(Builder& /*builder*/, const Variant& /*variant*/) {
    throw std::logic_error("this rule has no deltas");
  }

  // Whether additions to its input are additions to the stage, which then need no netting.
  [[nodiscard]] static bool passes_rows_through(const Stage& /*stage*/) { return false; }
};

}  // namespace pg_trickle::delta::rules
