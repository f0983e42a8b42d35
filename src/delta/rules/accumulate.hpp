// Accumulate: an aggregate whose calls can follow a change from stored state.
//
// Invariant: each state column of a group equals its `whole` aggregate over the group's current rows. A delta
// sums up the group's weighted changes and merges them into that. Where the merged value cannot be trusted,
// as when an extreme is removed, the group is evaluated again.
#pragma once

#include "basics.hpp"
#include "pg_trickle/delta/derivative.hpp"
#include "pg_trickle/delta/groups.hpp"

namespace pg_trickle::delta::rules {

namespace accumulate {

// One stored column.
struct Accumulator {
  ColumnId column;
  ColumnId old;  // what the statement calls its stored value
  Expr whole;    // over all of a group's rows
  // Aggregates over the group's changes. The rest can use these and the old values.
  std::vector<AggregateCall> changes{};
  Expr merged{};
  Expr doubt{};  // true when `merged` cannot be trusted
};

// Chooses the state of each call.
class State {
 public:
  State(Query& query, const Aggregate& aggregate)
      : weight(scratch(query)), removals(scratch(query)), query_(&query), grouped_(!aggregate.keys.empty()) {
    count(std::nullopt);
    for (const AggregateCall& call : aggregate.calls) add(call);
    ColumnList inexact = aggregate.keys;
    std::erase_if(inexact, [&](ColumnId key) { return query.type(key).exact; });
    if (!inexact.empty()) add_key_image(inexact);
    query_ = nullptr;
  }

  ColumnId weight;                        // of a changed row
  ColumnId removals;                      // whether the group's changes include any
  std::vector<Accumulator> accumulators;  // the first counts the group's rows

 private:
  static ColumnId scratch(Query& query) { return query.add_column({}); }

  // The reference lasts until the next one is made.
  Accumulator& keep(ColumnId column, Expr whole) {
    return accumulators.emplace_back(Accumulator{column, scratch(*query_), std::move(whole)});
  }

  Accumulator& keep_helper(const std::string& type, Expr whole) {
    return keep(query_->add_column({{.name = type, .null = "NULL::" + type}}), std::move(whole));
  }

  ColumnId over_changes(Accumulator& state, Expr call) {
    return state.changes.emplace_back(AggregateCall{scratch(*query_), std::move(call)}).column;
  }

  Expr total(Accumulator& state, Expr change) {
    return sql("coalesce({0} + {1}, {0}, {1})", state.old, over_changes(state, std::move(change)));
  }

  void add(const AggregateCall& call) {
    if (call.is_extreme()) return add_extreme(call);
    const Expr rows = count(call.argument);
    if (call.kind == AggregateCall::Count) {
      keep(call.column, call.call).merged = rows;
    } else if (call.kind == AggregateCall::Sum) {
      add_sum(call, call.column);
    } else {
      const std::string type = call.number == AggregateCall::SmallInteger ? "bigint" : "numeric";
      const Expr sum = add_sum(call, query_->add_column({{.name = type, .null = "NULL::" + type}}));
      keep(call.column, call.call).merged = sql("({})::numeric / ({})::numeric", sum, rows);
    }
  }

  Expr count(std::optional<ColumnId> argument) {
    if (!argument) return count({"pg_catalog.count(*)"}, {""});
    return count(sql("pg_catalog.count({})", *argument),
                 sql(" FILTER (WHERE {} IS DISTINCT FROM NULL)", *argument));
  }

  Expr count(const Expr& whole, const Expr& filter) {
    if (const auto known = counts_.find(whole.sql); known != counts_.end()) return known->second;
    Accumulator& state = keep_helper("bigint", whole);
    state.merged = sql("coalesce({}, 0) + coalesce({}, 0)", state.old,
                       over_changes(state, sql("sum({}){}", weight, filter)));
    return counts_[whole.sql] = state.merged;
  }

