// Finds the values of key sets. Neither way disturbs the statement's own use of the subquery or the join.
#include "pg_trickle/immediate/key_sets.hpp"

#include <unordered_set>

#include "pg_trickle/immediate/answer.hpp"
#include "pg_trickle/immediate/scan.hpp"

extern "C" {
#include <executor/nodeSubplan.h>
}

namespace pg_trickle::immediate {
namespace {

// A read of more is no longer one by key.
constexpr size_t kMostKeys = 10'000;

// The distinct values of the first column of some rows, in the memory context in which it was made.
class Keys {
 public:
  explicit Keys(Oid type) : type_(type) { PG(get_typlenbyvalalign(type, &length_, &by_value_, &alignment_)); }

  [[nodiscard]] bool are_too_many() const { return values_.size() > kMostKeys; }

  void add(TupleTableSlot* row) {
    bool null = false;
    const Datum value = PG(slot_getattr(row, 1, &null));
    const pg::AllocateIn lasting(memory_);
    if (!null && !values_.contains(value)) values_.insert(PG(datumCopy(value, by_value_, length_)));
  }

  [[nodiscard]] Datum array() const {
    std::vector<Datum> all(values_.begin(), values_.end());
    return PointerGetDatum(
        PG(construct_array(all.data(), static_cast<int>(all.size()), type_, length_, by_value_, alignment_)));
  }

 private:
  struct ByImage {
    size_t operator()(Datum value) const {
      return PG(datum_image_hash(value, keys->by_value_, keys->length_));
    }
    bool operator()(Datum a, Datum b) const {
      return PG(datum_image_eq(a, b, keys->by_value_, keys->length_));
    }
    const Keys* keys;
  };

  Oid type_;
  int16 length_ = 0;
  bool by_value_ = false;
  char alignment_ = 0;
  MemoryContext memory_ = CurrentMemoryContext;
  std::unordered_set<Datum, ByImage, ByImage> values_{0, ByImage{this}, ByImage{this}};
};

// From the very hash table that the scan's condition consults. False if the server has chosen to make none.
bool read_subquery(ScanState& scan, int number, Keys& keys) {
  const std::vector<SubPlanState*> all = pg::items<SubPlanState>(scan.ps.subPlan);
  const auto found =
      std::ranges::find(all, number, [](const SubPlanState* each) { return each->subplan->plan_id; });
  if (found == all.end()) return false;
  // Testing any row fills the table.
  scan.ps.ps_ExprContext->ecxt_scantuple = PG(ExecStoreAllNullTuple(scan.ss_ScanTupleSlot));
  bool null = false;
  PG(ExecSubPlan(*found, scan.ps.ps_ExprContext, &null));
  TupleHashTable table = (*found)->hashtable;
  TupleTableSlot* row = PG(MakeTupleTableSlot(table->tableslot->tts_tupleDescriptor, &TTSOpsMinimalTuple));
  TupleHashIterator position;
  InitTupleHashIterator(table, &position);
  while (const TupleHashEntryData* entry =
             keys.are_too_many() ? nullptr : ScanTupleHashTable(table, &position))
    keys.add(PG(ExecStoreMinimalTuple(entry->firstTuple, row, false)));
  PG(ExecDropSingleTupleTableSlot(row));
  return true;
}

// It has the statement's snapshot and parameters, but nothing that a failure would leave behind. It opens
// its own tables, since the statement's plan need not scan them at all.
EState* executor_beside(const EState& statement) {
  EState* own = CreateExecutorState();
  MemoryContext memory = own->es_query_cxt;
  *own = statement;
  own->es_query_cxt = memory;
  own->es_relations =
      static_cast<Relation*>(MemoryContextAllocZero(memory, own->es_range_table_size * sizeof(Relation)));
  own->es_direction = ForwardScanDirection;
  own->es_tupleTable = own->es_exprcontexts = NIL;
  own->es_per_tuple_exprcontext = nullptr;
  own->es_partition_directory = nullptr;
  own->es_use_parallel_mode = false;
  own->es_jit = nullptr;
  own->es_jit_flags = own->es_instrument = 0;
  return own;
}

// False if it fails, as it may on a row that the join would never have come to.
bool read_other_side(PlanState& scan, Plan* plan, Keys& keys) {
  if (scan.state->es_epq_active != nullptr) return false;
  // A subquery's scans must not belong to our sub-transaction.
  PG(ExecSetParamPlanMulti(plan->extParam, scan.ps_ExprContext));
  return succeeds_in_read([&] {
    EState* executor = PG(executor_beside(*scan.state));
    {
      const pg::AllocateIn its_own(executor->es_query_cxt);
      PlanState* rows = PG(ExecInitNode(plan, executor, 0));
      while (!keys.are_too_many()) {
        TupleTableSlot* row = PG(ExecProcNode(rows));
        if (TupIsNull(row)) break;
        keys.add(row);
      }
      PG(ExecEndNode(rows));
      PG(ExecResetTupleTable(executor->es_tupleTable, false));
      PG(ExecCloseRangeTableRelations(executor));
    }
    PG(FreeExecutorState(executor));
  });
}

}  // namespace

KeySets::KeySets(CustomScanState& scan) : scan_(scan) {
  for (const List* fields : pg::items<List>(field_of(scan.ss.ps.plan, Field::KeySets)))
    sets_.push_back({PlannedKeySet::from_list(fields)});
}

bool KeySets::has_cheap() const { return std::ranges::any_of(sets_, &Set::is_cheap); }

bool KeySets::has_more_than(Which which) const {
  return which == None ? !sets_.empty() : which == Cheap && !std::ranges::all_of(sets_, &Set::is_cheap);
}

Plan* KeySets::plan_of(const Set& set) const {
  return static_cast<Plan*>(set.is_subquery
                                ? list_nth(scan_.ss.ps.state->es_plannedstmt->subplans, set.number - 1)
                                : list_nth(castNode(CustomScan, scan_.ss.ps.plan)->custom_plans, set.number));
}

void KeySets::find(Set& set) {
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  Node* condition = pg::copy(set.condition);
  Const* array = lsecond_node(Const, castNode(ScalarArrayOpExpr, condition)->args);
  Keys keys(PG(get_element_type(array->consttype)));
  const bool is_read = set.is_subquery ? read_subquery(scan_.ss, set.number, keys)
                                       : read_other_side(scan_.ss.ps, plan_of(set), keys);
  if (!is_read || keys.are_too_many()) return;
  array->constvalue = keys.array();
  array->constisnull = false;
  set.found = Conditions({condition});
}

void KeySets::add_conditions(Which which, bool with_joins, std::vector<Node*>& conditions) {
  for (Set& set : sets_) {
    if (which == None || (which == Cheap && !set.is_cheap) || (!with_joins && !set.is_subquery)) continue;
    if (!std::exchange(set.is_tried, true)) find(set);
    std::ranges::copy(set.found.trees(), std::back_inserter(conditions));
  }
}

void KeySets::forget_changed() {
  for (Set& set : sets_) {
    const Plan* plan = plan_of(set);
    if (plan == nullptr || !bms_overlap(plan->extParam, scan_.ss.ps.chgParam)) continue;
    set.is_tried = false;
    set.found = {};
  }
}

}  // namespace pg_trickle::immediate
