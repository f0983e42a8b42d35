// Scalar expressions of generated SQL, which know the columns that they use.
#pragma once

#include <fmt/format.h>

#include "pg_trickle/delta/ir.hpp"

namespace pg_trickle::delta {

using Strings = std::vector<std::string>;
using Exprs = std::vector<Expr>;

Strings names(const ColumnList& columns);
std::string joined(const Strings& parts, const char* separator = ", ");
Exprs references(const ColumnList& columns);
Expr joined(const Exprs& parts, const char* separator);
// With each part in parentheses; true or false for none.
Expr all_of(const Exprs& conditions);
Expr any_of(const Exprs& conditions);

inline Expr as_expr(ColumnId column) { return reference(column); }
inline Expr as_expr(int64_t number) { return {std::to_string(number)}; }
inline Expr as_expr(std::string text) { return {std::move(text)}; }
inline Expr as_expr(Expr value) { return value; }
inline Expr as_expr(const ColumnList& columns) { return joined(references(columns), ", "); }
Expr filled(fmt::string_view pattern, const Exprs& parts);

// Like fmt::format. An int stands for the column of that number, and an int64_t for itself.
template <class... Parts>
Expr sql(fmt::string_view pattern, const Parts&... parts) {
  return filled(pattern, {as_expr(parts)...});
}

// By the operator that groups the type.
Expr equal(const Type& type, const Expr& a, const Expr& b);
// That each of `a` equals its like in `b`.
Exprs pairwise_equal(const Query& query, const ColumnList& a, const ColumnList& b);
// Unlike IS NULL, this is false for a composite whose fields are all NULL.
Expr is_null(const Expr& value);

// Whether `a` comes before `b` in the order, which all three lists follow. No value may be NULL, and if there
// are several, all must sort in one direction by operators of one name. An index on them serves it.
Expr before(const Query& query, const SortKeys& order, const ColumnList& a, const ColumnList& b,
            bool or_equal = false);
// The same for any order and any values, but no index serves it.
Expr precedes(const Query& query, const SortKeys& order, const ColumnList& a, const ColumnList& b);
SortKeys ascending(const ColumnList& columns);
SortKeys reversed(SortKeys order);
// The same order, of other columns.
SortKeys sorted_like(SortKeys order, const ColumnList& columns);
// That the monotone `key` can be `value`, in terms of the column that it follows.
Expr in_range_of(const Query& query, ColumnId key, ColumnId value);

// What brings the versions of one row together, and finds the row in an index.
struct Locator {
  enum Kind { Columns, KeyHash, RowHash } kind = RowHash;
  ColumnList columns;
  SortKeys then{};  // more columns, for a row index that gives a group in order
  bool operator==(const Locator&) const = default;
};

// The locator's index expressions, given what its columns are called.
Strings locate(Locator::Kind kind, Strings columns);
Expr hash_of(Locator::Kind kind, const ColumnList& columns);
// Whether `a` and `b`, which both stand for `keys`, are one group. An index on the keys' hash serves it.
Expr same_group(const Query& query, const ColumnList& keys, const ColumnList& a, const ColumnList& b);

}  // namespace pg_trickle::delta
