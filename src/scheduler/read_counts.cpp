#include "pg_trickle/scheduler/read_counts.hpp"
#include "pg_trickle/pg/names.hpp"

#include <bit>

#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/scheduler/shared_table.hpp"

extern "C" {
#include <mb/pg_wchar.h>
}

namespace pg_trickle::scheduler {
namespace {

// Without the detail, which can quote data.
struct SharedReason {
  SharedReason() = default;
  explicit SharedReason(const catalog::Reason& reason) : cause(reason.cause) {
    pg::clipped(reason.object, sizeof(object) - 1).copy(object.data(), sizeof(object));
  }

  catalog::Reason::Cause cause{};
  std::array<char, 160> object{};
};

struct Tally {
  policy::TableKey key;
  TimestampTz since = GetCurrentTimestamp();
  // These change under a shared lock, so that readers do not queue.
  std::atomic<int64> folded = 0;
  std::atomic<int64> rewrites = 0;
  std::atomic<uint64> latest = 0;  // a bit for each read, set if it ran the query; the newest is lowest

  int64 by_query = 0;
  TimestampTz query_run_at = 0;
  std::array<SharedReason, 2> why{};
  size_t reasons = 0;
};

using Tallies = SharedTable<Tally, &Shared::read_counts_table>;

void tally(Oid table, LWLockMode mode, const auto& change) {
  const policy::TableKey key{MyDatabaseId, table};
  if (pg::preloaded() && !Tallies::visit(key, mode, change)) Tallies::update_or_add(key, change);
}

}  // namespace

void count_read(Oid table, std::span<const catalog::Reason> why) {
  if (why.empty()) {
    return tally(table, LW_SHARED, [](Tally& counts) {
      ++counts.folded;
      // Two readers may shift it once between them, which only keeps a warning up a little longer.
      if (const uint64 latest = counts.latest; latest != 0) counts.latest = latest << 1;
    });
  }
  const std::array ends{SharedReason(why.front()), SharedReason(why.back())};
  const TimestampTz now = GetCurrentTimestamp();
  tally(table, LW_EXCLUSIVE, [&](Tally& counts) {
    ++counts.by_query;
    counts.latest = counts.latest << 1 | 1;
    counts.query_run_at = now;
    counts.why = ends;
    counts.reasons = std::min(why.size(), ends.size());
  });
}

void count_rewrite(Oid table) {
  tally(table, LW_SHARED, [](Tally& counts) { ++counts.rewrites; });
}

ReadCounts read_counts(Oid table) {
  ReadCounts copy;
  if (!pg::preloaded()) return copy;
  Tallies::visit({MyDatabaseId, table}, LW_SHARED, [&](const Tally& counts) {
    copy = {counts.folded, counts.by_query, counts.rewrites,
            std::popcount(counts.latest % (uint64{1} << ReadCounts::kLatest)), counts.query_run_at};
    for (const SharedReason& reason : std::span(counts.why).first(counts.reasons))
      copy.why.push_back({reason.cause, reason.object.data()});
  });
  return copy;
}

// A table that was first read during this transaction may be too new for it to have seen.
void forget_read_counts(Oid database, const std::function<bool(Oid)>& exists) {
  const TimestampTz began = GetCurrentTransactionStartTimestamp();
  Tallies::scan(database,
                [&](const Tally& counts) { return counts.since >= began || exists(counts.key.table); });
}

}  // namespace pg_trickle::scheduler
