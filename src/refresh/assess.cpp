#include "pg_trickle/refresh/assess.hpp"

#include "pg_trickle/analyze/immutability.hpp"
#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/capture/stop.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/state/state.hpp"

extern "C" {
#include <catalog/pg_subscription_rel.h>
}

namespace pg_trickle::refresh {
namespace {

using catalog::Gap;

// What a state is compared with.
struct Present {
  const analyze::Dependencies& recorded;
  const analyze::Dependencies* implicit;
  const state::Needs& needs;
  int64 layout;
  int64 storage;
};

std::optional<Gap> find_gap_in_table(const State& state, const Present& now) {
  const std::string false_immutable = analyze::find_false_immutable(now.recorded);
  if (state.frontier && state.owner != pg::relation_owner(state.table)) return Gap{Gap::OwnerChanged};
  // A new plan is the effect of a redefinition, if there was one.
  if (state.gap && state.gap->cause != Gap::PlanChanged) return state.gap;
  if (!state.frontier) return Gap{Gap::NoState};
  if (auto gap = find_changed_dependency(state, now.recorded, now.implicit)) return gap;
  if (state.gap || state.layout != now.layout) return Gap{Gap::PlanChanged};
  if (!false_immutable.empty()) return Gap{Gap::FalseImmutable, false_immutable};
  if (state.storage != now.storage) return Gap{Gap::StageReplaced};
  if (lost_unlogged_rows(state)) return Gap{Gap::Crash};
  if (is_subscribed(state.table)) return Gap{Gap::Subscribed};
  return std::nullopt;
}

Assessment::Source assess_source(const State& state, const Present& now, capture::SourceId id, bool read) {
  const capture::Columns& columns = now.needs.at(id);
  Assessment::Source source{capture::find_capture(id)};
  source.is_started = capture::is_started(source.capture, columns);
  if (!source.is_started) {
    source.capture = capture::find_settled_capture(id);
    source.is_started = capture::is_started(source.capture, columns);
  }
  source.is_valid = source.capture && source.is_started && source.capture->is_valid(columns);
  if (!source.capture || !source.is_valid) {
    source.pending.gap = catalog::gap_in(id.relid, capture::find_stop(id).value_or(Gap::NotCaptured));
  } else if (!state.frontier || !state.needs.contains(id) ||
             !source.capture->covers(columns, *state.frontier)) {
    source.pending.gap = catalog::gap_in(id.relid, Gap::CaptureBeganLater);
  } else if (read) {
    source.changes = changes::open_changes({*source.capture, columns, *state.frontier, state.table,
                                            now.recorded.partitions_of(id.relid, id.only)});
    source.pending = source.changes->pending();
  }
  return source;
}

Assessment compare_with(const State& state, const Present& now, Buffers read) {
  Assert(ActiveSnapshotSet());
  Assessment found{find_gap_in_table(state, now)};
  if (read == Buffers::None) return found;
  for (const auto& [id, columns] : now.needs) {
    found.sources[id] = assess_source(state, now, id, !found.gap || read == Buffers::DespiteGaps);
    if (!found.gap) found.gap = found.sources[id].pending.gap;
  }
  return found;
}

}  // namespace

Assessment assess(const Compiled& compiled, const State& state, Buffers read) {
  const int64 storage =
      compiled.storage.is_known() ? compiled.storage.version : storage_version(compiled.definition);
  return compare_with(
      state, {*compiled.dependencies, &compiled.analysis.implicit, compiled.needs, compiled.layout, storage},
      read);
}

Assessment assess(const catalog::Definition& definition, const State& state) {
  return compare_with(state,
                      {*analyze::dependencies_of(definition.query_view), nullptr, state.needs, state.layout,
                       storage_version(definition)},
                      Buffers::DespiteGaps);
}

bool is_subscribed(Oid table) {
  // The server's cache of lists would do, but it is searched from end to end, and gets one for each table.
  return !pg::forms<FormData_pg_subscription_rel>(SubscriptionRelRelationId,
                                                  SubscriptionRelSrrelidSrsubidIndexId, {table})
              .empty();
}

}  // namespace pg_trickle::refresh
