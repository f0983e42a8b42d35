// The stream table that would answer an application's query.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::api {

// The query needs the value of a parameter.
struct UnkeyedParameter : pg::Error {
  using Error::Error;
};

struct Proposal {
  Query* level;     // the part of the application's query that the table is for, with its readers' policies
  std::string sql;  // the table's query
  std::string name_stem;
  bool is_copy = false;  // of some columns of one table
  // What follows the table's name in CREATE INDEX, and its columns' positions; empty if none would help.
  std::string index{};
  std::vector<AttrNumber> index_columns{};
  const char* index_method = "btree";
  // For a table whose groups the reader must add up, the value that could not become a key.
  Node* obstacle = nullptr;
};

// Throws an error that names the parameter or policy. It must be of the latest proposal.
[[noreturn]] void refuse_obstacle(Node* obstacle);

// These take what parse_with_parameters() gave, and lock the query's tables.
// With its views expanded, and under the policies that a reader other than the tables' owner has.
Query* as_readers_see_it(Query* query);
// Throws an error that names the parameter or policy that cannot become a key.
Proposal propose(Query* query);
// The tables in what as_readers_see_it() gave, each once, in the query's order.
std::vector<Oid> sources_of(Query* expanded);
// The same tables, each as often as it is named.
size_t count_tables(Query* expanded);
// One of them whose policies apply to `role`, so that a stream table of that role could not hold all rows; or
// InvalidOid.
Oid source_restricted_for(Oid role, Query* expanded);

}  // namespace pg_trickle::api
