// The changes that a reader's snapshot sees and a stream table's stored rows, on that snapshot, lack.
#pragma once

#include "pg_trickle/changes/change_source.hpp"
#include "pg_trickle/immediate/overlay.hpp"
#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::immediate {

// Works on the active snapshot, and throws Unfoldable where deltas cannot be trusted.
class Backlog {
 public:
  // `reader` is a statement that has not begun to run, or null. With `despite_withdrawals`, the changes
  // say nothing of the rows that left with a partition.
  Backlog(refresh::Compiled& compiled, const EState* reader, bool despite_withdrawals = false);

  // Adds what an IMMEDIATE source has pending itself.
  void add_upstream(int source, std::shared_ptr<const Overlay> overlay);
  // Nothing keeps the buffers for a reader, so call this after the last use of sources().
  void require_retained() const;

  // Those that changed, as numbered in the plan.
  [[nodiscard]] const std::map<int, std::unique_ptr<changes::ChangeSource>>& sources() const {
    return sources_;
  }
  [[nodiscard]] int64 changes() const { return changes_; }
  // Whether the query would be cheaper.
  [[nodiscard]] bool is_long() const { return is_long_; }

 private:
  void require_sound_stages();
  void look_at_source(int number, const EState* reader, bool despite_withdrawals);
  [[nodiscard]] bool is_covered(capture::SourceId source,
                                const std::optional<capture::Capture>& capture) const;

  refresh::Compiled& compiled_;
  state::State state_;
  std::map<int, std::unique_ptr<changes::ChangeSource>> sources_;
  int64 changes_ = 0;
  bool is_long_ = false;
};

}  // namespace pg_trickle::immediate
