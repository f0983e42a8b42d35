// Frames: window functions of one order, whose value for a row depends on its neighbours or on all rows up to
// it.
//
// A *position* is a value of the order's leading columns. The rows at one position are always evaluated
// together.
//
// Invariant: a row's values change only if a changed position lies in its frame, or, for a running call, if
// the changes up to it do not cancel out. So ordered probes widen each changed position to a range of
// *outputs*, and that to the *context* which their frames cover. Ranges whose contexts touch form an island.
// The stored outputs of an island are removed, and the window is evaluated over its context. A running call
// carries on from the stored row before the context, which no change reaches.
//
// With lag(x) over positions 10, 20, 30, 40 and a new row at 25, the outputs are 25 to 30, and the context is
// 20 to 30.
//
// Peers are put in the order of their hash, so that evaluating a part agrees with evaluating the whole. A
// group that has a NULL position is evaluated whole.
#pragma once

#include "basics.hpp"
#include "pg_trickle/delta/derivative.hpp"
#include "pg_trickle/delta/groups.hpp"
#include "pg_trickle/delta/keys.hpp"
#include "pg_trickle/delta/probe.hpp"

namespace pg_trickle::delta::rules {

class Frames : public Basics {
 public:
  static constexpr RuleTraits kTraits{.name = "frames", .probes = true};

  Frames(Query& query, const Stage& stage) : Basics(query, stage), window_(*stage.body->as<Window>()) {
    if (std::ranges::none_of(window_.calls, &WindowCall::is_running)) return;
    // It finds the last of a position's rows, and says how many rows a rank has passed.
    if (std::ranges::count(window_.calls, WindowCall::RowNumber, &WindowCall::extent) == 0) {
      window_.calls.push_back({.column = query.add_column({{.name = "bigint"}}),
                               .call = {"row_number()"},
                               .order = window_.calls[0].order,
                               .tells_peers_apart = true,
                               .extent = WindowCall::RowNumber});
    }
    row_number_ = std::ranges::find(window_.calls, WindowCall::RowNumber, &WindowCall::extent)->column;
  }

  static bool handles(const Query& query, const Stage& stage) {
    const auto* window = stage.body->as<Window>();
    if (window == nullptr || indexable_prefix(query, probe_for(query, *stage.body).order()).empty())
      return false;
    const WindowCall& first = window->calls[0];
    return std::ranges::all_of(window->calls, [&](const WindowCall& call) {
      return call.extent != WindowCall::Partition && call.order == first.order &&
             (call.extent == WindowCall::Range) == (first.extent == WindowCall::Range);
    });
  }

  static Rel arrange_input(Splitter& splitter, const Node& node) {
    return probe_for(splitter.query, node).arranged(splitter);
  }

  [[nodiscard]] ColumnSet state_columns(const Stage& /*stage*/) const {
    ColumnSet columns = set_of(window_.keys + columns_of(window_.calls[0].order));
    for (const WindowCall& call : window_.calls) columns.insert(call.column);
    return columns;
  }

  static void choose_indexes(Plan& plan, Stage& stage) {
    const Probe probe = probe_for(plan.query, *stage.body);
    stage.row_index = {Locator::KeyHash, group_keys(*stage.body),
                       indexable_prefix(plan.query, probe.order())};
    probe.ask_for_index(plan);
  }

  [[nodiscard]] Rel whole(const Plan& plan, const Stage& stage) const {
    return make(window(plan, stage), stage.body->inputs);
  }

