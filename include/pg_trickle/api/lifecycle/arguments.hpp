// Users' text, as the things that it names. Everything here throws an error that says what is wrong.
#pragma once

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::api {

std::string required_text(FunctionCallInfo fcinfo, int position, const char* parameter);
// InvalidOid if there is none.
Oid find_relation(const std::string& name);
// One SELECT, analysed.
Query* analyze_select(const std::string& text);
// The same for a user's argument, which must also pass check_query().
Query* parse_query(const std::string& text);
void check_query(Query* query);
// The part of that which does not concern its columns.
void check_only_reads(Query* query);
// A query as an application sends it: a SELECT with parameters of any types, or a PREPARE of one. Its columns
// may share names.
Query* parse_with_parameters(const std::string& text);
// As the home of a stream table.
void check_schema(Oid schema);

// These set one property.
void parse_schedule(const std::string& text, catalog::Definition& definition);
void parse_mode(const std::string& text, catalog::Definition& definition);
void parse_visibility(const std::string& text, catalog::Definition& definition);
void parse_status(const std::string& text, catalog::Definition& definition);

bool owns(Oid relid);
void require_owner(Oid relid);
void require_writable_server();
catalog::Definition stream_table(Oid relid);
// The stream table that the first argument names.
catalog::Definition named_stream_table(FunctionCallInfo fcinfo);
// The same for changing it: checks ownership, and waits for any refresh to end.
catalog::Definition lock_stream_table(Oid relid);
// Only the locks.
void lock_against_refreshes(Oid table);

}  // namespace pg_trickle::api
