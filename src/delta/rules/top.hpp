// Top: the first few rows of each group, from DISTINCT ON, LIMIT or a bound on a rank.
//
// Invariant: the stage holds each group's first K rows. If K of them come strictly before the group's
// earliest change, they are still the first. Otherwise an ordered probe reads the first K again.
#pragma once

#include "basics.hpp"
#include "pg_trickle/delta/derivative.hpp"
#include "pg_trickle/delta/groups.hpp"
#include "pg_trickle/delta/probe.hpp"

namespace pg_trickle::delta::rules {

struct TopRows : Basics {
  using Basics::Basics;
  static constexpr RuleTraits kTraits{.name = "top", .probes = true};

  static bool handles(const Query& query, const Stage& stage) {
    const auto* order = stage.body->as<Order>();
    return order != nullptr && order->top && order->top->count > 0 &&
           std::ranges::all_of(order->sort, [](const SortKey& key) { return key.by_operator.empty(); }) &&
           std::ranges::none_of(order->keys, [&](ColumnId key) { return query.type(key).less.empty(); });
  }

  static Rel arrange_input(Splitter& splitter, const Node& node) {
    return probe_for(splitter.query, node).arranged(splitter);
  }

  [[nodiscard]] static ColumnSet state_columns(const Stage& stage) { return uses(stage.body->op); }

  static void choose_indexes(Plan& plan, Stage& stage) {
    if (!group_keys(*stage.body).empty()) stage.row_index = {Locator::KeyHash, group_keys(*stage.body)};
    probe_for(plan.query, *stage.body).ask_for_index(plan);
  }

  // Leaves the keys of the groups whose first rows may change.
  static std::optional<Variant> prepare(const Plan& plan, const Stage& stage, Steps& steps) {
    return steps.bind(kTaggedChanges, [&](Builder& builder) {
      const Probe probe = probe_for(plan.query, *stage.body);
      const ColumnList& keys = group_keys(*stage.body);
      const ColumnList order = columns_of(probe.order());
      const Rel changes =
          sum(builder, derivative(builder, stage.body->inputs[0]), list_of(uses(stage.body->op))).rows;
      SortKeys by_group;
      for (const ColumnId key : keys) by_group.push_back({key});
      const Rel earliest = keys.empty() ? first_rows(changes, probe.order())
                                        : make(Order{by_group + probe.order(), keys}, {changes});

      const Stored stored = builder.stored(builder.fresh(stage.columns.size()));
      const ColumnList stored_order = builder.in_stored(stored, order);
      Rel ahead = filter(builder.stored_group(stored, keys),
                         {precedes(plan.query, probe.order(), stored_order, order)});
      if (top_of(stage).counting == Top::Values && !order.empty())
        ahead = make(Aggregate{list_of(set_of(stored_order)), {}}, {ahead});
      const Rel enough = make(Order{.sort = {}, .limit = sql("OFFSET {}", top_of(stage).count - 1)}, {ahead});
      return builder.query(anti_join(earliest, enough), references(keys) + Exprs{probe.tag(keys)});
    });
  }

  static void write_delta(Builder& builder, const Variant& tags) {
    const Node& node = *builder.stage.body;
    const Probe probe = probe_for(builder.plan.query, node);
    const ColumnList sought = builder.fresh(group_keys(node).size());
    remove_groups(builder, {kTaggedChanges, sought});
    for (const int tag : tags) {
      const Rel groups = with_tag(builder, sought, tag);
      if (tag == kWholeGroups) {
        rederive_groups(builder, builder.with("affected", groups, sought),
                        [&](const Rel& rows) { return make(node.op, {rows}); });
      } else {
        builder.add(make(Join{}, {groups, first_of(builder, probe.group(sought, tag),
                                                   probe.sort(probe.order(), tag))}),
                    builder.stage.columns);
      }
    }
  }

  [[nodiscard]] static Cost cost(const Plan& plan, const Stage& stage) {
    return probe_for(plan.query, *stage.body)
        .cost(fmt::format("the first {} of each changed group", top_of(stage).count));
  }

  [[nodiscard]] static std::string explanation(const Stage& /*stage*/) {
    return "a group's first rows are read again when a change lies among them";
  }

 private:
  static Top top_of(const Stage& stage) { return stage.body->as<Order>()->top.value_or(Top{}); }

  static Probe probe_for(const Query& query, const Node& node) {
    return {query, node.inputs[0], group_keys(node), node.as<Order>()->sort};
  }

  static Rel first_of(Builder& builder, const Rel& group, const SortKeys& order) {
    const Top top = top_of(builder.stage);
    if (top.counting == Top::Rows) return first_rows(group, order, as_expr(top.count));
    if (order.empty()) return fence(group);
    if (top.counting == Top::WithTies)
      return make(Order{.sort = order, .limit = sql("FETCH FIRST {} ROWS WITH TIES", top.count)}, {group});
    // The window stops at the last rank. A limit that the planner cannot see makes it read the rows in order.
    return make(Order{.sort = order, .top = Top{top.count, top.counting, builder.fresh()}},
                {first_rows(group, order, {"(SELECT NULL::bigint)"})});
  }
};

}  // namespace pg_trickle::delta::rules