  // NaN and the infinities, which have no scale, cannot be subtracted. A group that may have lost one is read
  // again; without groups that would be the whole input, so there they are counted apart.
  Expr add_sum(const AggregateCall& call, ColumnId column) {
    const ColumnId x = call.argument.value_or(0);
    const bool numeric = call.number == AggregateCall::FixedNumeric || call.number == AggregateCall::Numeric;
    const Expr rows = count(x);
    const Expr scale = call.number == AggregateCall::Numeric ? largest_scale(x) : Expr{};
    Expr sum = numeric && !grouped_ ? sum_counting_specials(x) : Expr{};
    Accumulator& state = keep(column, sql("pg_catalog.sum({})", x));
    const char* change = call.number == AggregateCall::SmallInteger ? "sum({}::bigint * {})::bigint"
                         : call.number == AggregateCall::Money      ? "sum({}::money * {})"
                                                                    : "sum({}::numeric * {})";
    if (sum.sql.empty()) sum = total(state, sql(change, x, weight));
    if (numeric && grouped_)
      state.doubt = sql("{0} AND {1} IS NOT NULL AND scale({1}) IS NULL", removals, sum);
    if (!scale.sql.empty()) sum = sql("round({}, {})", sum, scale);
    return state.merged = sql("CASE WHEN {} > 0 THEN {} END", rows, sum);
  }

  Expr sum_counting_specials(ColumnId x) {
    const Expr finite = sql("FILTER (WHERE scale({}) IS NOT NULL)", x);
    Accumulator& state = keep_helper("numeric", sql("pg_catalog.sum({}) {}", x, finite));
    state.merged = total(state, sql("sum({}::numeric * {}) {}", x, weight, finite));
    Expr sum = sql("coalesce({}, 0)", state.merged);
    for (const char* special : {"'NaN'::numeric", "'Infinity'::numeric", "'-Infinity'::numeric"}) {
      const Expr filter = sql(" FILTER (WHERE {}::numeric = {})", x, special);
      sum = sql("{} + CASE WHEN {} > 0 THEN {} ELSE 0 END", sum,
                count(sql("pg_catalog.count(*){}", filter), filter), special);
    }
    return sum;
  }

  // A sum has the largest scale of its terms, so (1.00 + 1) - 1.00 must be 1: count the terms of each scale.
  Expr largest_scale(ColumnId x) {
    Accumulator& state = keep_helper("bigint[]", sql("pgtrickle_store.scale_counts({}, 1)", x));
    state.merged = sql("pgtrickle_store.add_counts({}, {})", state.old,
                       over_changes(state, sql("pgtrickle_store.scale_counts({}, {})", x, weight)));
    return sql("pg_catalog.cardinality({}) - 1", state.merged);
  }

  void add_extreme(const AggregateCall& call) {
    const char* pick = call.kind == AggregateCall::Least ? "least" : "greatest";
    Accumulator& state = keep(call.column, call.call);
    const auto among = [&](const char* sign) {
      return over_changes(state, sql("{}({}) FILTER (WHERE {} {} 0)", call.function,
                                     call.argument.value_or(0), weight, sign));
    };
    state.merged = sql("{}({}, {})", pick, state.old, among(">"));
    // The candidate stands unless a removed value ties with it or beats it.
    const ColumnId removed = among("<");
    state.doubt = sql("{0}({1}, {2}) {3} {2}", pick, state.merged, removed, query_->type(call.column).equals);
  }

  // Equal keys can differ in image (1.0 and 1.00), and the group must show one that a row still has. That is
  // known only while all of its rows have had the same one.
  void add_key_image(const ColumnList& inexact_keys) {
    const Expr same = sql("CASE WHEN min({0}) = max({0}) THEN min({0}) END",
                          sql(R"(pgtrickle_store.image({}) COLLATE "C")", inexact_keys));
    const ColumnId old_rows = accumulators[0].old;
    Accumulator& state = keep_helper("pg_catalog.text", same);
    state.merged = sql(R"(CASE WHEN {0} IS NULL OR {1} = {2} COLLATE "C" THEN {2} END)", old_rows, state.old,
                       over_changes(state, same));
    state.doubt = sql("{} AND ({}) IS NULL", removals, state.merged);
  }

