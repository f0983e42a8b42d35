// What the stream tables need of each source's capture.
#pragma once

#include "pg_trickle/state/state.hpp"

namespace pg_trickle::maintenance {

struct Readers {
  capture::Columns columns;
  bool active = false;  // some reader is not paused
  std::vector<state::State> states;

  // Those that the buffer must keep rows for. Paused readers count until the capture has stopped.
  [[nodiscard]] std::vector<capture::Frontier> frontiers(const capture::Capture& capture) const;
};
using ReadersBySource = std::map<capture::SourceId, Readers>;

// Of every source, or `only` of some. Also forgets the states of tables that are gone.
ReadersBySource find_readers(const std::optional<std::set<capture::SourceId>>& only = {});
// Does nothing if someone else is changing the capture. The intake is made if it is missing.
void unless_busy(capture::SourceId source, const std::function<void(capture::Capture&)>& change);
// Runs `discard` with the source's readers as they are once nobody can be joining them. Does nothing if
// that would mean waiting.
void without_new_readers(capture::SourceId source,
                         const std::function<void(capture::Capture&, const Readers&)>& discard);
// Stops capturing what nobody needs, as far as that takes no waiting.
void narrow_captures(const ReadersBySource& all_readers);

}  // namespace pg_trickle::maintenance
