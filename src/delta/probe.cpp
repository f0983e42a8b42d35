#include "pg_trickle/delta/probe.hpp"

#include <algorithm>
#include <span>

#include "pg_trickle/delta/indexes.hpp"

namespace pg_trickle::delta {

Probe::Probe(const Query& query, Rel input, ColumnList keys, SortKeys order, bool any_null_order)
    : query_(query),
      input_(std::move(input)),
      scan_(scan_under(input_)),
      keys_(std::move(keys)),
      order_(std::move(order)),
      any_null_order_(any_null_order) {
  std::erase_if(order_, [&](const SortKey& key) { return std::ranges::count(keys_, key.column) > 0; });
  for (size_t i = 0, bit = 1; on_source() && i < keys_.size(); ++i) {
    if (query_.columns[keys_[i]].not_null) continue;
    bits_[i] = static_cast<int>(bit);
    bit = std::min<size_t>(2 * bit, kKeyTags);
  }
}

bool Probe::is_null_in(int tag, size_t key) const {
  return bits_.contains(key) && (tag & bits_.at(key)) != 0;
}

bool Probe::is_possible() const {
  const ColumnList needed = order_.empty() ? keys_ : keys_ + ColumnList{order_[0].column};
  return scan_ != nullptr && std::ranges::all_of(needed, [&](ColumnId column) {
           return on_source() ? !query_.columns[column].source_name.empty()
                              : std::ranges::count(scan_->columns, column) > 0;
         });
}

SourceLookup Probe::lookup() const {
  SourceLookup wanted{scan_->input.index, keys_, order_, {}, any_null_order_};
  // Each partition has an index of its own.
  std::erase_if(wanted.equal, [&](ColumnId key) { return query_.columns[key].attnum == kPartitionAttnum; });
  for (const Node* node : nodes(input_)) {
    if (const auto* where = node->as<Filter>(); where != nullptr && !order_.empty())
      wanted.where.insert(where->condition.on_source.begin(), where->condition.on_source.end());
    const std::optional<ColumnId> pinned =
        node->is<Filter>() ? node->as<Filter>()->condition.pins : std::nullopt;
    if (pinned && !query_.columns[*pinned].source_name.empty() &&
        std::ranges::count(keys_ + wanted.pinned + columns_of(order_), *pinned) == 0)
      wanted.pinned.push_back(*pinned);
  }
  return wanted;
}

void Probe::ask_for_index(Plan& plan, bool by_hash) const {
  if (!is_possible()) return;
  if (on_source()) {
    plan.source_lookups.insert(lookup());
  } else if (by_hash) {
    index_stage_by_group(query_, plan.stages[scan_->input.index], keys_, order_);
  } else if (!order_.empty()) {
    index_stage(query_, plan.stages[scan_->input.index], keys_, order_[0].column);
  }
}

bool Probe::is_indexed() const {
  if (!is_possible()) return false;
  if (!on_source()) return order_.empty() || !indexable_prefix(query_, order_).empty();
  return serves(query_, lookup());
}

SortKeys Probe::indexable_order() const {
  if (!on_source() || !is_possible()) return indexable_prefix(query_, order_);
  const auto fits = [&](const SortKey& key) {
    const Column& column = query_.columns[key.column];
    return !column.source_name.empty() && key.by_operator.empty() &&
           (column.type.index == IndexMethod::Btree || column.type.index == IndexMethod::HashedText);
  };
  const auto most = order_.begin() + static_cast<std::ptrdiff_t>(std::min(order_.size(), kMaxIndexColumns));
  return {order_.begin(), std::find_if_not(order_.begin(), most, fits)};
}

Cost Probe::cost(const std::string& words) const {
  if (is_indexed()) return {Cost::Change, words};
  return {keys_.empty() ? Cost::Input : Cost::Group,
          fmt::format("{}, {}", keys_.empty() ? "its whole input" : "each changed group in full",
                      !on_source()    ? "since no index can hold its order"
                      : is_possible() ? "until the source gets the advised index"
                                      : "from its range of the source"),
          on_source() && is_possible()};
}

Expr Probe::tag(const ColumnList& sought) const {
  if (!is_indexed()) return as_expr(int64_t{kWholeGroups});
  Exprs bits{{"0"}};
  Exprs too_many;
  for (const auto& [key, bit] : bits_) {
    const Expr null = is_null(reference(sought[key]));
    bit < kKeyTags ? bits.push_back(sql("({})::int * {}", null, int64_t{bit})) : too_many.push_back(null);
  }
  const Expr sum = joined(bits, " + ");
  return too_many.empty()
             ? sum
             : sql("CASE WHEN {} THEN {} ELSE {} END", any_of(too_many), int64_t{kWholeGroups}, sum);
}

std::optional<Variant> Probe::few_tags() const {
  constexpr size_t kFewBits = 2;
  if (bits_.size() > kFewBits) return std::nullopt;
  Variant tags;
  for (int tag = 0; tag < 1 << bits_.size(); ++tag) tags.insert(tag);
  return tags;
}

Rel Probe::group(const ColumnList& sought, int tag) const {
  if (keys_.empty()) return input_;
  if (!on_source()) return filter(input_, {same_group(query_, keys_, keys_, sought)});
  Exprs conditions;
  for (size_t i = 0; i < keys_.size(); ++i) {
    const Expr key = reference(keys_[i]);
    conditions.push_back(is_null_in(tag, i) ? is_null(key)
                                            : equal(query_.type(keys_[i]), key, reference(sought[i])));
  }
  return filter(input_, conditions);
}

// The planner does not take IS NULL to fix a column. So those keys are sorted by too, just as the index has
// them.
SortKeys Probe::sort(SortKeys order, int tag) const {
  if (tag == 0 || order_.empty()) return order;
  const SourceLookup wanted = lookup();
  const SourceIndex& index =
      *std::ranges::find_if(query_.sources[wanted.source].indexes,
                            [&](const SourceIndex& each) { return serves(query_, each, wanted); });
  const auto first =
      std::ranges::find(index.keys, query_.columns[order[0].column].source_name, &IndexKey::column);
  const auto as_scanned = [&, backwards = first->descending != order[0].descending](ColumnId column,
                                                                                    const IndexKey& key) {
    return SortKey{column, key.descending != backwards, key.nulls_first != backwards};
  };
  if (any_null_order_) order[0] = as_scanned(order[0].column, *first);
  SortKeys nulls;
  for (const IndexKey& key : std::span(index.keys.begin(), first)) {
    for (size_t i = 0; i < keys_.size(); ++i) {
      if (is_null_in(tag, i) && query_.columns[keys_[i]].source_name == key.column)
        nulls.push_back(as_scanned(keys_[i], key));
    }
  }
  return nulls + order;
}

Rel with_tag(Builder& builder, const ColumnList& columns, int tag) {
  const ColumnId column = builder.fresh();
  return filter(make(Named{kTaggedChanges, columns + ColumnList{column}}),
                {sql("{} = {}", column, int64_t{tag})});
}

}  // namespace pg_trickle::delta