  Query* query_;  // only while it is being made
  bool grouped_;
  std::map<std::string, Expr> counts_;
};

}  // namespace accumulate

class Accumulate : public Basics {
 public:
  static constexpr RuleTraits kTraits{.name = "accumulate", .updates_in_place = true};

  Accumulate(Query& query, const Stage& stage)
      : Basics(query, stage), state_(query, *stage.body->as<Aggregate>()) {
    // So many fit in a page whatever their values, since a longer one than 24 bytes can be stored elsewhere.
    constexpr size_t kMaxAccumulators = 320;
    if (state_.accumulators.size() > kMaxAccumulators)
      throw Unsupported(fmt::format("aggregates that need more than {} stored values", kMaxAccumulators));
  }

  static bool handles(const Query& query, const Stage& stage) {
    constexpr int kMaxArguments = 100;
    const auto* aggregate = stage.body->as<Aggregate>();
    return aggregate != nullptr &&
           std::ranges::count(aggregate->calls, AggregateCall::Other, &AggregateCall::kind) == 0 &&
           std::ranges::count_if(aggregate->keys, [&](ColumnId key) { return !query.type(key).exact; }) <=
               kMaxArguments;
  }

  static Rel arrange_input(Splitter& splitter, const Node& node) {
    const Aggregate& aggregate = *node.as<Aggregate>();
    const Rel& input = node.inputs[0];
    if (!has_extremes(aggregate)) return splitter.linear(storing_only_unmatched(splitter, input));
    // Without keys, a removed extreme is replaced through an index, so it must be a column of one table.
    const bool indexable = std::ranges::all_of(aggregate.calls, [&](const AggregateCall& call) {
      return !call.is_extreme() || scan_holding(input, call.argument) != nullptr;
    });
    return indexable || !aggregate.keys.empty() ? splitter.linear(input) : splitter.stored(input);
  }

  [[nodiscard]] ColumnSet state_columns(const Stage& stage) const {
    ColumnSet columns = set_of(group_keys(*stage.body));
    for (const accumulate::Accumulator& state : state_.accumulators) columns.insert(state.column);
    return columns;
  }

  static void choose_indexes(Plan& plan, Stage& stage) {
    const Aggregate& aggregate = *stage.body->as<Aggregate>();
    stage.identity = stage.row_index = {Locator::KeyHash, aggregate.keys};
    index_inputs(plan, stage);
    if (has_extremes(aggregate)) index_groups(plan, stage);
    for (const AggregateCall& call :
         aggregate.keys.empty() ? aggregate.calls : std::vector<AggregateCall>{}) {
      const ColumnId column = call.argument.value_or(0);
      const Scan* scan = call.is_extreme() ? scan_holding(stage.body->inputs[0], column) : nullptr;
      if (scan != nullptr &&
          (scan->input.kind == Input::Source || plan.query.type(column).index == IndexMethod::Btree))
        index_inputs(plan, stage, {{column}});
    }
  }

  [[nodiscard]] Rel whole(const Stage& stage) const { return with_state(stage, stage.body->inputs[0]); }

