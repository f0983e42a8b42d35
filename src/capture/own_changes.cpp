#include "pg_trickle/capture/own_changes.hpp"

#include <deque>

#include "pg_trickle/capture/recorder.hpp"
#include "pg_trickle/pg/budget.hpp"

namespace pg_trickle::capture {
namespace {

// A read leaves half of it free.
constexpr size_t kMostJournalBytes = size_t{1} << 20;

// After an error its memory may go before we hear of it, so it is then unlisted without being looked at.
struct ListedRecorder {
  const Recorder* recorder;
  SubTransactionId subtransaction;
};
constinit std::vector<ListedRecorder> listed_recorders;

struct Journal {
  struct Change {
    Entry entry;
    std::string record;
  };

  void shrink_to(size_t limit) {
    for (; bytes > limit; changes.pop_front()) bytes -= sizeof(Change) + changes.front().record.size();
  }

  std::deque<Change> changes;  // the latest
  size_t bytes = 0;
};

Journal& journal() {
  static auto* kept = new Journal;
  return *kept;
}

void note_own_write(Oid table, CommandId command) {
  own_changes.tables |= OwnChanges::bit_of(table);
  own_changes.last_command = std::max(own_changes.last_command, command);
  own_changes.last_subtransaction = std::max(own_changes.last_subtransaction, GetCurrentSubTransactionId());
}

void drop_ended_recorders() {
  while (!listed_recorders.empty() && listed_recorders.back().recorder == nullptr)
    listed_recorders.pop_back();
}

}  // namespace

[[gnu::hot]] size_t list_recorder(const Recorder& recorder, Oid source, CommandId command) {
  // Nothing would tell us of a rollback.
  if (!pg::preloaded()) return 0;
  note_own_write(source, command);
  pg::entry([&] { listed_recorders.push_back({&recorder, GetCurrentSubTransactionId()}); });
  return listed_recorders.size();
}

[[gnu::hot]] void unlist_recorder(size_t place) {
  if (place > listed_recorders.size()) return;
  listed_recorders[place - 1].recorder = nullptr;
  drop_ended_recorders();
}

void add_to_journal(const Entry& entry, std::string_view header) {
  pg::entry([&] {
    Journal& kept = journal();
    kept.bytes += sizeof(Journal::Change) + header.size() + entry.record.size();
    if (kept.bytes <= kMostJournalBytes) {
      kept.changes.push_back({entry, std::string(header).append(entry.record)});
      ++own_changes.journaled;
      return;
    }
    kept = {};
    own_changes.is_journaling = false;
    ++own_changes.epoch;
  });
}

void note_own_alteration(Oid table) {
  note_own_write(table, GetCurrentCommandId(true));
  ++own_changes.epoch;
}

[[gnu::hot]] void end_own_transaction(bool committed) {
  const bool is_undone = !committed && own_changes.tables != 0;
  own_changes = {.epoch = own_changes.epoch + (is_undone ? 1 : 0), .journaled = own_changes.journaled};
  listed_recorders.clear();
}

// Sub-transactions are numbered as they begin, so the later ones were all within this one.
void abort_own_subtransaction(SubTransactionId ending) {
  if (own_changes.last_subtransaction < ending) return;
  ++own_changes.epoch;
  for (ListedRecorder& listed : listed_recorders) {
    if (listed.subtransaction >= ending) listed.recorder = nullptr;
  }
  drop_ended_recorders();
}

bool may_have_queued_changes() {
  return own_changes.may_be_queued || SessionReplicationRole == SESSION_REPLICATION_ROLE_REPLICA ||
         !pg::preloaded();
}

std::vector<Entry> unfinished_entries() {
  std::vector<Entry> entries;
  for (const ListedRecorder& listed : listed_recorders) {
    if (const auto entry = listed.recorder != nullptr ? listed.recorder->unfinished() : std::nullopt)
      entries.push_back(*entry);
  }
  return entries;
}

void keep_journal() {
  own_changes.is_journaling = true;
  journal().shrink_to(kMostJournalBytes / 2);
}

bool read_journal(uint64 journaled, const std::function<void(const Entry&)>& visit) {
  const auto& changes = journal().changes;
  const uint64 count = own_changes.journaled - journaled;
  if (count > changes.size()) return false;
  std::for_each(changes.end() - static_cast<ptrdiff_t>(count), changes.end(),
                [&](const Journal::Change& change) {
                  Entry entry = change.entry;
                  entry.record = change.record;
                  visit(entry);
                });
  return true;
}

}  // namespace pg_trickle::capture
