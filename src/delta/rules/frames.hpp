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
// The stage's index cannot hold long text. If a position has some, the stored outputs are found by the hash
// of each position in their range, which is either that of a new output or of a change.
//
// Peers are put in the order of their hash, so that evaluating a part agrees with evaluating the whole.
#pragma once

#include <span>

#include "basics.hpp"
#include "pg_trickle/delta/derivative.hpp"
#include "pg_trickle/delta/groups.hpp"
#include "pg_trickle/delta/index_ranges.hpp"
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
    if (window == nullptr || position_of(query, *stage.body).empty()) return false;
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
    const SortKeys order = position_of(plan.query, *stage.body);
    const ColumnList& keys = group_keys(*stage.body);
    const bool in_order = is_stored_in_order(plan.query, order);
    stage.row_index = in_order ? Locator{Locator::KeyHash, keys, order}
                               : Locator{Locator::KeyHash, keys + columns_of(order)};
    if (!in_order) index_stage_by_group(plan.query, stage, keys);
    // For find_nulls(). A row index in order finds those of the first column.
    for (const SortKey& key : std::span(order).subspan(in_order ? 1 : 0)) {
      if (!never_null(plan, stage.body).contains(key.column))
        stage.indexes.insert({.hashed = keys, .columns = {key}, .where_null = key.column});
    }
    probe_for(plan.query, *stage.body).ask_for_index(plan);
  }

  [[nodiscard]] Rel whole(const Plan& plan, const Stage& stage) const {
    return make(window(plan, stage), stage.body->inputs);
  }

  // Leaves each changed position with its keys, whether the changes up to it carry on past it, and whether it
  // is the last. Its tag is the probe's, plus the bits of find_nulls().
  std::optional<Variant> prepare(const Plan& plan, const Stage& stage, Steps& steps) const {
    return steps.bind(kTaggedChanges, [&](Builder& builder) {
      const SortKeys order = position_of(plan.query, *stage.body);
      const Term changes =
          sum(builder, derivative(builder, stage.body->inputs[0]), list_of(uses(stage.body->op)));
      Aggregate at_position{window_.keys + columns_of(order), {}};
      Window so_far{window_.keys, {}};
      Exprs carries;
      for (const Expr& amount : amounts_carried(changes.weights[0], carries)) {
        at_position.calls.push_back({builder.fresh(), sql("coalesce(sum({}), 0)", amount)});
        so_far.calls.push_back({builder.fresh(), sql("sum({})", at_position.calls.back().column), order});
        carries.push_back(sql("{} <> 0", so_far.calls.back().column));
      }
      const ColumnId last = builder.fresh();
      so_far.calls.push_back({last, {"lead(false, 1, true)"}, order});
      Rel positions = make(so_far, {make(at_position, {changes.rows})});
      const Probe probe = probe_for(plan.query, *stage.body);
      const Expr tag = probe.tag(window_.keys);
      const Expr nulls = find_nulls(builder, positions);
      return builder.query(positions, references(at_position.keys) +
                                          Exprs{any_of(carries), reference(last),
                                                sql("CASE WHEN {0} = {1} THEN {1} ELSE {0} + {2} END", tag,
                                                    int64_t{kWholeGroups}, nulls)});
    });
  }

  void write_delta(Builder& builder, const Variant& tags) const {
    const ColumnList sought = builder.fresh(window_.keys.size());
    const ColumnList at = builder.fresh(position_of(builder.plan.query, *builder.stage.body).size());
    const ColumnId last = builder.fresh();
    const ColumnId carries = builder.fresh();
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

  // A running call must find the stored row before a position.
  static SortKeys position_of(const Query& query, const Node& node) {
    const Probe probe = probe_for(query, node);
    return std::ranges::any_of(node.as<Window>()->calls, &WindowCall::is_running)
               ? indexable_prefix(query, probe.order())
               : probe.indexable_order();
  }

  static bool is_stored_in_order(const Query& query, const SortKeys& position) {
    return indexable_prefix(query, position) == position;
  }

  static int null_bit(size_t place) { return kKeyTags << place; }

  // A bit for each column of the position that is NULL in a change, or in a stored row of a changed group.
  // Each such column multiplies the ranges to probe, and most that could be NULL never are.
  Expr find_nulls(Builder& builder, Rel& positions) const {
    const Stage& stage = builder.stage;
    const SortKeys order = position_of(builder.plan.query, *stage.body);
    Exprs bits;
    for (size_t i = 0; i < order.size(); ++i) {
      if (never_null(builder.plan, stage.body).contains(order[i].column)) continue;
      const Stored stored = builder.stored(builder.fresh(stage.columns.size()));
      const ColumnList column = builder.in_stored(stored, {order[i].column});
      const Rel found = filter(builder.stored_group(stored, window_.keys), {is_null(reference(column[0]))});
      bits.push_back(sql("({} OR {} IS NOT NULL)::int * {}", is_null(reference(order[i].column)),
                         builder.scalar(first_rows(found, sorted_like({order[i]}, column)), {"1"}),
                         int64_t{null_bit(i)}));
    }
    if (bits.empty()) return {"0"};
    const ColumnId all = builder.fresh();
    positions = make(Window{{}, {{all, sql("bit_or({})", joined(bits, " + "))}}}, {positions});
    return reference(all);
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
          order_{position_of(query_, *builder.stage.body), {}},
          position_(columns_of(order_.keys)),
          sought_(std::move(sought)),
          tag_(tag % kKeyTags) {
      for (size_t i = 0; i < position_.size(); ++i) {
        if ((tag & null_bit(i)) != 0) order_.nullable.insert(position_[i]);
      }
    }

    void evaluate(Rel rows, const ColumnList& at, ColumnId carries, ColumnId last) {
      const Rel changes = rename(rows, sought_ + at, rule_.window_.keys + position_);
      // A row's change affects those whose frames reach back to it, so the two directions are swapped for the
      // outputs.
      const ColumnList end =
          rule_.row_number_ ? farthest(rows, at, true, {sql("{} AND {}", carries, last)}, 0) : at;
      const ColumnList from = widen(rows, at, false, true);
      const ColumnList to = widen(rows, end, true, false);
      const ColumnList context_from = widen(rows, from, false, false);
      const ColumnList context_to = widen(rows, to, true, true);

      const SortKeys by_position = sorted_like(order_.keys, at);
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
          rows, sql("{} OR NOT {} AND {}", last, carries, precedes(query_, order_.keys, context_to, next)));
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
                      {bounds[0], bounds[2]}, {bounds[1], bounds[3]}, changes);
    }

   private:
    using Range = std::pair<ColumnList, ColumnList>;

    [[nodiscard]] Rel within(const Rel& rows, const ColumnList& position, const Range& range) const {
      return rows_in(order_.between(query_, position, range.first, range.second), rows);
    }

    // Adds the position of the farthest row beyond `at` that meets the conditions, among the nearest `count`
    // unless that is 0; or `at` itself if there is none.
    ColumnList farthest(Rel& rows, const ColumnList& at, bool forwards, const Exprs& conditions,
                        int64_t count) {
      const SortKeys outwards = probe_.sort(forwards ? order_.keys : reversed(order_.keys), tag_);
      Rel found = filter(probe_.group(sought_, tag_), conditions);
      const ColumnId marker = builder_.compute(found, {"true"});
      const IndexRanges beyond = order_.beyond(query_, position_, at, forwards);
      found = count > 0 ? first_rows_in(beyond, found, outwards, count)
                        : first_rows_in(beyond, found, reversed(outwards));
      if (count > 1) found = first_rows(found, reversed(outwards));
      const ColumnList there = builder_.fresh(at.size() + 1);
      rows = make(LeftJoin{{}, there.back()}, {rows, rename(found, position_ + ColumnList{marker}, there)});
      ColumnList result;
      for (size_t i = 0; i < at.size(); ++i)
        result.push_back(
            builder_.compute(rows, sql("CASE WHEN {} THEN {} ELSE {} END", there.back(), there[i], at[i])));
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
      const bool upwards = forwards != order_.keys[0].descending;
      const std::string& cast = query_.type(position_[0]).compare_as;
      return farthest(rows, at, forwards,
                      {sql("{0}{1} {2} {3}{1} {4} greatest({5})", position_[0], cast,
                           upwards ? "<=" : ">=", at[0], upwards ? "+" : "-", joined(offsets))},
                      0);
    }

    void replace_outputs(Rel islands, const Range& outputs, const Range& context, const Rel& changes) {
      const Stage& stage = builder_.stage;
      const Stored stored = builder_.stored(builder_.fresh(stage.columns.size()));
      const ColumnList position = builder_.in_stored(stored, position_);
      const Rel old = builder_.stored_group(stored, sought_);
      const bool in_order = is_stored_in_order(query_, order_.keys);
      if (in_order) builder_.remove(for_each_row(islands, within(old, position, outputs)), stored);

      Rel rows = within(probe_.group(sought_, tag_), position_, context);
      Window window = rule_.window(builder_.plan, stage);
      ColumnList values = stage.columns;
      Map carried;
      if (rule_.row_number_) {
        const SortKey number{builder_.in_stored(stored, {*rule_.row_number_})[0], true};
        const Rel seed = first_rows_in(order_.beyond(query_, position, context.first, false), old,
                                       reversed(sorted_like(order_.keys, position)) + SortKeys{number});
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
      const Expr is_output = sql("NOT {} AND NOT {}", precedes(query_, order_.keys, position_, outputs.first),
                                 precedes(query_, order_.keys, outputs.second, position_));
      rows = for_each_row(islands, filter(make(carried, {make(window, {rows})}), {is_output}));
      if (!in_order) {
        rows = make(builder_.with("outputs", rows, values));
        const ColumnList keys = window.keys + position_;
        const Rel same =
            filter(make(stored), {same_group(query_, keys, builder_.in_stored(stored, keys), keys)});
        builder_.remove(for_each_row(make(Aggregate{keys, {}}, {united(keys, {rows, changes})}), same),
                        stored);
      }
      builder_.add(rows, values);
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
    IndexOrder order_;
    ColumnList position_;
    ColumnList sought_;
    int tag_;
  };

  Window window_;
  std::optional<ColumnId> row_number_;  // if any call is running
};

}  // namespace pg_trickle::delta::rules
