// Accumulate: an aggregate whose calls can follow a change from stored state.
//
// Invariant: each state column of a group equals its `whole` aggregate over the group's current rows. A delta
// sums up the group's weighted changes and merges them into that. An extreme that is removed is replaced by
// an ordered probe. Where another merged value cannot be trusted, as when a sum may have lost a NaN or
// a sketch has lost a row, the group is evaluated again.
#pragma once

#include "basics.hpp"
#include "pg_trickle/delta/accumulators.hpp"
#include "pg_trickle/delta/derivative.hpp"
#include "pg_trickle/delta/existence.hpp"
#include "pg_trickle/delta/groups.hpp"
#include "pg_trickle/delta/probe.hpp"

namespace pg_trickle::delta::rules {

class Accumulate : public Basics {
 public:
  static constexpr RuleTraits kTraits{.name = "accumulate", .updates_in_place = true, .adds_up = true};

  Accumulate(Query& query, const Stage& stage)
      : Basics(query, stage), state_(choose_accumulators(query, *stage.body->as<Aggregate>())) {
    // So many fit in a page whatever their values, since a longer one than 24 bytes can be stored elsewhere.
    constexpr size_t kMaxAccumulators = 320;
    if (state_.all.size() > kMaxAccumulators)
      throw Unsupported(fmt::format("aggregates that need more than {} stored values", kMaxAccumulators));
  }

  static bool handles(const Query& query, const Stage& stage) {
    constexpr int kMaxArguments = 100;
    const auto* aggregate = stage.body->as<Aggregate>();
    return aggregate != nullptr && std::ranges::all_of(aggregate->calls, can_accumulate) &&
           std::ranges::count_if(aggregate->keys, [&](ColumnId key) { return !query.type(key).exact; }) <=
               kMaxArguments;
  }

  static Rel arrange_input(Splitter& splitter, const Node& node) {
    const Aggregate& aggregate = *node.as<Aggregate>();
    const Rel& input = node.inputs[0];
    if (combines(node) && has_unsearchable_keys(splitter.query, node)) return splitter.store(input);
    if (!has_extremes(aggregate))
      return splitter.linear(combines(node) ? input : storing_least(splitter, input));
    // A monotone key is a range of the source, which is cheaper to read now and then than to keep a copy of.
    ColumnList keys = aggregate.keys;
    if (source_under(input))
      std::erase_if(keys, [&](ColumnId key) { return splitter.query.columns[key].monotone.has_value(); });
    const bool possible = std::ranges::all_of(aggregate.calls, [&](const AggregateCall& call) {
      return !call.is_extreme() || Probe(splitter.query, input, keys, {{call.arguments[0]}}).is_possible();
    });
    return possible ? input : splitter.store(input);
  }

  [[nodiscard]] ColumnSet state_columns(const Stage& stage) const {
    ColumnSet columns = set_of(group_keys(*stage.body));
    for (const Accumulator& state : state_.all) columns.insert(state.column);
    return columns;
  }

  void choose_indexes(Plan& plan, Stage& stage) const {
    stage.identity = stage.row_index = {Locator::KeyHash, group_keys(*stage.body)};
    index_inputs(plan, stage);
    if (combines(*stage.body)) index_groups(plan, stage);
    for (const Accumulator& state : state_.all) {
      if (!state.first_of) continue;
      const Probe probe = probe_for(plan, stage, state);
      const Scan* scan = scan_under(stage.body->inputs[0]);
      if (probe.is_possible() && group_keys(*stage.body).empty() && scan->input.kind == Input::Stage &&
          index_if_it_pays(plan.query, plan.stages[scan->input.index], state.first_of->column))
        continue;
      probe.is_possible() ? probe.ask_for_index(plan) : index_groups(plan, stage);
    }
  }

  [[nodiscard]] Rel whole(const Plan& /*plan*/, const Stage& stage) const {
    return with_state(stage, stage.body->inputs[0]);
  }

  [[nodiscard]] Cost cost(const Plan& plan, const Stage& stage) const {
    if (combines(*stage.body))
      return {group_keys(*stage.body).empty() ? Cost::Input : Cost::Group,
              "the changed rows, but all the rows of a group that loses one"};
    for (const Accumulator& state : state_.all) {
      Cost probing = state.first_of ? probe_for(plan, stage, state).cost("") : Cost{Cost::Change, ""};
      if (probing.extent == Cost::Change) continue;
      probing.words = "where an extreme is removed, " + probing.words;
      return probing;
    }
    return {Cost::Change, "the changed rows, and one stored row for each of their groups"};
  }

