// Finds out from a source's pages whether it changed while nothing captured it.
#pragma once

#include "pg_trickle/capture/registry.hpp"

namespace pg_trickle::capture {

// Whether the sources are as `snapshot` saw them. Errs towards false rather than take more than about 5 ms.
bool unchanged_since(const std::set<SourceId>& sources, Snapshot snapshot);

}  // namespace pg_trickle::capture
