#include "pg_trickle/pg/rows.hpp"

namespace pg_trickle::pg {

TupleDesc live_columns(Relation table) {
  return call([&] {
    int count = 0;
    for (int i = 0; i < table->rd_att->natts; ++i)
      count += TupleDescAttr(table->rd_att, i)->attisdropped ? 0 : 1;
    TupleDesc live = CreateTemplateTupleDesc(count);
    AttrNumber next = 0;
    for (int i = 0; i < table->rd_att->natts; ++i) {
      if (TupleDescAttr(table->rd_att, i)->attisdropped) continue;
      TupleDescCopyEntry(live, ++next, table->rd_att, static_cast<AttrNumber>(i + 1));
    }
    return live;
  });
}

int live_position(TupleDesc columns, int attnum) {
  int position = 0;
  for (int i = 0; i + 1 < attnum; ++i) position += TupleDescAttr(columns, i)->attisdropped ? 0 : 1;
  return position;
}

TupleDesc numbered_columns(TupleDesc columns, const std::vector<std::pair<const char*, Oid>>& extra) {
  return call([&] {
    TupleDesc result = CreateTemplateTupleDesc(columns->natts + static_cast<int>(extra.size()));
    AttrNumber number = 0;
    while (number < columns->natts) {
      ++number;
      TupleDescCopyEntry(result, number, columns, number);
      namestrcpy(&TupleDescAttr(result, number - 1)->attname, psprintf("s%d", number));
    }
    for (const auto& column : extra) TupleDescInitEntry(result, ++number, column.first, column.second, -1, 0);
    return result;
  });
}

TupleTableSlot* make_slot(TupleDesc columns) {
  return PG(MakeSingleTupleTableSlot(columns, &TTSOpsMinimalTuple));
}

bool same_value(TupleTableSlot* a, int a_column, TupleTableSlot* b, int b_column) {
  if (a->tts_isnull[a_column] || b->tts_isnull[b_column])
    return a->tts_isnull[a_column] == b->tts_isnull[b_column];
  const auto* type = TupleDescAttr(a->tts_tupleDescriptor, a_column);
  if (type->attbyval) return a->tts_values[a_column] == b->tts_values[b_column];
  return PG(datum_image_eq(a->tts_values[a_column], b->tts_values[b_column], false, type->attlen));
}

std::string_view image_of(Datum& value, bool by_value, int length) {
  if (by_value) store_att_byval(&value, value, length);
  const auto* bytes =
      reinterpret_cast<const char*>(by_value ? static_cast<void*>(&value) : DatumGetPointer(value));
  if (length > 0) return {bytes, static_cast<size_t>(length)};
  if (VARATT_IS_EXTERNAL(bytes) || VARATT_IS_COMPRESSED(bytes))
    value = PointerGetDatum(PG(PG_DETOAST_DATUM_PACKED(value)));
  return {VARDATA_ANY(DatumGetPointer(value)), VARSIZE_ANY_EXHDR(DatumGetPointer(value))};
}

uint64 hash_value(Datum value, bool null, bool by_value, int length) {
  Datum plain = value;
  const uint64 hash = null ? 0 : text_hash(image_of(plain, by_value, length));
  if (!by_value && plain != value) pfree(DatumGetPointer(plain));
  return hash;
}

RowStore::RowStore(TupleDesc columns) : columns_(columns) {
  const AllocateIn own(arena_.get());
  rows_ = PG(tuplestore_begin_heap(false, false, work_mem / 4));
  scratch_ = make_slot(columns);
}

RowStore::~RowStore() {
  if (unwinding()) return;
  tuplestore_end(rows_);
}

void RowStore::add(TupleTableSlot* row, std::initializer_list<std::optional<Datum>> extra) {
  int count = columns_->natts - static_cast<int>(extra.size());
  std::copy_n(row->tts_values, count, scratch_->tts_values);
  std::copy_n(row->tts_isnull, count, scratch_->tts_isnull);
  for (const std::optional<Datum>& value : extra) {
    scratch_->tts_values[count] = value.value_or(0);
    scratch_->tts_isnull[count++] = !value;
  }
  PG(tuplestore_putvalues(rows_, columns_, scratch_->tts_values, scratch_->tts_isnull));
}

void RowStore::drain(const std::function<void(TupleTableSlot*)>& visit) {
  const auto next = [&] {
    if (!tuplestore_gettupleslot(rows_, true, false, scratch_)) return false;
    slot_getallattrs(scratch_);
    return true;
  };
  while (call(next)) visit(scratch_);
  PG(tuplestore_clear(rows_));
}

void RowStore::publish(const std::string& name, TupleDesc leading) {
  call([&] {
    auto* relation = static_cast<EphemeralNamedRelation>(palloc0(sizeof(EphemeralNamedRelationData)));
    relation->md = {pstrdup(name.c_str()), InvalidOid, leading != nullptr ? leading : columns_,
                    ENR_NAMED_TUPLESTORE, static_cast<double>(size())};
    relation->reldata = rows_;
    SPI_unregister_relation(relation->md.name);
    SPI_register_relation(relation);
  });
}

double RowStore::distinct_values(int column) {
  if (distinct_.contains(column)) return distinct_[column];
  constexpr size_t kSample = 3000;
  const auto* attribute = TupleDescAttr(columns_, column);
  std::vector<uint64> hashes;
  TupleTableSlot* row = make_slot(columns_);
  PG(tuplestore_select_read_pointer(rows_, tuplestore_alloc_read_pointer(rows_, EXEC_FLAG_REWIND)));
  PG(tuplestore_rescan(rows_));
  while (hashes.size() < kSample && PG(tuplestore_gettupleslot(rows_, true, false, row))) {
    bool null = false;
    const Datum value = PG(slot_getattr(row, column + 1, &null));
    hashes.push_back(hash_value(value, null, attribute->attbyval, attribute->attlen));
  }
  PG(tuplestore_select_read_pointer(rows_, 0));
  std::ranges::sort(hashes);
  const auto sampled = static_cast<double>(std::max<size_t>(hashes.size(), 1));
  const auto distinct = static_cast<double>(std::unique(hashes.begin(), hashes.end()) - hashes.begin());
  // As ANALYZE does, takes values that are mostly new to go on being so.
  constexpr double kGrowingShare = 0.05;
  return distinct_[column] = distinct > kGrowingShare * sampled
                                 ? distinct * std::max(static_cast<double>(size()) / sampled, 1.0)
                                 : distinct;
}

int64 row_bytes(TupleTableSlot* row) {
  return static_cast<int64>(
      heap_compute_data_size(row->tts_tupleDescriptor, row->tts_values, row->tts_isnull));
}

}  // namespace pg_trickle::pg
