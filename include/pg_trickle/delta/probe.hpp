// The ordered probe: the next few rows of one group, in an order, from a position.
//
// It is `keys, LATERAL (... ORDER BY ... LIMIT k)`. It runs on the source where the input only filters one
// table, since a stored copy costs every write, and otherwise on a stage. It needs an index on the keys and
// the order. Without one, each probe would be a scan, so the rules then evaluate the changed groups whole, in
// one pass.
#pragma once

#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/delta/split.hpp"

namespace pg_trickle::delta {

// No one condition finds both a value and NULL through a source's index. So a rule first tags each changed
// group with which of its keys are NULL, and then writes its probes for the tags that occur. This tag is for
// a group that is to be evaluated whole.
inline constexpr int kWholeGroups = -1;
// Stands among a variant's tags for the part of a delta that probes no group.
inline constexpr int kNoProbe = kWholeGroups - 1;
// A group's other tags are below this. A group is evaluated whole if more of its keys may be NULL than they
// have bits for, and one of the rest is.
inline constexpr int kKeyTags = 16;

class Probe {
 public:
  // `order` loses the columns that are keys. `any_null_order` is for probes that skip NULLs.
  Probe(const Query& query, Rel input, ColumnList keys, SortKeys order, bool any_null_order = false);

  // Whether the input can be probed where it is, or must be stored first.
  [[nodiscard]] bool is_possible() const;
  [[nodiscard]] Rel arranged(Splitter& splitter) const {
    return is_possible() ? input_ : splitter.store(input_);
  }
  // A stage is probed by the hash of its keys, except by a subquery with conditions of its own.
  void ask_for_index(Plan& plan, bool by_hash = true) const;
  [[nodiscard]] bool is_indexed() const;
  // What a rule reads, given what it reads with an index.
  [[nodiscard]] Cost cost(const std::string& words) const;

  [[nodiscard]] const SortKeys& order() const { return order_; }
  // As much of that as an index can give. A source's can have text, since its owner knows how long that is.
  [[nodiscard]] SortKeys indexable_order() const;
  // The tag of the group whose keys are `sought`.
  [[nodiscard]] Expr tag(const ColumnList& sought) const;
  // All that a group can have, if they are few enough for a rule to write its probes without asking which
  // occur.
  [[nodiscard]] std::optional<Variant> few_tags() const;
  // The input rows of that group.
  [[nodiscard]] Rel group(const ColumnList& sought, int tag) const;
  // The sort that makes the planner use the index for `order`, or for its reverse. The probe must be indexed.
  [[nodiscard]] SortKeys sort(SortKeys order, int tag) const;

 private:
  [[nodiscard]] bool on_source() const { return scan_ != nullptr && scan_->input.kind == Input::Source; }
  [[nodiscard]] SourceLookup lookup() const;
  [[nodiscard]] bool is_null_in(int tag, size_t key) const;

  const Query& query_;
  Rel input_;
  const Scan* scan_;
  ColumnList keys_;
  std::map<size_t, int> bits_;  // in a tag, by the place of each key that needs one
  SortKeys order_;
  bool any_null_order_;
};

// The relation in which a rule leaves its tagged changes, and those of its rows that have one tag.
inline constexpr const char* kTaggedChanges = "tagged_changes";
Rel with_tag(Builder& builder, const ColumnList& columns, int tag);

}  // namespace pg_trickle::delta
