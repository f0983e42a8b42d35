#include "pg_trickle/delta/index_ranges.hpp"

#include <algorithm>

#include "pg_trickle/delta/builder.hpp"

namespace pg_trickle::delta {
namespace {

// Goes through the order key by key. At each, `fixed` says that the earlier columns are those of the bounds
// that still apply. A bound that the rows are already clear of is null.
class RangeCutter {
 public:
  RangeCutter(const Query& query, const IndexOrder& order, const ColumnList& columns, bool with_ends)
      : query_(query), order_(order), columns_(columns), with_ends_(with_ends) {}

  IndexRanges cut(const ColumnList* low, const ColumnList* high) && {
    from_key(0, low, high, {});
    return std::move(ranges_);
  }

 private:
  void from_key(size_t key, const ColumnList* low, const ColumnList* high, const Exprs& fixed) {
    if (low == nullptr && high == nullptr) {
      ranges_.push_back(fixed);
    } else if (key == columns_.size()) {
      if (with_ends_) ranges_.push_back(fixed);
    } else if (order_.nullable.contains(order_.keys[key].column)) {
      for (const bool nulls : {false, true}) in_part(key, nulls, low, high, fixed);
    } else {
      among_values(key, low, high, fixed);
    }
  }

  // A column's NULLs and its values are two parts. The bound on a part's outer side must lie within it. The
  // other may lie in the other part, and then cuts nothing off.
  void in_part(size_t key, bool nulls, const ColumnList* low, const ColumnList* high, Exprs fixed) {
    const auto lies_here = [&](const ColumnList& values) {
      return sql(nulls ? "{}" : "NOT ({})", is_null(reference(values[key])));
    };
    const auto go_on = [&](const ColumnList* from, const ColumnList* to, const Exprs& tests) {
      if (nulls || (from == nullptr && to == nullptr))
        return from_key(key + 1, from, to, fixed + tests + Exprs{lies_here(columns_)});
      among_values(key, from, to, fixed + tests);
    };
    const bool comes_first = nulls == order_.keys[key].nulls_first;
    if (const ColumnList* outer = comes_first ? low : high) fixed.push_back(lies_here(*outer));
    const ColumnList* inner = comes_first ? high : low;
    if (inner == nullptr) return go_on(low, high, {});
    go_on(low, high, {lies_here(*inner)});
    go_on(comes_first ? low : nullptr, comes_first ? nullptr : high, {sql("NOT ({})", lies_here(*inner))});
  }

  void among_values(size_t key, const ColumnList* low, const ColumnList* high, Exprs fixed) {
    const bool at_once = compares_as_row(key);
    const auto part = [&](const auto& list) {
      const auto first = list.begin() + static_cast<std::ptrdiff_t>(key);
      return std::vector(first, at_once ? list.end() : first + 1);
    };
    const auto is_before = [&](const ColumnList& a, const ColumnList& b) {
      return before(query_, part(order_.keys), part(a), part(b), at_once && with_ends_);
    };
    const auto is_same = [&](const ColumnList& a, const ColumnList& b) {
      return Exprs{equal(query_.type(order_.keys[key].column), reference(a[key]), reference(b[key]))};
    };
    Exprs& inside = ranges_.emplace_back(fixed);
    if (low != nullptr) inside.push_back(is_before(*low, columns_));
    if (high != nullptr) inside.push_back(is_before(columns_, *high));
    if (at_once) return;
    if (low != nullptr && high != nullptr) {
      from_key(key + 1, low, high, fixed + is_same(*low, *high) + is_same(columns_, *low));
      fixed.push_back(is_before(*low, *high));
    }
    if (low != nullptr) from_key(key + 1, low, nullptr, fixed + is_same(columns_, *low));
    if (high != nullptr) from_key(key + 1, nullptr, high, fixed + is_same(columns_, *high));
  }

  // The keys from this one on, given that it is not NULL.
  [[nodiscard]] bool compares_as_row(size_t key) const {
    const SortKey& first = order_.keys[key];
    return std::all_of(order_.keys.begin() + static_cast<std::ptrdiff_t>(key) + 1, order_.keys.end(),
                       [&](const SortKey& later) {
                         return !order_.nullable.contains(later.column) &&
                                later.descending == first.descending &&
                                query_.type(later.column).less == query_.type(first.column).less;
                       });
  }

  const Query& query_;
  const IndexOrder& order_;
  const ColumnList& columns_;
  bool with_ends_;
  IndexRanges ranges_;
};

Rel all_of_parts(const std::vector<Rel>& parts) {
  return parts.size() == 1 ? parts[0] : united(list_of(parts[0]->columns), parts);
}

}  // namespace

IndexRanges IndexOrder::beyond(const Query& query, const ColumnList& columns, const ColumnList& bound,
                               bool forwards) const {
  return RangeCutter(query, *this, columns, false)
      .cut(forwards ? &bound : nullptr, forwards ? nullptr : &bound);
}

IndexRanges IndexOrder::between(const Query& query, const ColumnList& columns, const ColumnList& low,
                                const ColumnList& high) const {
  return RangeCutter(query, *this, columns, true).cut(&low, &high);
}

Rel rows_in(const IndexRanges& ranges, const Rel& rows) {
  std::vector<Rel> parts;
  for (const Exprs& range : ranges) parts.push_back(filter(rows, range));
  return all_of_parts(parts);
}

Rel first_rows_in(const IndexRanges& ranges, const Rel& rows, const SortKeys& order, int64_t count) {
  std::vector<Rel> parts;
  for (const Exprs& range : ranges) parts.push_back(first_rows(filter(rows, range), order, as_expr(count)));
  return parts.size() == 1 ? parts[0] : first_rows(all_of_parts(parts), order, as_expr(count));
}

}  // namespace pg_trickle::delta
