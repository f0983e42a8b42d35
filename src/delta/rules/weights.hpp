// Weights: the stage only filters, projects, joins and unions.
//
// Invariant: its rows are a linear function of each input, so its delta is the derivative of its body.
#pragma once

#include "basics.hpp"
#include "pg_trickle/delta/derivative.hpp"

namespace pg_trickle::delta::rules {

struct Weights : Basics {
  using Basics::Basics;
  static constexpr RuleTraits kTraits{.name = "weights", .adds_up = true};

  static bool handles(const Query& /*query*/, const Stage& stage) {
    return stage.body->shape == Shape::Linear;
  }

  static void write_delta(Builder& builder, const Variant& /*variant*/) {
    for (const Term& term : derivative(builder, builder.stage.body))
      builder.add(term.rows, builder.stage.columns, term.weight());
  }

  [[nodiscard]] static bool passes_rows_through(const Stage& stage) {
    return scan_under(stage.body) != nullptr;
  }

  [[nodiscard]] static Cost cost(const Plan& /*plan*/, const Stage& /*stage*/) {
    return {Cost::Change, "the changed rows, and those that they join"};
  }

  [[nodiscard]] static std::string explanation(const Stage& /*stage*/) {
    return "it only filters, projects, joins and unions, so changed rows are all it reads";
  }
};

}  // namespace pg_trickle::delta::rules
