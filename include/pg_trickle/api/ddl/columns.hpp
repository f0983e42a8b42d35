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

// These act as the table's owner. The first two change only types; `wanted` has the table's names, in order.
// The rows are converted by assignment casts.
void cast_columns(Oid table, const std::vector<OutputColumn>& wanted);
void empty_and_retype(Oid table, const std::vector<OutputColumn>& wanted);
// The names, unquoted, of the columns that reshape() would drop, if only to add them again.
std::set<std::string> displaced_columns(Oid table, const std::vector<OutputColumn>& wanted);
// Gives the table these columns, keeping what users have attached to those that it had already.
// It is emptied unless it is to `keep_rows`, whose values then go by their columns' names.
void reshape(Oid table, const std::vector<OutputColumn>& wanted, bool keep_rows);

struct Attachment {
  std::string statement;
  Oid grantor;  // of a grant that the owner did not make
  bool operator==(const Attachment&) const = default;

  // Attaches it to `table`, which now has the relation's name.
  void restore(Oid table, Oid role) const;
};

// In an order in which they can be restored.
std::vector<Attachment> attachments(Oid relid);

}  // namespace pg_trickle::api
