#include "pg_trickle/delta/rule.hpp"

#include "pg_trickle/delta/keys.hpp"
#include "rules/accumulate.hpp"
#include "rules/clock.hpp"
#include "rules/frames.hpp"
#include "rules/percentile.hpp"
#include "rules/reach.hpp"
#include "rules/recompute.hpp"
#include "rules/recursion.hpp"
#include "rules/rederive.hpp"
#include "rules/top.hpp"
#include "rules/weights.hpp"

namespace pg_trickle::delta {
namespace {

// The list of rules. A stage gets the first that handles it.
using AnyRule =
    std::variant<rules::Recompute, rules::Clock, rules::Weights, rules::Reach, rules::Accumulate,
                 rules::Percentile, rules::TopRows, rules::Frames, rules::Recursion, rules::Rederive>;

// Calls `use` with the type of the first rule that handles the stage.
template <size_t N = 0, class Use>
auto with_rule_for(const Query& query, const Stage& stage, const Use& use) {
  using Candidate = std::variant_alternative_t<N, AnyRule>;
  if constexpr (N + 1 < std::variant_size_v<AnyRule>) {
    if (!Candidate::handles(query, stage)) return with_rule_for<N + 1>(query, stage, use);
  }
  return use(std::type_identity<Candidate>{});
}

}  // namespace

struct Rule::Choice {
  AnyRule rule;
};

Rule Rule::choose(Query& query, const Stage& stage) {
  Rule chosen;
  chosen.choice_ = with_rule_for(query, stage, [&](auto type) {
    return std::make_shared<const Choice>(Choice{typename decltype(type)::type(query, stage)});
  });
  return chosen;
}

Rel Rule::arrange_input(Splitter& splitter, const Rel& node) {
  return with_rule_for(splitter.query, Stage{node},
                       [&](auto type) { return decltype(type)::type::arrange_input(splitter, *node); });
}

const RuleTraits& Rule::traits() const {
  return *std::visit([](const auto& rule) { return &rule.kTraits; }, choice_->rule);
}

ColumnSet Rule::state_columns(const Stage& stage) const {
  return std::visit([&](const auto& rule) { return rule.state_columns(stage); }, choice_->rule);
}

void Rule::choose_indexes(Plan& plan, Stage& stage) const {
  std::visit([&](const auto& rule) { rule.choose_indexes(plan, stage); }, choice_->rule);
}

Rel Rule::whole(const Plan& plan, const Stage& stage) const {
  return std::visit([&](const auto& rule) { return rule.whole(plan, stage); }, choice_->rule);
}

std::optional<Variant> Rule::prepare(const Plan& plan, const Stage& stage, Steps& steps) const {
  return std::visit([&](const auto& rule) { return rule.prepare(plan, stage, steps); }, choice_->rule);
}

void Rule::write_delta(Builder& builder, const Variant& variant) const {
  std::visit([&](const auto& rule) { rule.write_delta(builder, variant); }, choice_->rule);
}

Cost Rule::cost(const Plan& plan, const Stage& stage) const {
  const Cost own = std::visit([&](const auto& rule) { return rule.cost(plan, stage); }, choice_->rule);
  const std::optional<Cost> lookups = traits().has_deltas ? cost_of_lookups(plan, stage) : std::nullopt;
  return lookups && lookups->extent > own.extent ? *lookups : own;
}

bool Rule::passes_rows_through(const Stage& stage) const {
  return std::visit([&](const auto& rule) { return rule.passes_rows_through(stage); }, choice_->rule);
}

std::string Rule::explanation(const Stage& stage) const {
  return fmt::format("{}: {}", traits().name,
                     std::visit([&](const auto& rule) { return rule.explanation(stage); }, choice_->rule));
}

}  // namespace pg_trickle::delta
