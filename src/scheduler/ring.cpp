#include "pg_trickle/scheduler/ring.hpp"

#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/scheduler/observe.hpp"
#include "pg_trickle/scheduler/records.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"

namespace pg_trickle::scheduler {
namespace {

constexpr auto kRing = pg::Component::InvalidationRing;

// Of the current transaction, in its memory.
List* changed_tables = NIL;
TransactionId changing_xid = InvalidTransactionId;

void publish(const List* tables, bool prepared) {
  const size_t capacity = pg::limit_bytes(kRing) / policy::kRingEntryBytes;
  const Locked state;
  for (int i = 0; i < list_length(tables); ++i) {
    const Announcement announcement{{MyDatabaseId, list_nth_oid(tables, i)}, changing_xid, prepared};
    if (state->ring_length < capacity) {
      state->ring[state->ring_length++] = announcement;
      continue;
    }
    // The reload must still wait for this transaction to end.
    state->ring[state->ring_length - 1] = announcement;
    if (!std::exchange(state->ring_overflowed, true)) pg::count_limit_hit(kRing);
  }
}

void forget_failures() {
  for (int i = 0; i < list_length(changed_tables); ++i)
    update_record({MyDatabaseId, list_nth_oid(changed_tables, i)},
                  [](Record& record) { record.consecutive_errors = 0; });
}

void at_transaction_end(XactEvent event, void* /*argument*/) {
  if (event == XACT_EVENT_PRE_COMMIT) pg::entry(forget_failures);
  if (event != XACT_EVENT_COMMIT && event != XACT_EVENT_PREPARE && event != XACT_EVENT_ABORT) return;
  const List* tables = std::exchange(changed_tables, NIL);
  if (tables == NIL || event == XACT_EVENT_ABORT) return;
  publish(tables, event == XACT_EVENT_PREPARE);
  wake_scheduler();
}

void note_change(Oid table) {
  // Only now, so that the application's sessions run no callback at commit.
  static bool registered = false;
  if (!registered) PG(RegisterXactCallback(at_transaction_end, nullptr));
  registered = true;
  changing_xid = PG(GetTopTransactionId());
  const pg::AllocateIn transaction(TopTransactionContext);
  changed_tables = PG(list_append_unique_oid(changed_tables, table));
}

}  // namespace

void announce_through_ring() { catalog::listen_for_definitions(note_change); }

void note_read(const catalog::Definition& definition) {
  if (definition.schedule != "calculated" || !pg::preloaded() || RecoveryInProgress()) return;
  static auto* noted_at = new std::map<Oid, policy::Instant>;
  policy::Instant& last = (*noted_at)[definition.table];
  const policy::Instant now = present();
  if (std::chrono::abs(now - last) < policy::kIntervalWhileRead / 2) return;
  last = now;
  {
    const policy::TableKey key{MyDatabaseId, definition.table};
    const Locked state;
    const auto noted = std::span(state->reads).first(state->read_count);
    if (noted.size() == state->reads.size() || std::ranges::count(noted, key) > 0) return;
    state->reads[state->read_count++] = key;
  }
  wake_scheduler();
}

RingReader::News RingReader::read() {
  News news;
  {
    const Locked state;
    const auto entries = std::span(state->ring).first(std::exchange(state->ring_length, 0));
    pg::report_use(kRing, static_cast<int64>(entries.size_bytes()));
    unfinished_.insert(unfinished_.end(), entries.begin(), entries.end());
    news.reload_everything = std::exchange(state->ring_overflowed, false);
    news.read.assign(state->reads.begin(), state->reads.begin() + std::exchange(state->read_count, 0));
  }
  std::erase_if(unfinished_, [&](const Announcement& announcement) {
    if (!transaction_ended(announcement.xid)) return false;
    news.changed.push_back(announcement.key);
    return true;
  });
  return news;
}

bool RingReader::expecting() const { return !std::ranges::all_of(unfinished_, &Announcement::prepared); }

}  // namespace pg_trickle::scheduler
