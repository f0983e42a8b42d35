#include "pg_trickle/refresh/source_delta.hpp"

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

// Decodes records into rows of the wanted columns, a weight, no ctid and the row's hash.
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
    uint64 hash = 0;
    for (int i = 0; i < count; ++i) {
      const auto* column = TupleDescAttr(row_->tts_tupleDescriptor, i);
      const std::optional<std::string_view>& value = values_[positions_[i]];
      row_->tts_isnull[i] = !value;
      row_->tts_values[i] = value ? to_datum(*value, *column) : 0;
      hash = hash_combine64(hash, hash_value(row_->tts_values[i], !value, column->attbyval, column->attlen));
    }
    row_->tts_values[count] = Int32GetDatum(sign);
    row_->tts_values[count + 2] = UInt64GetDatum(hash);
    row_->tts_isnull[count] = row_->tts_isnull[count + 2] = false;
    row_->tts_isnull[count + 1] = true;
    ExecStoreVirtualTuple(row_);
  }

  const capture::Columns& columns_;
  TupleTableSlot* row_;
  pg::Arena arena_;
  std::vector<size_t> positions_;
  capture::RecordReader::Values values_;
};

Tuplesortstate* begin_sort_by_hash(TupleDesc input) {
  auto column = static_cast<AttrNumber>(input->natts);
  Oid less = Int8LessOperator;
  Oid collation = InvalidOid;
  bool nulls_first = false;
  return PG(tuplesort_begin_heap(input, 1, &column, &less, &collation, &nulls_first, work_mem, nullptr,
                                 TUPLESORT_NONE));
}

}  // namespace

std::unique_ptr<RowStore> source_delta(const capture::Capture& capture, const capture::Columns& columns,
                                       const capture::Frontier& after) {
  TupleDesc stored = describe(capture.source.relid, columns);
  TupleDesc input = numbered_columns(stored, {{"w", INT4OID}, {"stored", TIDOID}, {"hash", INT8OID}});
  TupleDesc output = numbered_columns(stored, {{"w", INT4OID}});
  int position = 0;
  for (const int attnum : columns)
    PG(namestrcpy(&TupleDescAttr(output, position++)->attname, psprintf("a%d", attnum)));

  Tuplesortstate* sort = begin_sort_by_hash(input);
  Decoder decoder(input, columns);
  bool complete = true;
  const std::function<void(TupleTableSlot*)> put = [&](TupleTableSlot* row) {
    PG(tuplesort_puttupleslot(sort, row));
  };
  const bool whole = capture::read_records(capture, after, GetActiveSnapshot(), [&](std::string_view record) {
    complete = complete && decoder.decode(record, put);
  });
  std::unique_ptr<RowStore> delta;
  if (whole && complete) {
    // A row updated a thousand times becomes one removal and one addition before any join sees it.
    delta = std::make_unique<RowStore>(output);
    Netter netter(input, stored->natts, [&](std::span<Netter::Version> versions) {
      for (const Netter::Version& version : versions) {
        delta->add(version.row, {PG(DirectFunctionCall1(int84, Int64GetDatum(version.weight)))});
      }
    });
    PG(tuplesort_performsort(sort));
    TupleTableSlot* row = make_slot(input);
    while (PG(tuplesort_gettupleslot(sort, true, false, row, nullptr))) {
      PG(slot_getallattrs(row));
      netter.add(row);
    }
    netter.finish();
  }
  PG(tuplesort_end(sort));
  return delta;
}

}  // namespace pg_trickle::refresh
