// Which IMMEDIATE tables a refresh reads as they are stored.
//
// Capture sees the stored rows, so a table that follows another by deltas must rest on those. Any other read
// during a refresh, as by a function, is current.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

// While it lasts, statements see the stored rows of `table`. They see those of `sources` until another
// begins.
class StoredRows : pg::Scope {
 public:
  explicit StoredRows(Oid table, std::set<Oid> sources = {});
  ~StoredRows();

  static bool include(Oid table);
  // Its rows and stages may then be halfway through a refresh.
  static bool is_in_hand(Oid table);

 private:
  static inline const StoredRows* innermost = nullptr;
  Oid table_;
  std::set<Oid> sources_;
  const StoredRows* outer_;
};

// The sources whose captured changes some stage takes as a delta.
std::set<Oid> sources_followed(const Compiled& compiled);
// Whether the table is IMMEDIATE, and a refresh for `owner` leaves its stored rows behind its current ones,
// because it or a table above it is paused or somebody else's.
bool is_left_behind(Oid table, Oid owner);

}  // namespace pg_trickle::refresh
