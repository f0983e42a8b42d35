// A progressive refresh commits its changes here with the new frontier, and then applies each batch in a
// transaction that also removes it: exactly once, whatever crashes.
#include "pg_trickle/pg/rows.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/merger.hpp"

extern "C" {
#include <access/heaptoast.h>
}

namespace pg_trickle::refresh {
namespace {

// A batch is a run of tuples, each aligned, with the columns of the stage's SQL. A ctid is not kept, since
// VACUUM FULL may come between the batches. Their hash comes last, so that damage is found before they are
// read.
class QueueWriter : public DeltaSink {
 public:
  QueueWriter(Oid table, delta::Layout layout)
      : table_(table), layout_(layout), batch_(PG(makeStringInfo())) {}

  void take(std::span<Netter::Version> versions) override {
    int64 added = 0;
    int64 removed = 0;
    for (const Netter::Version& version : versions)
      (version.weight > 0 ? added : removed) += std::abs(version.weight);
    if (rows_ >= pg::settings().pipeline_batch_size || batch_->len >= batch_byte_limit()) flush();
    for (const Netter::Version& version : versions) append(version);
    const int64 updated = std::min(added, removed);
    counts_.updated += updated;
    counts_.inserted += added - updated;
    counts_.deleted += removed - updated;
    rows_ += added + removed - updated;
  }

  std::optional<catalog::RowCounts> finish() override {
    if (rows_ > 0) flush();
    return counts_;
  }

 private:
  void append(const Netter::Version& version) {
    const pg::AllocateIn scratch(arena_.get());
    TupleTableSlot* row = version.row;
    row->tts_values[layout_.weight()] = weight_datum(version.weight);
    row->tts_isnull[layout_.stored()] = true;
    pg::call([&] {
      HeapTuple tuple =
          toast_build_flattened_tuple(row->tts_tupleDescriptor, row->tts_values, row->tts_isnull);
      appendBinaryStringInfo(batch_, reinterpret_cast<const char*>(tuple->t_data),
                             static_cast<int>(tuple->t_len));
      appendStringInfoSpaces(batch_, static_cast<int>(MAXALIGN(tuple->t_len) - tuple->t_len));
    });
    arena_.reset();
  }

  void flush() {
    const uint64 hash = pg::text_hash({batch_->data, static_cast<size_t>(batch_->len)});
    PG(appendBinaryStringInfo(batch_, reinterpret_cast<const char*>(&hash), sizeof hash));
    {
      const pg::AllocateIn scratch(arena_.get());
      catalog::Ledger("queue").add({ObjectIdGetDatum(table_), Int64GetDatum(++counts_.batches),
                                    pg::text_datum({batch_->data, static_cast<size_t>(batch_->len)})});
    }
    arena_.reset();
    resetStringInfo(batch_);
    rows_ = 0;
  }

  Oid table_;
  delta::Layout layout_;
  StringInfo batch_;
  pg::Arena arena_;
  int64 rows_ = 0;
  catalog::RowCounts counts_;
};

TupleDesc batch_columns(const Compiled& compiled, TupleDesc stored) {
  const delta::Stage& stage = compiled.plan().stages.back();
  std::vector<std::pair<const char*, Oid>> extra{{"w", INT4OID}, {"stored", TIDOID}};
  if (stage.identity.kind != delta::Locator::Columns) extra.emplace_back("hash", INT8OID);
  for (const delta::ColumnId column :
       stage.identity.kind == delta::Locator::Columns ? stage.identity.columns : delta::ColumnList{}) {
    const auto position = static_cast<int>(stage.position(column));
    extra.emplace_back("key", TupleDescAttr(stored, position)->atttypid);
  }
  return pg::numbered_columns(stored, extra);
}

bool apply(Compiled& compiled, std::string_view batch) {
  uint64 hash = 0;
  if (batch.size() < sizeof hash) return false;
  std::memcpy(&hash, batch.data() + batch.size() - sizeof hash, sizeof hash);
  batch.remove_suffix(sizeof hash);
  if (hash != pg::text_hash(batch)) return false;
  const pg::SpiConnection connection;
  const pg::OpenRelation table(compiled.definition.table, RowExclusiveLock);
  TupleDesc stored = pg::live_columns(table.get());
  TupleDesc columns = batch_columns(compiled, stored);
  Merger merger(compiled, compiled.plan().stages.size() - 1);
  Netter netter(columns, {stored->natts},
                [&](std::span<Netter::Version> versions) { merger.take(versions); });
  TupleTableSlot* row = PG(MakeSingleTupleTableSlot(columns, &TTSOpsHeapTuple));
  char* aligned = static_cast<char*>(PG(palloc(batch.size())));
  std::memcpy(aligned, batch.data(), batch.size());
  for (size_t offset = 0; offset < batch.size();) {
    auto* header = reinterpret_cast<HeapTupleHeader>(aligned + offset);
    HeapTupleData tuple{HeapTupleHeaderGetDatumLength(header), {}, InvalidOid, header};
    PG(slot_getallattrs(ExecStoreHeapTuple(&tuple, row, false)));
    netter.add(row);
    offset += MAXALIGN(tuple.t_len);
  }
  netter.finish();
  return merger.finish().has_value();
}

}  // namespace

std::unique_ptr<DeltaSink> queue_for(Oid table, delta::Layout layout) {
  return std::make_unique<QueueWriter>(table, layout);
}

void apply_next_batch(Compiled& compiled, State& state) {
  const pg::Meter meter;
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  varlena* batch = nullptr;
  int found = 0;
  const catalog::Ledger queue("queue");
  queue.lock_for_writing();
  queue.read(
      {state.table},
      [&](catalog::LedgerRow& row) {
        if (++found > 1) return;
        row.value();
        row.value();
        if (const Datum rows = row.datum()) batch = PG(PG_DETOAST_DATUM_COPY(rows));
        row.remove();
      },
      2);
  PG(CommandCounterIncrement());
  const pg::UseSnapshot latest(PG(GetTransactionSnapshot()));
  PG(UpdateActiveSnapshotCommandId());
  if (batch == nullptr || !apply(compiled, {VARDATA(batch), VARSIZE(batch) - VARHDRSZ})) {
    state.gap = {catalog::Gap::QueueMismatch};
    discard_queue(state);
  } else if (found == 1) {
    state.data_timestamp = std::exchange(state.queued_timestamp, 0);
  }
  state.bill += meter.read();
  // After every batch, so that a transaction with an older snapshot finds that the table has moved on.
  save(state);
}

void discard_queue(State& state) {
  if (std::exchange(state.queued_timestamp, 0) != 0) catalog::Ledger("queue").remove({state.table});
}

}  // namespace pg_trickle::refresh
