// One append-only piece of a source's buffer. Its first page holds only a header row, so a segment that a
// crash has emptied can be told from one that was read and truncated.
#pragma once

#include "pg_trickle/capture/entry.hpp"
#include "pg_trickle/capture/frontier.hpp"
#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::capture {

// What a row that fills a page can hold.
inline constexpr size_t kMaxPayload = MaxHeapTupleSize - MAXALIGN(SizeofHeapTupleHeader) - 8;
// A larger record is cut into pieces.
inline constexpr size_t kMaxRecord = kMaxPayload - kMaxEntryHeader;

struct Storage {
  Oid tablespace;
  bool unlogged;
  auto operator<=>(const Storage&) const = default;
};

inline constexpr Storage kIntakeStorage{InvalidOid, false};

// A writer's lock on a segment. It is weaker than usual, so as not to conflict with the SHARE of REINDEX.
inline constexpr LOCKMODE kAppendLock = RowShareLock;
bool has_writers(Oid segment);
bool is_segment_name(std::string_view name);

Oid create_segment(Oid source, Storage storage);
Storage storage_of(Oid segment);
void drop_segment(Oid segment);
// Takes the exclusive lock, unless that would mean waiting, which would hold up writers.
bool try_lock_segment(Oid segment);
// The caller holds that lock, and knows that nobody needs its rows. Cannot be rolled back.
void empty_segment(Oid segment);
// Without the header.
int64 segment_bytes(Oid segment);

// About as many as they take in a segment.
inline int64 bytes_needed(std::span<const Entry> entries) {
  int64 bytes = SizeofHeapTupleHeader + kMaxEntryHeader;
  for (const Entry& entry : entries) bytes += std::ssize(entry.record);
  return bytes;
}

// These two raise errors the server's way.
// In as few rows as they fit. Without a time, each keeps its own.
void write_entries(Relation segment, std::span<const Entry> entries, std::optional<TimestampTz> written);
// As far as this backend has seen.
int64 bytes_in_use(Relation segment);

using EntryTest = std::function<bool(const Entry&)>;

// The entries to look for. A malformed row counts as an Unreadable entry, of any source.
struct Wanted {
  EntryTest test;  // asked under a page lock
  std::optional<int64> source{};
  // For the intake, whose rows have one writer each: those that this has seen need not be decoded. The others
  // are remembered for the next reader. It needs a source.
  const Frontier* unseen_by = nullptr;
};

// Visits them in the order written, until `visit` returns false. It reads the rows that the active snapshot
// sees, and all of this transaction's own. False if the segment has lost its rows.
bool read_segment(Oid segment, const Wanted& wanted, const EntryTest& visit);
// Frees what is remembered of the intake's other segments.
void forget_pages_but_of(const std::vector<Oid>& segments);
// Whether the segment is whole, and `test` holds for none of those entries.
bool has_no_entry(Oid segment, const EntryTest& test);
bool has_header(Oid segment);

}  // namespace pg_trickle::capture
