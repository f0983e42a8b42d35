// Runs a stream table's stages as a refresh does, but each delta goes into an overlay, and nothing is
// written.
#pragma once

#include "pg_trickle/frozen/keys.hpp"
#include "pg_trickle/immediate/backlog.hpp"

namespace pg_trickle::immediate {

// The bytes that one fold's overlays may take.
int64 room_for_fold();

// Adds the backlog to the stages' `overlays`, which are those of the context, on the active snapshot. It
// needs the owner's role and a sub-transaction, and throws Unfoldable.
void fold(refresh::Compiled& compiled, Backlog& backlog, refresh::Overlays& overlays);

// An overlay that is right for the rows that freeze in `period`, though they have lost a partition since.
// Null unless a refresh would filter their changes. Call it as the owner.
std::shared_ptr<const Overlay> fold_filtered(refresh::Compiled& compiled, frozen::Period period);

}  // namespace pg_trickle::immediate
