// A definition made ready to run, cached per process within the budget.
#pragma once

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/refresh/plans.hpp"
#include "pg_trickle/state/state.hpp"

namespace pg_trickle::delta {
struct Relevance;
}

namespace pg_trickle::refresh {

using state::State;

// Of one stage. See optional_indexes.hpp.
struct OptionalIndexes {
  bool exist = false;
  int64 loss = 0;      // what they have lately cost beyond what they saved
  int64 patience = 1;  // how many times the cost of building them that may grow to
};

// The relations that hold a plan's stages, with the stream table last. See reconcile.hpp.
struct Storage {
  std::vector<Oid> tables;
  std::vector<Oid> row_indexes;
  std::map<size_t, OptionalIndexes> optional_indexes;
  int64 version = 0;  // as in State; the numbers of the files are simply added to the rest
  std::optional<pg::Watch> reconciled;
  std::optional<pg::Watch> located;

  [[nodiscard]] bool is_known() const {
    return (reconciled && reconciled->is_current()) || (located && located->is_current());
  }
};

struct Compiled {
  catalog::Definition definition;
  Plans plans;
  Oid owner = InvalidOid;
  analyze::Analysis analysis{};
  std::shared_ptr<const analyze::Dependencies> dependencies{};
  state::Needs needs{};
  std::set<Oid> followed{};  // the sources whose captured changes some stage takes as a delta
  int64 layout = 0;
  bool reads_whole = false;  // a small change can make some stage read a whole group or input
  Storage storage{};
  // By the outputs that the conditions of a read test.
  std::map<std::vector<delta::ColumnList>, std::shared_ptr<const delta::Relevance>> relevance{};
  // What the planner has lately expected of the query, by the columns that a read's conditions test.
  struct KeyedCost {
    Cost cost = 0;
    int reads_left = 0;  // until it is asked again
  };
  std::map<std::vector<std::vector<AttrNumber>>, KeyedCost> keyed_costs{};

  [[nodiscard]] const delta::Plan& plan() const { return analysis.plan; }
};

// Locks the sources, without their partitions, and checks the owner's privileges if anything that bears on
// them has changed.
std::shared_ptr<Compiled> compile(const catalog::Definition& definition);
// Evicts the least recently used entries until the cache is within its ceiling.
void enforce_cache_budget();

}  // namespace pg_trickle::refresh
