// The sink that fills an empty table.
#include "pg_trickle/pg/compat.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/storage.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/sinks.hpp"

namespace pg_trickle::refresh {
namespace {

// Not as the rows come, since a check may call a function that cannot run beside parallel workers.
void check_constraints(Relation table) {
  if (table->rd_att->constr == nullptr) return;
  EState* executor = PG(CreateExecutorState());
  executor->es_snapshot = GetActiveSnapshot();
  ResultRelInfo target{};
  PG(InitResultRelInfo(&target, table, 0, nullptr, 0));
  TupleTableSlot* slot = PG(MakeSingleTupleTableSlot(table->rd_att, &TTSOpsHeapTuple));
  pg::scan(table->rd_id, InvalidOid, {}, SnapshotAny, [&](Relation, HeapTuple row) {
    PG(ExecConstraints(&target, ExecStoreHeapTuple(row, slot, false), executor));
    ResetPerTupleExprContext(executor);
  });
  PG(ExecDropSingleTupleTableSlot(slot));
  PG(FreeExecutorState(executor));
}

// Collects rows, since a page of them can be written and logged at once.
class Loader final : public DeltaSink {
 public:
  Loader(Oid table, std::function<void(int64)> after_batch)
      : table_(std::make_unique<pg::OpenRelation>(table, NoLock)), after_batch_(std::move(after_batch)) {
    Assert(CheckRelationLockedByMe(table_->get(), AccessExclusiveLock, false));
    // None can be assigned beside parallel workers.
    PG(GetCurrentTransactionId());
    if (pg::final_table(table) != table) {
      // Older snapshots will read these rows too. No rollback hides a frozen row, but it does drop the file.
      PG(pg::compat::give_new_file(table_->get()));
      options_ |= TABLE_INSERT_FROZEN;
    }
    for (int i = 0; i < table_->get()->rd_att->natts; ++i) {
      if (!TupleDescAttr(table_->get()->rd_att, i)->attisdropped) live_.push_back(i);
    }
    nulls_.fill(true);
  }

  void take(std::span<Netter::Version> versions) override {
    for (const Netter::Version& version : versions) {
      Assert(version.weight > 0);
      for (int64 copy = 0; copy < version.weight; ++copy) add(version.row);
    }
  }

  std::optional<catalog::RowCounts> finish() override {
    flush();
    PG(FreeBulkInsertState(bulk_));
    check_constraints(table_->get());
    const std::string name = pg::relation_name(table_->get()->rd_id);
    table_.reset();
    PG(CommandCounterIncrement());
    if (rows_ > 0) pg::execute_as_store_owner("REINDEX TABLE " + name);
    return catalog::RowCounts{.inserted = rows_, .batches = rows_ > 0 ? 1 : 0};
  }

 private:
  static constexpr int kRowsAtOnce = 256;
  static constexpr Size kBytesAtOnce = 65536;

  TupleTableSlot* new_slot(TupleDesc given) const {
    TupleDesc stored = table_->get()->rd_att;
    for (int i = 0; waiting_ == 0 && i < std::ssize(live_); ++i) {
      if (PG(getBaseType(TupleDescAttr(given, i)->atttypid) !=
             getBaseType(TupleDescAttr(stored, live_[i])->atttypid)))
        throw pg::Error(ERRCODE_INTERNAL_ERROR,
                        fmt::format("column {} of a stage has the wrong type", i + 1));
    }
    const pg::AllocateIn lasting(MemoryContextGetParent(scratch_.get()));
    return PG(MakeSingleTupleTableSlot(CreateTupleDescCopy(stored), &TTSOpsHeapTuple));
  }

  void add(TupleTableSlot* row) {
    TupleTableSlot*& slot = slots_.at(waiting_);
    if (slot == nullptr) slot = new_slot(row->tts_tupleDescriptor);
    const pg::AllocateIn batch(scratch_.get());
    for (size_t i = 0; i < live_.size(); ++i) {
      values_[live_[i]] = row->tts_values[i];
      nulls_[live_[i]] = row->tts_isnull[i];
    }
    PG(ExecStoreHeapTuple(heap_form_tuple(slot->tts_tupleDescriptor, values_.data(), nulls_.data()), slot,
                          true));
    if (++waiting_ == kRowsAtOnce || MemoryContextMemAllocated(scratch_.get(), false) > kBytesAtOnce) flush();
  }

  void flush() {
    PG(table_multi_insert(table_->get(), slots_.data(), waiting_, command_, options_, bulk_));
    for (; waiting_ > 0; ++rows_) ExecClearTuple(slots_.at(--waiting_));
    scratch_.reset();
    if (rows_ - reported_ >= pg::settings().pipeline_batch_size) after_batch_(reported_ = rows_);
  }

  std::unique_ptr<pg::OpenRelation> table_;
  std::function<void(int64)> after_batch_;
  int options_ = TABLE_INSERT_SKIP_FSM;
  std::vector<int> live_;  // the positions of the columns that have not been dropped
  std::array<Datum, MaxHeapAttributeNumber> values_{};
  std::array<bool, MaxHeapAttributeNumber> nulls_{};
  pg::Arena scratch_;
  CommandId command_ = PG(GetCurrentCommandId(true));
  BulkInsertState bulk_ = PG(GetBulkInsertState());
  std::array<TupleTableSlot*, kRowsAtOnce> slots_{};
  int waiting_ = 0;
  int64 rows_ = 0;
  int64 reported_ = 0;
};

bool can_load(Oid table) {
  const pg::OpenRelation relation(table, RowExclusiveLock);
  const TriggerDesc* triggers = relation->trigdesc;
  // The one trigger is the guard.
  return PG(CheckRelationLockedByMe(relation.get(), AccessExclusiveLock, false)) &&
         relation->rd_refcnt == 1 && PG(RelationGetNumberOfBlocks(relation.get())) == 0 &&
         relation->rd_rel->relam == HEAP_TABLE_AM_OID && !relation->rd_rel->relforcerowsecurity &&
         triggers != nullptr && triggers->numtriggers == 1;
}

}  // namespace

std::unique_ptr<DeltaSink> loader_for(Oid table, std::function<void(int64)> after_batch) {
  return can_load(table) ? std::make_unique<Loader>(table, std::move(after_batch)) : nullptr;
}

}  // namespace pg_trickle::refresh
