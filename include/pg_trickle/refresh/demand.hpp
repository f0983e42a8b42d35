// What the stream tables need of each source's capture.
#pragma once

#include "pg_trickle/refresh/state.hpp"

namespace pg_trickle::refresh {

struct Demand {
  capture::Columns columns;
  bool active = false;  // some reader is not paused
  std::vector<State> readers;

  // Those that the buffer must keep rows for. Paused readers count until the capture has stopped.
  [[nodiscard]] std::vector<capture::Frontier> frontiers(const capture::Capture& capture) const;
};
using Demands = std::map<capture::SourceId, Demand>;

// Also forgets the states of tables that are gone.
Demands find_demands();
// Runs `discard` with the source's demand as it is once nobody can be joining its readers. Does nothing if
// that would mean waiting.
void discarding(capture::SourceId source,
                const std::function<void(capture::Capture&, const Demand&)>& discard);
// Stops capturing what nobody needs, as far as that takes no waiting.
void settle_captures(const Demands& demands);

}  // namespace pg_trickle::refresh
