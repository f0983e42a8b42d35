// Rederive: any Blocking operator that no other rule handles.
//
// Invariant: a group's rows depend only on the input rows with its keys. So the groups in which an input row
// changed are removed, and evaluated again.
#pragma once

#include "basics.hpp"
#include "pg_trickle/delta/derivative.hpp"
#include "pg_trickle/delta/groups.hpp"

namespace pg_trickle::delta::rules {

struct Rederive : Basics {
  using Basics::Basics;
  static constexpr RuleTraits kTraits{.name = "rederive"};

  static bool handles(const Query& /*query*/, const Stage& /*stage*/) { return true; }

  static Rel arrange_input(Splitter& splitter, const Node& node) {
    const Rel& input = node.inputs[0];
    if (has_unsearchable_keys(splitter.query, node)) return splitter.store(input);
    return group_keys(node).empty() ? splitter.stored(input) : splitter.linear(input);
  }

  [[nodiscard]] static ColumnSet state_columns(const Stage& stage) { return set_of(group_keys(*stage.body)); }

  static void choose_indexes(Plan& plan, Stage& stage) {
    const Locator by_group{Locator::KeyHash, group_keys(*stage.body)};
    if (stage.body->is<Aggregate>()) stage.identity = stage.row_index = by_group;
    if (!by_group.columns.empty()) stage.row_index = by_group;
    index_inputs(plan, stage);
    index_groups(plan, stage);
    // The first rows in order are read from the front of an index.
    const auto* order = stage.body->as<Order>();
    const Scan* scan = scan_under(stage.body->inputs[0]);
    if (order != nullptr && order->keys.empty() && scan != nullptr && scan->input.kind == Input::Stage)
      index_stage_by_group(plan.query, plan.stages[scan->input.index], {}, order->sort);
  }

  static void write_delta(Builder& builder, const Variant& /*variant*/) {
    const Node& top = *builder.stage.body;
    const ColumnList& keys = group_keys(top);
    const Rel changes = sum(builder, derivative(builder, top.inputs[0]), keys).rows;
    const Named affected = builder.with(
        "affected", keys.empty() ? first_rows(changes, {}) : make(Aggregate{keys, {}}, {changes}), keys);
    remove_groups(builder, affected);
    rederive_groups(builder, affected, [&](const Rel& rows) { return make(top.op, {rows}); });
  }

  [[nodiscard]] static Cost cost(const Plan& plan, const Stage& stage) {
    const Node& top = *stage.body;
    const Scan* scan = scan_under(top.inputs[0]);
    const Node* below = scan != nullptr && scan->input.kind == Input::Stage
                            ? plan.stages[scan->input.index].body.get()
                            : nullptr;
    if (unites_groups(plan, top))
      return {Cost::Change, "one row of each of its inputs, for each changed group"};
    if (below != nullptr && below->is<Order>() && below->as<Order>()->top &&
        set_of(group_keys(*below)) == set_of(group_keys(top)))
      return {Cost::Change, "the first rows of each changed group"};
    const auto* aggregate = top.as<Aggregate>();
    if (aggregate != nullptr && below != nullptr && below->is<Aggregate>() &&
        std::ranges::all_of(aggregate->calls, &AggregateCall::over_distinct_rows))
      return {Cost::Change, "the distinct values of each group that gains or loses one"};
    return group_keys(top).empty() ? Cost{Cost::Input, "its whole stored input"}
                                   : Cost{Cost::Group, "each changed group in full"};
  }

  [[nodiscard]] static std::string explanation(const Stage& stage) {
    return group_keys(*stage.body).empty()
               ? "it has no key, so any change evaluates it again over its stored input"
               : "the groups or partitions that changed are evaluated again";
  }
};

}  // namespace pg_trickle::delta::rules
