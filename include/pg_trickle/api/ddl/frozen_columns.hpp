// Keeps a change of columns, in a stream table or a source, from altering frozen rows.
#pragma once

#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/frozen/definition.hpp"

namespace pg_trickle::api {

// Applies the pending changes to each table with frozen rows that reads those columns, or anything that
// follows from them.
void catch_up_frozen_readers(Oid table, const std::set<std::string>& columns);
// Throws if the frozen rows would lose a value in a table with those columns.
void refuse_losing_frozen_values(const catalog::Definition& definition,
                                 const std::vector<OutputColumn>& wanted);
// After its columns have changed type, for a table that had `count` of them.
void refuse_thawing(const catalog::Definition& definition, int64 count);
// Throws if a stream table with frozen rows reads the `changed` columns, or any that follow from them.
// `column` is the one that USING converts.
void refuse_using_under_frozen_rows(Oid table, const std::set<std::string>& changed,
                                    const std::string& column);

}  // namespace pg_trickle::api
