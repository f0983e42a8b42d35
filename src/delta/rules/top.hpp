// Top: the first few rows of each group, from DISTINCT ON, LIMIT or a bound on a rank.
//
// Invariant: the stage holds each group's first K rows. If K of them come strictly before the group's
// earliest change, they are still the first. Otherwise an ordered probe reads the first K again.
//
// Rows that tie are *peers*. A top that takes them all can hold any number of rows, so it is not read again
// while no rank moves. None does if each set of peers keeps its size, or fills the top both before and after;
// for dense_rank(), if it is there before and after. A changed row then comes or goes with its peers' rank.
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

  [[nodiscard]] static ColumnSet state_columns(const Stage& stage) {
    const std::optional<ColumnId> rank = top_of(stage).rank;
    return uses(stage.body->op) | (rank ? ColumnSet{*rank} : ColumnSet{});
  }

  static void choose_indexes(Plan& plan, Stage& stage) {
    const ColumnList& keys = group_keys(*stage.body);
    if (top_of(stage).counting != Top::Rows) {
      index_stage_by_group(plan.query, stage, peer_keys(stage));
      index_stage_by_group(plan.query, stage, keys, ascending(dense_rank(stage)));
    } else if (!keys.empty()) {
      stage.row_index = {Locator::KeyHash, keys};
    }
    probe_for(plan.query, *stage.body).ask_for_index(plan);
  }

  // Leaves the keys of the groups whose first rows must be read again.
  static std::optional<Variant> prepare(const Plan& /*plan*/, const Stage& stage, Steps& steps) {
    const auto reached = [](Builder& builder) { return groups_reached(builder, changes(builder).rows); };
    if (top_of(stage).counting == Top::Rows) return steps.bind(kTaggedChanges, reached);
    if (steps.bind(kReachedGroups, reached).empty()) return Variant{};
    return Variant{kNoProbe} | steps.bind(kTaggedChanges, [](Builder& builder) {
      return groups_reached(builder, changes_that_move_ranks(builder));
    });
  }

  static void write_delta(Builder& builder, const Variant& tags) {
    const Node& node = *builder.stage.body;
    const Probe probe = probe_for(builder.plan.query, node);
    const ColumnList sought = builder.fresh(group_keys(node).size());
    remove_groups(builder, {kTaggedChanges, sought});
    for (const int tag : tags) {
      const Rel groups = with_tag(builder, sought, tag);
      if (tag == kNoProbe) {
        pass_changes_among_peers(builder);
      } else if (tag == kWholeGroups) {
        rederive_groups(builder, builder.with("affected", groups, sought),
                        [&](const Rel& rows) { return make(node.op, {rows}); });
      } else {
        builder.add(make(Join{}, {groups, first_of(builder.stage, probe.group(sought, tag),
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
  // Those with a change among their first rows.
  static constexpr const char* kReachedGroups = "reached_groups";

  static Top top_of(const Stage& stage) { return stage.body->as<Order>()->top.value_or(Top{}); }

  static Probe probe_for(const Query& query, const Node& node) {
    return {query, node.inputs[0], group_keys(node), node.as<Order>()->sort};
  }

  // What peers have in common.
  static ColumnList peer_keys(const Stage& stage) {
    return list_of(set_of(group_keys(*stage.body) + columns_of(stage.body->as<Order>()->sort)));
  }

  // Its column, if the top counts that way.
  static ColumnList dense_rank(const Stage& stage) {
    const Top top = top_of(stage);
    return top.counting == Top::Values && top.rank ? ColumnList{*top.rank} : ColumnList{};
  }

  static Term changes(Builder& builder) {
    const Rel& input = builder.stage.body->inputs[0];
    return sum(builder, derivative(builder, input), list_of(set_of(builder.stage.columns) & input->columns));
  }

  // Finds the group of the outer row among the `groups`.
  static Rel own_group(Builder& builder, const char* groups) {
    const ColumnList& keys = group_keys(*builder.stage.body);
    const ColumnList sought = builder.fresh(keys.size());
    return filter(make(Named{groups, sought}), {same_group(builder.plan.query, keys, keys, sought)});
  }

  // Those of the outer row.
  static Rel stored_peers(const Builder& builder, const Stored& stored) {
    const ColumnList keys = peer_keys(builder.stage);
    return filter(make(stored),
                  {same_group(builder.plan.query, keys, builder.in_stored(stored, keys), keys)});
  }

  // The keys and tag of each group in which one of `changed` does not come after a full top.
  static std::string groups_reached(Builder& builder, const Rel& changed) {
    const Stage& stage = builder.stage;
    const Probe probe = probe_for(builder.plan.query, *stage.body);
    const ColumnList& keys = group_keys(*stage.body);
    const Rel earliest = keys.empty() ? first_rows(changed, probe.order())
                                      : make(Order{ascending(keys) + probe.order(), keys}, {changed});

    // What comes after K stored rows comes after all of them, so any K will do; or one of the last rank.
    const Stored stored = builder.stored(builder.fresh(stage.columns.size()));
    Rel sample = builder.stored_group(stored, keys);
    const ColumnList rank = builder.in_stored(stored, dense_rank(stage));
    if (!rank.empty()) sample = filter(sample, {sql("{} = {}", rank, top_of(stage).count)});
    const int64_t size = rank.empty() ? top_of(stage).count : 1;
    const ColumnList order = columns_of(probe.order());
    const Rel ahead =
        filter(first_rows(sample, {}, as_expr(size)),
               {precedes(builder.plan.query, probe.order(), builder.in_stored(stored, order), order)});
    return builder.query(anti_join(earliest, after_first(ahead, as_expr(size - 1))),
                         references(keys) + Exprs{probe.tag(keys)});
  }

  static Rel after_first(const Rel& rows, const Expr& count) {
    return make(Order{.sort = {}, .limit = sql("OFFSET {}", count)}, {rows});
  }

  // The peer keys of those that would, if they lay within the top.
  static Rel changes_that_move_ranks(Builder& builder) {
    const Top top = top_of(builder.stage);
    const Term all = changes(builder);
    const ColumnId growth = builder.fresh();
    const Rel sets = make(Aggregate{peer_keys(builder.stage), {{growth, sql("sum({})", all.weights[0])}}},
                          {semi_join(all.rows, own_group(builder, kReachedGroups))});
    const Rel peers = stored_peers(builder, builder.stored(builder.fresh(builder.stage.columns.size())));
    const int64_t too_few = top.counting == Top::Values ? 0 : top.count - 1;
    return anti_join(filter(sets, {sql("{} <> 0", growth)}),
                     after_first(peers, sql("{} + greatest(-{}, 0)", too_few, growth)));
  }

  static void pass_changes_among_peers(Builder& builder) {
    const Stage& stage = builder.stage;
    const Term all = changes(builder);
    const Rel kept = anti_join(semi_join(all.rows, own_group(builder, kReachedGroups)),
                               own_group(builder, kTaggedChanges));
    const Stored peer = builder.stored(builder.fresh(stage.columns.size()));
    ColumnList values = stage.columns;
    if (const auto rank = top_of(stage).rank)
      values[stage.position(*rank)] = builder.in_stored(peer, {*rank})[0];
    builder.add(make(Join{}, {kept, first_rows(stored_peers(builder, peer), {})}), values,
                reference(all.weights[0]));
  }

  static Rel first_of(const Stage& stage, const Rel& group, const SortKeys& order) {
    const Top top = top_of(stage);
    // Without a limit of its own, the window stops at the last rank. One that the planner cannot see makes it
    // read the rows in order.
    const Expr limit = top.counting == Top::Rows ? sql("LIMIT {}", top.count)
                       : top.counting == Top::WithTies && !order.empty()
                           ? sql("FETCH FIRST {} ROWS WITH TIES", top.count)
                           : Expr{"LIMIT (SELECT NULL::bigint)"};
    const Rel rows = make(Order{.sort = order, .limit = limit}, {group});
    return top.rank ? make(Order{.sort = order, .top = top}, {rows}) : rows;
  }
};

}  // namespace pg_trickle::delta::rules
