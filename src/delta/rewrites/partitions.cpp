// An aggregate over a partitioned source, of which no key tells the partition, becomes a sum of each
// partition's share. A partition that is dropped can then be taken out, though its rows can no longer be
// read.
#include <algorithm>

#include "pg_trickle/delta/accumulators.hpp"
#include "pg_trickle/delta/lineage.hpp"
#include "pg_trickle/delta/rewrite.hpp"
#include "pg_trickle/delta/sql.hpp"

namespace pg_trickle::delta {
namespace {

class Divider {
 public:
  Divider(Query& query, const Partitioning& types, const Aggregate& whole, ColumnId partition)
      : query_(query),
        types_(types),
        shares_{whole.keys + ColumnList{partition}, {}},
        totals_{whole.keys, {}} {
    for (const AggregateCall& call : whole.calls) results_.columns.push_back({call.column, result_of(call)});
  }

  [[nodiscard]] Rel over(const Rel& rows) const {
    const Rel input = squares_.columns.empty() ? rows : make(squares_, {rows});
    return make(results_, {make(totals_, {make(shares_, {input})})});
  }

 private:
  Expr result_of(const AggregateCall& call) {
    const Type type = query_.type(call.column);
    switch (call.kind) {
      case AggregateCall::Count:
        return sql("coalesce({}, 0)::bigint", add_up(call, types_.count, Number::BigInteger));
      case AggregateCall::Sum:
        return call.number == Number::SmallInteger ? sql("{}::bigint", sum(call, type))
                                                   : reference(sum(call, type));
      case AggregateCall::Average:
        // The sum is NULL where the count is 0.
        return sql(call.number == Number::Interval ? "{} / {}::float8" : "{} / {}", sum(call, type),
                   count(call));
      case AggregateCall::Variance:
        return variance(call);
      case AggregateCall::Moments:
        return statistic(call);
      case AggregateCall::Combined:
        return combined(call);
      default:  // The extreme of extremes, and the same for truth values.
        return reference(total(like(call.kind, call.function, {.arguments = {share(call, type)}}), type));
    }
  }

  ColumnId count(const AggregateCall& call) {
    return add_up(like(AggregateCall::Count, "count", call), types_.count, Number::BigInteger);
  }

  ColumnId sum(const AggregateCall& call, const Type& type) {
    const AggregateCall shares = like(AggregateCall::Sum, "sum", call);
    if (call.number == Number::SmallInteger) return add_up(shares, types_.count, Number::BigInteger);
    return add_up(shares, type, call.number == Number::BigInteger ? Number::FixedNumeric : call.number);
  }

  Expr variance(const AggregateCall& call) {
    const ColumnId square = query_.add_column({types_.number});
    squares_.columns.push_back({square, sql("({0}::numeric * {0})", call.arguments[0])});
    const AggregateCall squared{
        .arguments = {square},
        .number = call.number == Number::Numeric ? Number::Numeric : Number::FixedNumeric};
    const Expr rows = sql("coalesce({}, 0)", count(call));
    const Expr plain = reference(sum(call, types_.number));
    return exact_variance(call.function, rows, plain, reference(sum(squared, types_.number)));
  }

  Expr statistic(const AggregateCall& call) {
    AggregateCall state = call;
    state.kind = AggregateCall::MomentsShare;
    state.call = moments_of(state, {"1"});
    AggregateCall states{.kind = AggregateCall::MomentsTotal, .arguments = {share(state, types_.bytes)}};
    states.call = moments_of(states, {"1"});
    return statistic_of(query_, call, reference(total(states, types_.bytes)));
  }

  Expr combined(const AggregateCall& call) {
    AggregateCall state = call;
    state.kind = AggregateCall::CombinedShare;
    state.call = state_of(state, {"1"});
    AggregateCall states{.kind = AggregateCall::CombinedTotal,
                         .arguments = {share(state, state_type())},
                         .signature = call.signature};
    states.call = state_of(states, {"1"});
    return result_of_state(query_, call, reference(total(states, state_type())));
  }

  static AggregateCall like(AggregateCall::Kind kind, const std::string& function, AggregateCall call) {
    call.kind = kind;
    call.function = function;
    call.call = sql("pg_catalog.{}({})", function, call.arguments);
    return call;
  }

  // Calls that are the same are made once.
  ColumnId add(Aggregate& aggregate, AggregateCall call, const Type& type) {
    for (const AggregateCall& known : aggregate.calls) {
      if (known.call == call.call) return known.column;
    }
    call.column = query_.add_column({type});
    return aggregate.calls.emplace_back(call).column;
  }

  ColumnId share(const AggregateCall& call, const Type& type) { return add(shares_, call, type); }
  ColumnId total(const AggregateCall& call, const Type& type) { return add(totals_, call, type); }

  ColumnId add_up(const AggregateCall& call, const Type& type, Number number) {
    return total(like(AggregateCall::Sum, "sum", {.arguments = {share(call, type)}, .number = number}),
                 number == Number::BigInteger ? types_.number : type);
  }

  Query& query_;
  const Partitioning& types_;
  Map squares_;
  Aggregate shares_;
  Aggregate totals_;
  Map results_;
};

// The query as it was, unless every aggregate over the source can then do without a recompute.
Rel divide(Query& query, const Rel& root, int source, const Partitioning& partitioning) {
  if (!partitioning.partition) return root;
  const ColumnId partition = query.add_column({*partitioning.partition, "tableoid", kPartitionAttnum});
  std::set<ColumnList> scans;  // copies of one have the same columns
  bool divided = false;
  bool in_vain = false;
  const Rel changed = transform(root, [&](const Rel& node) {
    if (const auto* scan = node->as<Scan>(); scan != nullptr && scan->input == Input{Input::Source, source}) {
      scans.insert(scan->columns);
      return make(Scan{scan->input, scan->columns + ColumnList{partition}});
    }
    const auto* aggregate = node->as<Aggregate>();
    if (aggregate == nullptr || !node->free.empty() || !node->inputs[0]->columns.contains(partition))
      return node;
    const Rel& rows = node->inputs[0];
    const auto is_range = [&](const OrderedKey& key) {
      return query.columns[key.of].attnum == partitioning.range_attnum;
    };
    if (std::ranges::any_of(ordered_keys(query, rows, aggregate->keys, source), is_range)) return node;
    in_vain = in_vain || !std::ranges::all_of(aggregate->calls, can_accumulate) ||
              ordered_keys(query, rows, {partition}, source).empty();
    divided = true;
    return in_vain ? node : Divider(query, partitioning, *aggregate, partition).over(rows);
  });
  return divided && !in_vain && scans.size() == 1 ? changed : root;
}

}  // namespace

Rel divide_by_partition(Query& query, const Rel& root) {
  Rel result = root;
  for (int source = 0; source < std::ssize(query.sources); ++source) {
    if (const auto& partitioning = query.sources[source].partitioning)
      result = divide(query, result, source, *partitioning);
  }
  return result;
}

}  // namespace pg_trickle::delta