  // Leaves each changed position with its keys, whether the changes up to it carry on past it, and whether it
  // is the last.
  std::optional<Variant> prepare(const Plan& plan, const Stage& stage, Steps& steps) const {
    return steps.bind(kTaggedChanges, [&](Builder& builder) {
      const SortKeys order = position_of(plan, stage);
      const ColumnList position = columns_of(order);
      const Term changes =
          sum(builder, derivative(builder, stage.body->inputs[0]), list_of(uses(stage.body->op)));
      Aggregate at_position{window_.keys + position, {}};
      Window so_far{window_.keys, {}};
      Exprs carries;
      for (const Expr& amount : amounts_carried(changes.weights[0], carries)) {
        at_position.calls.push_back({builder.fresh(), sql("coalesce(sum({}), 0)", amount)});
        so_far.calls.push_back({builder.fresh(), sql("sum({})", at_position.calls.back().column), order});
        carries.push_back(sql("{} <> 0", so_far.calls.back().column));
      }
      Exprs nulls;
      for (const ColumnId column : position) nulls.push_back(is_null(reference(column)));
      const auto [last, any_null] = std::pair(builder.fresh(), builder.fresh());
      so_far.calls.push_back({last, {"lead(false, 1, true)"}, order});
      so_far.calls.push_back({any_null, sql("bool_or({})", any_of(nulls))});
      Expr whole = reference(any_null);
      if (!never_null(plan, stage.body).contains(position[0])) {
        const Stored stored = builder.stored(builder.fresh(stage.columns.size()));
        const ColumnList first = builder.in_stored(stored, {position[0]});
        const Rel unplaced =
            filter(builder.stored_group(stored, window_.keys), {is_null(reference(first[0]))});
        whole = sql("{} OR {} IS NOT NULL", whole,
                    builder.scalar(first_rows(unplaced, sorted_like({order[0]}, first)), {"1"}));
      }
      const Expr tag = sql("CASE WHEN {} THEN {} ELSE {} END", whole, int64_t{kWholeGroups},
                           probe_for(plan.query, *stage.body).tag(window_.keys));
      return builder.query(make(so_far, {make(at_position, {changes.rows})}),
                           references(at_position.keys) + Exprs{any_of(carries), reference(last), tag});
    });
  }

  void write_delta(Builder& builder, const Variant& tags) const {
    const ColumnList sought = builder.fresh(window_.keys.size());
    const ColumnList at = builder.fresh(position_of(builder.plan, builder.stage).size());
    const auto [carries, last] = std::pair(builder.fresh(), builder.fresh());
    for (const int tag : tags) {
      const Rel changes = with_tag(builder, sought + at + ColumnList{carries, last}, tag);
      if (tag != kWholeGroups) {
        Islands(builder, *this, sought, tag).evaluate(changes, at, carries, last);
        continue;
      }
      const Named affected = builder.with("affected", filter(changes, {reference(last)}), sought);
      remove_groups(builder, affected);
      rederive_groups(builder, affected,
                      [&](const Rel& rows) { return make(window(builder.plan, builder.stage), {rows}); });
    }
  }

  [[nodiscard]] Cost cost(const Plan& plan, const Stage& stage) const {
    Exprs always;
    std::ignore = amounts_carried(0, always);
    return probe_for(plan.query, *stage.body)
        .cost(!row_number_     ? "the rows whose frames hold a changed row"
              : always.empty() ? "the rows from each change on, until the changes cancel out"
                               : "the rows from each change to the end of its partition");
  }

  [[nodiscard]] static std::string explanation(const Stage& /*stage*/) {
    return "the window is evaluated again around the positions that changed";
  }

 private:
  static Probe probe_for(const Query& query, const Node& node) {
    return {query, node.inputs[0], group_keys(node), node.as<Window>()->calls[0].order};
  }

  // As many columns as one row comparison can take. A NULL in any but the first would go unnoticed.
  static SortKeys position_of(const Plan& plan, const Stage& stage) {
    const Query& query = plan.query;
    SortKeys order = indexable_prefix(query, probe_for(query, *stage.body).order());
    const auto fits = [&](const SortKey& key) {
      return never_null(plan, stage.body).contains(key.column) && key.descending == order[0].descending &&
             query.type(key.column).less == query.type(order[0].column).less;
    };
    order.erase(fits(order[0]) ? std::ranges::find_if_not(order, fits) : order.begin() + 1, order.end());
    return order;
  }

  [[nodiscard]] Window window(const Plan& plan, const Stage& stage) const {
    Window result = window_;
    const Rel& input = stage.body->inputs[0];
    if (!is_unique(plan, input, set_of(window_.keys + columns_of(window_.calls[0].order))))
      result.tie_breakers = list_of((set_of(stage.columns) | uses(stage.body->op)) & input->columns);
    return result;
  }

