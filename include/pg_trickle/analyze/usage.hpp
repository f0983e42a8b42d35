// What running a query as a role may read and call: through views, policies, domains and functions' bodies.
// A body in text is judged by its names, which are resolved as the server would. Takes no locks.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::analyze {

// A relation, type, function or operator, after its catalog.
using OwnedObject = std::pair<Oid, Oid>;
// InvalidOid if it is gone.
Oid owner_of(OwnedObject object);

struct Usage {
  std::set<Oid> tables;
  // Those whose policies apply only because row security is forced on their owner.
  std::set<Oid> forced;
  std::set<Oid> functions;    // users' own
  bool has_sql_code = false;  // one of those, or a cast to json, is not in C

  // The views, tables (for their policies), domains and functions (for their defaults) that make use of the
  // privileges of the role that runs the query, each with the description of what does.
  std::map<OwnedObject, std::string> authored;
  // The relations of roles without those privileges. To replace such a view or policy takes a lock on one.
  std::set<Oid> lesser_relations;
};

// For a view or a materialized view.
std::shared_ptr<const Usage> usage_of(Oid view, Oid role, const std::string& search_path);

}  // namespace pg_trickle::analyze
