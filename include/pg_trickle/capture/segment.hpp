// One append-only piece of a source's buffer. Its first page holds only a header row, so a segment that a
// crash has emptied can be told from one that was read and truncated.
#pragma once

#include "pg_trickle/capture/entry.hpp"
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

Oid create_segment(Oid source, Storage storage);
Storage storage_of(Oid segment);
void drop_segment(Oid segment);
// The caller holds the segment's exclusive lock, and knows that nobody needs its rows. Cannot be rolled back.
void empty_segment(Oid segment);
// Without the header.
int64 segment_bytes(Oid segment);

// These two raise errors the server's way.
// In as few rows as they fit.
void write_entries(Relation segment, std::span<const Entry> entries);
// As far as this backend has seen.
int64 bytes_in_use(Relation segment);

// Visits the `wanted` entries in the order written, until `visit` returns false. It reads the rows that the
// active snapshot sees, and all of this transaction's own. `wanted` is asked first, under a page lock. False
// if the segment has lost its rows, or one of them is malformed.
using EntryTest = std::function<bool(const Entry&)>;
bool read_segment(Oid segment, const EntryTest& wanted, const EntryTest& visit);
bool has_header(Oid segment);

}  // namespace pg_trickle::capture