  // The sums over the changes that, once they are back at zero, leave the later rows as they were. A call
  // that has none adds "true" to `carries`.
  [[nodiscard]] Exprs amounts_carried(ColumnId weight, Exprs& carries) const {
    Exprs amounts = row_number_ ? Exprs{reference(weight)} : Exprs{};
    for (const WindowCall& call : window_.calls) {
      const bool exact_sum = call.extent == WindowCall::Sum && call.number <= Number::FixedNumeric;
      if (call.argument)
        amounts.push_back(sql("CASE WHEN NOT ({}) THEN {} END", is_null(reference(*call.argument)), weight));
      if (call.argument && exact_sum) amounts.push_back(sql("{}::numeric * {}", *call.argument, weight));
      if (!exact_sum && (call.extent == WindowCall::DenseRank || call.extent >= WindowCall::Sum))
        carries.push_back({"true"});
    }
    return amounts;
  }

  // The delta of the groups with one tag.
  class Islands {
   public:
    Islands(Builder& builder, const Frames& rule, ColumnList sought, int tag)
        : builder_(builder),
          rule_(rule),
          query_(builder.plan.query),
          probe_(probe_for(query_, *builder.stage.body)),
          order_(position_of(builder.plan, builder.stage)),
          position_(columns_of(order_)),
          sought_(std::move(sought)),
          tag_(tag) {}

    void evaluate(Rel rows, const ColumnList& at, ColumnId carries, ColumnId last) {
      // A row's change affects those whose frames reach back to it, so the two directions are swapped for the
      // outputs.
      const ColumnList end =
          rule_.row_number_ ? farthest(rows, at, true, {sql("{} AND {}", carries, last)}, 0) : at;
      const ColumnList from = widen(rows, at, false, true);
      const ColumnList to = widen(rows, end, true, false);
      const ColumnList context_from = widen(rows, from, false, false);
      const ColumnList context_to = widen(rows, to, true, true);

      const SortKeys by_position = sorted_like(order_, at);
      const auto neighbour = [&](Window& window, const char* function, const ColumnList& columns) {
        ColumnList values = builder_.fresh(columns.size());
        for (size_t i = 0; i < columns.size(); ++i)
          window.calls.push_back({values[i], sql("{}({})", function, columns[i]), by_position});
        return values;
      };
      Window gaps{sought_, {}};
      const ColumnList next = neighbour(gaps, "lead", context_from);
      rows = make(gaps, {rows});
      const ColumnId ends = builder_.compute(
          rows, sql("{} OR NOT {} AND {}", last, carries, before(query_, order_, context_to, next)));
      const ColumnId starts = builder_.fresh();
      rows = make(Window{sought_, {{starts, sql("lag({}, 1, true)", ends), by_position}}}, {rows});
      Window pairs{sought_, {}};
      const ColumnList own = from + context_from;
      const ColumnList earlier = neighbour(pairs, "lag", own);
      rows = filter(make(pairs, {filter(rows, {sql("{} OR {}", starts, ends)})}), {reference(ends)});
      ColumnList beginnings;
      for (size_t i = 0; i < own.size(); ++i)
        beginnings.push_back(
            builder_.compute(rows, sql("CASE WHEN {} THEN {} ELSE {} END", starts, own[i], earlier[i])));

      const std::array<ColumnList, 4> bounds{builder_.fresh(at.size()), builder_.fresh(at.size()),
                                             builder_.fresh(at.size()), builder_.fresh(at.size())};
      const Named islands = builder_.with("islands", rows, sought_ + beginnings + to + context_to);
      replace_outputs(renamed(islands, sought_ + bounds[0] + bounds[1] + bounds[2] + bounds[3]),
                      {bounds[0], bounds[2]}, {bounds[1], bounds[3]});
    }

   private:
    using Range = std::pair<ColumnList, ColumnList>;

    [[nodiscard]] Exprs within(const ColumnList& position, const Range& range) const {
      return {before(query_, order_, range.first, position, true),
              before(query_, order_, position, range.second, true)};
    }

