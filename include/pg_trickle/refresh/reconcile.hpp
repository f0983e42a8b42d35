// Creates and repairs what is derived from a plan: stages, row indexes and write guards.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

// Makes the stages, indexes and write guards what the plan needs, and updates `state` to match.
void reconcile(Compiled& compiled, State& state);
// Creates or drops the optional indexes of a stage that is reconciled.
void set_optional_indexes(Compiled& compiled, size_t stage, bool wanted);
// For a reader: finds and locks them as they are, without a write or a wait. False if it cannot.
bool locate_stages(Compiled& compiled);
// True while a restore may still be dropping or creating those objects.
bool being_restored(const catalog::Definition& definition);
bool has_guard(Oid table);
// Whether this is a stream table that a dump of chosen tables or schemas has parted from its definition.
bool lacks_definition(Oid table);
// Whether it has none, and is the kind of table that a stream table is.
bool could_take_definition(Oid table);
std::vector<Oid> stage_tables(const catalog::Definition& definition);
// Changes when a stage is rewritten or a write guard replaced. Takes no lock on them.
int64 storage_version(const catalog::Definition& definition);
// Ties the store's objects to the table, and drops the stages of an earlier owner. Once that is done it locks
// nothing, so the jobs of a parallel restore may call it.
void adopt_store_objects(const catalog::Definition& definition);
// From every role but their owner.
void hide_stages(const catalog::Definition& definition);
// Makes the stages unlogged while a publication would take them in, and logged otherwise.
void match_publications(const catalog::Definition& definition);
void drop_stages(const catalog::Definition& definition);
bool is_row_index(Oid index);
void drop_row_index(Oid table);

}  // namespace pg_trickle::refresh
