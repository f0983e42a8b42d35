// The intake: a database's buffer for transactions that change several sources, each as one row. It is
// logged, lies in the default tablespace, and is short-lived: what a reader still needs of a retired segment
// is moved to its source's own buffer. Writers can always do without it.
//
// In the registry it is the capture of kIntake, where the transaction that seals a segment is the one that
// has moved its entries.
#pragma once

#include "pg_trickle/capture/entry.hpp"
#include "pg_trickle/capture/target.hpp"
#include "pg_trickle/pg/lock.hpp"

namespace pg_trickle::capture {

// These two raise errors the server's way.
bool may_use_intake(const Target& target);
// False if the intake is missing, locked or full, or its disk is.
bool append_to_intake(std::span<const Entry> entries);

// Keeps the intake's entries from vanishing while it lasts, and makes a new snapshot the active one. To that
// snapshot, each entry is either in one of segments() or among the rows moved to its source's buffer.
class IntakeView {
 public:
  IntakeView();
  [[nodiscard]] const std::vector<Oid>& segments() const { return unmoved_; }

 private:
  pg::ReadLocks locks_;
  std::vector<Oid> unmoved_;
  std::optional<pg::UseSnapshot> latest_;
};

// Of each source, the frontiers that its entries must be kept for. One that is left out keeps them all.
using Retained = std::map<SourceId, std::vector<Frontier>>;
using FindRetained = Retained (*)(const std::set<SourceId>&);
// These two need the intake's Capture lock, and a transaction each.
// Seals the retired segments whose writers have ended.
void drain_intake(Capture& intake, FindRetained retained);
// Truncates the sealed segments, or unless it is to `keep` them, drops them.
void empty_intake(Capture& intake, bool keep);

}  // namespace pg_trickle::capture
