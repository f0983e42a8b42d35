// How each source is captured, as rows of a ledger. One Capture serves all of the source's readers.
#pragma once

#include "pg_trickle/analyze/analyze.hpp"
#include "pg_trickle/capture/frontier.hpp"

namespace pg_trickle::capture {

using analyze::SourceId;
// Attribute numbers.
using Columns = std::set<int>;

// See intake.hpp.
inline constexpr SourceId kIntake{InvalidOid};

struct Segment {
  // Any other state is the transaction that saw the segment's last writer gone.
  enum State : int64 { Active = 0, Retired = -1, Free = -2 };
  Oid relid;
  int64 state;
  // A transaction that got its id after the retirement was published, so that all writers have lower ones.
  int64 closed_by = 0;

  [[nodiscard]] bool is_sealed() const { return state > 0; }
  // It takes no new writers, and still has its rows.
  [[nodiscard]] bool is_closed() const { return state == Retired || is_sealed(); }
  bool operator==(const Segment&) const = default;
};

// Since when a column has been captured. See start.cpp.
struct Start {
  int64 transaction;  // that validated it, or else that asked for it
  CommandId command;
  bool valid;
  bool operator==(const Start&) const = default;
};

inline int64 trigger_stamp(Oid trigger, TransactionId version) {
  return static_cast<int64>(uint64{trigger} << 32 | version);
}
inline Oid stamped_trigger(int64 stamp) { return static_cast<Oid>(static_cast<uint64>(stamp) >> 32); }

struct Capture {
  SourceId source;
  // By column. Column 0 stands for the rows themselves; without it the triggers do nothing.
  std::map<int, Start> since{};
  // In order. Each is a trigger's OID in the upper half, and the version of its catalog row in the lower.
  catalog::Integers triggers{};
  std::vector<Segment> segments{};  // oldest first
  int64 retired_bytes = 0;

  // One for each tablespace that the source lies in.
  [[nodiscard]] std::vector<Oid> active_segments() const;
  // The one that writers of `table` use; InvalidOid if there is none.
  [[nodiscard]] Oid active_segment(Oid table) const;
  [[nodiscard]] bool uses_trigger(Oid trigger) const;
  [[nodiscard]] bool records(const Columns& columns) const;
  [[nodiscard]] bool is_valid(const Columns& columns) const;
  [[nodiscard]] bool awaits_validation() const;
  // Whether every change to `columns` after `frontier` was captured, given that the triggers are in place.
  [[nodiscard]] bool covers(const Columns& columns, const Frontier& frontier) const;
};

std::optional<Capture> find_capture(SourceId source);
inline Capture find_or_new_capture(SourceId source) { return find_capture(source).value_or(Capture{source}); }
// For writers: false where that would wait for a lock.
bool try_find_capture(SourceId source, std::optional<Capture>& found);
// False from the moment that a segment is about to be recycled.
bool untouched_since(SourceId source, Snapshot snapshot);
// Without the intake.
std::vector<Capture> all_captures();
// These two need the source's Capture lock.
void save(const Capture& capture);
void forget(SourceId source);

// The tables that store the source's rows, and the partitioned ones among and above them.
std::vector<Oid> member_tables(SourceId source, LOCKMODE lock);

}  // namespace pg_trickle::capture
