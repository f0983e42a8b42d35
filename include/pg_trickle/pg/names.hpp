// Names as SQL text, and the extension's own schema.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

inline constexpr const char* kStoreSchema = "pgtrickle_store";

std::string quote_name(const std::string& name);
std::string quote_text(const std::string& text);
std::string qualified_name(Oid schema, const std::string& name);
// Quoted and schema-qualified; empty for a relation that is gone.
std::string relation_name(Oid relid);
std::string role_name(Oid role);
std::string type_name(Oid type, int32 typmod);
// " COLLATE x", or nothing for the type's default.
std::string collate_clause(Oid type, Oid collation);
// OPERATOR(schema.name)
std::string operator_name(Oid op);

// Makes constants print so that they read back exactly, under any settings.
void print_exactly(const LocalSettings& settings);
// With every name that needs it qualified.
std::string query_sql(Query* query);
uint64 text_hash(std::string_view text);

// InvalidOid for a relation that is gone.
Oid relation_owner(Oid relid);

// InvalidOid where the extension is not installed.
Oid store_schema();
Oid store_relation(const std::string& name);
// Owns definitions and buffers. Not whoever installed the extension, who may stop being a superuser.
Oid store_owner();
// execute_unseen(), as that role. The statement must not write to, rewrite or truncate a table that a user
// can attach triggers or expressions to.
void execute_as_store_owner(const std::string& sql);
// Undoes whatever default privileges gave away.
void revoke_all(Oid relid);

// Counts catalog changes that this backend has heard of; anything cached under an older count is suspect.
uint64 catalog_changes();
// The same for roles, functions and the like, which can change what unchanged SQL text means or may do.
uint64 resolution_changes();
void watch_catalogs();

}  // namespace pg_trickle::pg
