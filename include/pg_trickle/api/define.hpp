// Creating and redefining stream tables, as the calling user.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::api {

// Makes the table and stores its definition; activate() must follow.
void create(RangeVar* name, Query* query, catalog::Definition& definition);
// Checks the plan, tells the user what to expect of it, and with `fill` refreshes the table.
void activate(const catalog::Definition& definition, bool fill);
// Moves the stream table from `old` to `wanted`, and to `query` if that is not null.
void redefine(const catalog::Definition& old, catalog::Definition wanted, Query* query, bool fill);
// The query as the server prints it, with every name qualified.
std::string query_text(const catalog::Definition& definition);

// columns.cpp
struct OutputColumn {
  std::string name;
  std::string type;
  bool operator==(const OutputColumn&) const = default;
};
std::vector<OutputColumn> columns_of(Query* query);
std::vector<OutputColumn> columns_of(Oid relid);
// Gives the table these columns, keeping what users have attached to those that it had already.
void reshape(Oid table, const std::vector<OutputColumn>& wanted);

// explain.cpp
std::vector<std::string> index_advice(const refresh::Compiled& compiled);

}  // namespace pg_trickle::api
