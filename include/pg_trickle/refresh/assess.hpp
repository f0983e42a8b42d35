// What a stream table's stored rows lack on the active snapshot: the changes to its sources, or a rebuild.
// Refreshes, reads and status all ask here. It writes nothing, and locks no user's table.
#pragma once

#include "pg_trickle/changes/change_source.hpp"
#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

struct Assessment {
  struct Source {
    std::optional<capture::Capture> capture;
    bool is_started = false;
    bool is_valid = false;                        // no writer is left that could go unrecorded
    std::unique_ptr<changes::Changes> changes{};  // null if the buffer was not read
    capture::Pending pending{};
  };

  std::optional<catalog::Gap> gap;  // the first that was found
  std::map<capture::SourceId, Source> sources{};
};

// Which of them to read. With None, the sources are not looked at.
enum class Buffers { None, UntilGap, DespiteGaps };

Assessment assess(const Compiled& compiled, const State& state, Buffers read = Buffers::UntilGap);
// Without analysing the query, and so without noticing that it would now be cut into other stages.
Assessment assess(const catalog::Definition& definition, const State& state);

// Logical replication fires no statement trigger, so it writes past the guard.
bool is_subscribed(Oid table);

}  // namespace pg_trickle::refresh
