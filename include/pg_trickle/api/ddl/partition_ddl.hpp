// Tells capture of the statements that add, remove or move the tables of a source. None of this reads a row,
// or looks at the other partitions.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::api {

// Runs a statement during which the server may report the following.
void following_tables(Node* statement, const std::function<void()>& run);
// A partition or child has joined or left `parent`. For a child that is a gap.
void on_partition_change(Oid partition, Oid parent);
// A partition that stores rows is about to be dropped.
void on_partition_drop(Oid partition);
// A relation's row in pg_class has been updated, in the current command.
void on_relation_change(Oid relid);

}  // namespace pg_trickle::api
