#include "pg_trickle/delta/accumulators.hpp"
#include "pg_trickle/delta/moments.hpp"

#include <algorithm>
#include <map>

namespace pg_trickle::delta {
namespace {

class Chooser {
 public:
  Chooser(Query& query, bool grouped) : query_(query), grouped_(grouped), state_{scratch(), scratch(), {}} {
    count(std::nullopt);
  }

  void add(const AggregateCall& call) {
    if (call.is_extreme()) return add_extreme(call);
    if (call.combines()) return add_combined(call);
    if (call.kind == AggregateCall::Moments) return add_statistic(call);
    if (call.kind == AggregateCall::MomentsShare || call.kind == AggregateCall::MomentsTotal) {
      add_moments(call, call.column);
      return;
    }
    const std::optional<Expr> x =
        call.arguments.empty() ? std::nullopt : std::optional(reference(call.arguments[0]));
    const Expr value = x.value_or(Expr{"*"});
    if (call.kind == AggregateCall::Sum) {
      add_sum(value, call.number, call.column);
      return;
    }
    const Expr rows = count(x);
    const Expr merged = call.kind == AggregateCall::Count      ? rows
                        : call.kind == AggregateCall::Average  ? average(value, call.number, rows)
                        : call.kind == AggregateCall::Variance ? variance(value, call, rows)
                                                               : truth(value, call, rows);
    keep(call.column, sql("pg_catalog.{}({})", call.function, value)).merged = merged;
  }

  // Equal keys can differ in image (1.0 and 1.00), and the group must show one that a row still has. That is
  // known only while all of its rows have had the same one.
  void add_key_image(const ColumnList& inexact_keys) {
    const Expr same = sql("CASE WHEN min({0}) = max({0}) THEN min({0}) END",
                          sql(R"(pgtrickle_store.image({}) COLLATE "C")", inexact_keys));
    const ColumnId old_rows = state_.all[0].old;
    Accumulator& state = keep(helper("pg_catalog.text"), same);
    state.merged = sql(R"(CASE WHEN {0} IS NULL OR {1} = {2} COLLATE "C" THEN {2} END)", old_rows, state.old,
                       over_changes(state, same));
    state.doubt = sql("{} AND ({}) IS NULL", state_.removals, state.merged);
  }

  Accumulators finish() && { return std::move(state_); }

 private:
  ColumnId scratch() { return query_.add_column({}); }
  ColumnId helper(const std::string& type) {
    return query_.add_column({{.name = type, .null = "NULL::" + type}});
  }

  // The reference lasts until the next one is made.
  Accumulator& keep(ColumnId column, Expr whole) {
    return state_.all.emplace_back(Accumulator{column, scratch(), std::move(whole)});
  }

  ColumnId over_changes(Accumulator& state, Expr call) {
    return state.changes.emplace_back(AggregateCall{scratch(), std::move(call)}).column;
  }

  Expr total(Accumulator& state, Expr change) {
    return sql("coalesce({0} + {1}, {0}, {1})", state.old, over_changes(state, std::move(change)));
  }

  // Calls that need the same state share it.
  Expr once(const Expr& whole, const std::function<Expr()>& make) {
    if (!shared_.contains(whole.sql)) {
      const Expr merged = make();
      shared_[whole.sql] = merged;
    }
    return shared_[whole.sql];
  }

  Expr count(const std::optional<Expr>& x) {
    if (!x) return count({"pg_catalog.count(*)"}, {""});
    return count(sql("pg_catalog.count({})", *x), sql(" FILTER (WHERE {} IS DISTINCT FROM NULL)", *x));
  }

  Expr count_where(const Expr& condition) {
    const Expr filter = sql(" FILTER (WHERE {})", condition);
    return count(sql("pg_catalog.count(*){}", filter), filter);
  }

  Expr count(const Expr& whole, const Expr& filter) {
    return once(whole, [&] {
      Accumulator& state = keep(helper("bigint"), whole);
      return state.merged = sql("(coalesce({}, 0) + coalesce({}, 0))", state.old,
                                over_changes(state, sql("sum({}){}", state_.weight, filter)));
    });
  }

  Expr sum(const Expr& x, Number number, const std::optional<Expr>& counted = {}) {
    const char* type = number == Number::SmallInteger ? "bigint"
                       : number == Number::Interval   ? "interval"
                                                      : "numeric";
    return once(sql("pg_catalog.sum({})", x), [&] { return add_sum(x, number, helper(type), counted); });
  }

