// A source's policies do not apply to a stream table's readers, so it needs policies of its own.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::api {

// A table with row security whose rows reach this one, which has none; or InvalidOid. Locks nothing.
Oid exposed_source(const catalog::Definition& definition);
// If there is such a table, enables row security and says so.
void protect_rows(const catalog::Definition& definition);

}  // namespace pg_trickle::api
