// A stream table's query, from the server's analysed form to a plan.
#pragma once

#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/delta/plan.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::analyze {

// A table with its partitions and children, or with `only` without them.
struct SourceId {
  Oid relid = InvalidOid;
  bool only = false;
  auto operator<=>(const SourceId&) const = default;

  [[nodiscard]] int64 code() const { return int64{relid} * 2 + (only ? 1 : 0); }
  static SourceId from_code(int64 code) { return {static_cast<Oid>(code / 2), code % 2 != 0}; }
};

struct Analysis {
  delta::Plan plan;
  std::vector<SourceId> sources;  // as numbered in the plan
  // A source that the owner may read but not capture.
  Oid lacks_trigger_privilege = InvalidOid;
  // What the query uses without a recorded dependency: the columns of whole rows, and text search.
  Dependencies implicit;
  bool ordered = false;          // ends in an ORDER BY that has no effect
  bool order_dependent = false;  // the query's own result can depend on the order of rows
};

// Plans a query, whose views and policies are expanded and whose tables are locked, for the current user,
// whose privileges it checks. `sql` gives the same rows, for a plan that is one recompute. With `whole` set
// it is that anyway, for that reason.
Analysis analyze(Query* rewritten, const std::string& sql, const std::vector<std::string>& output_names,
                 const std::string& whole);
// The same for a view's query. Locks what it reads.
Analysis analyze(Oid view, const std::vector<std::string>& output_names, const std::string& whole);

// Only a statement made by Compiled::statement() may run it.
std::string select_from_view(Oid view);

// Names what the query's text would lose under the present search path; empty if nothing.
std::string lost_in_print(Query* query);

}  // namespace pg_trickle::analyze
