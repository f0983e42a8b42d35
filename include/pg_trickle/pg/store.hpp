// The extension's own schema.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

inline constexpr const char* kStoreSchema = "pgtrickle_store";

// InvalidOid where the extension is not installed.
Oid store_schema();
Oid store_relation(const std::string& name);
// The one of that name, or if `arguments` are given, of those types too. InvalidOid if there is none.
Oid store_function(const std::string& name, const std::optional<std::vector<Oid>>& arguments = {});
// Owns definitions and buffers. Not whoever installed the extension, who may stop being a superuser.
Oid store_owner();
// execute_internal(), as that role. The statement must not write to, rewrite or truncate a table that a user
// can attach triggers or expressions to.
void execute_as_store_owner(const std::string& sql);
// Undoes whatever default privileges gave away.
void revoke_all(Oid relid);

}  // namespace pg_trickle::pg