  // NaN and the infinities, which have no scale, cannot be subtracted. A group that may have lost one is read
  // again; without groups that would be the whole input, so there they are counted apart.
  Expr add_sum(const Expr& x, Number number, ColumnId column, const std::optional<Expr>& counted = {}) {
    const bool numeric = number == Number::FixedNumeric || number == Number::Numeric;
    const Expr rows = count(counted.value_or(x));
    const Expr scale = number == Number::Numeric ? largest_scale(x) : Expr{};
    Expr value = numeric && !grouped_ ? sum_counting_specials(x) : Expr{};
    Accumulator& state = keep(column, sql("pg_catalog.sum({})", x));
    const char* change =
        number == Number::SmallInteger ? "sum({}::bigint * {})::bigint"
        : number == Number::Money      ? "sum({}::money * {})"
        : number == Number::Interval
            ? "sum(pgtrickle_store.times({}, {}))"
            : "sum(CASE {1} WHEN 1 THEN {0}::numeric WHEN -1 THEN -{0}::numeric ELSE {0}::numeric * {1} END)";
    if (value.sql.empty()) value = total(state, sql(change, x, state_.weight));
    if (numeric && grouped_)
      state.doubt = sql("{0} AND {1} IS NOT NULL AND scale({1}) IS NULL", state_.removals, value);
    if (!scale.sql.empty()) value = sql("round({}, {})", value, scale);
    return shared_[state.whole.sql] = state.merged = sql("CASE WHEN {} > 0 THEN {} END", rows, value);
  }

  Expr sum_counting_specials(const Expr& x) {
    const Expr finite = sql("FILTER (WHERE scale({}) IS NOT NULL)", x);
    Accumulator& state = keep(helper("numeric"), sql("pg_catalog.sum({}) {}", x, finite));
    state.merged = total(state, sql("sum({}::numeric * {}) {}", x, state_.weight, finite));
    Expr value = sql("coalesce({}, 0)", state.merged);
    for (const char* special : {"'NaN'::numeric", "'Infinity'::numeric", "'-Infinity'::numeric"})
      value = sql("{} + CASE WHEN {} > 0 THEN {} ELSE 0 END", value,
                  count_where(sql("{}::numeric = {}", x, special)), special);
    return value;
  }

  // A sum has the largest scale of its terms, so (1.00 + 1) - 1.00 must be 1: count the terms of each scale.
  Expr largest_scale(const Expr& x) {
    Accumulator& state = keep(helper("bigint[]"), sql("pgtrickle_store.scale_counts({}, 1)", x));
    state.merged = sql("pgtrickle_store.add_counts({}, {})", state.old,
                       over_changes(state, sql("pgtrickle_store.scale_counts({}, {})", x, state_.weight)));
    return sql("pg_catalog.cardinality({}) - 1", state.merged);
  }

  Expr average(const Expr& x, Number number, const Expr& rows) {
    return sql(number == Number::Interval ? "({}) / {}::float8" : "({})::numeric / {}::numeric",
               sum(x, number), rows);
  }

  Expr variance(const Expr& x, const AggregateCall& call, const Expr& rows) {
    const bool small = call.number == Number::SmallInteger;
    const Expr plain = sql("({})::numeric", sum(x, call.number));
    const Expr squares = sum(sql(small ? "({0}::bigint * {0})" : "({0}::numeric * {0})", x),
                             small ? Number::BigInteger : call.number, x);
    return exact_variance(call.function, rows, plain, squares);
  }

  Expr truth(const Expr& x, const AggregateCall& call, const Expr& rows) {
    const bool all = call.kind == AggregateCall::All;
    return sql("CASE WHEN {} > 0 THEN {} {} 0 END", rows, count_where(all ? sql("NOT {}", x) : x),
               all ? "=" : ">");
  }

  Expr add_moments(const AggregateCall& call, ColumnId column) {
    Accumulator& state = keep(column, moments_of(call, {"1"}));
    return state.merged = sql("pgtrickle_store.add_moments({}, {})", state.old,
                              over_changes(state, moments_of(call, reference(state_.weight))));
  }

  void add_statistic(const AggregateCall& call) {
    const Expr whole = moments_of(call, {"1"});
    const Expr merged = once(whole, [&] { return add_moments(call, helper("pg_catalog.bytea")); });
    keep(call.column, statistic_of(query_, call, whole)).merged = statistic_of(query_, call, merged);
  }

  // Nothing can be taken out of such a state.
  void add_combined(const AggregateCall& call) {
    const bool has_result = call.kind == AggregateCall::Combined;
    Accumulator& state =
        keep(has_result ? query_.add_column({state_type()}) : call.column, state_of(call, {"1"}));
    state.doubt = reference(
        over_changes(state, sql("bool_or({} < 0) FILTER (WHERE {})", state_.weight, call.condition)));
    state.merged = sql("pgtrickle_store.combine_states({}, {}, {})", state.old,
                       over_changes(state, state_of(call, reference(state_.weight))), call.signature);
    const Accumulator stored = state;
    const auto unless_doubted = [&](const Expr& value) {
      return sql("CASE WHEN {} IS NOT TRUE THEN {} END", stored.doubt, value);
    };
    state.merged = unless_doubted(stored.merged);
    if (!has_result) return;
    keep(call.column, result_of_state(query_, call, stored.whole)).merged =
        unless_doubted(result_of_state(query_, call, stored.merged));
  }

