// One append-only piece of a source's buffer. Its first page holds only a header row, so a segment that a
// crash has emptied can be told from one that was read and truncated.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::capture {

struct SegmentRow {
  // A Gap's payload is its cause. Any other value of `changes` is the number of source rows in the record
  // that this row completes.
  enum Kind : int32 { Continued = 0, Gap = -1, Header = -2 };

  int64 transaction;
  TimestampTz written;
  CommandId command;
  int32 changes;
};

// What fits in a page beside a SegmentRow.
inline constexpr size_t kMaxPayload =
    MaxHeapTupleSize - MAXALIGN(SizeofHeapTupleHeader) - sizeof(SegmentRow) - 8;

struct Storage {
  Oid tablespace;
  bool unlogged;
  auto operator<=>(const Storage&) const = default;
};

Oid create_segment(Oid source, Storage storage);
Storage storage_of(Oid segment);
void drop_segment(Oid segment);
// The caller holds the segment's exclusive lock, and knows that nobody needs its rows. Cannot be rolled back.
void empty_segment(Oid segment);
// Without the header.
int64 segment_bytes(Oid segment);

// Raises errors the server's way: call inside pg::call().
void append_row(Relation segment, int32 changes, std::string_view payload);

// Visits rows in the order written, until `visit` returns false. False if the segment has lost its rows.
bool read_segment(Oid segment, Snapshot snapshot,
                  const std::function<bool(const SegmentRow&, std::string_view)>& visit);

}  // namespace pg_trickle::capture
