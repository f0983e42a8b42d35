// Shared memory has, for each table, the highest id of a transaction that has changed it. Tables share these
// slots, which at worst costs a read a look at the buffers. A writer raises its slot before it commits, and a
// reader loads it after taking its snapshot. So two snapshots that agree on the transactions up to that id
// see the same changes, whatever else has committed between them.
//
// A slot that nobody has asked about is 0, and writers then only load it. Each process, before it relies on a
// slot, makes it other than 0 and then raises it to the latest id. A writer that found 0 had its id by then.
// So did one that was prepared before a restart, or replayed before a promotion.
#include "pg_trickle/capture/position.hpp"

#include <atomic>
#include <bitset>

#include "pg_trickle/capture/own_changes.hpp"
#include "pg_trickle/pg/shared_memory.hpp"

namespace pg_trickle::capture {
namespace {

struct LastWriters {
  static constexpr const char* kName = "pg_trickle last writers";
  static constexpr size_t kSlots = 4093;
  using Slots = std::array<std::atomic<int64>, kSlots>;

  static size_t size() { return sizeof(Slots); }
  static void attach(void* memory, bool fresh) {
    slots = fresh ? new (memory) Slots{} : static_cast<Slots*>(memory);
  }
  static size_t slot_of(Oid table) { return (uint64{MyDatabaseId} * 997 + table) % kSlots; }

  static inline Slots* slots = nullptr;
};

void raise_to(std::atomic<int64>& slot, int64 transaction) {
  for (int64 found = slot; found < transaction && !slot.compare_exchange_weak(found, transaction);) continue;
}

int64 last_writer_of(const std::vector<Oid>& tables) {
  if (LastWriters::slots == nullptr || RecoveryInProgress()) return PG_INT64_MAX;
  static std::bitset<LastWriters::kSlots> relied_on;
  int64 last = 0;
  for (const Oid table : tables) {
    const size_t number = LastWriters::slot_of(table);
    std::atomic<int64>& slot = (*LastWriters::slots)[number];
    if (!relied_on[number]) {
      raise_to(slot, 1);
      raise_to(slot, static_cast<int64>(PG(ReadNextFullTransactionId()).value) - 1);
      relied_on[number] = true;
    }
    last = std::max<int64>(last, slot);
  }
  return last;
}

}  // namespace

void reserve_last_writers() { pg::reserve_shared_memory<LastWriters>(); }

[[gnu::hot]] void note_writer(Oid source, int64 transaction) {
  if (LastWriters::slots == nullptr) return;
  std::atomic<int64>& slot = (*LastWriters::slots)[LastWriters::slot_of(source)];
  if (slot != 0) raise_to(slot, transaction);
}

void note_alteration(Oid table) {
  note_writer(table, static_cast<int64>(GetTopFullTransactionId().value));
  note_own_alteration(table);
}

Position::Position(Snapshot snapshot, std::vector<Oid> tables)
    : tables_(std::move(tables)),
      first_unstarted_(with_epoch(snapshot->xmax)),
      own_(static_cast<int64>(GetTopFullTransactionIdIfAny().value)),
      command_(snapshot->curcid),
      sees_own_changes_(own_changes.last_command < command_),
      is_certain_(own_ == 0 || !may_have_queued_changes()),
      epoch_(own_changes.epoch),
      journaled_(own_changes.journaled) {
  for (const TransactionId running : snapshot->takenDuringRecovery
                                         ? std::span(snapshot->subxip, snapshot->subxcnt)
                                         : std::span(snapshot->xip, snapshot->xcnt))
    running_.push_back(widen(running, first_unstarted_));
  std::ranges::sort(running_);
  for (const Oid table : tables_) has_own_changes_ |= (own_changes.tables & OwnChanges::bit_of(table)) != 0;
  if (has_own_changes_) keep_journal();
}

bool Position::sees(int64 transaction) const {
  return transaction != own_ && transaction < first_unstarted_ &&
         !std::ranges::binary_search(running_, transaction);
}

bool Position::sees_no_more_than(const Position& other, int64 newest) const {
  const auto is_seen = [&](int64 transaction) { return transaction <= newest && sees(transaction); };
  for (int64 later = other.first_unstarted_; later < first_unstarted_ && later <= newest; ++later) {
    if (is_seen(later)) return false;
  }
  return std::ranges::none_of(other.running_, is_seen);
}

// Whether it sees those that the other saw, and the journal has all that have come since.
bool Position::has_own_changes_of(const Position& earlier) const {
  if (!is_certain_ || !earlier.is_certain_) return false;
  if (!earlier.has_own_changes_) return true;
  if (epoch_ != earlier.epoch_ || !read_journal(earlier.journaled_, [](const Entry&) {})) return false;
  if (own_ != earlier.own_) return earlier.sees_own_changes_ && sees(earlier.own_);
  return command_ == earlier.command_ || (earlier.sees_own_changes_ && command_ > earlier.command_);
}

bool Position::equals(const Position& earlier) const {
  const int64 last = last_writer_of(tables_);
  const bool is_same_transaction = own_ == earlier.own_;
  return has_own_changes_of(earlier) &&
         (!has_own_changes_ || (earlier.has_own_changes_ && is_same_transaction)) &&
         (is_same_transaction || earlier.own_ == 0 || earlier.own_ > last) &&
         sees_no_more_than(earlier, last) && earlier.sees_no_more_than(*this, last) &&
         own_entries_since(earlier).empty();
}

bool Position::follows(const Position& earlier) const {
  return has_own_changes_of(earlier) && earlier.sees_no_more_than(*this, PG_INT64_MAX);
}

Frontier Position::frontier() const {
  const int64 command = has_own_changes_ ? InvalidCommandId : FirstCommandId;
  catalog::Integers stored = running_;
  stored.insert(stored.begin(), {own_, command, command, first_unstarted_});
  return Frontier(stored);
}

std::vector<Entry> Position::own_entries_since(const Position& earlier) const {
  std::vector<Entry> entries;
  if (!earlier.has_own_changes_) return entries;
  read_journal(earlier.journaled_, [&](const Entry& entry) {
    if (entry.transaction == earlier.own_ && (entry.transaction != own_ || entry.command < command_) &&
        std::ranges::count(tables_, SourceId::from_code(entry.source).relid) > 0)
      entries.push_back(entry);
  });
  return entries;
}

}  // namespace pg_trickle::capture
