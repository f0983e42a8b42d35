// What frozen_where means for one refresh or read: a change reaches a row if it came before the row froze.
// Frozen rows are a restriction that the run of the stages leaves alone.
#pragma once

#include "pg_trickle/frozen/settlement.hpp"

namespace pg_trickle::frozen {

class Freezing {
 public:
  // Null for a table without the condition. Unless it may `advance`, it is as of the active snapshot.
  static std::unique_ptr<Freezing> of(Compiled& compiled, bool advance = true);
  Freezing(Compiled& compiled, bool advance);

  [[nodiscard]] bool advances() const { return static_cast<bool>(survey_.period); }
  [[nodiscard]] bool reads_clock() const { return past_.keys.condition.reads_clock(); }
  [[nodiscard]] bool has_frozen_rows() const { return survey_.period.from != 0 || survey_.guessed; }

  // The rest but finish() is for the owner, with an SPI connection. This comes first:
  void survey(const refresh::Work& work) { survey_.run(work); }
  [[nodiscard]] Period filtered() const { return survey_.filtered; }
  [[nodiscard]] Period guessed() const { return survey_.guessed; }
  // Whether the stage is the stream table, and can change though no input does.
  [[nodiscard]] bool settles(size_t stage) const;
  // Whether a row can freeze in this refresh. No rebuild would then make up for a change that is lost.
  bool may_freeze_rows() { return past_.keys.may_have_rows(survey_.period) || settles(last_); }

  // The rows that the recompute decides; nothing for all.
  std::optional<Restriction> begin_recompute(size_t stage);
  void spare_from_withdrawal(size_t stage, Restriction& withdrawn) const;
  // Keeps the delta from the rows that are left alone, and adds their settlement to it.
  std::unique_ptr<refresh::DeltaSink> around(size_t stage, std::unique_ptr<refresh::DeltaSink> sink);
  // For a read that runs the query. It lasts as long as this does.
  Settlement& settle(const Settlement::Known& known) { return settlement_.emplace(survey_, known); }

  // Moves the watermark on. Stages forget their frozen rows now and then, or if told to `tidy`.
  void finish(bool tidy);

 private:
  class SettlingSink;
  // In the compiled plan.
  [[nodiscard]] Restriction frozen_in(const Periods& periods) const;
  void forget();

  Compiled& compiled_;
  size_t last_ = compiled_.plan().stages.size() - 1;
  Past past_;
  Survey survey_;
  delta::Lineage lineage_;
  std::optional<Settlement> settlement_;
};

// Derives the chosen frozen rows again, and returns how many changed. As the owner, on a refresh's snapshot.
int64 recompute(Compiled& compiled, const analyze::Condition& chosen);

}  // namespace pg_trickle::frozen
