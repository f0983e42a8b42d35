// frozen_where as users meet it: giving it, changing it, and writing the rows that it has frozen.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::frozen {

using catalog::Definition;

// Sets the property, for a table with the columns of `query`. An empty text removes it.
void parse_condition(const std::string& text, Query* query, Definition& definition);
// Throws unless the condition suits the query.
void check_condition(refresh::Compiled& compiled);
// The condition in terms of the table's names for its columns, while its query still has the earlier ones.
std::string renamed_condition(const Definition& definition);
// Applies the pending changes, which a rebuild might no longer be able to bring to the rows that freeze.
void catch_up(const Definition& definition);
// Call before the table gets another condition or query, and store `wanted` afterwards.
void prepare_change(const Definition& old, Definition& wanted);
// For a table whose query goes in a cascade. Makes it a plain one and returns true, if it may have frozen
// rows.
bool outlive_query(Oid table);
// Throws if a table that has lost its definition has frozen rows that `wanted` would not keep.
void check_adoption(const Definition& wanted);

// As of that time, and in terms of the table's columns. As the owner.
std::string condition_at(const Definition& definition, TimestampTz time);
// The same for any condition, if it fits those columns.
std::string condition_or(Definition table, const std::string& condition, TimestampTz time,
                         std::string otherwise);
// Of the table's stored rows, as the current user.
int64 count_where(Oid table, const std::string& condition, const std::string& but_not = "false");
int64 count_rows(const Definition& definition);
// "3 frozen rows of stream table t"
std::string rows_in_words(int64 count, Oid table);
// The condition that the rows meet whose changes a gap has hidden; empty if there are none.
std::string doubted_rows(const Definition& definition);

// The guard is a row trigger that lets users write frozen rows, and no others.
bool has_guard(Oid table);
// The table's frozen_where, which the guard keeps for when the definition has gone. Empty if it has none.
std::string guarded_condition(Oid table);
// Makes it, or drops it from a table without frozen_where.
void ensure_guard(const Definition& definition);
// Before a statement. False if the table has no rows that users may write.
bool admit_write(Oid table);
void check_written_row(FunctionCallInfo fcinfo);
void before_truncate(const Definition& definition);

}  // namespace pg_trickle::frozen
