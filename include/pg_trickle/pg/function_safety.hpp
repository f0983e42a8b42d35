// Whether a function may run for one role in another's session.
//
// A procedural language compiles a function once for each process, and resolves the names of its types under
// the search path of that moment. A role that got there first can thus have put a domain of its own into the
// function, whose check would run as whoever calls it next. And unless pg_temp comes last in a path, the
// session's temporary types come before all others.
//
// A function with a SET search_path that ends in pg_temp is safe from both, as a SECURITY DEFINER function
// must be. Any other is admitted only while neither can have happened in this process.
#pragma once

#include "pg_trickle/pg/error.hpp"

namespace pg_trickle::pg {

// The session in which we act for another role.
struct Host {
  Oid role = InvalidOid;
  std::vector<Oid> schemas;
};

// The search path, without the temporary schema.
std::vector<Oid> active_schemas();

// For a lookup that we do not make, by the executor or else by the server itself. True if its calls must be
// reported to note_use() and note_return().
bool note_lookup(Oid function, bool by_executor);
void note_use(const FmgrInfo& call, Oid role);
void note_return(const FmgrInfo& call);
bool has_been_used(Oid function);

// Call as it is entered, with its own settings in force. Returns why it must not run for `role`, if so.
std::optional<Error> admit_function(const FmgrInfo& call, Oid role, const Host& host);
// Whether any function has been refused. The process is then of no more use as a worker.
bool has_refused_function();

}  // namespace pg_trickle::pg
