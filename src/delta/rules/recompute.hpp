// Recompute: the stage holds something that has no delta, so its SQL is run whole and compared with its rows.
#pragma once

#include "basics.hpp"

namespace pg_trickle::delta::rules {

struct Recompute : Basics {
  using Basics::Basics;
  static constexpr RuleTraits kTraits{.name = "recompute", .has_deltas = false, .recomputes = true};

  static bool handles(const Query& /*query*/, const Stage& stage) { return !stage.why.empty(); }
  static void choose_indexes(Plan& /*plan*/, Stage& /*stage*/) {}
  [[nodiscard]] static Cost cost(const Plan& /*plan*/, const Stage& /*stage*/) {
    return {Cost::Input, "its whole input"};
  }

  [[nodiscard]] static std::string explanation(const Stage& stage) { return "because of " + stage.why.words; }
};

}  // namespace pg_trickle::delta::rules
