// The row trigger that lets users write a stream table's frozen rows, and no others.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::refresh {

bool has_frozen_guard(Oid table);
// The table's frozen_where, which the trigger keeps for when the definition has gone. Empty if it has none.
std::string guarded_condition(Oid table);
// Makes it, or drops it from a table without frozen_where.
void ensure_frozen_guard(const catalog::Definition& definition);

}  // namespace pg_trickle::refresh
