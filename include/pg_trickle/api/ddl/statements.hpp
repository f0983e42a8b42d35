// What users' statements need of us before, while and after they run.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// `run` has the server execute the statement that it is given. Both raise errors the server's way, so nothing
// may have a destructor.
void around_utility(Node* statement, QueryCompletion* completion, void (*run)(Node*, void*), void* argument);

// Has `run` execute the statement, or one to the same effect, and carries stream tables across it.
void alter_table(AlterTableStmt* statement, const std::function<void(Node*)>& run);

// Runs `statement`. If it fails for an object of the store, the error names that object's stream table
// instead.
void naming_stream_tables(const std::function<void()>& statement);

// Runs a COPY FROM STDIN into a stream table or stage by its owner, and gives the number of rows. Leaves any
// other alone.
std::optional<uint64> copy_padded_rows(const CopyStmt& statement);
// For an INSERT that is about to be planned.
void admit_padded_rows(Query* insert);

// Raises errors the server's way.
void on_object_access(ObjectAccessType access, Oid catalog, Oid object, int column, void* argument);
// Call from _PG_init while preloading, after our other hooks are in place. It needs TimescaleDB preloaded
// too.
void watch_for_hypertables();
// The stream tables whose query has been dropped since the last call.
std::set<Oid> take_orphans();

// Runs a statement during which the server may report the following.
void following_tables(Node* statement, const std::function<void()>& run);
// A partition or child has joined or left `parent`. For a child that is a gap.
void on_partition_change(Oid partition, Oid parent);
// A partition that stores rows is about to be dropped.
void on_partition_drop(Oid partition);
// A relation's row in pg_class has been updated, in the current command.
void on_relation_change(Oid relid);

// Each as "name on table".
std::vector<std::string> foreign_keys_to(Oid table);
// For a table that is to become IMMEDIATE.
void refuse_foreign_keys_to(Oid table);
// For any constraint that has just been created.
void check_new_foreign_key(const FormData_pg_constraint& constraint);

}  // namespace pg_trickle::api
