// An aggregate over a partitioned source, of which no key tells the partition, becomes a sum of each
// partition's share. A partition that is dropped can then be taken out, though its rows can no longer be
// read.
//
// An extreme is not divided, since no index would find the next one within a partition's share.
#include <algorithm>

#include "pg_trickle/delta/lineage.hpp"
#include "pg_trickle/delta/rewrite.hpp"
#include "pg_trickle/delta/sql.hpp"

namespace pg_trickle::delta {
namespace {

bool is_divisible(const AggregateCall& call) {
  const bool sums = call.kind == AggregateCall::Sum || call.kind == AggregateCall::Average;
  return !call.distinct && (sums ? call.number != Number::Float
                                 : call.kind == AggregateCall::Count || call.kind == AggregateCall::All ||
                                       call.kind == AggregateCall::Any);
}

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
    return make(results_, {make(totals_, {make(shares_, {rows})})});
  }

 private:
  Expr result_of(const AggregateCall& call) {
    const Type type = query_.type(call.column);
    if (call.kind == AggregateCall::Count)
      return sql("coalesce({}, 0)::bigint", sum_of(call, types_.count, Number::BigInteger));
    if (call.kind == AggregateCall::All || call.kind == AggregateCall::Any) {
      AggregateCall total = like(call.kind, call.function, {.arguments = {share(call, type)}});
      total.column = query_.add_column({type});
      return reference(totals_.calls.emplace_back(total).column);
    }
    const bool small = call.number == Number::SmallInteger;
    const Number number = small                               ? Number::BigInteger
                          : call.number == Number::BigInteger ? Number::FixedNumeric
                                                              : call.number;
    const ColumnId sum = sum_of(like(AggregateCall::Sum, "sum", call), small ? types_.count : type, number);
    if (call.kind == AggregateCall::Sum) return small ? sql("{}::bigint", sum) : reference(sum);
    const ColumnId count =
        sum_of(like(AggregateCall::Count, "count", call), types_.count, Number::BigInteger);
    // The sum is NULL where the count is 0.
    return sql(call.number == Number::Interval ? "{} / {}::float8" : "{} / {}", sum, count);
  }

  static AggregateCall like(AggregateCall::Kind kind, const std::string& function, AggregateCall call) {
    call.kind = kind;
    call.function = function;
    call.call = sql("pg_catalog.{}({})", function, call.arguments);
    return call;
  }

  ColumnId share(AggregateCall call, const Type& type) {
    call.column = query_.add_column({type});
    return shares_.calls.emplace_back(call).column;
  }

  ColumnId sum_of(const AggregateCall& call, const Type& type, Number number) {
    const AggregateCall total{
        .column = query_.add_column({number == Number::BigInteger ? types_.number : type}),
        .arguments = {share(call, type)},
        .number = number};
    return totals_.calls.emplace_back(like(AggregateCall::Sum, "sum", total)).column;
  }

  Query& query_;
  const Partitioning& types_;
  Aggregate shares_;
  Aggregate totals_;
  Map results_;
};

// The query as it was, unless every aggregate over the source can then do without a recompute.
Rel divide(Query& query, const Rel& root, int source, const Partitioning& partitioning) {
  if (!partitioning.partition) return root;
  const ColumnId partition = query.add_column({*partitioning.partition, "tableoid", kPartitionAttnum});
  std::set<const Node*> scans;
  bool divided = false;
  bool in_vain = false;
  const Rel changed = transform(root, [&](const Rel& node) {
    if (const auto* scan = node->as<Scan>(); scan != nullptr && scan->input == Input{Input::Source, source}) {
      scans.insert(node.get());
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
    in_vain = in_vain || !std::ranges::all_of(aggregate->calls, is_divisible) ||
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
