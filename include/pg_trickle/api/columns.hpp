// A stream table's columns.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

struct OutputColumn {
  std::string name;
  std::string type;
  bool operator==(const OutputColumn&) const = default;
};
std::vector<OutputColumn> columns_of(Query* query);
std::vector<OutputColumn> columns_of(Oid relid);
// Gives the table these columns, keeping what users have attached to those that it had already.
void reshape(Oid table, const std::vector<OutputColumn>& wanted);

}  // namespace pg_trickle::api
