// frozen_where as users meet it: giving it, changing it, and writing the rows that it has frozen.
#pragma once

#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::api {

// Sets the property, for a table with the columns of `query`. An empty text removes it.
void parse_frozen_where(const std::string& text, Query* query, catalog::Definition& definition);
// Throws unless the condition suits the query.
void check_frozen_where(refresh::Compiled& compiled);
// Applies the pending changes, which a rebuild might no longer be able to bring to the rows that freeze.
void catch_up_frozen_rows(const catalog::Definition& definition);
// The same for each table that reads those columns, or anything that follows from them.
void catch_up_frozen_readers(Oid table, const std::set<std::string>& columns);
// Call before the table gets another condition or query, and store `wanted` afterwards.
void prepare_frozen_rows(const catalog::Definition& old, catalog::Definition& wanted);
// Throws if the frozen rows would lose a value in a table with those columns.
void refuse_losing_frozen_values(const catalog::Definition& definition,
                                 const std::vector<OutputColumn>& wanted);
// For a table whose query goes in a cascade. Makes it a plain one and returns true, if it may have frozen
// rows.
bool outlive_query(Oid table);
// Throws if a table that has lost its definition has frozen rows that `wanted` would not keep.
void refuse_adopting_without_condition(const catalog::Definition& wanted);
// The condition that the rows meet whose changes a gap has hidden; empty if there are none.
std::string doubted_rows(const catalog::Definition& definition);
// The condition in terms of the table's names for its columns, while its query still has the earlier ones.
std::string renamed_frozen_where(const catalog::Definition& definition);

int64 count_frozen_rows(const catalog::Definition& definition);
// After its columns have changed type, for a table that had `count` of them.
void refuse_thawing(const catalog::Definition& definition, int64 count);
// Throws if a stream table with frozen rows reads the `changed` columns, or any that follow from them.
// `column` is the one that USING converts.
void refuse_using_under_frozen_rows(Oid table, const std::set<std::string>& changed,
                                    const std::string& column);

// For the guard. The first is false if the table has no rows that users may write.
bool admit_write(Oid table);
void check_written_row(FunctionCallInfo fcinfo);
void before_truncate(const catalog::Definition& definition);

// Tells the creator of a table what will become of it when partitions go.
void notice_partitions(const refresh::Compiled& compiled);

}  // namespace pg_trickle::api
