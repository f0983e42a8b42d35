// Makes this process work in short spells, with rests between them.
//
// Where cores are scarce, the kernel lets a refresh keep one for milliseconds, and transactions queue behind
// it. A lower priority does not prevent that, and under heavy load would starve a refresh that holds locks.
#pragma once

#include "pg_trickle/pg/scope.hpp"
#include "pg_trickle/policy/time.hpp"

namespace pg_trickle::scheduler {

class ShortSpells : pg::Scope {
 public:
  // Until the end of the scope, and for no longer than `at_most`.
  explicit ShortSpells(policy::Duration at_most);
  ~ShortSpells();
};

}  // namespace pg_trickle::scheduler
