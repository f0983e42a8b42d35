#include "pg_trickle/refresh/source_delta.hpp"

#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/capture/record.hpp"

namespace pg_trickle::refresh {
namespace {

TupleDesc describe(Oid source, const capture::Columns& columns) {
  const pg::OpenRelation table(source, NoLock);
  TupleDesc result = PG(CreateTemplateTupleDesc(static_cast<int>(columns.size())));
  AttrNumber next = 0;
  for (const int attnum : columns)
    PG(TupleDescCopyEntry(result, ++next, table->rd_att, static_cast<AttrNumber>(attnum)));
  return result;
}

Datum to_datum(std::string_view bytes, const FormData_pg_attribute& column) {
  if (column.attbyval) {
    Datum aligned = 0;
    std::memcpy(&aligned, bytes.data(), bytes.size());
    return fetch_att(&aligned, true, column.attlen);
  }
  void* aligned = PG(palloc(bytes.size()));
  std::memcpy(aligned, bytes.data(), bytes.size());
  return PointerGetDatum(aligned);
}

// Decodes records into rows of the wanted columns and a weight.
class Decoder {
 public:
  Decoder(TupleDesc input, const capture::Columns& columns)
      : columns_(columns), row_(PG(MakeSingleTupleTableSlot(input, &TTSOpsVirtual))) {}

  // False if the record lacks a column.
  bool decode(std::string_view record, const std::function<void(TupleTableSlot*)>& visit) {
    capture::RecordReader reader(record);
    if (!locate_columns(reader.columns())) return false;
    while (const int sign = reader.next(values_)) {
      fill(sign);
      visit(row_);
    }
    arena_.reset();
    return true;
  }

 private:
  bool locate_columns(const std::vector<capture::RecordColumn>& stored) {
    positions_.clear();
    for (const int attnum : columns_) {
      const auto found = std::ranges::find(stored, attnum, &capture::RecordColumn::attnum);
      const auto* wanted = TupleDescAttr(row_->tts_tupleDescriptor, static_cast<int>(positions_.size()));
      if (found == stored.end() || found->width != wanted->attlen) return false;
      positions_.push_back(found - stored.begin());
    }
    return true;
  }

  void fill(int sign) {
    const pg::AllocateIn scratch(arena_.get());
    ExecClearTuple(row_);
    const int count = static_cast<int>(positions_.size());

    for (int i = 0; i < count; ++i) {
      const auto* column = TupleDescAttr(row_->tts_tupleDescriptor, i);
      const std::optional<std::string_view>& value = values_[positions_[i]];
      row_->tts_isnull[i] = !value;
      row_->tts_values[i] = value ? to_datum(*value, *column) : 0;
    }
    row_->tts_values[count] = Int32GetDatum(sign);
    row_->tts_isnull[count] = false;
    ExecStoreVirtualTuple(row_);
  }

  const capture::Columns& columns_;
  TupleTableSlot* row_;
  pg::Arena arena_;
  std::vector<size_t> positions_;
  capture::RecordReader::Values values_;
};

// Collects a delta. While all changes have one sign nothing can cancel, so they skip the sort.
class Collector {
 public:
  Collector(TupleDesc stored, TupleDesc output)
      : columns_(stored->natts),
        input_(numbered_columns(stored, {{"w", INT4OID}, {"stored", TIDOID}, {"hash", INT8OID}})),
        hashed_(PG(MakeSingleTupleTableSlot(input_, &TTSOpsVirtual))),
        rows_(std::make_unique<RowStore>(output)) {}

  void add(TupleTableSlot* row) {
    const int sign = DatumGetInt32(row->tts_values[columns_]);
    if (first_sign_ == 0) first_sign_ = sign;
    if (sort_ == nullptr && sign == first_sign_) return rows_->add(row, {});
    if (sort_ == nullptr) begin_sort();
    add_to_sort(row);
  }

  SourceDelta finish() && {
    if (sort_ == nullptr) return {std::move(rows_), first_sign_ > 0};
    // A row updated a thousand times becomes one removal and one addition before any join sees it.
    Netter netter(input_, columns_, [&](std::span<Netter::Version> versions) {
      for (const Netter::Version& version : versions) rows_->add(version.row, {weight_datum(version.weight)});
    });
    PG(tuplesort_performsort(sort_));
    TupleTableSlot* row = make_slot(input_);
    while (PG(tuplesort_gettupleslot(sort_, true, false, row, nullptr))) {
      PG(slot_getallattrs(row));
      netter.add(row);
    }
    netter.finish();
    PG(tuplesort_end(sort_));
    return {std::move(rows_), false};
  }

 private:
  void begin_sort() {
    auto hash = static_cast<AttrNumber>(input_->natts);
    Oid less = Int8LessOperator;
    Oid collation = InvalidOid;
    bool nulls_first = false;
    sort_ = PG(tuplesort_begin_heap(input_, 1, &hash, &less, &collation, &nulls_first, work_mem, nullptr,
                                    TUPLESORT_NONE));
    rows_->drain([&](TupleTableSlot* row) { add_to_sort(row); });
  }

  void add_to_sort(TupleTableSlot* row) {
    uint64 hash = 0;
    for (int i = 0; i < columns_; ++i) {
      const auto* column = TupleDescAttr(input_, i);
      hash = hash_combine64(
          hash, hash_value(row->tts_values[i], row->tts_isnull[i], column->attbyval, column->attlen));
    }
    ExecClearTuple(hashed_);
    std::copy_n(row->tts_values, columns_ + 1, hashed_->tts_values);
    std::copy_n(row->tts_isnull, columns_ + 1, hashed_->tts_isnull);
    hashed_->tts_isnull[columns_ + 1] = true;
    hashed_->tts_isnull[columns_ + 2] = false;
    hashed_->tts_values[columns_ + 2] = UInt64GetDatum(hash);
    PG(tuplesort_puttupleslot(sort_, ExecStoreVirtualTuple(hashed_)));
  }

  int columns_;
  TupleDesc input_;
  TupleTableSlot* hashed_;
  std::unique_ptr<RowStore> rows_;
  Tuplesortstate* sort_ = nullptr;
  int first_sign_ = 0;
};

}  // namespace

SourceDelta source_delta(const capture::Capture& capture, const capture::Columns& columns,
                         const capture::Frontier& after) {
  TupleDesc stored = describe(capture.source.relid, columns);
  TupleDesc output = numbered_columns(stored, {{"w", INT4OID}});
  int position = 0;
  for (const int attnum : columns) {
    PG(namestrcpy(&TupleDescAttr(output, position++)->attname, psprintf("a%d", attnum)));
  }
  Collector collector(stored, output);
  Decoder decoder(output, columns);
  bool complete = true;
  const std::function<void(TupleTableSlot*)> collect = [&](TupleTableSlot* row) { collector.add(row); };
  const bool whole = capture::read_records(capture, after, GetActiveSnapshot(), [&](std::string_view record) {
    complete = complete && decoder.decode(record, collect);
  });
  SourceDelta delta = std::move(collector).finish();
  if (!whole || !complete) delta.rows.reset();
  return delta;
}

}  // namespace pg_trickle::refresh
