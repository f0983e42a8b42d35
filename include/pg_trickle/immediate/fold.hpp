// Runs a stream table's stages as a refresh does, but each delta goes into an overlay, and nothing is
// written.
#pragma once

#include "pg_trickle/immediate/backlog.hpp"
#include "pg_trickle/refresh/frozen_keys.hpp"

namespace pg_trickle::immediate {

// The stream table's overlay, on the active snapshot. It needs a sub-transaction, and throws Unfoldable.
std::shared_ptr<const Overlay> fold(refresh::Compiled& compiled, const Backlog& backlog);

// An overlay that is right for the rows that freeze in `period`, though they have lost a partition since.
// Null unless a refresh would sift their changes. Call it as the owner.
std::shared_ptr<const Overlay> fold_sifted(refresh::Compiled& compiled, refresh::Period period);

// The stream table that the innermost fold is for, or InvalidOid.
Oid table_being_folded();
// Null unless that fold has passed this stage. Later stages then read it through the result.
std::shared_ptr<const Overlay> overlay_of_stage(Oid table);

}  // namespace pg_trickle::immediate
