#include "pg_trickle/refresh/netter.hpp"

namespace pg_trickle::refresh {

Netter::Version& Netter::version_of(TupleTableSlot* row) {
  const auto same = [&](TupleTableSlot* other, int first, int end) {
    for (int column = first; column < end; ++column) {
      if (!pg::same_value(row, column, other, column)) return false;
    }
    return true;
  };
  if (!versions_.empty() && !same(versions_[0].row, layout_.identity(), input_->natts)) finish();
  for (Version& version : versions_) {
    if (same(version.row, 0, layout_.columns)) return version;
  }
  if (slots_.size() == versions_.size()) slots_.push_back(pg::make_slot(input_));
  TupleTableSlot* kept = slots_[versions_.size()];
  PG(slot_getallattrs(ExecCopySlot(kept, row)));
  return versions_.emplace_back(Version{kept, 0, {}});
}

void Netter::add(TupleTableSlot* row) {
  Version& version = version_of(row);
  version.weight += DatumGetInt32(row->tts_values[layout_.weight()]);
  if (row->tts_isnull[layout_.stored()] || version.weight >= 0) return;
  // Additions came first, so a removal that none of them cancels is final. Only the last is held back.
  if (ItemPointerIsValid(&version.stored)) {
    Version earlier{version.row, -1, version.stored};
    sink_({&earlier, 1});
    ++version.weight;
  }
  version.stored = *reinterpret_cast<ItemPointer>(DatumGetPointer(row->tts_values[layout_.stored()]));
}

void Netter::finish() {
  std::erase_if(versions_, [](const Version& version) { return version.weight == 0; });
  if (!versions_.empty()) sink_(versions_);
  versions_.clear();
  pg::check_for_interrupts();
}

}  // namespace pg_trickle::refresh
