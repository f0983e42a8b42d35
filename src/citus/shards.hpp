// Makes the shards on this node agree with their descriptions.
//
// A shard that has been moved or split arrives as a plain table with a description. It is *adopted*, and so
// becomes an ordinary stream table with a gap, once Citus's catalogs say that this node is its home. Until
// then Citus may still be writing to it.
#pragma once

#include "description.hpp"

namespace pg_trickle::citus {

void obey(const Description& shard, const Message& message);
// Whether the table is a shard that has not been adopted.
bool awaits_adoption(Oid table);
std::vector<Oid> shards_awaiting_adoption();
// Leaves it as it is if this node is not yet its home.
void adopt_if_placed(Oid shard);
// The description's query, over the shards beside this one.
Query* query_of_shard(const Description& description, const Shard& shard);

// Has a read of an IMMEDIATE shard that awaits adoption run that query. It raises errors the server's way.
void read_by_query(PlannerInfo* root, RelOptInfo* rows, const RangeTblEntry& relation);
// The same for COPY table TO. Returns the statement to run in its place.
Node* with_current_rows(CopyStmt* statement);

}  // namespace pg_trickle::citus
