// Starting, widening and repairing a capture. Nothing here queues for a lock that conflicts with a write.
#pragma once

#include "pg_trickle/capture/registry.hpp"

namespace pg_trickle::capture {

// Whether writers that begin now record `columns`.
bool is_started(const std::optional<Capture>& capture, const Columns& columns);
// The same as find_capture(), but not misled by a partition that joins or leaves just then.
std::optional<Capture> find_settled_capture(SourceId source);
// The member tables whose writers might miss a start of these columns.
std::vector<Oid> tables_to_await(SourceId source, const Columns& columns);
// Returns those tables; or nothing, having changed nothing, if it could not soon get its locks. They last
// until the transaction ends.
std::optional<std::vector<Oid>> start(SourceId source, const Columns& columns);

// Takes SHARE locks on all of the tables or on none, without waiting.
bool try_lock_out_writers(const std::vector<Oid>& tables);
// The caller has called start(), and keeps writers out of the tables to await until it commits.
void validate(SourceId source);
// Validates what earlier transactions have started, if the writers that were open afterwards have ended.
// Waits for those, but for each capture only during the first `timeout_ms` after this process came upon it.
void validate_after_writers(std::vector<SourceId> waiting, int timeout_ms);

// Names the transaction that keeps the capture from starting or from being valid; empty if none does.
std::string find_blocker(SourceId source, bool started);

// Whether the sources are as `snapshot` saw them, judged by their pages, for when nothing was capturing them.
// Errs towards false rather than take more than about 5 ms.
bool unchanged_since(const std::set<SourceId>& sources, Snapshot snapshot);

}  // namespace pg_trickle::capture
