// A refresh: the table and its upstream tables, locked in OID order and run upstream first on one snapshot.
#include "pg_trickle/refresh/refresh.hpp"

#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/context.hpp"
#include "pg_trickle/refresh/progress.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/refresh/sinks.hpp"
#include "pg_trickle/refresh/table_refresh.hpp"

namespace pg_trickle::refresh {
namespace {

using catalog::Definition;

class Closure {
 public:
  Closure(const Definition& asked_for, const Request& request)
      : owner_(pg::relation_owner(asked_for.table)), scheduled_(request.scheduled) {
    catalog::refuse_cycles(asked_for);
    request.alone ? upstream_first.push_back(asked_for.table) : add(asked_for);
  }

  std::vector<Oid> upstream_first;
  std::vector<Oid> left_progressive;

 private:
  void add(const Definition& definition) {
    if (std::ranges::count(upstream_first, definition.table) > 0) return;
    PG(check_stack_depth());
    for (const Oid table : catalog::upstream_tables(definition)) {
      const auto upstream = catalog::find_definition(table);
      if (!is_refreshed_for(upstream, owner_)) continue;
      scheduled_ && upstream->progressive ? left_progressive.push_back(table) : add(*upstream);
    }
    upstream_first.push_back(definition.table);
  }

  Oid owner_;
  bool scheduled_;
};

// The table's own lock comes first, as it does for DDL, so that the two cannot deadlock.
bool lock_for_refresh(Oid table, bool wait) {
  // Whoever is giving the table a new query also holds a lock that we would wait for.
  if (!wait && !pg::is_free(pg::Lock::Refresh, table)) return false;
  PG(LockRelationOid(table, RowExclusiveLock));
  return pg::acquire(pg::Lock::Refresh, table, ExclusiveLock, wait);
}

bool must_wait_for(const Closure& closure) {
  const auto mid_refresh = [](Oid table) {
    const auto state = state::find_state(table);
    return state && state->queued_timestamp != 0;
  };
  const auto restoring = [](Oid table) {
    const auto definition = catalog::find_definition(table);
    return definition && being_restored(*definition);
  };
  return std::ranges::any_of(closure.left_progressive, mid_refresh) ||
         std::ranges::any_of(closure.upstream_first, restoring);
}

// A function that a refresh calls could otherwise apply the same changes again beneath it.
void refuse_nested_refresh(Oid table) {
  const auto includes = [&](const std::vector<Oid>& tables) { return std::ranges::count(tables, table) > 0; };
  if (InContext::find(&Context::refreshing, includes) == nullptr) return;
  throw pg::Error(ERRCODE_OBJECT_IN_USE,
                  fmt::format("cannot refresh {} inside its own refresh", pg::relation_name(table)));
}

// Afterwards and not by an error context callback, since the stages tell whose an error is by its context.
void naming_table(Oid table, const std::function<void()>& step) {
  const std::string name = pg::relation_name(table);
  try {
    step();
  } catch (const pg::Error& error) {
    const char* inner = error.data()->context;
    error.data()->context = PG(psprintf("%s%swhile refreshing stream table %s", inner != nullptr ? inner : "",
                                        inner != nullptr ? "\n" : "", name.c_str()));
    throw;
  }
}

// On a schedule, an upstream table that fails is read as it stands. Its own schedule reports the failure.
void tolerating_failure(Oid table, const Request& request, bool is_upstream,
                        const std::function<void()>& step) {
  if (!request.scheduled || !is_upstream || !pg::subtransaction_fits()) return naming_table(table, step);
  request.try_upstream(table, [&] { return pg::succeeds(step); });
}

using Parts = std::vector<std::pair<Oid, std::unique_ptr<TableRefresh>>>;

Parts prepare_parts(const Closure& closure, const Request& request) {
  Parts parts;
  for (const Oid table : closure.upstream_first) {
    const auto definition = catalog::find_definition(table);
    if (!definition || (definition->suspended && request.scheduled)) continue;
    tolerating_failure(table, request, table != closure.upstream_first.back(), [&] {
      parts.emplace_back(table, std::make_unique<TableRefresh>(*definition, request));
    });
  }
  return parts;
}

Outcome refresh_locked(const Closure& closure, const Request& request) {
  const Oid asked_for = closure.upstream_first.back();
  Parts parts;
  std::unique_ptr<pg::UseSnapshot> snapshot;
  // The snapshot must not see a transaction that attached or truncated a partition unknown to the parts.
  do {
    snapshot.reset();
    parts = prepare_parts(closure, request);
    if (parts.empty() || parts.back().first != asked_for) return Outcome::Gone;
    snapshot = std::make_unique<pg::UseSnapshot>(PG(GetTransactionSnapshot()));
  } while (!std::ranges::all_of(parts, [](const auto& part) { return part.second->is_current(); }));

  Outcome outcome = Outcome::NothingToDo;
  for (const auto& part : parts) {
    const bool last = part.first == asked_for;
    tolerating_failure(part.first, request, !last, [&] { outcome = part.second->run(last); });
    if (outcome == Outcome::Queued && !last) return Outcome::Busy;
  }
  if (std::ranges::any_of(parts, [](const auto& part) { return part.second->was_misled(); }))
    return refresh_locked(closure, request);
  if (const auto definition = request.on_snapshot ? catalog::find_definition(asked_for) : std::nullopt) {
    PG(CommandCounterIncrement());
    PG(UpdateActiveSnapshotCommandId());
    // The reads of an IMMEDIATE table add what its sources have yet to store.
    const bool folds = definition->mode == catalog::Mode::Immediate;
    const InContext stored(
        {.stored = {{asked_for, folds ? compile(*definition)->followed : std::set<Oid>{}}}});
    const AsOwner owner(*definition);
    request.on_snapshot();
  }
  return outcome;
}

}  // namespace

Outcome refresh(Oid table, const Request& request) {
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  PG(CommandCounterIncrement());
  const auto definition = catalog::find_definition(table);
  if (!definition) return Outcome::Gone;
  const Closure closure(*definition, request);
  std::ranges::for_each(closure.upstream_first, refuse_nested_refresh);
  const InContext running({.refreshing = closure.upstream_first});
  for (const Oid member : std::set<Oid>(closure.upstream_first.begin(), closure.upstream_first.end())) {
    if (!lock_for_refresh(member, !request.scheduled)) return Outcome::Busy;
  }
  if (request.scheduled && must_wait_for(closure)) return Outcome::Busy;
  const Outcome outcome = refresh_locked(closure, request);
  enforce_cache_budget();
  return outcome;
}

std::vector<Oid> independent_steps(Oid table) {
  std::vector<Oid> steps{table};
  const Oid owner = pg::relation_owner(table);
  for (auto reader = catalog::find_definition(table); reader && !reader->suspended;) {
    const std::vector<Oid> inputs = catalog::tables_read(*reader);
    auto upstream = inputs.size() == 1 ? catalog::find_definition(inputs[0]) : std::nullopt;
    // Another owner's table may have upstream tables that ours may not refresh.
    if (!is_refreshed_for(upstream, owner) || pg::relation_owner(inputs[0]) != owner ||
        upstream->progressive || being_restored(*upstream) || std::ranges::count(steps, inputs[0]) > 0)
      break;
    // A function can read tables that the query does not name.
    const auto state = state::find_state(reader->table);
    if (!state || !state->frontier || state->always_stale) break;
    steps.insert(steps.begin(), inputs[0]);
    reader = std::move(upstream);
  }
  return steps;
}

bool is_refreshed_for(const std::optional<Definition>& upstream, Oid owner) {
  if (!upstream || upstream->suspended) return false;
  const Oid upstream_owner = pg::relation_owner(upstream->table);
  return PG(has_privs_of_role(owner, upstream_owner));
}

bool apply_queued_batch(Oid table) {
  if (!lock_for_refresh(table, false)) return false;
  const auto definition = catalog::find_definition(table);
  auto state = state::find_state(table);
  if (!definition || !state || state->queued_timestamp == 0) return false;
  const auto compiled = compile(*definition);
  const int64 layout = state->layout;
  reconcile(*compiled, *state);
  // A gap that the next refresh will close anyway says nothing about the queue.
  if (state->storage != compiled->storage.version || state->layout != layout) return false;
  const AsOwner owner(*definition);
  const Progress progress(table, ProgressReport::Refresh, compiled->plan().stages.size());
  Progress::advance(compiled->plan().stages.size() - 1, 0);
  apply_next_batch(*compiled, *state);
  return state->queued_timestamp != 0;
}

}  // namespace pg_trickle::refresh
