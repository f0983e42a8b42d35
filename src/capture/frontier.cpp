#include "pg_trickle/capture/frontier.hpp"

namespace pg_trickle::capture {

Visibility::Visibility(Snapshot snapshot)
    : snapshot_(snapshot),
      own_(static_cast<int64>(GetTopFullTransactionIdIfAny().value)),
      oldest_running_(with_epoch(snapshot->xmin)),
      first_unstarted_(widen(snapshot->xmax, oldest_running_)) {}

bool Visibility::sees(int64 transaction, CommandId command) const {
  if (transaction == own_) return command < snapshot_->curcid;
  return transaction < oldest_running_ ||
         (transaction < first_unstarted_ &&
          !PG(XidInMVCCSnapshot(static_cast<TransactionId>(transaction), snapshot_)));
}

int64 with_epoch(TransactionId xid) {
  return widen(xid, static_cast<int64>(PG(ReadNextFullTransactionId()).value));
}

int64 current_transaction() { return static_cast<int64>(PG(GetTopFullTransactionId()).value); }

Frontier::Frontier(Snapshot snapshot)
    : own_(current_transaction()), own_command_(snapshot->curcid), unchanged_until_(own_command_) {
  first_unstarted_ = widen(snapshot->xmax, own_);
  for (uint32 i = 0; i < snapshot->xcnt; ++i) running_.push_back(widen(snapshot->xip[i], own_));
  std::ranges::sort(running_);
}

Frontier::Frontier(const catalog::Integers& stored)
    : own_(stored.at(0)),
      own_command_(stored.at(1)),
      unchanged_until_(stored.at(2)),
      first_unstarted_(stored.at(3)),
      running_(stored.begin() + 4, stored.end()) {}

catalog::Integers Frontier::stored() const {
  catalog::Integers values = running_;
  values.insert(values.begin(), {own_, own_command_, unchanged_until_, first_unstarted_});
  return values;
}

bool Frontier::sees(int64 transaction) const {
  return transaction != own_ && transaction < first_unstarted_ &&
         !std::ranges::binary_search(running_, transaction);
}

bool Frontier::sees(int64 transaction, CommandId command) const {
  return transaction == own_ ? command < own_command_ : sees(transaction);
}

bool Frontier::sees_all(int64 oldest, int64 newest) const {
  const auto within = [&](int64 transaction) { return oldest <= transaction && transaction <= newest; };
  return newest < first_unstarted_ && !within(own_) && std::ranges::none_of(running_, within);
}

bool Frontier::keeps_up_with(const Visibility& now, int64 limit) const {
  return limit <= first_unstarted_ && limit <= own_ && std::ranges::none_of(running_, [&](int64 transaction) {
           return transaction < limit && now.sees(transaction, FirstCommandId);
         });
}

bool Frontier::follows(int64 transaction, CommandId command) const {
  return transaction == own_ ? command < unchanged_until_ : sees(transaction);
}

void Frontier::note_sources_unchanged() { unchanged_until_ = PG(GetCurrentCommandId(false)); }

}  // namespace pg_trickle::capture