  // Gives the tags of the groups that may be in doubt. Finding out which ones are costs a statement, which
  // pays where there could be many. It also pays for a partitioned table: a statement that names one locks
  // and plans all of its partitions, even if it reads none.
  std::optional<Variant> prepare(const Plan& plan, const Stage& stage, Steps& steps) const {
    Exprs doubts;
    std::optional<Probe> probe;
    for (const Accumulator& state : state_.all) {
      if (!state.doubt.sql.empty()) doubts.push_back(state.doubt);
      if (state.first_of && probe_for(plan, stage, state).is_indexed())
        probe.emplace(probe_for(plan, stage, state));
    }
    const std::optional<int> source = source_under(stage.body->inputs[0]);
    if (doubts.empty() || !source) return Variant{0};
    std::optional<Variant> all = probe ? probe->few_tags() : Variant{0};
    if (all && !plan.query.sources[*source].partitioning) return all;
    const Variant found = steps.bind("doubts", [&](Builder& builder) {
      const ColumnList sought = builder.fresh(group_keys(*stage.body).size());
      Rel groups = filter(with_stored(builder, sought).second, {any_of(doubts)});
      const ColumnId tag = builder.compute(groups, probe ? probe->tag(sought) : Expr{"0"});
      return builder.query(make(Aggregate{{tag}, {}}, {groups}), {reference(tag)});
    });
    return found.empty() ? Variant{kNoProbe} : found;
  }

  void write_delta(Builder& builder, const Variant& variant) const {
    const Stage& stage = builder.stage;
    const ColumnList& keys = group_keys(*stage.body);
    const ColumnList sought = builder.fresh(keys.size());
    const auto [stored, both] = with_stored(builder, sought);
    Map merge;
    ColumnList values = stage.columns;
    for (size_t i = 0; i < keys.size(); ++i) {
      const size_t position = stage.position(keys[i]);
      values[position] = builder.fresh();
      merge.columns.push_back({values[position], sql("CASE WHEN {} IS NULL THEN {} ELSE {} END", stored.ctid,
                                                     sought[i], stored.columns[position])});
    }
    Exprs doubts;
    for (const Accumulator& state : state_.all)
      merge.columns.push_back({state.column, variant.contains(kNoProbe)
                                                 ? state.merged
                                                 : new_value(builder, state, sought, variant, doubts)});
    const ColumnId doubt = builder.fresh();
    merge.columns.push_back({doubt, sql("({}) IS TRUE", any_of(doubts))});
    const Rel merged = make(builder.with("merged", make(merge, {both}),
                                         values + stored.columns + sought + ColumnList{stored.ctid, doubt}));

    builder.remove(filter(merged, {sql("{} IS NOT NULL", stored.ctid)}), stored);
    // Without GROUP BY there is a row even for no input.
    const Rel alive = keys.empty() ? merged : filter(merged, {sql("{} > 0", state_.all[0].column)});
    builder.add(filter(alive, {sql("NOT {}", doubt)}), values);
    if (doubts.empty()) return;
    rederive_groups(builder, builder.with("affected", filter(alive, {reference(doubt)}), sought),
                    [&](const Rel& rows) { return with_state(stage, rows); });
  }

  [[nodiscard]] static std::string explanation(const Stage& stage) {
    if (combines(*stage.body)) return "new rows are combined with each group's stored state";
    return "changes are added to each group's stored counts, sums and extremes";
  }

 private:
  static bool has_extremes(const Aggregate& aggregate) {
    return std::ranges::any_of(aggregate.calls, &AggregateCall::is_extreme);
  }

  static bool combines(const Node& node) {
    return std::ranges::any_of(node.as<Aggregate>()->calls, &AggregateCall::combines);
  }

  static Probe probe_for(const Plan& plan, const Stage& stage, const Accumulator& state) {
    return {plan.query,
            stage.body->inputs[0],
            group_keys(*stage.body),
            {state.first_of.value_or(SortKey{})},
            true};
  }

