// Row security on a stream table's sources can go wrong in two ways.
//
// Their policies do not apply to the stream table's readers, so it needs policies of its own. And FORCE ROW
// LEVEL SECURITY, which is meant for an application that connects as its tables' owner, reaches that role's
// stream tables too. Under a policy on the session's tenant it would empty them.
#pragma once

#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/context.hpp"

namespace pg_trickle::refresh {

// A table with row security whose rows reach this one, which has none; or InvalidOid. Locks nothing.
Oid exposed_source(const catalog::Definition& definition);
// If there is such a table, enables row security and says so. Call after the fill, if there is one.
void protect_rows(const catalog::Definition& definition,
                  void (*execute)(Oid, const std::string&) = pg::execute_internal);

// Lasts for one run of the query or its deltas, on the active snapshot, and sees which tables its functions
// open. It refuses row security that has been forced since the last refresh, or that hides all of a source
// from a table that is derived afresh; and a protected table that the query was not known to read. A repair
// accepts all.
class RowSecurityCheck {
 public:
  // With `is_defining`, the caller sees to protect_rows().
  explicit RowSecurityCheck(const Compiled& compiled, bool is_defining = false);

  // Call before the rows are shown or the state is saved.
  void finish() const;
  // For a refresh, after that.
  void remember(bool was_rebuild) const;

  // For the executor's hook, while a confined function runs.
  static void observe(const PlannedStmt& statement);

 private:
  void require_accepted(const std::set<Oid>& forced) const;

  const Compiled& compiled_;
  bool is_defining_;
  std::set<Oid> opened_;
  std::set<Oid> forced_;  // among those
  InContext context_{{.security = this}};
};

}  // namespace pg_trickle::refresh
