#include "pg_trickle/immediate/kept_folds.hpp"

#include "pg_trickle/immediate/fold.hpp"

namespace pg_trickle::immediate {
namespace {

constexpr size_t kMostFoldsOfATable = 8;

struct KeptFolds {
  std::map<Oid, std::vector<std::shared_ptr<Folded>>> by_table;  // the latest last
  int64 bytes = 0;                                               // at least
};

KeptFolds& kept_folds() {
  static auto* folds = new KeptFolds;
  return *folds;
}

std::pair<TimestampTz, TimestampTz> present() {
  return {GetCurrentTransactionStartTimestamp(), GetCurrentStatementStartTimestamp()};
}

int64 bytes_of(const Folded& folded) {
  int64 bytes = sizeof folded;
  for (const auto& overlay : folded.overlays) bytes += overlay.second->bytes();
  return bytes;
}

bool is_for(const Folded& folded, const Conditions& asked) {
  return folded.watch.is_current() && asked.include(folded.answer.conditions) &&
         (!folded.only_without_writes || GetTopTransactionIdIfAny() == InvalidTransactionId);
}

}  // namespace

void Folded::keep_for_statement() { moment = present(); }

std::shared_ptr<const Folded> recall_fold(Oid table, Snapshot snapshot, const Conditions& asked) {
  // Those of all the transactions that the snapshot sees.
  PG(AcceptInvalidationMessages());
  const auto& folds = kept_folds().by_table[table];
  for (size_t i = folds.size(); i-- > 0;) {
    Folded& folded = *folds[i];
    if (!is_for(folded, asked) || (folded.moment && folded.moment != present()) || !folded.reached) continue;
    capture::Position now(snapshot, folded.reached->position.tables());
    if (!now.equals(folded.reached->position)) continue;
    folded.reached->position = std::move(now);
    return folds[i];
  }
  return nullptr;
}

std::shared_ptr<Folded> take_earlier_fold(const std::shared_ptr<refresh::Compiled>& compiled,
                                          Snapshot snapshot, const Conditions& asked) {
  auto& folds = kept_folds().by_table[compiled->definition.table];
  for (size_t i = folds.size(); i-- > 0;) {
    std::shared_ptr<Folded> folded = folds[i];
    // With nothing folded, there is nothing to gain.
    if (!folded->can_go_on || folded->pending == 0 || !is_for(*folded, asked) ||
        folded->compiled.lock() != compiled || !folded->reached ||
        !capture::Position(snapshot, folded->reached->position.tables()).follows(folded->reached->position))
      continue;
    folds.erase(folds.begin() + static_cast<ptrdiff_t>(i));
    return folded;
  }
  return nullptr;
}

void keep_fold(Oid table, std::shared_ptr<Folded> folded) {
  KeptFolds& kept = kept_folds();
  auto& folds = kept.by_table[table];
  std::erase_if(folds, [&](const auto& other) {
    return !other->watch.is_current() || other->answer.conditions.include(folded->answer.conditions) ||
           !other->reached || !folded->reached || other->reached->stored != folded->reached->stored;
  });
  if (folds.size() >= kMostFoldsOfATable) folds.erase(folds.begin());
  if (kept.bytes > room_for_fold()) {
    kept.bytes = 0;
    for (const auto& others : kept.by_table) {
      for (const auto& other : others.second) kept.bytes += bytes_of(*other);
    }
    if (kept.bytes > room_for_fold()) kept = {};
  }
  kept.bytes += bytes_of(*folded);
  kept.by_table[table].push_back(std::move(folded));
}

}  // namespace pg_trickle::immediate
