#include "pg_trickle/state/state.hpp"

#include "pg_trickle/capture/position.hpp"
#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::state {
namespace {

using catalog::Integers;

// With the queue and the history, these are all that have rows for a stream table.
constexpr std::array kLedgers{"states",     "consents", "dependencies",   "partitions",
                              "watermarks", "ignored",  "crash_sentinels"};

State read(catalog::LedgerRow& row) {
  State state{DatumGetObjectId(row.datum())};
  if (const Integers frontier = row.integers(); !frontier.empty()) state.frontier.emplace(frontier);
  const catalog::Gap gap{static_cast<catalog::Gap::Cause>(DatumGetInt32(row.datum())), row.text(),
                         row.text()};
  if (gap.cause != 0) state.gap = gap;
  state.recomputes_in_a_row = DatumGetInt32(row.datum());
  state.recompute_cause = static_cast<catalog::Reason::Cause>(DatumGetInt32(row.datum()));
  state.fault = row.text();
  const Integers needs = row.integers(2);
  for (size_t i = 0; i < needs.size(); i += 2) {
    capture::Columns& columns = state.needs[capture::SourceId::from_code(needs[i])];
    if (needs[i + 1] != 0) columns.insert(static_cast<int>(needs[i + 1]));
  }
  const Integers activity = row.integers(4);
  for (size_t i = 0; i < activity.size(); i += 4)
    state.activity[capture::SourceId::from_code(activity[i])] = {activity[i + 1], activity[i + 2],
                                                                 activity[i + 3]};
  state.always_stale = DatumGetBool(row.datum());
  state.unlogged = DatumGetBool(row.datum());
  state.owner = DatumGetObjectId(row.datum());
  for (int64* field : {&state.layout, &state.storage, &state.recorded, &state.implicit, &state.data_timestamp,
                       &state.queued_timestamp, &state.differential_refreshes, &state.full_refreshes,
                       &state.rows_changed, &state.bill.wal_bytes, &state.bill.rows_read}) {
    *field = DatumGetInt64(row.datum());
  }
  for (double* field : {&state.recompute_ms, &state.delta_ms_per_row, &state.refresh_seconds,
                        &state.recompute_seconds, &state.bill.cpu_seconds}) {
    *field = DatumGetFloat8(row.datum());
  }
  return state;
}

}  // namespace

std::optional<State> find_state(Oid table) {
  std::optional<State> found;
  catalog::Ledger("states").find({table}, [&](catalog::LedgerRow& row) { found = read(row); });
  return found;
}

std::optional<State> find_state_on(Oid table, Snapshot snapshot) {
  std::optional<State> found;
  catalog::Ledger("states").find_on({table}, snapshot, [&](catalog::LedgerRow& row) { found = read(row); });
  return found;
}

std::vector<State> all_states() {
  std::vector<State> states;
  catalog::Ledger("states").read({}, [&](catalog::LedgerRow& row) { states.push_back(read(row)); });
  return states;
}

void save(const State& state) {
  Assert(pg::holds(pg::Lock::Refresh, state.table));
  // Afterwards the newer state would pass for this transaction's own.
  require_current_state(state.table);
  PG(capture::note_alteration(state.table));
  Integers needs;
  for (const auto& [source, columns] : state.needs) {
    needs.insert(needs.end(), {source.code(), 0});
    for (const int column : columns) needs.insert(needs.end(), {source.code(), column});
  }
  Integers activity;
  for (const auto& [source, seen] : state.activity)
    activity.insert(activity.end(), {source.code(), seen.refreshes, seen.changed_in, seen.rows});
  const catalog::Gap gap = state.gap.value_or(catalog::Gap{});
  std::vector<pg::Value> row{ObjectIdGetDatum(state.table),
                             catalog::integers_datum(state.frontier ? state.frontier->stored() : Integers{}),
                             Int32GetDatum(gap.cause),
                             pg::text_datum(gap.object),
                             pg::text_datum(gap.detail),
                             Int32GetDatum(state.recomputes_in_a_row),
                             Int32GetDatum(state.recompute_cause),
                             pg::text_datum(state.fault),
                             catalog::integers_datum(needs),
                             catalog::integers_datum(activity),
                             BoolGetDatum(state.always_stale),
                             BoolGetDatum(state.unlogged),
                             ObjectIdGetDatum(state.owner)};
  for (const int64 field : {state.layout, state.storage, state.recorded, state.implicit, state.data_timestamp,
                            state.queued_timestamp, state.differential_refreshes, state.full_refreshes,
                            state.rows_changed, state.bill.wal_bytes, state.bill.rows_read}) {
    row.emplace_back(Int64GetDatum(field));
  }
  for (const double field : {state.recompute_ms, state.delta_ms_per_row, state.refresh_seconds,
                             state.recompute_seconds, state.bill.cpu_seconds}) {
    row.emplace_back(Float8GetDatum(field));
  }
  catalog::Ledger("states").put({state.table}, row);
}

void record_gap(Oid table, const catalog::Gap& gap) {
  pg::lock(pg::Lock::Refresh, table);
  auto state = find_state(table);
  if (!state || state->has_certain_gap()) return;
  state->gap = gap;
  save(*state);
}

bool lost_unlogged_rows(const State& state) {
  // A standby cannot read unlogged tables, and does not need to.
  if (!state.unlogged || RecoveryInProgress()) return false;
  bool planted = false;
  catalog::Ledger("crash_sentinels").read({state.table}, [&](catalog::LedgerRow&) { planted = true; });
  return !planted;
}

void plant_crash_sentinel(Oid table) {
  catalog::Ledger("crash_sentinels").put({table}, {ObjectIdGetDatum(table)});
}

void forget(Oid table) {
  PG(capture::note_alteration(table));
  for (const char* ledger : kLedgers) catalog::Ledger(ledger).remove({table});
  catalog::Ledger("queue").remove({table});
  catalog::forget_history(table);
}

void copy_bookkeeping(Oid from, Oid to) {
  Assert(pg::holds(pg::Lock::Refresh, from) && pg::holds(pg::Lock::Refresh, to));
  require_current_state(from);
  for (const char* name : kLedgers) {
    const catalog::Ledger ledger(name);
    ledger.remove({to});
    ledger.copy(from, to);
  }
  catalog::Ledger("queue").remove({to});
}

void require_current_state(Oid table) {
  if (!IsolationUsesXactSnapshot()) return;
  const pg::UseSnapshot transaction(PG(GetTransactionSnapshot()));
  PG(UpdateActiveSnapshotCommandId());
  if (catalog::Ledger("states").unchanged_since({table}, GetActiveSnapshot())) return;
  throw pg::Error(
      ERRCODE_T_R_SERIALIZATION_FAILURE,
      fmt::format("could not serialize access due to a concurrent refresh of {}", pg::relation_name(table)),
      "", "Retry the transaction.");
}

}  // namespace pg_trickle::state
