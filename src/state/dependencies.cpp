// The versions of what a stream table's query used at its last refresh, kept so that a gap can name its
// object.
#include "pg_trickle/state/state.hpp"

#include "pg_trickle/capture/events.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::state {
namespace {

using analyze::Dependency;
using catalog::Gap;
using Versions = std::map<Dependency, uint64>;

Datum encoded(const Versions& versions) {
  catalog::Integers values;
  for (const auto& [dependency, version] : versions)
    values.insert(values.end(),
                  {dependency.kind, dependency.object, dependency.parent, static_cast<int64>(version)});
  return catalog::integers_datum(values);
}

Versions decoded(const catalog::Integers& values) {
  Versions versions;
  for (size_t i = 0; i < values.size(); i += 4) {
    versions[{static_cast<Dependency::Kind>(values[i]), static_cast<Oid>(values[i + 1]),
              static_cast<Oid>(values[i + 2])}] = values[i + 3];
  }
  return versions;
}

Gap redefined(Oid catalog, Oid object) {
  const std::string description = pg::described({catalog, object, 0});
  return {Gap::Redefined, description.empty() ? "something that the query uses" : description};
}

Gap gap_for(const Dependency& changed, bool is_new) {
  switch (changed.kind) {
    case Dependency::Storage:
      return catalog::gap_in(changed.object, Gap::Rewritten);
    case Dependency::Member:
      return is_new ? catalog::gap_in(changed.object, Gap::MemberAdded)
                    : catalog::gap_in(changed.parent, Gap::MemberRemoved);
    case Dependency::Relation:
      return redefined(RelationRelationId, changed.object);
    case Dependency::Type:
      return redefined(TypeRelationId, changed.object);
    case Dependency::EnumLabel:
      return redefined(TypeRelationId, changed.parent);
    case Dependency::Function:
      return redefined(ProcedureRelationId, changed.object);
    case Dependency::TextSearch:
    case Dependency::Root:
      break;
  }
  return {Gap::Redefined, "a text search configuration or dictionary"};
}

// An object that changed is the cause of those that came or went with it, so it is named first.
std::optional<Gap> first_difference(const Versions& then, const Versions& now) {
  for (const auto& [dependency, version] : then) {
    if (now.contains(dependency) && now.at(dependency) != version) return gap_for(dependency, false);
  }
  for (const auto& [one, other] : {std::pair(&now, &then), std::pair(&then, &now)}) {
    for (const auto& entry : *one) {
      // No stored row has a new label.
      if (entry.first.kind == Dependency::EnumLabel && one == &now) continue;
      // These come and go with a Member, a Relation or a Type.
      if (entry.first.kind == Dependency::Storage || entry.first.kind == Dependency::Root) continue;
      if (!other->contains(entry.first)) return gap_for(entry.first, one == &now);
    }
  }
  return std::nullopt;
}

// VACUUM FULL and CLUSTER change no row.
Versions after_moves(Versions then, const Versions& now, const State& state) {
  std::vector<capture::TableEvent> events;
  for (const auto& need : state.needs) {
    const auto capture = capture::find_capture(need.first);
    if (capture && state.frontier)
      std::ranges::copy(pending_events(*capture, *state.frontier), std::back_inserter(events));
  }
  for (auto& [dependency, file] : then) {
    if (dependency.kind == Dependency::Storage && now.contains(dependency) &&
        only_moved(events, dependency.object, static_cast<Oid>(file), static_cast<Oid>(now.at(dependency))))
      file = now.at(dependency);
  }
  return then;
}

}  // namespace

void remember_dependencies(State& state, const analyze::Dependencies& recorded,
                           const analyze::Dependencies& implicit) {
  const auto digests = std::pair(recorded.digest(), implicit.digest());
  if (digests == std::pair(state.recorded, state.implicit)) return;
  std::tie(state.recorded, state.implicit) = digests;
  catalog::Ledger("dependencies")
      .put({state.table},
           {ObjectIdGetDatum(state.table), encoded(recorded.versions), encoded(implicit.versions)});
}

std::optional<Gap> find_changed_dependency(const State& state, const analyze::Dependencies& recorded,
                                           const analyze::Dependencies* implicit) {
  if (state.recorded == recorded.digest() && state.implicit == (implicit != nullptr ? implicit->digest() : 0))
    return std::nullopt;
  std::optional<Gap> gap = Gap{Gap::NoState};
  catalog::Ledger("dependencies").read({state.table}, [&](catalog::LedgerRow& row) {
    row.value();
    const Versions was_recorded = decoded(row.integers(4));
    const Versions was_implicit = decoded(row.integers(4));
    gap = first_difference(after_moves(was_recorded, recorded.versions, state), recorded.versions);
    if (!gap)
      gap = first_difference(was_implicit,
                             implicit != nullptr ? implicit->versions : analyze::retrace(was_implicit));
  });
  return gap;
}

bool dependencies_remembered_on(Oid table, Snapshot snapshot) {
  return catalog::Ledger("dependencies").unchanged_since({table}, snapshot);
}

}  // namespace pg_trickle::state
