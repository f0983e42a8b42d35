// A foreign key to an IMMEDIATE table would be checked against its stored rows, which no reader sees.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Each as "name on table".
std::vector<std::string> foreign_keys_to(Oid table);
// For a table that is to become IMMEDIATE.
void refuse_foreign_keys_to(Oid table);
// For any constraint that has just been created.
void check_new_foreign_key(const FormData_pg_constraint& constraint);

}  // namespace pg_trickle::api
