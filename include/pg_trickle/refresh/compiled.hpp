// A definition made ready to run, cached per process within the budget.
#pragma once

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/pg/session.hpp"
#include "pg_trickle/refresh/saved_plans.hpp"
#include "pg_trickle/state/state.hpp"

namespace pg_trickle::refresh {

using state::State;

// Acts as the table's owner on a connection of their own, under its pinned settings and the planner settings
// that suit deltas.
class AsOwner {
 public:
  explicit AsOwner(const catalog::Definition& definition);

 private:
  pg::SessionOf session_;
  pg::RunAs owner_;
  pg::LocalSettings settings_;
};

class Compiled {
 public:
  catalog::Definition definition;
  Oid owner = InvalidOid;
  analyze::Analysis analysis;
  std::shared_ptr<const analyze::Dependencies> dependencies;
  state::Needs needs;
  int64 layout = 0;
  bool reads_whole = false;  // a small change can make some stage read a whole group or input

  // Set by reconcile(), with the stream table last.
  std::vector<Oid> stage_tables;
  std::vector<Oid> row_indexes;
  int64 storage = 0;  // as in State; the numbers of the files are simply added to the rest
  std::optional<pg::Watch> reconciled;
  std::optional<pg::Watch> located;  // those were set by locate_stages()
  // While changes are folded into a read, whose plans see stages through overlays and are kept apart.
  bool reading = false;
  SavedPlans saved_plans;

  [[nodiscard]] const delta::Plan& plan() const { return analysis.plan; }
  // A plan for one use. Needs an SPI connection.
  [[nodiscard]] SPIPlanPtr prepare(const std::string& sql, int options) const;
  // The saved plan for `name`, made from `sql` if there is none. Needs an SPI connection.
  SPIPlanPtr statement(const std::string& name, const std::function<std::string()>& sql);
  [[nodiscard]] int64 bytes() const;
};

// Locks the sources, without their partitions, and checks the owner's privileges if anything that bears on
// them has changed.
std::shared_ptr<Compiled> compile(const catalog::Definition& definition);
// Evicts the least recently used entries until the cache is within its ceiling.
void enforce_cache_budget();

}  // namespace pg_trickle::refresh
