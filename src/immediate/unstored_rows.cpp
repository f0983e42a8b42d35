#include "pg_trickle/immediate/unstored_rows.hpp"

#include "pg_trickle/immediate/answer.hpp"
#include "pg_trickle/immediate/scan.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::immediate {
namespace {

// A nested loop comes back for each outer row. Rows are hashed once going through them has cost more.
constexpr int64 kScansWorthHashing = 4;
constexpr int64 kRowsWorthHashing = 16;
constexpr int64 kVisitsWorthHashing = 10'000;

}  // namespace

UnstoredRows::UnstoredRows(CustomScanState& scan, const Answer& answer)
    : scan_(scan),
      answer_(answer),
      row_(pg::entry([&] { return pg::make_slot(pg::live_columns(scan.ss.ss_currentRelation)); })) {
  const auto* plan = reinterpret_cast<const CustomScan*>(scan.ss.ps.plan);
  const size_t count = list_length(plan->custom_exprs) / 2;
  keys_ = {static_cast<Key*>(palloc0(count * sizeof(Key))), count};
  const List* operators = field_of(scan.ss.ps.plan, Field::Operators);
  int next = 0;
  for (Key& key : keys_) {
    auto* of_row = static_cast<Expr*>(list_nth(plan->custom_exprs, next));
    key.of_row = ExecInitExpr(of_row, &scan.ss.ps);
    key.value = ExecInitExpr(static_cast<Expr*>(list_nth(plan->custom_exprs, next + 1)), &scan.ss.ps);
    key.op = list_nth_oid(operators, next);
    key.collation = list_nth_oid(operators, next + 1);
    next += 2;
    if (IsA(of_row, RelabelType)) of_row = castNode(RelabelType, of_row)->arg;
    if (IsA(of_row, Var) && castNode(Var, of_row)->varcollid == key.collation)
      key.column = castNode(Var, of_row)->varattno;
    RegProcedure left = InvalidOid;
    RegProcedure right = InvalidOid;
    get_op_hash_functions(key.op, &left, &right);
    fmgr_info(left, &key.row_hash);
    fmgr_info(right, &key.value_hash);
  }
}

void UnstoredRows::load(bool narrow) {
  if (result_ != nullptr) tuplestore_end(result_);
  result_ = tuplestore_begin_heap(false, false, work_mem);
  Relation table = scan_.ss.ss_currentRelation;
  pg::entry([&] {
    std::vector<Sought> sought;
    for (const Key& key : narrow ? keys_ : std::span<Key>()) {
      if (key.column <= 0) continue;
      bool null = false;
      const Datum value = PG(ExecEvalExprSwitchContext(key.value, scan_.ss.ps.ps_ExprContext, &null));
      if (!null) sought.push_back({pg::live_position(table->rd_att, key.column), key.op, value});
    }
    narrowed_ = !sought.empty();
    run_query(table, scan_.ss.ps.state->es_snapshot, sought, field_of(scan_.ss.ps.plan, Field::Pruning),
              row_->tts_tupleDescriptor, result_);
  });
}

void UnstoredRows::rewind() {
  position_ = 0;
  copies_given_ = 0;
  if (result_ != nullptr) tuplestore_rescan(result_);
}

void UnstoredRows::begin(bool keys_changed) {
  // The query is run twice at most. After a failed delta it gets every chance to fail too.
  if (!answer_.overlay && (result_ == nullptr || (narrowed_ && keys_changed)))
    load(result_ == nullptr && !answer_.delta_failed());
  const int64 rows = answer_.overlay ? std::ssize(answer_.overlay->added()) : tuplestore_tuple_count(result_);
  if (hashed_ == nullptr && !keys_.empty() && !narrowed_ && ++scans_ >= kScansWorthHashing &&
      rows >= kRowsWorthHashing && scans_ * rows >= kVisitsWorthHashing)
    hash_rows(rows);
  hashed_ != nullptr ? hashed_->seek(hash_of(&Key::value, &Key::value_hash)) : rewind();
}

// Nothing for a NULL, which equals nothing.
std::optional<uint32> UnstoredRows::hash_of(ExprState* Key::*side, FmgrInfo Key::*function) {
  ExprContext* context = scan_.ss.ps.ps_ExprContext;
  context->ecxt_scantuple = scan_.ss.ss_ScanTupleSlot;
  MemoryContext previous = MemoryContextSwitchTo(context->ecxt_per_tuple_memory);
  uint32 hash = 0;
  bool null = false;
  for (Key& key : keys_) {
    const Datum value = ExecEvalExpr(key.*side, context, &null);
    if (null) break;
    hash = hash_combine(hash, DatumGetUInt32(FunctionCall1Coll(&(key.*function), key.collation, value)));
  }
  MemoryContextSwitchTo(previous);
  ResetExprContext(context);
  return null ? std::nullopt : std::optional(hash);
}

void UnstoredRows::hash_rows(int64 count) {
  auto* hashed = new (palloc(sizeof(HashedRows))) HashedRows(count);
  for (rewind(); next();) {
    CHECK_FOR_INTERRUPTS();
    if (const auto hash = hash_of(&Key::of_row, &Key::row_hash)) hashed->add(row_, *hash);
  }
  hashed->finish();
  hashed_ = hashed;
}

bool UnstoredRows::fetch() {
  if (hashed_ != nullptr) return hashed_->next(row_);
  if (result_ != nullptr) return tuplestore_gettupleslot(result_, true, false, row_);
  if (position_ == answer_.overlay->added().size()) return false;
  const Overlay::Row& added = answer_.overlay->added()[position_];
  ExecStoreMinimalTuple(added.tuple(), row_, false);
  if (++copies_given_ < added.copies) return true;
  ++position_;
  copies_given_ = 0;
  return true;
}

bool UnstoredRows::next() {
  if (!fetch()) return false;
  slot_getallattrs(row_);
  TupleTableSlot* slot = ExecClearTuple(scan_.ss.ss_ScanTupleSlot);
  for (int i = 0, live = 0; i < slot->tts_tupleDescriptor->natts; ++i) {
    const bool dropped = TupleDescAttr(slot->tts_tupleDescriptor, i)->attisdropped;
    slot->tts_isnull[i] = dropped || row_->tts_isnull[live];
    if (!dropped) slot->tts_values[i] = row_->tts_values[live++];
  }
  ExecStoreVirtualTuple(slot);
  return true;
}

void UnstoredRows::close() {
  if (result_ != nullptr) tuplestore_end(result_);
  if (hashed_ != nullptr) hashed_->close();
}

}  // namespace pg_trickle::immediate
