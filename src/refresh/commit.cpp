#include "pg_trickle/refresh/commit.hpp"

#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/demand.hpp"

namespace pg_trickle::refresh {
namespace {

struct Attachment {
  State state;
  Needs sources;
  bool close_gap;
  Snapshot snapshot;
};

struct Agenda {
  std::vector<Attachment> attachments;
  bool settle = false;
};

Agenda& agenda();

bool holds_write_lock(capture::SourceId source) {
  return std::ranges::any_of(capture::member_tables(source, AccessShareLock), [](Oid member) {
    const pg::OpenRelation table(member, NoLock);
    return PG(CheckRelationLockedByMe(table.get(), RowExclusiveLock, true));
  });
}

// The table may since have been dropped, refreshed again, or rolled back to a savepoint.
std::optional<State> state_if_unchanged(const Attachment& attachment) {
  auto state = find_state(attachment.state.table);
  const bool same =
      state && state->frontier == attachment.state.frontier && state->gap == attachment.state.gap;
  return same ? state : std::nullopt;
}

void attach_all(std::vector<Attachment> attachments) {
  std::erase_if(attachments, [](const Attachment& attachment) { return !state_if_unchanged(attachment); });
  Needs wanted;
  for (const Attachment& attachment : attachments) {
    for (const auto& [source, columns] : attachment.sources)
      wanted[source].insert(columns.begin(), columns.end());
  }
  std::set<capture::SourceId> written;
  for (const auto& entry : wanted) {
    if (holds_write_lock(entry.first)) written.insert(entry.first);
  }
  // After one failure the rest is left to the scheduler: writers are waiting on what is locked already.
  const bool attached = std::ranges::all_of(
      wanted, [](const auto& entry) { return capture::attach(entry.first, entry.second); });
  for (const Attachment& attachment : attachments) {
    const auto quiet = [&](const auto& entry) {
      return capture::unchanged_since(entry.first, attachment.snapshot, written.contains(entry.first));
    };
    auto state = state_if_unchanged(attachment);
    if (!attached || !state || !attachment.close_gap || !std::ranges::all_of(attachment.sources, quiet))
      continue;
    state->gap.clear();
    save(*state);
  }
}

void before_commit(const Agenda& due) {
  if (pg::store_schema() == InvalidOid) return;
  const pg::UseSnapshot snapshot(PG(GetTransactionSnapshot()));
  if (due.settle) settle_captures(find_demands());
  attach_all(due.attachments);
}

void on_transaction_event(XactEvent event, void* /*argument*/) {
  if (agenda().attachments.empty() && !agenda().settle) return;
  pg::entry([&] {
    const Agenda due = std::exchange(agenda(), {});
    // A prepared transaction would keep writers out for as long as it stays prepared.
    if (event == XACT_EVENT_PRE_COMMIT) before_commit(due);
    if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE) return;
    for (const Attachment& attachment : due.attachments) {
      PG(UnregisterSnapshotFromOwner(attachment.snapshot, TopTransactionResourceOwner));
    }
  });
}

// Made on first use, so that the application's sessions run no callback at commit.
Agenda& agenda() {
  static Agenda* made = nullptr;
  if (made == nullptr) {
    PG(RegisterXactCallback(on_transaction_event, nullptr));
    made = new Agenda;
  }
  return *made;
}

}  // namespace

void attach_at_commit(const State& state, const Needs& sources, bool close_gap) {
  Snapshot snapshot = PG(RegisterSnapshotOnOwner(GetActiveSnapshot(), TopTransactionResourceOwner));
  agenda().attachments.push_back({state, sources, close_gap, snapshot});
}

void settle_at_commit() { agenda().settle = true; }

}  // namespace pg_trickle::refresh
