// The versions of what a stream table's query used at its last refresh, kept so that a gap can name its
// object.
#pragma once

#include "pg_trickle/state/state.hpp"

namespace pg_trickle::state {

// The caller saves the state.
void remember_dependencies(State& state, const analyze::Dependencies& recorded,
                           const analyze::Dependencies& implicit);
// Unless the implicit ones are given, they are retraced from the last refresh's.
std::optional<catalog::Gap> find_changed_dependency(const State& state, const analyze::Dependencies& recorded,
                                                    const analyze::Dependencies* implicit = nullptr);
// Whether the versions that it compares with are those of the state that `snapshot` sees.
bool dependencies_remembered_on(Oid table, Snapshot snapshot);

}  // namespace pg_trickle::state