  void write_delta(Builder& builder) const {
    const Stage& stage = builder.stage;
    const ColumnList& keys = group_keys(*stage.body);
    Stored stored = builder.stored(builder.fresh(stage.columns.size()));
    for (const accumulate::Accumulator& state : state_.accumulators)
      stored.columns[stage.position(state.column)] = state.old;
    const Rel old =
        filter(make(stored), {same_group(builder.plan.query, keys, builder.in_stored(stored, keys), keys)});
    const Rel both = make(LeftJoin{{}, stored.ctid},
                          {changes_by_group(builder), make(Order{.sort = {}, .limit = {"LIMIT 1"}}, {old})});

    Map merge;
    ColumnList values = stage.columns;
    for (const ColumnId key : keys) {
      const ColumnId shown = values[stage.position(key)] = builder.fresh();
      merge.columns.push_back({shown, sql("CASE WHEN {} IS NULL THEN {} ELSE {} END", stored.ctid, key,
                                          stored.columns[stage.position(key)])});
    }
    Exprs doubts;
    for (const accumulate::Accumulator& state : state_.accumulators) {
      Expr value = state.merged;
      if (!state.doubt.sql.empty() && keys.empty()) {
        // The one group is the whole input. Alone in a subquery, an extreme is read from the end of an index.
        value = sql("CASE WHEN {} THEN {} ELSE {} END", state.doubt,
                    builder.scalar(stage.body->inputs[0], state.whole), value);
      } else if (!state.doubt.sql.empty()) {
        doubts.push_back(state.doubt);
      }
      merge.columns.push_back({state.column, value});
    }
    const ColumnId doubt = builder.fresh();
    merge.columns.push_back({doubt, sql("({}) IS TRUE", any_of(doubts))});
    const Rel merged = make(builder.with("merged", make(merge, {both}),
                                         values + stored.columns + keys + ColumnList{stored.ctid, doubt}));

    builder.remove(filter(merged, {sql("{} IS NOT NULL", stored.ctid)}), stored);
    // Without GROUP BY there is a row even for no input.
    const Rel alive = keys.empty() ? merged : filter(merged, {sql("{} > 0", state_.accumulators[0].column)});
    builder.add(filter(alive, {sql("NOT {}", doubt)}), values);
    if (doubts.empty()) return;
    rederive_groups(builder, builder.with("affected", filter(alive, {reference(doubt)}), keys),
                    [&](const Rel& rows) { return with_state(stage, rows); });
  }

  [[nodiscard]] static std::string explanation(const Stage& /*stage*/) {
    return "changes are added to each group's stored counts, sums and extremes";
  }

 private:
  static bool has_extremes(const Aggregate& aggregate) {
    return std::ranges::any_of(aggregate.calls, &AggregateCall::is_extreme);
  }

  // The matched rows of an outer join are an inner join, so only the others need storing. No index can search
  // the union of the two, which therefore suits only a reader that never looks rows up.
  static Rel storing_only_unmatched(Splitter& splitter, const Rel& rel) {
    if (rel->shape == Shape::Linear || !rel->free.empty()) return rel;
    if (rel->as<Filter>() != nullptr || rel->as<Map>() != nullptr)
      return make(rel->op, {storing_only_unmatched(splitter, rel->inputs[0])});
    const auto* outer = rel->as<LeftJoin>();
    const Rel matched = outer != nullptr ? filter(make(Join{}, rel->inputs), outer->on) : nullptr;
    if (!matched || !is_repeatable(matched)) return rel;
    const Rel padded = unmatched(splitter.query, rel->inputs[0], rel->inputs[1], outer->on);
    const ColumnList columns = list_of(rel->columns);
    return make(Union{columns, {columns, columns}},
                {matched, make(padded->op, {splitter.store(padded->inputs[0])})});
  }

  [[nodiscard]] Rel with_state(const Stage& stage, const Rel& input) const {
    Aggregate aggregate{group_keys(*stage.body), {}};
    for (const accumulate::Accumulator& state : state_.accumulators)
      aggregate.calls.push_back({state.column, state.whole});
    return make(aggregate, {input});
  }

  // One row for each group that has a change.
  Rel changes_by_group(Builder& builder) const {
    const Node& top = *builder.stage.body;
    const Term changes = sum(builder, derivative(builder, top.inputs[0]), list_of(uses(top.op)));
    Aggregate sums{group_keys(top), {{state_.removals, sql("bool_or({} < 0)", state_.weight)}}};
    for (const accumulate::Accumulator& state : state_.accumulators)
      sums.calls = std::move(sums.calls) + state.changes;
    const Rel groups =
        make(sums, {make(Map{{{state_.weight, reference(changes.weights[0])}}}, {changes.rows})});
    return sums.keys.empty() ? filter(groups, {sql("{} IS NOT NULL", state_.removals)}) : groups;
  }

  accumulate::State state_;
};

}  // namespace pg_trickle::delta::rules
