// Whether a view gives every reader the same.
//
// A view's tables are read with its owner's rights, but its expressions are evaluated in the reader's
// session: under that role, and under those settings. A label of IMMUTABLE is not believed, since wrapping
// current_setting() in one is a common trick. So the bodies of functions are read, at any depth.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Throws, with the reason, unless it does.
void require_same_for_all_readers(Oid view);

}  // namespace pg_trickle::api