    // Adds the position of the farthest row beyond `at` that meets the conditions, among the nearest `count`
    // unless that is 0; or `at` itself if there is none.
    ColumnList farthest(Rel& rows, const ColumnList& at, bool forwards, Exprs conditions, int64_t count) {
      conditions.push_back(forwards ? before(query_, order_, at, position_)
                                    : before(query_, order_, position_, at));
      const SortKeys outwards = probe_.sort(forwards ? order_ : reversed(order_), tag_);
      Rel found = filter(probe_.group(sought_, tag_), conditions);
      if (count > 0) found = first_rows(found, outwards, as_expr(count));
      if (count != 1) found = first_rows(found, reversed(outwards));
      const ColumnList there = builder_.fresh(at.size());
      rows = make(LeftJoin{{}, there[0]}, {rows, rename(found, position_, there)});
      ColumnList result;
      for (size_t i = 0; i < at.size(); ++i)
        result.push_back(builder_.compute(rows, sql("coalesce({}, {})", there[i], at[i])));
      return result;
    }

    // Moves a position as far as the frames reach after a row, or before it.
    ColumnList widen(Rel& rows, const ColumnList& at, bool forwards, bool as_after) {
      int64_t count = 0;
      Strings offsets;
      for (const WindowCall& call : rule_.window_.calls) {
        count = std::max(count, as_after ? call.after : call.before);
        if (const std::string& offset = as_after ? call.offset_after : call.offset_before; !offset.empty())
          offsets.push_back(offset);
      }
      if (offsets.empty()) return count == 0 ? at : farthest(rows, at, forwards, {}, count);
      const bool upwards = forwards != order_[0].descending;
      const std::string& cast = query_.type(position_[0]).compare_as;
      return farthest(rows, at, forwards,
                      {sql("{0}{1} {2} {3}{1} {4} greatest({5})", position_[0], cast,
                           upwards ? "<=" : ">=", at[0], upwards ? "+" : "-", joined(offsets))},
                      0);
    }

    void replace_outputs(Rel islands, const Range& outputs, const Range& context) {
      const Stage& stage = builder_.stage;
      const Stored stored = builder_.stored(builder_.fresh(stage.columns.size()));
      const ColumnList position = builder_.in_stored(stored, position_);
      const Rel old = builder_.stored_group(stored, sought_);
      builder_.remove(for_each_row(islands, filter(old, within(position, outputs))), stored);

      Rel rows = filter(probe_.group(sought_, tag_), within(position_, context));
      Window window = rule_.window(builder_.plan, stage);
      ColumnList values = stage.columns;
      Map carried;
      if (rule_.row_number_) {
        const SortKey number{builder_.in_stored(stored, {*rule_.row_number_})[0], true};
        const Rel seed = first_rows(filter(old, {before(query_, order_, position, context.first)}),
                                    reversed(sorted_like(order_, position)) + SortKeys{number});
        islands = make(LeftJoin{{}, stored.ctid}, {islands, seed});
        for (WindowCall& call : window.calls) {
          if (!call.is_running()) continue;
          const ColumnId from =
              call.extent == WindowCall::Rank ? number.column : builder_.in_stored(stored, {call.column})[0];
          values[stage.position(call.column)] =
              carried.columns.emplace_back(Computed{builder_.fresh(), carry_on(call, from, window, rows)})
                  .column;
        }
      }
      builder_.add(
          for_each_row(islands, filter(make(carried, {make(window, {rows})}), within(position_, outputs))),
          values);
    }

    // The call's value, given the one that it has over the context alone and the one `from` the row before.
    Expr carry_on(WindowCall& call, ColumnId from, const Window& window, Rel& rows) {
      if (call.extent == WindowCall::Least || call.extent == WindowCall::Greatest)
        return sql("{}({}, {})", call.extent == WindowCall::Least ? "least" : "greatest", from, call.column);
      if (call.number != Number::Float || !call.argument)
        return sql("coalesce({0} + {1}, {0}, {1})", from, call.column);
      // Floats must be added in the same order as in the whole.
      const ColumnId number = builder_.fresh();
      rows =
          make(Window{window.keys, {{number, {"row_number()"}, call.order, {}, true}}, window.tie_breakers},
               {rows});
      call.call = sql("sum(CASE WHEN {0} = 1 THEN coalesce({1} + {2}, {1}, {2}) ELSE {2} END)", number, from,
                      *call.argument);
      return reference(call.column);
    }

    Builder& builder_;
    const Frames& rule_;
    const Query& query_;
    Probe probe_;
    SortKeys order_;
    ColumnList position_;
    ColumnList sought_;
    int tag_;
  };

  Window window_;
  std::optional<ColumnId> row_number_;  // if any call is running
};

}  // namespace pg_trickle::delta::rules
