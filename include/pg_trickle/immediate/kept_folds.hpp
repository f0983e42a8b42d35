// The folds that a session keeps. A later read uses one as it is, or adds to it the changes that have come
// since.
#pragma once

#include "pg_trickle/immediate/answer.hpp"
#include "pg_trickle/immediate/backlog.hpp"

namespace pg_trickle::immediate {

struct Folded {
  Answer answer;
  refresh::Overlays overlays{};  // as in the fold's context
  std::optional<Reached> reached{};
  std::weak_ptr<refresh::Compiled> compiled{};
  pg::Watch watch{};
  int64 pending = 0;  // changes, with those that it has dropped
  // When the transaction and the statement began, if it serves only that, as when it reads the clock.
  std::optional<std::pair<TimestampTz, TimestampTz>> moment{};
  bool can_go_on = false;
  bool only_without_writes = false;  // since a trigger's condition may see a row that is not yet recorded

  void keep_for_statement();
};

// One that serves as it is, or null.
std::shared_ptr<const Folded> recall_fold(Oid table, Snapshot snapshot, const Conditions& asked);
// One to go on from, or null. It is no longer kept.
std::shared_ptr<Folded> take_earlier_fold(const std::shared_ptr<refresh::Compiled>& compiled,
                                          Snapshot snapshot, const Conditions& asked);
void keep_fold(Oid table, std::shared_ptr<Folded> folded);

}  // namespace pg_trickle::immediate
