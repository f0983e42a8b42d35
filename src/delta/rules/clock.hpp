// Clock: the stage holds a value of the time, and is evaluated at every refresh. Later stages see it as an
// input that changes only when that value does.
#pragma once

#include "basics.hpp"

namespace pg_trickle::delta::rules {

struct Clock : Basics {
  using Basics::Basics;
  static constexpr RuleTraits kTraits{.name = "clock", .has_deltas = false};

  static bool handles(const Query& /*query*/, const Stage& stage) {
    return stage.body->is<Generate>() && stage.body->as<Generate>()->clock;
  }
  [[nodiscard]] static Cost cost(const Plan& /*plan*/, const Stage& /*stage*/) {
    return {Cost::Change, "nothing but the time"};
  }

  [[nodiscard]] static std::string explanation(const Stage& /*stage*/) {
    return "a value of the time, which later stages see change only when it does";
  }
};

}  // namespace pg_trickle::delta::rules
