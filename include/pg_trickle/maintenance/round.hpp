// Keeps each source captured, and its buffer small.
#pragma once

#include "pg_trickle/capture/registry.hpp"

namespace pg_trickle::maintenance {

// Brings this database's capture in line with its stream tables, and rotates and truncates buffers. Call
// about once a second, outside any transaction: it runs its own, and waits for no lock for long. Returns
// the stream tables whose refresh is urgent because a buffer that they hold is near its ceiling.
std::vector<Oid> run_round();

// Each takes a transaction of its own.
using Steps = std::vector<std::function<void()>>;

void rotate_unless_busy(capture::SourceId source, bool replace = true);
// Adds the steps that keep the intake short-lived, and there only while it is `wanted`. Returns those that
// are worth taking if a truncation can be afforded.
Steps plan_intake(bool wanted, Steps& steps);

}  // namespace pg_trickle::maintenance
