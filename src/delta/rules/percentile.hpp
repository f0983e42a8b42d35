// Percentile: percentile_cont or percentile_disc of one fraction.
//
// Invariant: each group stores a pivot, which is its value at or just before the percentile's position, with
// the number of values that sort before the pivot and the number that equal it. The changes adjust those
// numbers, which then say how many steps an ordered probe must take from the old pivot to the new one. A
// group that had no values has only the new ones, so any of those will do as its old pivot.
#pragma once

#include "basics.hpp"
#include "pg_trickle/delta/derivative.hpp"
#include "pg_trickle/delta/groups.hpp"
#include "pg_trickle/delta/probe.hpp"

namespace pg_trickle::delta::rules {

class Percentile : public Basics {
 public:
  static constexpr RuleTraits kTraits{.name = "percentile", .updates_in_place = true, .probes = true};

  Percentile(Query& query, const Stage& stage)
      : Basics(query, stage), call_(stage.body->as<Aggregate>()->calls[0]), x_(call_.arguments[0]) {
    for (ColumnId* count : {&rows_, &values_, &before_, &ties_})
      *count = query.add_column({{.name = "bigint"}});
    pivot_ = query.add_copies({x_})[0];
    copies_ = query.add_copies(group_keys(*stage.body) + ColumnList{rows_, values_, pivot_, call_.column});
  }

  static bool handles(const Query& query, const Stage& stage) {
    const auto* aggregate = stage.body->as<Aggregate>();

    return aggregate != nullptr && aggregate->calls.size() == 1 &&
           aggregate->calls[0].kind == AggregateCall::Percentile &&
           std::ranges::count(aggregate->keys, aggregate->calls[0].arguments[0]) == 0 &&
           !query.type(aggregate->calls[0].column).equals.empty();
  }

  static Rel arrange_input(Splitter& splitter, const Node& node) {
    return probe_for(splitter.query, node).arranged(splitter);
  }

  [[nodiscard]] ColumnSet state_columns(const Stage& stage) const {
    return set_of(group_keys(*stage.body)) | ColumnSet{rows_, values_, pivot_, before_, ties_};
  }

  static void choose_indexes(Plan& plan, Stage& stage) {
    stage.identity = stage.row_index = {Locator::KeyHash, group_keys(*stage.body)};
    probe_for(plan.query, *stage.body).ask_for_index(plan);
  }

  [[nodiscard]] Rel whole(const Plan& plan, const Stage& stage) const {
    return with_state(plan.query, stage, stage.body->inputs[0]);
  }

  // Leaves each changed group's keys, the changes to its four counts, and its old pivot.
  std::optional<Variant> prepare(const Plan& plan, const Stage& stage, Steps& steps) const {
    return steps.bind(kTaggedChanges, [&](Builder& builder) {
      const ColumnList& keys = group_keys(*stage.body);
      const Term changes = sum(builder, derivative(builder, stage.body->inputs[0]), keys + ColumnList{x_});
      const Stored stored = builder.stored(builder.fresh(stage.columns.size()));
      const ColumnId any = builder.fresh();
      Rel compared =
          make(LeftJoin{{}, stored.ctid},
               {make(Window{keys, {{any, sql("pgtrickle_store.any_value({})", x_)}}}, {changes.rows}),
                first_rows(builder.stored_group(stored, keys), {})});
      const ColumnId pivot =
          builder.compute(compared, sql("coalesce({}, {})", builder.in_stored(stored, {pivot_})[0], any));
      Aggregate counts{keys, {}};
      Exprs items = references(keys);
      for (const Expr& counted : {Expr{"true"}, sql("NOT ({})", is_null(reference(x_))),
                                  is_before(plan.query, x_, pivot), is_tie(plan.query, x_, pivot)}) {
        counts.calls.push_back(
            {builder.fresh(), sql("coalesce(sum({}) FILTER (WHERE {}), 0)", changes.weights[0], counted)});
        items.push_back(reference(counts.calls.back().column));
      }
      const ColumnId changed = builder.fresh();
      const ColumnId old_pivot = builder.fresh();
      counts.calls.push_back({old_pivot, sql("pgtrickle_store.any_value({})", pivot)});
      counts.calls.push_back({changed, {"count(*) > 0"}});
      return builder.query(filter(make(counts, {compared}), {reference(changed)}),
                           items + Exprs{reference(old_pivot), probe_for(plan.query, *stage.body).tag(keys)});
    });
  }

