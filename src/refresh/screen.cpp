#include "pg_trickle/refresh/screen.hpp"

#include "pg_trickle/delta/part_sql.hpp"
#include "pg_trickle/refresh/cursor.hpp"
#include "pg_trickle/refresh/freezing.hpp"
#include "pg_trickle/refresh/row_test.hpp"

namespace pg_trickle::refresh {
namespace {

delta::Expr other_than(const delta::Exprs& conditions) {
  return delta::sql("NOT ({})", delta::any_of(conditions));
}

// Its constants differ from one refresh to the next, so its plan is not worth keeping.
std::unique_ptr<Cursor> open_once(const Compiled& compiled, size_t stage, const std::string& sql) {
  return std::make_unique<Cursor>([&] { return compiled.plans.once(sql); },
                                  compiled.plan().stages[stage].layout());
}

void drain_into(Cursor& rows, DeltaSink& sink) {
  rows.net([&](std::span<Netter::Version> versions) { sink.take(versions); });
}

}  // namespace

class Screen::Sink : public DeltaSink {
 public:
  Sink(Screen screen, delta::Expr dropped, std::unique_ptr<DeltaSink> next)
      : screen_(std::move(screen)), dropped_(std::move(dropped)), next_(std::move(next)) {
    const Compiled& compiled = screen_.compiled_;
    if (screen_.freezing_ == nullptr || !screen_.freezing_->shadows() ||
        screen_.stage_ + 1 != compiled.plan().stages.size())
      return;
    const pg::OpenRelation table(compiled.definition.table, NoLock);
    held_.emplace(pg::numbered_columns(pg::live_columns(table.get()), {{"w", INT4OID}}));
  }

  void take(std::span<Netter::Version> versions) override {
    if (!is_dropped_) {
      is_dropped_ = on_rows(dropped_, versions[0].row->tts_tupleDescriptor,
                            screen_.compiled_.plan().stages[screen_.stage_].columns);
    }
    const auto end = std::remove_if(versions.begin(), versions.end(), [&](const Netter::Version& version) {
      return is_dropped_->holds(version.row);
    });
    if (end != versions.end() && screen_.freezing_ != nullptr) screen_.freezing_->note_dropped_row();
    if (end != versions.begin()) onward().take({versions.begin(), end});
  }

  std::optional<catalog::RowCounts> finish() override {
    const bool complete = screen_.rederive_withdrawn(onward());
    if (complete && (held_ || (screen_.freezing_ != nullptr && screen_.freezing_->settles(screen_.stage_)))) {
      const delta::Settlement settlement = screen_.freezing_->settle();
      if (held_) held_->rows.publish("held");
      feed(screen_.compiled_, screen_.stage_, settle_sql(screen_.compiled_.plan(), settlement), *next_);
    }
    const auto counts = next_->finish();
    return complete ? counts : std::nullopt;
  }

 private:
  // Keeps the delta until it is known which of its rows are shadowed.
  struct Held : DeltaSink {
    explicit Held(TupleDesc columns) : rows(columns) {}
    void take(std::span<Netter::Version> versions) override {
      for (const Netter::Version& version : versions) rows.add(version.row, {weight_datum(version.weight)});
    }
    std::optional<catalog::RowCounts> finish() override { return std::nullopt; }
    pg::RowStore rows;
  };

  DeltaSink& onward() { return held_ ? *held_ : *next_; }

  Screen screen_;
  delta::Expr dropped_;
  std::optional<pg::RowExpression> is_dropped_;
  std::unique_ptr<DeltaSink> next_;
  std::optional<Held> held_;
};

Screen::Screen(Compiled& compiled, const Work& work, size_t stage, Statement statement)
    : compiled_(compiled), freezing_(work.freezing), stage_(stage) {
  if (statement != Delta && work.freezing != nullptr && !compiled.plan().stages[stage].inputs.empty())
    work.freezing->note_recompute();
  if (statement == Delta && work.withdrawn.contains(stage)) withdrawn_ = work.withdrawn.at(stage);
  delta::Exprs dropped;
  if (const auto frozen = freezing_ != nullptr ? freezing_->left_alone(stage) : std::nullopt)
    dropped.push_back(*frozen);
  const auto frozen =
      freezing_ != nullptr && !withdrawn_.empty() ? freezing_->kept_from_withdrawals(stage) : std::nullopt;
  for (const WithdrawnPart& part : withdrawn_)
    dropped.push_back(frozen ? delta::all_of({part.rows, other_than({*frozen})}) : part.rows);
  if (!dropped.empty()) dropped_ = delta::any_of(dropped);
}

std::unique_ptr<Cursor> Screen::open_recompute() const {
  const delta::Plan& plan = compiled_.plan();
  const delta::Rel rows = whole_within(plan, plan.stages[stage_], freezing_->bounds(stage_));
  return open_once(compiled_, stage_,
                   replace_part_sql(plan, plan.stages[stage_],
                                    other_than({dropped_.value_or(delta::Expr{"false"})}), rows));
}

std::unique_ptr<DeltaSink> Screen::around(std::unique_ptr<DeltaSink> sink) const {
  return dropped_ ? std::make_unique<Sink>(*this, *dropped_, std::move(sink)) : std::move(sink);
}

bool Screen::rederive_withdrawn(DeltaSink& sink) const {
  const delta::Plan& plan = compiled_.plan();
  const delta::Stage& stage = plan.stages[stage_];
  delta::Exprs settled;
  if (const auto frozen = freezing_ != nullptr && !withdrawn_.empty()
                              ? freezing_->kept_from_withdrawals(stage_)
                              : std::nullopt)
    settled.push_back(*frozen);
  for (const WithdrawnPart& part : withdrawn_) {
    std::unique_ptr<Cursor> rows;
    try {
      const InContext listed(
          {.partitions = part.partitions.empty() ? compiled_.dependencies->partitions : part.partitions});
      rows = open_once(compiled_, stage_,
                       replace_part_sql(plan, stage, delta::all_of({part.rows, other_than(settled)}),
                                        part.rederive ? whole_within(plan, stage, part.bounds) : nullptr));
    } catch (const pg::Error& error) {
      if (!pg::is_query_error(error)) throw;
      return false;
    }
    drain_into(*rows, sink);
    settled.push_back(part.rows);
  }
  return true;
}

void feed(Compiled& compiled, size_t stage, const std::string& sql, DeltaSink& sink) {
  drain_into(*open_once(compiled, stage, sql), sink);
}

}  // namespace pg_trickle::refresh
