// A transaction's small records wait in its backend's memory, up to a page of them, and are written together
// just before it commits or prepares.
#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/intake.hpp"
#include "pg_trickle/capture/own_changes.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/writer.hpp"
#include "pg_trickle/pg/budget.hpp"

namespace pg_trickle::capture {
namespace {

constexpr size_t kMostHeld = 256;

struct Holder {
  Target* target;
  SubTransactionId subtransaction;
};

// Entries stand in the order of their writing, and their records in `bytes` likewise. Sub-transactions are
// numbered as they begin, so those of the current one and of its committed children are the last.
struct Held {
  size_t count = 0;
  bool flushed = false;  // other callbacks can still write after ours
  std::array<Holder, kMostHeld> holders{};
  std::array<Entry, kMostHeld> entries{};
  std::array<char, kMaxRecord> bytes{};

  [[nodiscard]] size_t bytes_used() const {
    if (count == 0) return 0;
    const std::string_view last = entries[count - 1].record;
    return last.data() + last.size() - bytes.data();
  }

  [[nodiscard]] bool fits(const Entry& entry) const {
    return count < kMostHeld && entry.record.size() <= kMaxRecord / 2 &&
           bytes_used() + entry.record.size() <= bytes.size();
  }

  [[nodiscard]] size_t first_of(SubTransactionId subtransaction) const {
    size_t first = count;
    while (first > 0 && holders[first - 1].subtransaction >= subtransaction) --first;
    return first;
  }
} held;

bool share_a_segment(size_t one, size_t other) {
  return held.entries[one].source == held.entries[other].source &&
         held.holders[one].target->segment == held.holders[other].target->segment;
}

// One row for each source. An error aborts the sub-transaction whose entries these are.
[[gnu::hot]] void flush_to_sources(size_t first) {
  static std::array<Entry, kMostHeld> row;
  for (size_t i = first; i < held.count; ++i) {
    Target* target = held.holders[i].target;
    if (target == nullptr) continue;
    size_t count = 0;
    row[count++] = held.entries[i];
    for (size_t later = i + 1; later < held.count; ++later) {
      if (held.holders[later].target == nullptr || !share_a_segment(i, later)) continue;
      row[count++] = held.entries[later];
      held.holders[later].target = nullptr;
    }
    append_entries(*target, {row.data(), count});
  }
  held.count = first;
}

// The changes to a single source are one row already, and in its own buffer they never have to be moved.
[[gnu::hot]] void flush_to_intake() {
  const std::span entries(held.entries.data(), held.count);
  const auto is_other = [&](const Entry& entry) { return entry.source != entries.front().source; };
  const auto is_shared = [](const Holder& holder) { return may_use_intake(*holder.target); };
  if (std::ranges::any_of(entries, is_other) &&
      std::ranges::all_of(std::span(held.holders).first(held.count), is_shared) && append_to_intake(entries))
    held.count = 0;
}

}  // namespace

[[gnu::hot]] bool hold(Target& target, const Entry& entry) {
  // A library that a trigger has loaded may have registered its callback too late for this commit.
  if (held.flushed || !pg::preloaded()) return false;
  const SubTransactionId current = GetCurrentSubTransactionId();
  // A row of a parent's changes would be lost if this sub-transaction rolled back.
  if (!held.fits(entry)) {
    flush_to_sources(held.first_of(current));
    if (!held.fits(entry)) return false;
  }
  char* copy = held.bytes.data() + held.bytes_used();
  entry.record.copy(copy, entry.record.size());
  held.holders[held.count] = {&target, current};
  held.entries[held.count] = entry;
  held.entries[held.count++].record = {copy, entry.record.size()};
  return true;
}

std::span<const Entry> unflushed_entries() { return {held.entries.data(), held.count}; }

[[gnu::hot]] void on_transaction_end(XactEvent event, void* /*argument*/) {
  held.flushed = event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE;
  if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
    end_own_transaction(event == XACT_EVENT_COMMIT);
  if (held.count == 0) return;
  // A prepared transaction would keep the intake from being emptied.
  if (event == XACT_EVENT_PRE_COMMIT) flush_to_intake();
  if (held.flushed) flush_to_sources(0);
  held.count = 0;
}

void on_subtransaction_end(SubXactEvent event, SubTransactionId ending, SubTransactionId /*parent*/,
                           void* /*argument*/) {
  if (event != SUBXACT_EVENT_ABORT_SUB) return;
  held.count = held.first_of(ending);
  abort_own_subtransaction(ending);
}

}  // namespace pg_trickle::capture
