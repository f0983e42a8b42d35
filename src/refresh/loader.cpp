#include "pg_trickle/refresh/loader.hpp"

#include "pg_trickle/delta/stage_sql.hpp"
#include "pg_trickle/pg/rows.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/planning.hpp"

namespace pg_trickle::refresh {
namespace {

// Collects rows, since a page of them can be written and logged at once.
struct Receiver {
  static constexpr int kRowsAtOnce = 256;
  static constexpr Size kBytesAtOnce = 65536;

  DestReceiver callbacks;
  Relation table;
  const std::function<void(int64)>* after_batch;
  MemoryContext scratch;
  CommandId command = GetCurrentCommandId(true);
  BulkInsertState bulk = GetBulkInsertState();

  std::array<TupleTableSlot*, kRowsAtOnce> slots{};
  int waiting = 0;
  int64 rows = 0;
  int64 reported = 0;

  // These raise errors the server's way.
  void flush() {
    MemoryContext outer = MemoryContextSwitchTo(scratch);
    table_multi_insert(table, slots.data(), waiting, command, TABLE_INSERT_SKIP_FSM, bulk);
    MemoryContextSwitchTo(outer);
    for (; waiting > 0; ++rows) ExecClearTuple(slots.at(--waiting));
    MemoryContextReset(scratch);
    if (rows - reported >= pg::settings().pipeline_batch_size)
      pg::entry([&] { (*after_batch)(reported = rows); });
  }

  static bool receive(TupleTableSlot* row, DestReceiver* callbacks) {
    auto& self = *reinterpret_cast<Receiver*>(callbacks);
    TupleTableSlot*& slot = self.slots.at(self.waiting++);
    if (slot == nullptr) {
      MemoryContext outer = MemoryContextSwitchTo(MemoryContextGetParent(self.scratch));
      slot = MakeSingleTupleTableSlot(CreateTupleDescCopy(self.table->rd_att), &TTSOpsHeapTuple);
      MemoryContextSwitchTo(outer);
    }
    slot_getallattrs(row);
    MemoryContext outer = MemoryContextSwitchTo(self.scratch);
    HeapTuple tuple = heap_form_tuple(slot->tts_tupleDescriptor, row->tts_values, row->tts_isnull);
    MemoryContextSwitchTo(outer);
    ExecStoreHeapTuple(tuple, slot, true);
    if (self.waiting == kRowsAtOnce || MemoryContextMemAllocated(self.scratch, false) > kBytesAtOnce)
      self.flush();
    return true;
  }

  static void start(DestReceiver* callbacks, int /*operation*/, TupleDesc columns) {
    TupleDesc stored = reinterpret_cast<Receiver*>(callbacks)->table->rd_att;
    for (int i = 0; i < stored->natts; ++i) {
      if (getBaseType(TupleDescAttr(columns, i)->atttypid) != getBaseType(TupleDescAttr(stored, i)->atttypid))
        elog(ERROR, "column %d of a stage has the wrong type", i + 1);
    }
  }
};

}  // namespace

bool can_load(Oid table) {
  const pg::OpenRelation relation(table, RowExclusiveLock);
  const TriggerDesc* triggers = relation->trigdesc;
  // The one trigger is the guard.
  return PG(CheckRelationLockedByMe(relation.get(), AccessExclusiveLock, false)) &&
         relation->rd_refcnt == 1 && PG(RelationGetNumberOfBlocks(relation.get())) == 0 &&
         relation->rd_att->constr == nullptr && relation->rd_rel->relam == HEAP_TABLE_AM_OID &&
         !relation->rd_rel->relforcerowsecurity && triggers != nullptr && triggers->numtriggers == 1 &&
         pg::live_columns(relation.get())->natts == relation->rd_att->natts;
}

int64 load(Compiled& compiled, size_t stage, bool in_parallel,
           const std::function<void(int64)>& after_batch) {
  const delta::Stage& filled = compiled.plan().stages[stage];
  const std::string sql = delta::fill_sql(compiled.plan(), filled);
  int64 rows = 0;
  pg::in_subtransaction([&] {
    const pg::OpenRelation table(compiled.stage_tables[stage], RowExclusiveLock);
    // None can be assigned beside parallel workers.
    PG(GetCurrentTransactionId());
    SPIPlanPtr statement = compiled.prepare(sql, in_parallel ? CURSOR_OPT_PARALLEL_OK : 0);
    const pg::Arena scratch;
    const OwnStatement planning;
    rows = pg::call([&] {
      const auto nothing = [](DestReceiver*) {};
      Receiver receiver{{Receiver::receive, Receiver::start, nothing, nothing, DestTransientRel},
                        table.get(),
                        &after_batch,
                        scratch.get()};
      SPIExecuteOptions options{.read_only = true, .dest = &receiver.callbacks};
      SPI_execute_plan_extended(statement, &options);
      receiver.flush();
      FreeBulkInsertState(receiver.bulk);
      SPI_freeplan(statement);
      return receiver.rows;
    });
  });
  PG(CommandCounterIncrement());
  if (rows > 0) pg::execute_as_store_owner("REINDEX TABLE " + filled.table);
  return rows;
}

}  // namespace pg_trickle::refresh
