// Writes definitions.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::catalog {

// Stores `query` as the definition's query, in place of any other, and then the properties.
void store_query(Definition& definition, Query* query);
void store_properties(Definition& definition);
// Gives the table of `old` all that the store holds for `successor`, in place of its own and under the same
// names. Returns its new definition.
Definition take_store_objects(const Definition& old, Definition successor);
// The views, stages and whatever else the store holds for the table.
std::vector<Oid> store_objects(Oid table);
// A view in the store that is named after `table`, and granted to nobody.
Oid create_query_view(Oid table, Query* query);
// One that can be compiled for the current user, though it has no table: its view stands in. The caller must
// roll it back.
Definition draft_definition(Query* query);
// Makes `store_relation` go when `table` goes.
void tie_to_table(Oid store_relation, Oid table);

}  // namespace pg_trickle::catalog
