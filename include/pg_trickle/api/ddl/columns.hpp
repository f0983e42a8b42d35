// A stream table's columns.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

struct OutputColumn {
  std::string name;  // quoted
  std::string type;
  std::string plain_name{};
  bool operator==(const OutputColumn&) const = default;
};
std::vector<OutputColumn> columns_of(Query* query);
std::vector<OutputColumn> columns_of(Oid relid);
// For DDL of a user's own on a stream table.
[[noreturn]] void refuse_reshaping(Oid table);

// A failed concurrent build leaves an index that no query uses. A rewrite of the table would build it again,
// and fail as that did.
void drop_invalid_indexes(Oid table);

// These act as the table's owner. The first two change only types; `wanted` has the table's names, in order.
// The rows are converted by assignment casts.
void cast_columns(Oid table, const std::vector<OutputColumn>& wanted);
void empty_and_retype(Oid table, const std::vector<OutputColumn>& wanted);
// The names, unquoted, of the columns that reshape() would drop, if only to add them again.
std::set<std::string> displaced_columns(Oid table, const std::vector<OutputColumn>& wanted);
// Gives the table these columns, keeping what users have attached to those that it had already.
// It must be empty unless it is to `keep_rows`, whose values then go by their columns' names. `execute`
// decides whether users' event triggers hear of it.
void reshape(Oid table, const std::vector<OutputColumn>& wanted, bool keep_rows,
             void (*execute)(Oid role, const std::string& sql));
// Throws if a key, view, policy or stored row of its type stands in the way of reshape(). Takes no lock.
void check_reshaping(Oid table, const std::vector<OutputColumn>& wanted);

struct Attachment {
  std::string statement;
  Oid grantor;  // of a grant that the owner did not make
  bool operator==(const Attachment&) const = default;

  // Attaches it to `table`, which now has the relation's name.
  void restore(Oid table, Oid role) const;
  // The same for a table of that name in another schema, if it bears on how rows are stored or checked.
  void copy_to(Oid table) const;
};

// In an order in which they can be restored. Like pg_dump, it leaves out invalid indexes.
std::vector<Attachment> attachments(Oid relid);

}  // namespace pg_trickle::api