  void write_delta(Builder& builder, const Variant& tags) const {
    const ColumnList sought = builder.fresh(group_keys(*builder.stage.body).size());
    const ColumnList counts = builder.fresh(4);
    const ColumnId pivot = builder.fresh();
    remove_groups(builder, {kTaggedChanges, sought});
    for (const int tag : tags) {
      const Rel groups = with_tag(builder, sought + counts + ColumnList{pivot}, tag);
      if (tag != kWholeGroups) {
        walk(builder, groups, sought, counts, pivot, tag);
      } else {
        rederive_groups(builder, builder.with("affected", groups, sought),
                        [&](const Rel& rows) { return with_state(builder.plan.query, builder.stage, rows); });
      }
    }
  }

  [[nodiscard]] static Cost cost(const Plan& plan, const Stage& stage) {
    return probe_for(plan.query, *stage.body)
        .cost("the changed rows, and the values between each group's old percentile and its new one");
  }

  [[nodiscard]] static std::string explanation(const Stage& /*stage*/) {
    return "each group walks from its old percentile to its new one";
  }

 private:
  static Probe probe_for(const Query& query, const Node& node) {
    const AggregateCall& call = node.as<Aggregate>()->calls[0];
    return {query, node.inputs[0], group_keys(node), {{call.arguments[0], call.descending}}};
  }

  [[nodiscard]] SortKeys order() const { return {{x_, call_.descending}}; }
  [[nodiscard]] Expr is_before(const Query& query, ColumnId a, ColumnId b, bool or_equal = false) const {
    return before(query, order(), {a}, {b}, or_equal);
  }
  [[nodiscard]] Expr is_tie(const Query& query, ColumnId a, ColumnId b) const {
    return equal(query.type(x_), reference(a), reference(b));
  }

  // The counts around the pivot take a second pass.
  [[nodiscard]] Rel with_state(const Query& query, const Stage& stage, const Rel& input) const {
    const ColumnList& keys = group_keys(*stage.body);
    const ColumnList first = keys + ColumnList{rows_, values_, pivot_, call_.column};
    const Expr pivot = sql("pg_catalog.percentile_disc({}) WITHIN GROUP (ORDER BY {}{})", call_.fraction, x_,
                           order()[0].direction());
    const Rel groups = make(
        Aggregate{keys, {{rows_, {"count(*)"}}, {values_, sql("count({})", x_)}, {pivot_, pivot}, call_}},
        {input});
    const ColumnId copied_pivot = copies_[keys.size() + 2];
    const Rel pairs = make(LeftJoin{{same_group(query, keys, keys, copies_prefix(keys.size()))}, x_},
                           {rename(groups, first, copies_), input});
    const Rel counted =
        make(Aggregate{copies_,
                       {{before_, sql("count(*) FILTER (WHERE {})", is_before(query, x_, copied_pivot))},
                        {ties_, sql("count(*) FILTER (WHERE {})", is_tie(query, x_, copied_pivot))}}},
             {pairs});
    return rename(counted, copies_ + ColumnList{before_, ties_}, first + ColumnList{before_, ties_});
  }

  [[nodiscard]] ColumnList copies_prefix(size_t count) const {
    return {copies_.begin(), copies_.begin() + static_cast<std::ptrdiff_t>(count)};
  }

  // Equal keys can look different, and the group must show those of a row that it still has.
  ColumnList shown_keys(Builder& builder, Rel& rows, const Probe& probe, const ColumnList& sought,
                        int tag) const {
    const ColumnList& keys = group_keys(*builder.stage.body);
    if (std::ranges::all_of(keys, [&](ColumnId key) { return builder.plan.query.type(key).exact; }))
      return sought;
    ColumnList shown = builder.fresh(keys.size());
    const Rel first = first_rows(probe.group(sought, tag), probe.sort(order(), tag));
    rows = make(Join{}, {rows, rename(first, keys, shown)});
    return shown;
  }

