// What frozen_where means for one refresh or read: a change reaches a row if it came before the row froze.
//
// Rows that met the condition at the last watermark are frozen: nothing touches them, and the stages may
// forget them. Those that meet it only at the new watermark are *freezing*, and a change is *late* for one
// that had frozen by the change's time. Without late changes they are refreshed as any other row. Otherwise
// they are
//
//   sifted   The late changes are kept out of the source's delta. That takes rules that add up, and is the
//   only
//            way that works without the rows of a partition that went late.
//   derived  They are left out of the delta, and derived from the sources as they were (past.hpp).
//   guessed  Neither can be done, since a gap hides changes (guess.hpp).
//
// A *closing* is a change that itself makes a row meet the condition. Its row is derived in the same way. A
// frozen row then *shadows* any row with its key that the sources give later.
#pragma once

#include "pg_trickle/delta/part_sql.hpp"
#include "pg_trickle/refresh/erasures.hpp"
#include "pg_trickle/refresh/guess.hpp"
#include "pg_trickle/refresh/stages.hpp"

namespace pg_trickle::refresh {

// Needs the table's pinned settings.
analyze::FrozenWhere frozen_where(const catalog::Definition& definition);
// Whether the table's sources may have lost rows wholesale since its last refresh, as to retention.
bool may_have_lost_rows(const Compiled& compiled);
// Brings the key in the table's definition up to date, and with it what its frozen rows rest on.
void reconcile_key(const Compiled& compiled, State& state);

// What a sifted delta does to the stream table.
struct SiftedDelta {
  std::function<bool(const ItemPointerData&)> removes;
  std::vector<MinimalTuple> added;
};

class Freezing {
 public:
  // Null for a table without the condition. Unless it may `advance`, it is as of the active snapshot.
  static std::unique_ptr<Freezing> of(Compiled& compiled, bool advance = true);
  Freezing(Compiled& compiled, bool advance);

  [[nodiscard]] bool advances() const { return static_cast<bool>(period_); }
  [[nodiscard]] bool reads_clock() const { return keys_.condition().reads_clock(); }

  // The rest but finish() is for the owner. A survey decides how the freezing rows are treated: for a
  // refresh, for the deltas of a read, or for a read that runs the query.
  using Sources = std::map<int, changes::ChangeSource*>;
  void survey(const Work& work);
  void survey_buffers();
  [[nodiscard]] Period sifted() const { return sifted_; }
  // The rows that would be guessed, though deltas may be able to tell them.
  [[nodiscard]] Period siftable() const { return guessed_; }
  void note_recompute();
  void note_dropped_row() { undisturbed_ = false; }

  // Conditions on a stage's rows; nothing if it has no such rows, or cannot tell them.
  [[nodiscard]] std::optional<delta::Expr> left_alone(size_t stage) const;
  [[nodiscard]] std::optional<delta::Expr> kept_from_withdrawals(size_t stage) const;
  // Conditions on source rows that every row of the stage meets, but for those left alone.
  delta::Exprs bounds(size_t stage);

  // Whether the stage is the stream table, and can change though no input does.
  [[nodiscard]] bool settles(size_t stage) const;
  // Whether a row can freeze in this refresh. No rebuild would then make up for a change that is lost.
  bool may_freeze_rows();
  [[nodiscard]] bool shadows() const { return shadows_; }
  // The positions of the columns by which a frozen row is known: without a key, all of them.
  [[nodiscard]] std::vector<int> row_key() const;
  // Derives the rows that are left out of the delta. They last as long as this does. It needs an SPI
  // connection. A `known` delta takes the place of the guess.
  delta::Settlement settle(const std::optional<SiftedDelta>& known = {});

  // Call it before that connection ends, unless this ends first.
  void release_rows();

  // Moves the watermark on. Stages forget their frozen rows now and then, or if told to `tidy`.
  void finish(bool tidy);

 private:
  struct Findings;
  void advance_to(TimestampTz time);
  [[nodiscard]] TimestampTz clamped(TimestampTz time) const;
  bool begin_survey(const Sources& sources);
  void survey(const Sources& sources, const Work* deltas, bool hidden);
  bool look_at(int source, changes::ChangeSource& changes, Findings& found);
  [[nodiscard]] bool can_sift(const Sources& sources, const Work& work, const Findings& found);
  void sift(int source, changes::Changes& changes);
  [[nodiscard]] delta::Expr apart(const delta::ColumnList& keys) const;
  void doubt(Period period);
  void find_unrecorded_changes();
  [[nodiscard]] bool closes_by_state() const;
  void add_sifted_rows(const SiftedDelta& known);
  [[nodiscard]] delta::ColumnList kept_by_closing() const;
  delta::Rel unknown(delta::Builder& builder, delta::Rel rows);
  void add_moved_rows();
  void add_rows_closed_by_state();
  void add_closed_rows();
  void forget();

  Compiled& compiled_;
  bool is_refresh_;
  FrozenKeys keys_;
  Past past_;
  Period period_;
  bool shadows_ = false;

  Period sifted_, derived_, guessed_;
  bool sifts_lost_rows_ = false;
  bool undisturbed_ = false;      // no late change is known to concern a freezing row
  bool unseen_closings_ = false;  // they can be found only by the state of the sources
  bool reports_guess_ = true;
  bool rebuilds_ = false;
  bool knows_erasures_ = true;
  // Changes that the sources show, and the buffers do not yet.
  bool in_flight_ = false;  // this transaction's
  std::set<Oid> unstored_;  // those that these IMMEDIATE tables have pending
  Period doubted_;
  std::unique_ptr<pg::RowStore> settled_, closed_;
};

}  // namespace pg_trickle::refresh
