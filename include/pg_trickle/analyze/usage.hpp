// What running a query as a role may read and call: through views, policies, domains and functions' bodies.
// A body in text is judged by its names, which are resolved as the server would. Takes no locks.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::analyze {

struct Usage {
  std::set<Oid> tables;
  // Those whose policies apply only because row security is forced on their owner.
  std::set<Oid> forced;
  std::set<Oid> functions;    // users' own
  bool has_sql_code = false;  // one of those, or a cast to json, is not in C

  // A lesser role is one without the privileges of the role that runs the query. These are the lesser roles
  // whose view, policy or domain makes use of those privileges, each with such an object's description.
  std::map<Oid, std::string> authors;
  // The relations of lesser roles. To replace such a view or policy takes a lock on one.
  std::set<Oid> lesser_relations;
};

// For a view or a materialized view.
std::shared_ptr<const Usage> usage_of(Oid view, Oid role, const std::string& search_path);

}  // namespace pg_trickle::analyze
