#include "pg_trickle/immediate/unstored_rows.hpp"

#include "pg_trickle/immediate/query.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/immediate/scan.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::immediate {
namespace {

// A nested loop comes back for each outer row. Rows are hashed once going through them has cost more.
constexpr int64 kScansWorthHashing = 4;
constexpr int64 kRowsWorthHashing = 16;
constexpr int64 kVisitsWorthHashing = 10'000;
// What running the query costs beside its plan, in the planner's units.
constexpr Cost kCostOfStartingQuery = 25;

}  // namespace

UnstoredRows::UnstoredRows(CustomScanState& scan)
    : scan_(scan),
      row_(pg::entry([&] { return pg::make_slot(pg::live_columns(scan.ss.ss_currentRelation)); })) {
  const auto* plan = reinterpret_cast<const CustomScan*>(scan.ss.ps.plan);
  const List* operators = field_of(scan.ss.ps.plan, Field::Operators);
  const size_t count = list_length(operators) / 2;
  keys_ = {static_cast<Key*>(palloc0(count * sizeof(Key))), count};
  int next = 0;
  for (Key& key : keys_) {
    auto* of_row = static_cast<Expr*>(list_nth(plan->custom_exprs, next));
    key.of_row = ExecInitExpr(of_row, &scan.ss.ps);
    key.value = ExecInitExpr(static_cast<Expr*>(list_nth(plan->custom_exprs, next + 1)), &scan.ss.ps);
    const Oid op = list_nth_oid(operators, next);
    key.collation = list_nth_oid(operators, next + 1);
    next += 2;
    RegProcedure left = InvalidOid;
    RegProcedure right = InvalidOid;
    get_op_hash_functions(op, &left, &right);
    fmgr_info(left, &key.row_hash);
    fmgr_info(right, &key.value_hash);
  }
}

void UnstoredRows::close() {
  if (result_ != nullptr) tuplestore_end(std::exchange(result_, nullptr));
  if (hashed_ != nullptr) std::exchange(hashed_, nullptr)->close();
  overlay_ = nullptr;
  scans_ = 0;
}

void UnstoredRows::run(const Conditions& conditions) {
  const Cost cost = run_query(scan_.ss.ss_currentRelation, scan_.ss.ps.state->es_snapshot, conditions,
                              row_->tts_tupleDescriptor, result_);
  spent_on_keys_ += kCostOfStartingQuery + cost;
  loaded_ = conditions;
}

// The query is run for one key after another, until that has cost half as much as running it for all. If that
// fails, it may be for the row of a key that will never be asked for.
void UnstoredRows::load(const Conditions& asked) {
  const auto start_over = [&] {
    PG(close());
    result_ = PG(tuplestore_begin_heap(false, false, work_mem));
  };
  start_over();
  if (spent_on_keys_ > 0 && !must_go_by_key_) {
    const Oid table = scan_.ss.ss_currentRelation->rd_id;
    Cost of_all_keys = 0;
    hiding_errors(
        table, [&] { of_all_keys = cost_of_whole_query(*refresh::compile(definition_being_read(table))); });
    if (2 * spent_on_keys_ > of_all_keys) {
      if (succeeds_in_read([&] { run(asked.shared_with(loaded_)); })) return;
      must_go_by_key_ = true;
      start_over();
    }
  }
  run(asked);
}

void UnstoredRows::rewind() {
  position_ = 0;
  copies_given_ = 0;
  if (result_ != nullptr) tuplestore_rescan(result_);
}

void UnstoredRows::begin(const std::shared_ptr<const Answer>& answer, const Conditions& asked) {
  pg::entry([&] {
    if (answer->overlay != overlay_) PG(close());
    overlay_ = answer->overlay;
    if (!overlay_ && (result_ == nullptr || !asked.include(loaded_))) load(asked);
  });
  const int64 rows = overlay_ ? std::ssize(overlay_->added()) : tuplestore_tuple_count(result_);
  if (hashed_ == nullptr && !keys_.empty() && ++scans_ >= kScansWorthHashing && rows >= kRowsWorthHashing &&
      scans_ * rows >= kVisitsWorthHashing)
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
  if (position_ == overlay_->added().size()) return false;
  const Overlay::Row& added = overlay_->added()[position_];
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
  ItemPointerSet(&slot->tts_tid, rows_given_++ % MaxBlockNumber, Overlay::kUnstoredOffset);
  return true;
}

}  // namespace pg_trickle::immediate
