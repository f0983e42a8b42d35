#include "pg_trickle/refresh/source_delta.hpp"

#include "pg_trickle/refresh/net_table.hpp"
#include "pg_trickle/refresh/netter.hpp"

namespace pg_trickle::refresh {
namespace {

TupleDesc describe(Oid source, const capture::Columns& columns) {
  const pg::OpenRelation table(source, NoLock);
  TupleDesc result = PG(CreateTemplateTupleDesc(static_cast<int>(columns.size())));
  AttrNumber next = 0;
  for (const int attnum : columns) {
    attnum == delta::kPartitionAttnum
        ? PG(TupleDescInitEntry(result, ++next, "partition", OIDOID, -1, 0))
        : PG(TupleDescCopyEntry(result, ++next, table->rd_att, static_cast<AttrNumber>(attnum)));
  }
  return result;
}

// Collects a delta. A row updated a thousand times becomes one removal and one addition before any join sees
// it. While all changes have one sign nothing can cancel. After that they are netted in memory, and only what
// outgrows it is sorted.
class Collector {
 public:
  Collector(TupleDesc stored, TupleDesc output)
      : layout_{stored->natts},
        input_(pg::numbered_columns(stored, {{"w", INT4OID}, {"stored", TIDOID}, {"hash", INT8OID}})),
        hashed_(PG(MakeSingleTupleTableSlot(input_, &TTSOpsVirtual))),
        rows_(std::make_unique<pg::RowStore>(output)),
        table_(stored) {}

  void add(TupleTableSlot* row) {
    const int sign = DatumGetInt32(row->tts_values[layout_.weight()]);
    if (first_sign_ == 0) first_sign_ = sign;
    if (!mixed_ && sign == first_sign_) return rows_->add(row, {});
    if (!std::exchange(mixed_, true))
      rows_->drain([&](TupleTableSlot* earlier) { net(earlier, first_sign_); });
    net(row, sign);
  }

  SourceDelta finish() && {
    if (!mixed_) return {std::move(rows_), first_sign_ > 0};
    if (sort_ == nullptr) {
      table_.drain([&](const NetTable::Row& row) { rows_->add(as_slot(row), {weight_datum(row.weight)}); });
      return {std::move(rows_), false};
    }
    spill();
    Netter netter(input_, layout_, [&](std::span<Netter::Version> versions) {
      for (const Netter::Version& version : versions) rows_->add(version.row, {weight_datum(version.weight)});
    });
    PG(tuplesort_performsort(sort_));
    TupleTableSlot* row = pg::make_slot(input_);
    while (PG(tuplesort_gettupleslot(sort_, true, false, row, nullptr))) {
      PG(slot_getallattrs(row));
      netter.add(row);
    }
    netter.finish();
    PG(tuplesort_end(sort_));
    return {std::move(rows_), false};
  }

 private:
  void net(TupleTableSlot* row, int sign) {
    table_.add(row, sign);
    if (table_.bytes() > static_cast<size_t>(work_mem) * 1024) spill();
  }

  void spill() {
    auto hash = static_cast<AttrNumber>(input_->natts);
    Oid less = Int8LessOperator;
    Oid collation = InvalidOid;
    bool nulls_first = false;
    if (sort_ == nullptr) {
      sort_ = PG(tuplesort_begin_heap(input_, 1, &hash, &less, &collation, &nulls_first, work_mem, nullptr,
                                      TUPLESORT_NONE));
    }
    table_.drain([&](const NetTable::Row& row) {
      TupleTableSlot* slot = as_slot(row);
      PG(tuplesort_puttupleslot(sort_, slot));
    });
  }

  TupleTableSlot* as_slot(const NetTable::Row& row) {
    ExecClearTuple(hashed_);
    std::copy_n(row.values, layout_.columns, hashed_->tts_values);
    std::copy_n(row.nulls, layout_.columns, hashed_->tts_isnull);
    hashed_->tts_values[layout_.weight()] = weight_datum(row.weight);
    hashed_->tts_values[layout_.identity()] = UInt64GetDatum(row.hash);
    hashed_->tts_isnull[layout_.weight()] = hashed_->tts_isnull[layout_.identity()] = false;
    hashed_->tts_isnull[layout_.stored()] = true;
    return ExecStoreVirtualTuple(hashed_);
  }

  delta::Layout layout_;
  TupleDesc input_;
  TupleTableSlot* hashed_;
  std::unique_ptr<pg::RowStore> rows_;
  NetTable table_;
  Tuplesortstate* sort_ = nullptr;
  bool mixed_ = false;
  int first_sign_ = 0;
};

// Decoding all of a bulk change can take longer than the recompute that it calls for.
bool begins_without_hidden_updates(const changes::ChangeSource& changes, TupleTableSlot* slot) {
  constexpr int64 kSample = 10'000;
  struct Enough : std::exception {};
  int64 shown = 0;
  try {
    pg::in_subtransaction([&] {
      changes.read(slot, changes::Extent::Recorded, [&](TupleTableSlot*, const changes::Origin& origin) {
        if (origin.cancels_out || ++shown == kSample) throw Enough();
      });
    });
  } catch (const Enough&) {
    return shown == kSample;
  }
  return false;
}

}  // namespace

TupleTableSlot* change_slot(Oid source, const capture::Columns& columns) {
  TupleDesc output = pg::numbered_columns(describe(source, columns), {{"w", INT4OID}});
  int position = 0;
  for (const int attnum : columns)
    PG(namestrcpy(&TupleDescAttr(output, position++)->attname, psprintf("a%d", attnum)));
  return PG(MakeSingleTupleTableSlot(output, &TTSOpsVirtual));
}

int64 count_changes(const changes::ChangeSource& changes, Oid source, const capture::Columns& columns) {
  if (begins_without_hidden_updates(changes, change_slot(source, columns))) return changes.pending().rows;
  int64 count = 0;
  const auto add = [&](TupleTableSlot*, const changes::Origin& origin) {
    if (origin.kind != changes::Origin::Old) ++count;
  };
  return changes.read(change_slot(source, columns), changes::Extent::Delta, add) ? count
                                                                                 : changes.pending().rows;
}

SourceDelta source_delta(const changes::ChangeSource& changes, Oid source, const capture::Columns& columns) {
  TupleTableSlot* slot = change_slot(source, columns);
  Collector collector(describe(source, columns), slot->tts_tupleDescriptor);
  const bool complete = changes.read(slot, changes::Extent::Delta,
                                     [&](TupleTableSlot* row, const auto&) { collector.add(row); });
  SourceDelta delta = std::move(collector).finish();
  if (!complete) delta.rows.reset();
  return delta;
}

}  // namespace pg_trickle::refresh
