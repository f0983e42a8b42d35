// The statements of a read that take its conditions: the table's query above all.
#pragma once

#include "pg_trickle/immediate/conditions.hpp"
#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::immediate {

// One that is planned, and ready to run on the active snapshot. It needs the owner's role and an SPI
// connection.
class OpenQuery : pg::Scope {
 public:
  OpenQuery(refresh::Compiled& compiled, const std::string& sql, const ConditionPrinter& conditions,
            bool keep_plan);
  ~OpenQuery();

  [[nodiscard]] Cost cost() const;
  [[nodiscard]] TupleDesc columns() const { return portal_->tupDesc; }
  // With `columns` set, the rows are checked against those.
  void run(Tuplestorestate* rows, TupleDesc columns = nullptr);

 private:
  Portal portal_ = nullptr;
};

// Adds the rows that meet the conditions to `rows`, with the table's live `columns`. Returns the planner's
// cost.
Cost run_query(Relation relation, Snapshot snapshot, const Conditions& conditions, TupleDesc columns,
               Tuplestorestate* rows);
// What that would return. It needs what an OpenQuery does.
Cost cost_of_query(refresh::Compiled& compiled, const Conditions& conditions);
// A guess from the sizes of the sources.
Cost cost_of_whole_query(const refresh::Compiled& compiled);

}  // namespace pg_trickle::immediate
