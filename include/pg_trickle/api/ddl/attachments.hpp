// What users have attached to a relation: indexes, constraints, grants, comments, and options for storage
// and statistics.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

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