  void walk(Builder& builder, const Rel& groups, const ColumnList& sought, const ColumnList& changes,
            ColumnId pivot, int tag) const {
    const Query& query = builder.plan.query;
    const Stage& stage = builder.stage;
    const Probe probe = probe_for(query, *stage.body);
    const Stored stored = builder.stored(builder.fresh(stage.columns.size()));
    const ColumnList old = builder.in_stored(stored, {rows_, values_, before_, ties_});
    Rel rows =
        make(LeftJoin{{}, stored.ctid}, {groups, first_rows(builder.stored_group(stored, sought), {})});
    ColumnList now;
    for (size_t i = 0; i < changes.size(); ++i)
      now.push_back(builder.compute(rows, sql("coalesce({}, 0) + {}", old[i], changes[i])));
    const ColumnId count = now[1];
    const ColumnId below = now[2];
    const ColumnId ties = now[3];
    if (!sought.empty()) rows = filter(rows, {sql("{} > 0", now[0])});

    const auto value = [&](const Expr& condition, bool backwards, const Expr& skipped) {
      const Order next{.sort = probe.sort(backwards ? reversed(order()) : order(), tag),
                       .limit = sql("OFFSET {} LIMIT 1", skipped)};
      return builder.scalar(make(next, {filter(probe.group(sought, tag), {condition})}), reference(x_));
    };
    const auto how_many = [&](const Exprs& conditions) {
      return builder.scalar(filter(probe.group(sought, tag), conditions), {"count(*)"});
    };
    // Each is used several times, and must be looked up once.
    const auto look_up = [&](const Expr& expression) {
      const ColumnId column = builder.compute(rows, expression);
      rows = fence(rows);
      return column;
    };

    const bool continuous = call_.function == "percentile_cont";
    const ColumnId exact = builder.compute(
        rows, sql(continuous ? "{} * ({} - 1)::float8" : "greatest(ceil({} * {}::float8), 1) - 1",
                  call_.fraction, count));
    const ColumnId target = builder.compute(rows, sql("floor({})::bigint", exact));
    const auto by_move = [&](const Expr& none, const Expr& down, const Expr& stay, const Expr& up) {
      return sql(
          "CASE WHEN {0} = 0 THEN {4} WHEN {1} < {2} THEN {5} WHEN {1} < {2} + {3} THEN {6} ELSE {7} END",
          count, target, below, ties, none, down, stay, up);
    };
    const ColumnId low =
        look_up(by_move({"NULL"}, value(is_before(query, x_, pivot), true, sql("{} - {} - 1", below, target)),
                        value(is_before(query, pivot, x_, true), false, {"0"}),
                        value(is_before(query, pivot, x_), false, sql("{} - {} - {}", target, below, ties))));
    const ColumnId new_below = look_up(by_move(
        {"0"},
        sql("{} - {}", below, how_many({is_before(query, low, x_, true), is_before(query, x_, pivot)})),
        reference(below),
        sql("{} + {} + {}", below, ties,
            how_many({is_before(query, pivot, x_), is_before(query, x_, low)}))));
    const Expr equals_low = how_many({is_tie(query, x_, low)});
    const ColumnId new_ties = look_up(by_move({"0"}, equals_low, reference(ties), equals_low));
    ColumnId result = low;
    if (continuous) {
      const Expr high = sql("CASE WHEN {} + 1 < {} + {} THEN {} ELSE {} END", target, new_below, new_ties,
                            low, value(is_before(query, low, x_), false, {"0"}));
      result = builder.compute(
          rows, sql("CASE WHEN {0} = {1} OR {2} IS NULL THEN {2} ELSE {2} + ({3} - {2}) * ({0} - {1}) END",
                    exact, target, low, high));
    }

    const ColumnList& keys = group_keys(*stage.body);
    const ColumnList shown = shown_keys(builder, rows, probe, sought, tag);
    ColumnList values = stage.columns;
    for (size_t i = 0; i < keys.size(); ++i) values[stage.position(keys[i])] = shown[i];
    for (const auto& [column, now_is] : {std::pair(rows_, now[0]),
                                         {values_, count},
                                         {before_, new_below},
                                         {ties_, new_ties},
                                         {pivot_, low},
                                         {call_.column, result}}) {
      if (stage.position(column) < values.size()) values[stage.position(column)] = now_is;
    }
    builder.add(rows, values);
  }

  AggregateCall call_;
  ColumnId x_;
  ColumnId rows_ = 0;
  ColumnId values_ = 0;  // that are not NULL
  ColumnId pivot_ = 0;
  ColumnId before_ = 0;
  ColumnId ties_ = 0;
  ColumnList copies_;  // of the keys and the first pass's results
};

}  // namespace pg_trickle::delta::rules
