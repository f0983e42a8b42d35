// Tells whether two snapshots see the same changes to some tables, without a look at any buffer.
#pragma once

#include "pg_trickle/capture/entry.hpp"
#include "pg_trickle/capture/registry.hpp"

namespace pg_trickle::capture {

// Call while preloading.
void reserve_last_writers();
// These two raise errors the server's way, and must come before the transaction commits.
// For a transaction that has put an entry in a source's buffer.
void note_writer(Oid source, int64 transaction);
// For this one, if it changes the state of a stream table or a source by anything but rows.
void note_alteration(Oid table);

// What one of this session's snapshots sees of the changes to `tables`, which are sources and stream tables.
class Position {
 public:
  Position(Snapshot snapshot, std::vector<Oid> tables);
  [[nodiscard]] const std::vector<Oid>& tables() const { return tables_; }

  // These are for a position that has just been made, and an `earlier` one of the same tables.
  [[nodiscard]] bool equals(const Position& earlier) const;
  // Whether it sees all that the other does, and the next two can tell the rest.
  [[nodiscard]] bool follows(const Position& earlier) const;
  // The rest is what the buffers have after this frontier, and these entries.
  [[nodiscard]] Frontier frontier() const;
  [[nodiscard]] std::vector<Entry> own_entries_since(const Position& earlier) const;

 private:
  [[nodiscard]] bool sees(int64 transaction) const;
  // Of the other transactions, up to `newest`.
  [[nodiscard]] bool sees_no_more_than(const Position& other, int64 newest) const;
  [[nodiscard]] bool has_own_changes_of(const Position& earlier) const;

  std::vector<Oid> tables_;
  int64 first_unstarted_;
  std::vector<int64> running_;  // sorted
  int64 own_;                   // or 0
  CommandId command_;
  bool has_own_changes_ = false;
  bool sees_own_changes_;  // all of them
  bool is_certain_;        // each is recorded as soon as it can be seen
  uint64 epoch_;
  uint64 journaled_;
};

}  // namespace pg_trickle::capture
