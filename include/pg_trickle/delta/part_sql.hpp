// The statements that concern only a part of a stage: the rows that meet a condition on its keys. Their rows
// are those of any delta; see builder.hpp.
#pragma once

#include "pg_trickle/delta/builder.hpp"

namespace pg_trickle::delta {

// The stage's rows, from just the source rows that meet those of `bounds` that concern them.
Rel whole_within(const Plan& plan, const Stage& stage, const Exprs& bounds);
// Replaces the part by that of `rows`, or if they are null, removes it.
std::string replace_part_sql(const Plan& plan, const Stage& stage, const Expr& part, const Rel& rows);

// A stage's rows straight from the sources, with `read` in place of each scan of one.
Rel inlined(const Plan& plan, size_t stage, const std::function<Rel(const Rel&)>& read);
// The rows that meet those of `bounds` that concern them.
Rel within(const Rel& rows, const Exprs& bounds);
// A source's rows before `changes`, which have the scan's columns and a weight of 1 or -1. It is right only
// within the bounds.
Rel without_changes(Builder& builder, const Rel& scan, const Exprs& bounds, const Named& changes);
Rel scan_of(const Plan& plan, int source);
bool is_read_opaquely(const Plan& plan, int source);

// The stream table's columns at those positions, but for any without an equality.
ColumnList comparable(const Plan& plan, const std::vector<int>& positions);
// The rows whose `keys` are, or are not, the `other_keys` of one of `others`.
Rel having(Builder& builder, const Rel& rows, const ColumnList& keys, const Rel& others,
           const ColumnList& other_keys);
Rel lacking(Builder& builder, const Rel& rows, const ColumnList& keys, const Rel& others,
            const ColumnList& other_keys);

// The stream table's rows that are `apart` become those of the relation "settled", and it gains those of
// "closed". No row that is not frozen may then have the `shadowed` columns of one that is.
struct Settlement {
  Expr frozen;
  Expr apart;
  std::optional<ColumnList> shadowed;
  bool may_be_edited = false;  // a user may have given a frozen row the key of a live one
};
// Where rows are shadowed, it takes in the delta of the other rows, from the relation "held".
std::string settle_sql(const Plan& plan, const Settlement& settlement);
// The table's rows afterwards, given the query's. Its columns are called `names`.
std::string settled_rows_sql(const Plan& plan, const Settlement& settlement, const Rel& query,
                             const Strings& names);

}  // namespace pg_trickle::delta
