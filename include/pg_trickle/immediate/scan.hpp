// The plan node that gives an IMMEDIATE table's current rows: those of an ordinary scan below it that the
// overlay does not hide, and then those that the overlay adds. It tests every condition itself, so that none
// is evaluated on a hidden row.
#pragma once

#include "pg_trickle/pg/server.hpp"

extern "C" {
#include <nodes/extensible.h>
}

namespace pg_trickle::immediate {

// To keep an index's order, the two halves are separate nodes whose rows are merged.
enum class Part : Oid { Whole, Stored, Unstored };

// The lists in the plan's `custom_private`. All but the conditions and the key sets are of OIDs.
enum class Field {
  Part,
  Operators,   // the operator and collation of each key
  Conditions,  // from safe_conditions()
  Sources,     // those that the plan locks
  KeySets,     // from plan_key_sets()
};
inline List* field_of(const Plan* scan, Field field) {
  return static_cast<List*>(list_nth(castNode(CustomScan, scan)->custom_private, static_cast<int>(field)));
}

// A key is an equality among the conditions, whose two sides stand in `custom_exprs`, the row's first. The
// values of the safe conditions follow.
// The scan below has all of the table's columns, and then the ctid.
extern const CustomScanMethods kScanMethods;

// In words, why one of the statement's scans has found that no fold serves it; empty if none has. Each knows
// that once it has been initialised, unless its key is yet to come, as from a nested loop.
std::string why_it_runs_query(const EState* statement);
// Makes the statement's scans of the table find that out now, without the keys that are yet to come.
void fold_without_keys(const EState* statement, Oid table);

}  // namespace pg_trickle::immediate
