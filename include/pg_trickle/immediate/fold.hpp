// Runs a stream table's stages as a refresh does, but each delta goes into an overlay, and nothing is
// written.
#pragma once

#include "pg_trickle/immediate/backlog.hpp"

namespace pg_trickle::immediate {

// The stream table's overlay, on the active snapshot. It needs a sub-transaction, and throws Unfoldable.
std::shared_ptr<const Overlay> fold(refresh::Compiled& compiled, const Backlog& backlog);

// The stream table that the innermost fold is for, or InvalidOid.
Oid table_being_folded();
// Null unless that fold has passed this stage. Later stages then read it through the result.
std::shared_ptr<const Overlay> overlay_of_stage(Oid table);

}  // namespace pg_trickle::immediate