  // Adds to `doubts` what calls for the whole group.
  Expr new_value(Builder& builder, const Accumulator& state, const ColumnList& sought, const Variant& tags,
                 Exprs& doubts) const {
    if (state.doubt.sql.empty()) return state.merged;
    const Probe probe = probe_for(builder.plan, builder.stage, state);
    // Without keys, it is one scan at worst.
    if (!state.first_of || !(sought.empty() || probe.is_indexed())) {
      doubts.push_back(state.doubt);
      return state.merged;
    }
    Expr found;
    for (const int tag : sought.empty() ? Variant{0} : tags) {
      const Expr has_tag = sql("{} = {}", probe.tag(sought), int64_t{tag});
      if (tag == kWholeGroups) doubts.push_back(all_of({state.doubt, has_tag}));
      const Expr value = tag == kWholeGroups ? Expr{"NULL"} : extreme(builder, state, sought, tag);
      found = found.sql.empty() ? value : sql("CASE WHEN {} THEN {} ELSE {} END", has_tag, value, found);
    }
    return sql("CASE WHEN {} AND {} > 0 THEN {} WHEN {} THEN NULL ELSE {} END", state.doubt,
               state_.all[0].merged, found, state.doubt, state.merged);
  }

  // Alone in a subquery, an extreme is read from the end of an index. Under a NULL key the planner must be
  // shown how.
  static Expr extreme(Builder& builder, const Accumulator& state, const ColumnList& sought, int tag) {
    const Probe probe = probe_for(builder.plan, builder.stage, state);
    Rel rows = probe.group(sought, tag);
    if (tag != 0) {
      const AggregateCall& call = *std::ranges::find(builder.stage.body->as<Aggregate>()->calls, state.column,
                                                     &AggregateCall::column);
      const SortKey best{call.arguments[0], call.kind == AggregateCall::Greatest};
      rows = first_rows(filter(rows, {sql("NOT ({})", is_null(reference(best.column)))}),
                        probe.sort({best}, tag));
    }
    return builder.scalar(rows, state.whole);
  }

  // Rows that only test whether keys exist need no copy. The matched rows of an outer join are an inner join,
  // so at most the others need one. No index can search the union of the two, which therefore suits only a
  // reader that never looks rows up.
  static Rel storing_least(Splitter& splitter, const Rel& rel) {
    if (rel->shape == Shape::Linear || !rel->free.empty()) return rel;
    if (rel->is<Filter, Map>()) return make(rel->op, {storing_least(splitter, rel->inputs[0])});
    if (Rel counted = with_counted_lookups(splitter.query, rel)) return counted;
    const auto* outer = rel->as<LeftJoin>();
    const Rel matched = outer != nullptr ? filter(make(Join{}, rel->inputs), outer->on) : nullptr;
    if (!matched || !is_repeatable(matched)) return rel;
    const Rel others =
        splitter.linear(storing_least(splitter, anti_join(rel->inputs[0], rel->inputs[1], outer->on)));
    return united(list_of(rel->columns), {matched, padded(splitter.query, others, rel->inputs[1]->columns)});
  }

  [[nodiscard]] Rel with_state(const Stage& stage, const Rel& input) const {
    Aggregate aggregate{group_keys(*stage.body), {}};
    for (const Accumulator& state : state_.all) aggregate.calls.push_back({state.column, state.whole});
    return make(aggregate, {input});
  }

  // Each changed group beside its stored row.
  std::pair<Stored, Rel> with_stored(Builder& builder, const ColumnList& sought) const {
    const Stage& stage = builder.stage;
    Stored stored = builder.stored(builder.fresh(stage.columns.size()));
    for (const Accumulator& state : state_.all) stored.columns[stage.position(state.column)] = state.old;
    const Rel both = make(LeftJoin{{}, stored.ctid}, {changes_by_group(builder, sought),
                                                      first_rows(builder.stored_group(stored, sought), {})});
    return {stored, both};
  }

  // One row for each group that has a change.
  Rel changes_by_group(Builder& builder, const ColumnList& sought) const {
    const Node& top = *builder.stage.body;
    const Term changes = sum(builder, derivative(builder, top.inputs[0]), list_of(uses(top.op)));
    Aggregate sums{group_keys(top), {{state_.removals, sql("bool_or({} < 0)", state_.weight)}}};
    for (const Accumulator& state : state_.all) sums.calls = std::move(sums.calls) + state.changes;
    const Rel groups =
        make(sums, {make(Map{{{state_.weight, reference(changes.weights[0])}}}, {changes.rows})});
    if (sums.keys.empty()) return filter(groups, {sql("{} IS NOT NULL", state_.removals)});
    const ColumnList totals = list_of(groups->columns - set_of(sums.keys));
    return rename(groups, sums.keys + totals, sought + totals);
  }

  Accumulators state_;
};

}  // namespace pg_trickle::delta::rules
