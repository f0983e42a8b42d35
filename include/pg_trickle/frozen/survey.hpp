// Goes through the pending changes, and decides how the rows that freeze now are to be found.
//
// Rows that met the condition at the last watermark are frozen. Those that meet it only at the new one are
// *freezing*, and a change is *late* for one that had frozen by the change's time. Without late changes they
// are refreshed as any other row. Otherwise they are
//
//   filtered  The late changes are kept out of the source's delta. That takes rules that add up, and is the
//             only way that works without the rows of a partition that went late.
//   derived   They are left out of the delta, and derived from the sources as they were (past.hpp).
//   guessed   Neither can be done, since a gap hides changes.
//
// A *closing* is a change that itself makes a row meet the condition. Its row is derived in the same way. A
// frozen row then *shadows* any row with its key that the sources give later.
#pragma once

#include "pg_trickle/frozen/past.hpp"

namespace pg_trickle::frozen {

struct Survey {
  // Unless it `is_refresh`, it is as of the active snapshot.
  Survey(Past& past, bool is_refresh);
  // A Rebuild's changes are looked for in the buffers.
  void run(const refresh::Work& work);
  // The deltas have been given up.
  void note_recompute();
  void doubt(Period rows);
  // The rows that no delta or recompute decides.
  [[nodiscard]] Periods left_alone() const { return {up_to(period.from), guessed, derived}; }
  // Whether closings must be looked for in the present rows of the sources.
  [[nodiscard]] bool closes_by_state() const;

  Past& past;
  bool is_refresh;
  Period period;  // from the last watermark to the new one
  bool shadows;

  Period filtered{}, derived{}, guessed{};
  Period doubted{};
  bool filters_lost_rows = false;
  bool undisturbed = false;      // no late change is known to concern a freezing row
  bool unseen_closings = false;  // the changes do not show them
  bool reports_guess = true;
  bool rebuilds = false;
  bool knows_erasures = true;
  // Changes that the sources show, and the buffers do not yet.
  bool in_flight = false;    // this transaction's
  std::set<Oid> unstored{};  // those that these IMMEDIATE tables have pending
};

// Whether the table's sources may have lost rows wholesale since its last refresh, as to retention.
bool may_have_lost_rows(const Compiled& compiled);

}  // namespace pg_trickle::frozen
