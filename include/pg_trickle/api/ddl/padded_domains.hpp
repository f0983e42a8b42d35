// An outer join gives NULL in a column of any domain, unchecked. So a stream table or a stage can hold one
// that its domain forbids, and a restore must be let put it back. Other values are checked as ever.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Runs a COPY FROM STDIN into such a table by its owner, and gives the number of rows. Leaves any other
// alone.
std::optional<uint64> copy_padded_rows(const CopyStmt& statement);
// For an INSERT that is about to be planned.
void admit_padded_rows(Query* insert);

}  // namespace pg_trickle::api
