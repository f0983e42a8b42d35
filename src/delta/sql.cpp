#include "pg_trickle/delta/sql.hpp"

#include <fmt/args.h>
#include <fmt/ranges.h>

namespace pg_trickle::delta {
namespace {

using fmt::format;

Expr combined(Exprs conditions, const char* connective, const char* if_none) {
  if (conditions.size() == 1) return conditions[0];
  for (Expr& condition : conditions) condition.sql = "(" + condition.sql + ")";
  return conditions.empty() ? Expr{if_none} : joined(conditions, connective);
}

}  // namespace

Strings names(const ColumnList& columns) {
  Strings result;
  for (const ColumnId column : columns) result.push_back(name(column));
  return result;
}

std::string joined(const Strings& parts, const char* separator) {
  return fmt::to_string(fmt::join(parts, separator));
}

Exprs references(const ColumnList& columns) {
  Exprs result;
  for (const ColumnId column : columns) result.push_back(reference(column));
  return result;
}

Expr joined(const Exprs& parts, const char* separator) {
  Expr result;
  for (const Expr& part : parts) {
    result.sql += (&part == parts.data() ? "" : separator) + part.sql;
    result.uses.insert(part.uses.begin(), part.uses.end());
    if (result.unstable.empty()) result.unstable = part.unstable;
  }
  return result;
}

Expr all_of(const Exprs& conditions) { return combined(conditions, " AND ", "true"); }

Expr any_of(const Exprs& conditions) { return combined(conditions, " OR ", "false"); }

Expr filled(fmt::string_view pattern, const Exprs& parts) {
  fmt::dynamic_format_arg_store<fmt::format_context> texts;
  for (const Expr& part : parts) texts.push_back(std::cref(part.sql));
  Expr result = joined(parts, "");
  result.sql = fmt::vformat(pattern, texts);
  return result;
}

Expr equal(const Type& type, const Expr& a, const Expr& b) {
  return sql("{0}{1} {2} {3}{1}", a, type.compare_as, type.equals, b);
}

Exprs pairwise_equal(const Query& query, const ColumnList& a, const ColumnList& b) {
  Exprs tests;
  for (size_t i = 0; i < a.size(); ++i)
    tests.push_back(equal(query.type(a[i]), reference(a[i]), reference(b[i])));
  return tests;
}

Expr is_null(const Expr& value) { return sql("{} IS NOT DISTINCT FROM NULL", value); }

Strings locate(Locator::Kind kind, Strings columns) {
  if (kind == Locator::Columns) return columns;
  if (columns.empty()) return {"(0::bigint)"};
  // An index's expression must fit in a catalog row. A hash only finds candidates, so some columns will do.
  constexpr size_t kMaxHashedColumns = 256;
  columns.resize(std::min(columns.size(), kMaxHashedColumns));
  constexpr std::ptrdiff_t kMaxArguments = 100;
  const char* function = kind == Locator::KeyHash ? "key_hash" : "row_hash";
  do {
    const auto end = columns.begin() + std::min(kMaxArguments, std::ssize(columns));
    const std::string hash =
        format("pgtrickle_store.{}({})", function, fmt::join(columns.begin(), end, ", "));
    columns.erase(columns.begin(), end);
    columns.push_back(hash);
  } while (columns.size() > 1);
  return columns;
}

Expr hash_of(Locator::Kind kind, const ColumnList& columns) {
  return {locate(kind, names(columns))[0], set_of(columns)};
}

Expr same_group(const Query& query, const ColumnList& keys, const ColumnList& a, const ColumnList& b) {
  Exprs tests{sql("{} = {}", hash_of(Locator::KeyHash, a), hash_of(Locator::KeyHash, b))};
  for (size_t i = 0; i < keys.size(); ++i) {
    const Expr x = reference(a[i]);
    const Expr y = reference(b[i]);
    tests.push_back(sql("coalesce({}, {} AND {})", equal(query.type(keys[i]), x, y), is_null(x), is_null(y)));
  }
  return joined(tests, " AND ");
}

Expr before(const Query& query, const SortKeys& order, const ColumnList& a, const ColumnList& b,
            bool or_equal) {
  const auto row = [&](const ColumnList& columns) {
    Exprs values;
    for (size_t i = 0; i < order.size(); ++i)
      values.push_back(sql("{}{}", columns[i], query.type(order[i].column).compare_as));
    return order.size() == 1 ? values[0] : sql("({})", joined(values, ", "));
  };
  const Type& type = query.type(order[0].column);
  const std::string& op =
      order[0].descending ? (or_equal ? type.at_least : type.greater) : (or_equal ? type.at_most : type.less);
  return sql("{} {} {}", row(a), op, row(b));
}

Expr precedes(const Query& query, const SortKeys& order, const ColumnList& a, const ColumnList& b) {
  Expr cases;
  for (size_t i = 0; i < order.size(); ++i) {
    const Expr x = reference(a[i]);
    const Expr y = reference(b[i]);
    cases = sql("{0} WHEN ({1}) <> ({2}) THEN {3} WHEN NOT {4} THEN {5}", cases, is_null(x), is_null(y),
                is_null(order[i].nulls_first ? x : y), equal(query.type(order[i].column), x, y),
                before(query, {order[i]}, {a[i]}, {b[i]}));
  }
  return order.empty() ? Expr{"false"} : sql("CASE{} ELSE false END", cases);
}

SortKeys ascending(const ColumnList& columns) { return sorted_like(SortKeys(columns.size()), columns); }

SortKeys reversed(SortKeys order) {
  for (SortKey& key : order) key = key.reversed();
  return order;
}

SortKeys sorted_like(SortKeys order, const ColumnList& columns) {
  for (size_t i = 0; i < order.size(); ++i) order[i].column = columns[i];
  return order;
}

Expr in_range_of(const Query& query, ColumnId key, ColumnId value) {
  const Monotone range = query.columns[key].monotone.value_or(Monotone{});
  const Type& type = query.type(range.of);
  return sql("{0} {1} ({2}) AND {0} {3} ({4})", range.of, type.at_least, sql(range.lowest, value),
             type.at_most, sql(range.highest, value));
}

}  // namespace pg_trickle::delta
