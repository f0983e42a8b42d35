// The changes that a reader's snapshot sees and a stream table's stored rows, on that snapshot, lack.
#pragma once

#include "pg_trickle/capture/position.hpp"
#include "pg_trickle/refresh/assess.hpp"
#include "pg_trickle/refresh/costs.hpp"
#include "pg_trickle/refresh/overlay.hpp"
#include "pg_trickle/refresh/stages.hpp"

namespace pg_trickle::immediate {

using refresh::Overlay;
using refresh::Unfoldable;

// How far a fold has come.
struct Reached {
  std::optional<capture::Frontier> stored;  // that of the rows under its overlays
  capture::Position position;
};

// Works on the active snapshot, and throws Unfoldable where a read cannot go by deltas.
class Backlog {
 public:
  // `reader` is a statement that has not begun to run, or null. If the stored rows are still those of an
  // `earlier` fold, which the snapshot must follow, it has only the changes since. With
  // `despite_withdrawals`, the changes say nothing of the rows that left with a partition.
  Backlog(refresh::Compiled& compiled, const EState* reader,
          const std::optional<Reached>& earlier = std::nullopt, bool despite_withdrawals = false);

  [[nodiscard]] bool goes_on() const { return goes_on_; }
  // Adds what an IMMEDIATE source has pending itself, less what the earlier fold had of that.
  void add_upstream(int source, const std::shared_ptr<const Overlay>& before,
                    const std::shared_ptr<const Overlay>& now);

  // As numbered in the plan.
  [[nodiscard]] std::vector<int> changed_sources() const;
  [[nodiscard]] int64 changes_to(int source) const { return changes_.at(source); }
  // A filter has left it so many.
  void keep(int source, int64 changes);
  [[nodiscard]] refresh::ChangeSize size() const;

  // Nothing keeps the buffers for a reader, so call this after the last use of `work`.
  void require_retained() const;
  // Once it is folded. `tables` are those whose changes bear on it.
  [[nodiscard]] Reached reached(std::vector<Oid> tables) const;
  [[nodiscard]] bool can_go_on() const { return can_go_on_; }

  refresh::Work work;

 private:
  void add_source(int number, const EState* reader, bool despite_withdrawals);
  void add_own_changes(const capture::Position& earlier);
  void add(int source, std::unique_ptr<changes::ChangeSource> more);

  refresh::Compiled& compiled_;
  state::State state_;
  refresh::Assessment assessment_;
  std::map<int, int64> changes_;
  bool goes_on_;
  bool can_go_on_;
};

// In the planner's units, and without what any fold costs.
Cost cost_of_folding(const refresh::Compiled& compiled, int64 changes);

}  // namespace pg_trickle::immediate
