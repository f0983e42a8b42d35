#include "pg_trickle/refresh/merger.hpp"

#include "pg_trickle/delta/batch_sql.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/context.hpp"

namespace pg_trickle::refresh {
namespace {

std::vector<std::set<int>> unique_columns(Relation table, const std::vector<int>& attnums) {
  std::vector<std::set<int>> result;
  for (const Oid oid : pg::oids(PG(RelationGetIndexList(table)))) {
    const pg::CatalogRow<FormData_pg_index> row(INDEXRELID, oid);
    if (!row->indisunique && !row->indisexclusion) continue;
    const pg::OpenRelation index(oid, RowExclusiveLock);
    Bitmapset* used = nullptr;
    PG(pull_varattnos(pg::node(list_concat(RelationGetIndexExpressions(index.get()),
                                           RelationGetIndexPredicate(index.get()))),
                      1, &used));
    // Position -1 stands for an expression, a predicate or an exclusion, which can tie any two rows together.
    std::set<int>& positions = result.emplace_back();
    if (used != nullptr || row->indisexclusion) positions.insert(-1);
    for (size_t i = 0; i < attnums.size(); ++i) {
      if (std::count(row->indkey.values, row->indkey.values + row->indnkeyatts, attnums[i]) > 0 ||
          PG(bms_is_member(attnums[i] - FirstLowInvalidHeapAttributeNumber, used))) {
        positions.insert(static_cast<int>(i));
      }
    }
  }
  return result;
}

}  // namespace

bool is_merging_into(Oid table) {
  const Context::Write* write = InContext::find(&Context::write);
  return write != nullptr && write->table == table && write->trigger_depth + 1 == trigger_depth();
}

int64 batch_byte_limit() { return int64{work_mem} * 1024; }

Merger::Merger(Compiled& compiled, size_t stage, std::function<void(int64)> after_batch)
    : compiled_(compiled),
      stage_(stage),
      after_batch_(std::move(after_batch)),
      table_(compiled.storage.tables[stage], RowExclusiveLock),
      finder_(table_.get(), compiled.storage.row_indexes[stage], RowExclusiveLock),
      columns_(pg::live_columns(table_.get())),
      batch_columns_(pg::numbered_columns(columns_, {{"stored", TIDOID}, {"keep", BOOLOID}})),
      batch_(std::make_unique<pg::RowStore>(batch_columns_)) {
  unique_columns_ = unique_columns(table_.get(), finder_.attnums());
  if (!unique_columns_.empty()) postponed_ = std::make_unique<pg::RowStore>(columns_);
}

bool Merger::order_matters() const {
  const delta::Stage& stage = compiled_.plan().stages[stage_];
  return std::ranges::any_of(unique_columns_, [&](const std::set<int>& positions) {
    return positions.contains(-1) || std::ranges::any_of(stage.identity.columns, [&](delta::ColumnId column) {
             return !positions.contains(static_cast<int>(stage.position(column)));
           });
  });
}

void Merger::take(std::span<Netter::Version> versions) {
  for (Netter::Version& version : versions) {
    if (version.weight < 0 && complete_)
      complete_ =
          finder_.find(version, [&](ItemPointerData stored) { replace(stored, version.row, versions); });
  }
  for (const Netter::Version& version : versions) {
    for (int64 copy = 0; copy < version.weight && complete_; ++copy) {
      ++counts_.inserted;
      // Under a user's unique index, every removal comes before any insertion.
      postponed_ ? postponed_->add(version.row, {}) : add(version.row, nullptr, true);
    }
  }
}

// A removal and an addition with one identity are an update, unless that changes a unique value.
void Merger::replace(ItemPointerData stored, TupleTableSlot* row, std::span<Netter::Version> versions) {
  for (Netter::Version& next : versions) {
    const auto kept = [&](const std::set<int>& positions) {
      return std::ranges::all_of(positions,
                                 [&](int i) { return i < 0 || pg::same_value(row, i, next.row, i); });
    };
    if (next.weight <= 0 || !std::ranges::all_of(unique_columns_, kept)) continue;
    if (--next.weight == 0) finder_.reuse_large_values(stored, row, next.row);
    ++counts_.updated;
    return add(next.row, &stored, true);
  }
  ++counts_.deleted;
  add(row, &stored, false);
}

void Merger::add(TupleTableSlot* row, ItemPointer stored, bool keep) {
  const int64 bytes = pg::row_bytes(row);
  const bool too_wide = batch_->size() > 0 && batch_bytes_ + bytes > batch_byte_limit();
  if (too_wide) pg::count_limit_hit(pg::Component::DeltaPipeline);
  if (too_wide || batch_->size() >= pg::settings().pipeline_batch_size) flush(false);
  batch_bytes_ += bytes;
  batch_removes_ = batch_removes_ || stored != nullptr;
  batch_->add(row,
              {stored != nullptr ? PointerGetDatum(stored) : std::optional<Datum>(), BoolGetDatum(keep)});
}

std::optional<catalog::RowCounts> Merger::finish() {
  if (postponed_ && complete_) postponed_->drain([&](TupleTableSlot* row) { add(row, nullptr, true); });
  if (complete_ && batch_->size() > 0) flush(true);
  return complete_ ? std::optional(counts_) : std::nullopt;
}

void Merger::take_additions(pg::RowStore& rows) {
  // Rows that have spilled are wide, and are cut into smaller batches.
  if (!tuplestore_in_memory(rows.get())) {
    return rows.drain([&](TupleTableSlot* row) {
      ++counts_.inserted;
      add(row, nullptr, true);
    });
  }
  counts_.inserted += rows.size();
  merge_batch(rows, false);
}

void Merger::flush(bool last) {
  merge_batch(*batch_, last && counts_.batches == 0);
  // A store keeps the read pointer of every statement that has scanned it.
  batch_ = std::make_unique<pg::RowStore>(batch_columns_);
  batch_bytes_ = 0;
  batch_removes_ = false;
}

void Merger::merge_batch(pg::RowStore& rows, bool only_batch) {
  if (only_batch || !pg::subtransaction_fits()) {
    merge(rows);
  } else {
    pg::in_subtransaction([&] { merge(rows); });
  }
  ++counts_.batches;
  if (after_batch_) after_batch_(counts_.inserted + counts_.updated + counts_.deleted);
}

void Merger::merge(pg::RowStore& rows) {
  // A connection of its own frees what the statement allocates.
  const pg::SpiConnection connection;
  rows.publish("batch", batch_removes_ ? batch_columns_ : pg::numbered_columns(columns_, {}));
  // Only a loop over ctids is right at every table size.
  const pg::LocalSettings settings;
  settings.set("enable_hashjoin", "off").set("enable_mergejoin", "off").set("enable_seqscan", "off");
  settings.set("enable_nestloop", "on").set("enable_tidscan", "on");
  const InContext permitted({.write = {{table_->rd_id, trigger_depth()}}});
  const delta::Stage& stage = compiled_.plan().stages[stage_];
  const auto rows_of = [&](const char* statement, const std::function<std::string()>& sql) {
    SPIPlanPtr plan = compiled_.plans.saved(fmt::format("{} {} {}", statement, stage_, batch_removes_), sql);
    PG(SPI_execute_snapshot(plan, nullptr, nullptr, GetActiveSnapshot(), InvalidSnapshot, false, true, 0));
    return static_cast<int64>(SPI_processed);
  };
  const TriggerDesc* triggers = table_->trigdesc;
  const bool may_alter_rows =
      triggers != nullptr && (triggers->trig_insert_before_row || triggers->trig_update_before_row);
  if (rows_of("merge", [&] { return delta::merge_sql(stage, batch_removes_); }) == rows.size() &&
      (!may_alter_rows || rows_of("altered", [&] {
                            return delta::altered_rows_sql(compiled_.plan(), stage, batch_removes_);
                          }) == 0)) {
    return;
  }
  throw pg::Error(ERRCODE_TRIGGERED_DATA_CHANGE_VIOLATION,
                  fmt::format("a change to stream table {} was suppressed or altered", stage.table), "",
                  "Drop the BEFORE trigger or the policy that stands in its way.");
}

}  // namespace pg_trickle::refresh
