// The state that lets count, sum, avg, min and max follow a weighted change `w` without rereading the group.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {
namespace {

using fmt::format;

class Builder {
 public:
  Builder(Query& query, bool grouped) : query_(query), grouped_(grouped) { count(std::nullopt); }

  void add(const AggregateCall& call) {
    const std::string argument = call.argument ? name(*call.argument) : "";
    switch (call.kind) {
      case AggregateCall::Count:
        state_.push_back({call.column, call.call.sql, "", count(call.argument)});
        break;
      case AggregateCall::Sum:
        add_sum(call, call.column);
        break;
      case AggregateCall::Average: {
        const std::string total =
            add_sum(call, helper(call.number == AggregateCall::SmallInteger ? "bigint" : "numeric"));
        state_.push_back({call.column, call.call.sql, "",
                          format("({})::numeric / ({})::numeric", total, count(call.argument))});
        break;
      }
      default:
        add_extreme(call, argument);
    }
  }

  // Equal keys can differ in image (1.0 and 1.00), and the group must show one that a row still has. That is
  // known only while all of its rows have had the same one.
  void add_key_image(const std::vector<std::string>& inexact_keys) {
    const ColumnId column = helper("pg_catalog.text");
    const std::string same =
        format(R"(CASE WHEN min({0}) = max({0}) THEN min({0}) END)",
               format(R"(pgtrickle_store.image({}) COLLATE "C")", fmt::join(inexact_keys, ", ")));
    const std::string merged = format(
        R"(CASE WHEN stored IS NULL OR {0}_old = {0}_added COLLATE "C" THEN {0}_added END)", name(column));
    state_.push_back({column, same, same, merged, "", format("removals AND ({}) IS NULL", merged)});
  }

  std::vector<Accumulator> finish() && { return std::move(state_); }

 private:
  ColumnId helper(const std::string& type) {
    return query_.add_column({{.name = type, .null = "NULL::" + type}});
  }

  std::string count(std::optional<ColumnId> argument) {
    if (!argument) return count("pg_catalog.count(*)", "");
    return count(format("pg_catalog.count({})", name(*argument)),
                 format(" FILTER (WHERE {} IS DISTINCT FROM NULL)", name(*argument)));
  }

  std::string count(const std::string& whole, const std::string& filter) {
    const auto known = counts_.find(whole);
    if (known != counts_.end()) return known->second;
    const ColumnId column = helper("bigint");
    const std::string merged = format("coalesce({0}_old, 0) + coalesce({0}_added, 0)", name(column));
    state_.push_back({column, whole, "sum(w)" + filter, merged});
    return counts_[whole] = merged;
  }

  static std::string total_of(ColumnId column) {
    return format("coalesce({0}_old + {0}_added, {0}_old, {0}_added)", name(column));
  }

  // NaN and the infinities, which have no scale, cannot be subtracted. A group that may have lost one is read
  // again; without groups that would be the whole input, so there they are counted apart.
  std::string add_sum(const AggregateCall& call, ColumnId column) {
    const std::string x = name(call.argument.value_or(0));
    const std::string rows = count(call.argument);
    std::string total = total_of(column);
    std::string added = format("sum({}::numeric * w)", x);
    std::string doubt;
    if (call.number == AggregateCall::SmallInteger) added = format("sum({}::bigint * w)::bigint", x);
    if (call.number == AggregateCall::Money) added = format("sum({}::money * w)", x);
    const bool numeric = call.number == AggregateCall::FixedNumeric || call.number == AggregateCall::Numeric;
    if (numeric && grouped_) doubt = format("removals AND {0} IS NOT NULL AND scale({0}) IS NULL", total);
    if (numeric && !grouped_) {
      total = finite_sum(x) + special_terms(x);
      added.clear();
    }
    if (call.number == AggregateCall::Numeric) total = format("round({}, {})", total, largest_scale(x));
    std::string merged = format("CASE WHEN {} > 0 THEN {} END", rows, total);
    state_.push_back({column, format("pg_catalog.sum({})", x), added, merged, "", doubt});
    return merged;
  }

  std::string finite_sum(const std::string& x) {
    const ColumnId column = helper("numeric");
    const std::string finite = format("FILTER (WHERE scale({}) IS NOT NULL)", x);
    state_.push_back({column, format("pg_catalog.sum({}) {}", x, finite),
                      format("sum({}::numeric * w) {}", x, finite), total_of(column)});
    return format("coalesce({}, 0)", total_of(column));
  }

  std::string special_terms(const std::string& x) {
    std::string terms;
    for (const char* special : {"'NaN'::numeric", "'Infinity'::numeric", "'-Infinity'::numeric"}) {
      const std::string filter = format(" FILTER (WHERE {}::numeric = {})", x, special);
      terms += format(" + CASE WHEN {} > 0 THEN {} ELSE 0 END", count("pg_catalog.count(*)" + filter, filter),
                      special);
    }
    return terms;
  }

  // A sum has the largest scale of its terms, so (1.00 + 1) - 1.00 must be 1: count the terms of each scale.
  std::string largest_scale(const std::string& x) {
    const ColumnId column = helper("bigint[]");
    const std::string merged = format("pgtrickle_store.add_counts({0}_old, {0}_added)", name(column));
    state_.push_back({column, format("pgtrickle_store.scale_counts({}, 1)", x),
                      format("pgtrickle_store.scale_counts({}, w)", x), merged});
    return format("pg_catalog.cardinality({}) - 1", merged);
  }

  void add_extreme(const AggregateCall& call, const std::string& x) {
    const char* pick = call.kind == AggregateCall::Least ? "least" : "greatest";
    const std::string self = name(call.column);
    const Type& type = query_.type(call.column);
    const std::string merged = format("{0}({1}_old, {1}_added)", pick, self);
    // The candidate stands unless a removed value ties with it or beats it.
    const std::string doubt =
        format("{0}({1}, {2}_removed) {3} {2}_removed", pick, merged, self, type.equals);
    state_.push_back({call.column, call.call.sql, format("{}({}) FILTER (WHERE w > 0)", call.function, x),
                      merged, format("{}({}) FILTER (WHERE w < 0)", call.function, x), doubt});
  }

  Query& query_;
  bool grouped_;
  std::vector<Accumulator> state_;
  std::map<std::string, std::string> counts_;
};

}  // namespace

std::vector<Accumulator> accumulators(Query& query, const Aggregate& aggregate) {
  constexpr size_t kMaxArguments = 100;
  std::vector<std::string> inexact_keys;
  for (const ColumnId key : aggregate.keys) {
    if (!query.type(key).exact) inexact_keys.push_back(name(key));
  }
  const auto other = [](const AggregateCall& call) { return call.kind == AggregateCall::Other; };
  if (inexact_keys.size() > kMaxArguments || std::ranges::any_of(aggregate.calls, other)) return {};
  Builder builder(query, !aggregate.keys.empty());
  for (const AggregateCall& call : aggregate.calls) builder.add(call);
  if (!inexact_keys.empty()) builder.add_key_image(inexact_keys);
  return std::move(builder).finish();
}

}  // namespace pg_trickle::delta
