#include "pg_trickle/capture/frontier.hpp"

namespace pg_trickle::capture {

int64 current_transaction() { return static_cast<int64>(PG(GetTopFullTransactionId()).value); }

Frontier::Frontier(Snapshot snapshot)
    : own_(current_transaction()), own_command_(snapshot->curcid), unchanged_until_(own_command_) {
  // Every id in a live snapshot is within 2^31 of our own.
  const auto widen = [&](TransactionId xid) {
    return own_ + static_cast<int32>(xid - static_cast<TransactionId>(own_));
  };
  first_unstarted_ = widen(snapshot->xmax);
  for (uint32 i = 0; i < snapshot->xcnt; ++i) running_.push_back(widen(snapshot->xip[i]));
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

bool Frontier::follows(int64 transaction, CommandId command) const {
  return transaction == own_ ? command < unchanged_until_ : sees(transaction);
}

void Frontier::note_sources_unchanged() { unchanged_until_ = PG(GetCurrentCommandId(false)); }

}  // namespace pg_trickle::capture
