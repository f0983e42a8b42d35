// What becomes of rows that froze during a gap. Retention may have taken their source rows, or inserts may
// have added to them, so each is the stored or the recomputed row, whichever rests on more source rows.
#pragma once

#include "pg_trickle/refresh/past.hpp"

namespace pg_trickle::refresh {

struct Evidence {
  bool has_stages = false;   // they count the stored rows' source rows
  bool prefers_new = false;  // where the counts are equal
};

// Adds the period's rows to `to`. True if any stored row differed from the recomputed one.
bool guess_frozen_rows(Past& past, Period period, Evidence evidence, pg::RowStore& to);

}  // namespace pg_trickle::refresh
