// What frozen_where means for one refresh.
//
// Rows that met the condition at the last watermark are *frozen*: no refresh touches them, and the stages may
// forget them. Those that meet it only at the new watermark are *freezing*. After an outage their raw rows
// may be gone already, so inserts and updates reach them, and deletes and withdrawn partitions do not.
//
// That is done by keeping those deletes out of the source's delta. It takes rules that add up, and a source
// row that tells which row of the result it goes to. Where something may have been lost and that cannot be
// done, the freezing rows are *held*: they stay as they are, and only gain the keys that they lack.
#pragma once

#include "pg_trickle/analyze/frozen_where.hpp"
#include "pg_trickle/delta/lineage.hpp"
#include "pg_trickle/refresh/stages.hpp"

namespace pg_trickle::refresh {

// Needs the table's pinned settings.
analyze::FrozenWhere frozen_where(const catalog::Definition& definition);

class Freezing {
 public:
  // Null for a table without the condition. Unless it may `advance`, it is as of the active snapshot, and no
  // row is freezing.
  static std::unique_ptr<Freezing> of(Compiled& compiled, bool advance = true);
  Freezing(Compiled& compiled, bool advance);

  [[nodiscard]] bool advances() const { return advances_; }
  [[nodiscard]] bool reads_clock() const { return condition_.reads_clock(); }

  // These are for running the stages, as the owner. The first decides how freezing rows are to be treated.
  void survey(const Work& work);
  void note_recompute() { held_ = held_ || sifted_; }
  // Conditions on a stage's rows; nothing if it has no such rows, or cannot tell them.
  [[nodiscard]] std::optional<delta::Expr> left_alone(size_t stage) const;
  [[nodiscard]] std::optional<delta::Expr> frozen_afterwards(size_t stage) const;
  [[nodiscard]] std::optional<delta::Expr> held(size_t stage) const;
  // What tells the held rows apart.
  [[nodiscard]] delta::ColumnList held_keys() const;
  // Conditions on source rows that every row of the stage meets, but for those left alone, or for a `held`
  // part those frozen.
  [[nodiscard]] delta::Exprs bounds(size_t stage, bool for_held) const;

  // Moves the watermark on. Stages forget their frozen rows now and then, or if told to `tidy`.
  void finish(bool tidy);

 private:
  [[nodiscard]] const delta::ColumnList* keys_in(size_t stage) const;
  [[nodiscard]] delta::Expr freezing(const delta::ColumnList& keys) const;
  [[nodiscard]] bool withdraws_freezing_rows(const Work& work);
  void sift(int source, changes::Changes& changes, bool& rereads);
  void forget();

  Compiled& compiled_;
  analyze::FrozenWhere condition_;
  delta::Lineage lineage_;
  std::optional<TimestampTz> from_;
  TimestampTz to_ = 0;
  bool advances_ = false;
  std::optional<analyze::FrozenWhere> before_;
  std::optional<analyze::FrozenWhere> after_;
  bool sifted_ = false;  // the freezing rows are to keep something that the sources have lost
  bool held_ = false;
};

}  // namespace pg_trickle::refresh
