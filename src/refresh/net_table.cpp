#include "pg_trickle/refresh/net_table.hpp"

namespace pg_trickle::refresh {

uint64 NetTable::hash_of(TupleTableSlot* row) const {
  constexpr uint64 kGoldenRatio = 0x9e3779b97f4a7c15;
  uint64 hash = 0;
  for (int i = 0; i < columns_->natts; ++i) {
    const auto* column = TupleDescAttr(columns_, i);
    const bool null = row->tts_isnull[i];
    hash ^= !null && column->attbyval ? row->tts_values[i]
                                      : pg::hash_value(row->tts_values[i], null, false, column->attlen);
    hash *= kGoldenRatio;
    hash ^= hash >> 32;
  }
  return hash;
}

bool NetTable::is_same(const Row& kept, TupleTableSlot* row) const {
  for (int i = 0; i < columns_->natts; ++i) {
    if (kept.nulls[i] != row->tts_isnull[i]) return false;
    if (kept.nulls[i] || kept.values[i] == row->tts_values[i]) continue;
    const auto* column = TupleDescAttr(columns_, i);
    if (column->attbyval || !PG(datum_image_eq(kept.values[i], row->tts_values[i], false, column->attlen)))
      return false;
  }
  return true;
}

NetTable::Row NetTable::copy(TupleTableSlot* row, uint64 hash) {
  const int count = columns_->natts;
  const auto size_of = [&](int i) -> size_t {
    const auto* column = TupleDescAttr(columns_, i);
    if (row->tts_isnull[i] || column->attbyval) return 0;
    return column->attlen > 0 ? column->attlen : VARSIZE_ANY(DatumGetPointer(row->tts_values[i]));
  };
  const size_t fixed = MAXALIGN(count * (sizeof(Datum) + sizeof(bool)));
  size_t size = fixed;
  for (int i = 0; i < count; ++i) size += MAXALIGN(size_of(i));
  auto* memory = static_cast<char*>(PG(MemoryContextAllocHuge(arena_.get(), size)));
  // The allocator rounds up, and the vectors double.
  bytes_ += size + size / 2 + 2 * (sizeof(Row) + 2 * sizeof(uint32));
  const Row kept{hash, 0, reinterpret_cast<Datum*>(memory),
                 reinterpret_cast<bool*>(memory + count * sizeof(Datum))};
  memory += fixed;
  for (int i = 0; i < count; ++i) {
    const size_t length = size_of(i);
    kept.nulls[i] = row->tts_isnull[i];
    kept.values[i] = length == 0
                         ? row->tts_values[i]
                         : PointerGetDatum(std::memcpy(memory, DatumGetPointer(row->tts_values[i]), length));
    memory += MAXALIGN(length);
  }
  return kept;
}

void NetTable::grow() {
  buckets_.assign(std::max<size_t>(16, 4 * buckets_.size()), 0);
  const size_t mask = buckets_.size() - 1;
  for (size_t i = 0; i < rows_.size(); ++i) {
    size_t bucket = rows_[i].hash & mask;
    while (buckets_[bucket] != 0) bucket = (bucket + 1) & mask;
    buckets_[bucket] = i + 1;
  }
}

void NetTable::add(TupleTableSlot* row, int64 weight) {
  if (2 * rows_.size() >= buckets_.size()) grow();
  const uint64 hash = hash_of(row);
  const size_t mask = buckets_.size() - 1;
  size_t bucket = hash & mask;
  for (; buckets_[bucket] != 0; bucket = (bucket + 1) & mask) {
    const Row& kept = rows_[buckets_[bucket] - 1];
    if (kept.hash == hash && is_same(kept, row)) break;
  }
  if (buckets_[bucket] == 0) {
    rows_.push_back(copy(row, hash));
    buckets_[bucket] = rows_.size();
  }
  rows_[buckets_[bucket] - 1].weight += weight;
}

void NetTable::drain(const std::function<void(const Row&)>& visit) {
  for (const Row& row : rows_) {
    if (row.weight != 0) visit(row);
  }
  rows_.clear();
  buckets_.clear();
  arena_.reset();
  bytes_ = 0;
  pg::check_for_interrupts();
}

}  // namespace pg_trickle::refresh
