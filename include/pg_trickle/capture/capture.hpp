// How a source is captured. One Capture serves all of the source's readers.
#pragma once

#include "pg_trickle/analyze/analyze.hpp"
#include "pg_trickle/capture/frontier.hpp"

namespace pg_trickle::capture {

using analyze::SourceId;
using Columns = std::set<int>;

struct Segment {
  // Any other state is the transaction that saw the segment's last writer gone.
  enum State : int64 { Active = 0, Retired = -1, Free = -2 };
  Oid relid;
  int64 state;
};

struct Capture {
  SourceId source;
  // The transaction since which every change to a column has been captured. Column 0 stands for the rows
  // themselves; without it the triggers do nothing.
  std::map<int, int64> since{};
  catalog::Integers triggers{};
  int64 triggers_version = 0;
  std::vector<Segment> segments{};  // oldest first
  int64 retired_bytes = 0;

  [[nodiscard]] Oid active_segment() const;
  [[nodiscard]] bool has(const Columns& columns) const;
  // Whether every change to `columns` after `frontier` was captured, given that the triggers are in place.
  [[nodiscard]] bool covers(const Columns& columns, const Frontier& frontier) const;
};

// registry.cpp. Changes need the source's Capture lock.
std::optional<Capture> find_capture(SourceId source);
std::vector<Capture> all_captures();
void save(const Capture& capture);
void forget(SourceId source);

// triggers.cpp. A trigger's name says which source it is for: arguments would be copied for every statement.
inline constexpr std::string_view kTriggerPrefix = "pgtrickle_";
SourceId source_named_in(std::string_view trigger_name);
std::vector<Oid> member_tables(SourceId source, LOCKMODE lock);
// Whether the triggers are untouched since they were attached, and still the ones that the source needs.
bool triggers_in_place(const Capture& capture);
// The caller has locked writers out of every member table.
void place_triggers(Capture& capture);
// Drops what triggers no capture uses, where that needs no wait. True when none is left.
bool drop_stray_triggers();

// attach.cpp
// Starts or repairs the capture of `columns`. This locks writers out until commit, so call it last. Returns
// false, having changed nothing, if they could not be locked out at once.
bool attach(SourceId source, const Columns& columns);
// Whether the source is as `snapshot` saw it. Errs towards false rather than take long.
bool unchanged_since(SourceId source, Snapshot snapshot, bool maybe_written_by_us);

// buffer.cpp
struct Pending {
  int64 rows = 0;
  TimestampTz oldest = 0;
  bool gap = false;
};
Pending pending_changes(const Capture& capture, const Frontier& after, Snapshot snapshot);
// Visits the records visible in `snapshot` and not at `after`. False if they turned out incomplete.
bool read_records(const Capture& capture, const Frontier& after, Snapshot snapshot,
                  const std::function<void(std::string_view)>& visit);
bool buffer_intact(const Capture& capture);
int64 buffer_bytes(const Capture& capture);
bool wants_unlogged(SourceId source);
// Sends writers to an empty segment.
void rotate(Capture& capture);
// Whether a reader at `frontier` still needs the segment.
bool needs(const Frontier& frontier, const Segment& segment);
// Truncates the retired segments that none of `readers` needs. The caller holds the Retention lock.
void trim(Capture& capture, const std::vector<Frontier>& readers);

// recorder.cpp
// Makes every reader of the source rebuild once this transaction is visible to it.
void mark_gap(SourceId source);
// Call when this transaction has read buffers: a gap that it marked before then may have been consumed.
void note_buffers_read();

// target.cpp
void watch_captures();

// writer.cpp
void watch_writes();

}  // namespace pg_trickle::capture