  void add_extreme(const AggregateCall& call) {
    const char* pick = call.kind == AggregateCall::Least ? "least" : "greatest";
    Accumulator& state = keep(call.column, sql("pg_catalog.{}({})", call.function, call.arguments[0]));
    const auto among = [&](const char* sign) {
      return over_changes(state, sql("{} FILTER (WHERE {} {} 0)", state.whole, state_.weight, sign));
    };
    state.merged = sql("{}({}, {})", pick, state.old, among(">"));
    // The candidate stands unless a removed value ties with it or beats it.
    const ColumnId removed = among("<");
    state.doubt = sql("{0}({1}, {2}) {3} {2}", pick, state.merged, removed, query_.type(call.column).equals);
    state.first_of = {call.arguments[0]};
  }

  Query& query_;
  bool grouped_;
  Accumulators state_;
  std::map<std::string, Expr> shared_;  // merged values, by their whole aggregate
};

}  // namespace

Expr exact_variance(const std::string& function, const Expr& rows, const Expr& sum, const Expr& squares) {
  const int64_t lost = function.ends_with("_pop") ? 0 : 1;
  const Expr spread = sql("({0} * {1} - {2} * {2})", rows, squares, sum);
  Expr value = sql("{0} / ({1}::numeric * ({1} - {2}))", spread, rows, lost);
  // More digits first, or the root would be rounded twice.
  if (function.starts_with("stddev"))
    value = sql("(SELECT round(sqrt(round(v, scale(v) + 20)), scale(v)) FROM (SELECT {} AS v OFFSET 0) v)",
                value);
  return sql("CASE WHEN {} <= {} THEN NULL WHEN scale({}) IS NULL THEN 'NaN' WHEN {} <= 0 THEN 0 ELSE {} END",
             rows, lost, sum, spread, value);
}

Expr moments_of(const AggregateCall& call, const Expr& weight) {
  if (call.kind == AggregateCall::MomentsTotal)
    return sql("pgtrickle_store.sum_moments({}, {})", weight, call.arguments[0]);
  return sql("pgtrickle_store.moments({}, {}, {}, {})", int64_t{Moments::order_for(call.function)}, weight,
             call.arguments[0], call.arguments.size() == 2 ? reference(call.arguments[1]) : Expr{"0"});
}

Expr statistic_of(const Query& query, const AggregateCall& call, const Expr& moments) {
  const std::string& type = query.type(call.column).name;
  return sql("pgtrickle_store.statistic('{}{}', {})::{}", call.function,
             std::string(type == "real" ? Moments::kSinglePrecision : ""), moments, type);
}

Expr state_of(const AggregateCall& call, const Expr& weight) {
  if (call.kind == AggregateCall::CombinedTotal)
    return sql("pgtrickle_store.sum_states({}, {}, {})", weight, call.arguments[0], call.signature);
  return sql("pgtrickle_store.state_of({}, {}) FILTER (WHERE {})", weight, call.invocation, call.condition);
}

Expr result_of_state(const Query& query, const AggregateCall& call, const Expr& state) {
  const Type& type = query.type(call.column);
  return sql("(pgtrickle_store.result_of({}, {}, {}){})", state, type.null, call.signature, type.collate);
}

Type state_type() {
  return {.name = "pgtrickle_store.aggregate_state",
          .null = "NULL::pgtrickle_store.aggregate_state",
          .fixed_width = false};
}

bool can_accumulate(const AggregateCall& call) {
  return call.kind != AggregateCall::Other && call.kind != AggregateCall::Percentile && !call.distinct;
}

Accumulators choose_accumulators(Query& query, const Aggregate& aggregate) {
  Chooser chooser(query, !aggregate.keys.empty());
  // Sums first, so that an average finds the one that it needs.
  std::vector<AggregateCall> calls = aggregate.calls;
  std::stable_partition(calls.begin(), calls.end(),
                        [](const AggregateCall& call) { return call.kind == AggregateCall::Sum; });
  for (const AggregateCall& call : calls) chooser.add(call);
  ColumnList inexact = aggregate.keys;
  std::erase_if(inexact, [&](ColumnId key) { return query.type(key).exact; });
  if (!inexact.empty()) chooser.add_key_image(inexact);
  return std::move(chooser).finish();
}

}  // namespace pg_trickle::delta
