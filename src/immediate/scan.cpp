// Errors are raised the server's way here, so no frame may hold anything with a destructor.
#include "pg_trickle/immediate/scan.hpp"
#include "pg_trickle/refresh/context.hpp"

#include <list>

#include "pg_trickle/immediate/key_sets.hpp"
#include "pg_trickle/immediate/paths.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/immediate/unstored_rows.hpp"
#include "pg_trickle/refresh/running_writes.hpp"
#include "pg_trickle/scheduler/read_counts.hpp"

extern "C" {
#include <executor/nodeSubplan.h>
}

namespace pg_trickle::immediate {
namespace {

// A nested loop has a new one for each key.
constexpr size_t kAnswersKept = 8;

struct Scanning;

// What one scan holds that needs destroying.
struct Asking {
  Scanning* scan;
  KeySets sets;
  Conditions asked{};
  bool is_final = false;                   // it would ask the same again
  std::shared_ptr<const Answer> answer{};  // null until it is known
  std::optional<UnstoredRows> unstored{};
};

// What all of a statement's scans of one table share. It goes with the statement's memory.
struct Read {
  const EState* statement;
  Oid table;
  Read* next;
  MemoryContextCallback on_reset{};
  std::vector<std::shared_ptr<const Answer>> answers{};  // the latest
  std::list<Asking> scans{};
  bool is_stage = false;
  bool stored_only = false;
  bool is_counted = false;
};

Read* reads = nullptr;

void forget_read(void* read) {
  Read** link = &reads;
  while (*link != read) link = &(*link)->next;
  *link = (*link)->next;
  std::destroy_at(static_cast<Read*>(read));
}

Read& read_of(const EState* statement, Oid table) {
  for (Read* read = reads; read != nullptr; read = read->next) {
    if (read->statement == statement && read->table == table) return *read;
  }
  reads = new (MemoryContextAlloc(statement->es_query_cxt, sizeof(Read))) Read{statement, table, reads};
  reads->on_reset = {forget_read, reads, nullptr};
  MemoryContextRegisterResetCallback(statement->es_query_cxt, &reads->on_reset);
  return *reads;
}

struct Scanning {
  CustomScanState node;
  Part part;
  Read* read;
  Asking* asking;
  const Asking* first_half;  // for Part::Unstored
  PlanState* stored;         // its child, which EXPLAIN may not be shown
  List* values;              // of its conditions, once they are needed
  enum Phase { Undecided, AtStored, BeforeUnstored, AtUnstored } phase;
  refresh::IdleUses* sources;
  // For EXPLAIN.
  int64 changes_folded;
  bool has_folded;
  bool is_discreet;  // it counts no rows but those that it gives
  const char* why_query;
};

Scanning& scanning(void* node) { return *static_cast<Scanning*>(node); }

List* values_of(const Scanning& scan) {
  const Plan* plan = scan.node.ss.ps.plan;
  return PG(list_copy_tail(castNode(CustomScan, plan)->custom_exprs,
                           list_length(field_of(plan, Field::Operators))));
}

// Null if it fails. The statement's own conditions may never get as far as it, as in: $1 = 'all' OR k =
// $1::int
Const* evaluate_value(Scanning& scan, const Param& parameter, bool has_begun) {
  if (scan.values == NIL) {
    const pg::AllocateIn lasting(scan.node.ss.ps.state->es_query_cxt);
    List* values = values_of(scan);
    scan.values = PG(ExecInitExprList(values, &scan.node.ss.ps));
  }
  auto* value = static_cast<ExprState*>(list_nth(scan.values, parameter.paramid - 1));
  Node* tree = pg::node(value->expr);
  if (!has_begun && has_inner_parameter(tree)) return nullptr;
  ExprContext* context = scan.node.ss.ps.ps_ExprContext;
  // A subquery's scans must not belong to our sub-transaction.
  pg::walk(tree, [&](Node* node, int) {
    if (IsA(node, Param) && castNode(Param, node)->paramkind == PARAM_EXEC)
      PG(ExecSetParamPlanMulti(bms_make_singleton(castNode(Param, node)->paramid), context));
    return true;
  });
  bool null = false;
  Datum datum = 0;
  const auto evaluate = [&] { datum = PG(ExecEvalExpr(value, context, &null)); };
  if (IsA(tree, Param)) {
    evaluate();
  } else if (!succeeds_in_read(evaluate)) {
    scan.values = NIL;
    return nullptr;
  }
  return PG(makeConst(parameter.paramtype, -1, parameter.paramcollid, get_typlen(parameter.paramtype), datum,
                      null, get_typbyval(parameter.paramtype)));
}

bool has_failed_fold(const Read& read) {
  return std::ranges::any_of(read.answers, [](const auto& answer) {
    return !answer->overlay && answer->why.back().cause == catalog::Reason::DeltaFailed;
  });
}

Conditions evaluate_conditions(Scanning& scan, bool has_begun, KeySets::Which sets) {
  std::vector<Node*> of_sets;
  // A parallel query cannot survive a failure of a join's other side. It risks one only to avert another.
  scan.asking->sets.add_conditions(sets, !IsInParallelMode() || has_failed_fold(*scan.read), of_sets);
  const pg::AllocateIn scratch(scan.node.ss.ps.ps_ExprContext->ecxt_per_tuple_memory);
  List* conditions = pg::list_of(of_sets);
  return with_values(PG(list_concat_copy(field_of(scan.node.ss.ps.plan, Field::Conditions), conditions)),
                     [&](const Param& parameter) { return evaluate_value(scan, parameter, has_begun); });
}

void adopt(Scanning& scan, std::shared_ptr<const Answer> answer) {
  if (answer == scan.asking->answer) return;
  Read& read = *scan.read;
  if (!read.is_stage && !read.stored_only && !std::exchange(read.is_counted, true))
    scheduler::count_read(read.table, answer->why);
  scan.changes_folded += answer->changes;
  scan.has_folded = scan.has_folded || answer->overlay;
  if (!answer->overlay && scan.why_query == nullptr) {
    const std::string why = catalog::why_query_runs(answer->why);
    scan.why_query = PG(MemoryContextStrdup(scan.read->statement->es_query_cxt, why.c_str()));
  }
  scan.asking->answer = std::move(answer);
}

std::shared_ptr<const Answer> add_answer(Read& read, Answer answer) {
  if (read.answers.size() == kAnswersKept) read.answers.erase(read.answers.begin());
  return read.answers.emplace_back(std::make_shared<const Answer>(std::move(answer)));
}

// Takes an answer that the scan would have whatever its values, if one is at hand.
void find_general_answer(Scanning& scan) {
  Read& read = *scan.read;
  if (!read.answers.empty()) {
    if (read.answers.front()->serves_all()) adopt(scan, read.answers.front());
    return;
  }
  std::shared_ptr<const Overlay> overlay = refresh::overlay_of_stage(read.table);
  read.is_stage = overlay != nullptr;
  read.stored_only = !read.is_stage && (reads_stored_rows(read.table) || !is_immediate(read.table));
  if (read.is_stage || read.stored_only)
    return adopt(scan, add_answer(read, {overlay ? overlay : std::make_shared<const Overlay>()}));
  if (auto known = known_answer(read.table, read.statement->es_snapshot, {}))
    adopt(scan, add_answer(read, std::move(*known)));
}

std::shared_ptr<const Answer> find_answer(Read& read, const Conditions& asked, bool has_begun) {
  for (const auto& answer : read.answers) {
    if (answer->serves(asked)) return answer;
  }
  return add_answer(
      read, answer_for(read.table, read.statement->es_snapshot, asked, has_begun ? nullptr : read.statement));
}

// The query is not settled for while a key set is left to try. None can be until the statement has begun.
void decide(Scanning& scan, bool has_begun) {
  Asking& asking = *scan.asking;
  // With answers of their own, the two halves of a scan in order could both give a row, or neither.
  if (const Asking* first = scan.first_half) {
    asking.asked = first->asked;
    if (first->answer) adopt(scan, first->answer);
    return;
  }
  if (!asking.answer) find_general_answer(scan);
  if (asking.is_final || (asking.answer && asking.answer->overlay && asking.answer->serves_all())) return;
  for (KeySets::Which sets = has_begun ? KeySets::Cheap : KeySets::None;; sets = KeySets::All) {
    asking.asked = evaluate_conditions(scan, has_begun, sets);
    const auto answer = find_answer(*scan.read, asking.asked, has_begun);
    if (answer->overlay || !asking.sets.has_more_than(sets)) return adopt(scan, answer);
    if (!has_begun) return;
  }
}

// Folding as the statement starts keeps its own writes and its parallelism from standing in the way. But a
// key that is yet to come is worth waiting for.
void decide_early(Scanning& scan) {
  if (scan.first_half != nullptr) return decide(scan, false);
  find_general_answer(scan);
  if (scan.asking->answer) return;
  const PlannedStmt& plan = *scan.read->statement->es_plannedstmt;
  const bool only_reads = plan.commandType == CMD_SELECT && !plan.hasModifyingCTE;
  Node* values = pg::node(values_of(scan));
  const bool awaits_key = has_inner_parameter(values) || (only_reads && scan.asking->sets.has_cheap());
  if (awaits_key && !plan.parallelModeNeeded) return;
  decide(scan, false);
  scan.asking->is_final = scan.asking->answer && !awaits_key && !PG(contain_mutable_functions(values));
}

bool next_stored(Scanning& scan, const Overlay& overlay) {
  TupleTableSlot* slot = scan.node.ss.ss_ScanTupleSlot;
  const int columns = slot->tts_tupleDescriptor->natts;
  for (;;) {
    TupleTableSlot* stored = ExecProcNode(scan.stored);
    if (TupIsNull(stored)) return false;
    slot_getallattrs(stored);
    const ItemPointerData ctid = *reinterpret_cast<ItemPointer>(DatumGetPointer(stored->tts_values[columns]));
    if (overlay.hides(ctid)) continue;
    ExecClearTuple(slot);
    std::copy_n(stored->tts_values, columns, slot->tts_values);
    std::copy_n(stored->tts_isnull, columns, slot->tts_isnull);
    ExecStoreVirtualTuple(slot)->tts_tid = ctid;
    return true;
  }
}

bool next_unstored(Scanning& scan, const Answer& answer) {
  if (scan.part == Part::Stored || (answer.overlay && answer.overlay->added().empty())) return false;
  Asking& asking = *scan.asking;
  if (scan.phase == Scanning::BeforeUnstored) {
    MemoryContext previous = MemoryContextSwitchTo(scan.node.ss.ps.state->es_query_cxt);
    if (!asking.unstored) asking.unstored.emplace(scan.node);
    asking.unstored->begin(asking.answer, asking.asked);
    MemoryContextSwitchTo(previous);
    scan.phase = Scanning::AtUnstored;
  }
  return asking.unstored->next();
}

TupleTableSlot* next_row(ScanState* node) {
  Scanning& scan = scanning(node);
  if (scan.phase == Scanning::Undecided) {
    pg::entry([&] { decide(scan, true); });
    scan.phase = Scanning::AtStored;
  }
  const Answer& answer = *scan.asking->answer;
  if (scan.phase == Scanning::AtStored &&
      (scan.part == Part::Unstored || !answer.overlay || !next_stored(scan, *answer.overlay)))
    scan.phase = Scanning::BeforeUnstored;
  if (scan.phase != Scanning::AtStored && !next_unstored(scan, answer))
    return ExecClearTuple(node->ss_ScanTupleSlot);
  node->ss_ScanTupleSlot->tts_tableOid = scan.read->table;
  return node->ss_ScanTupleSlot;
}

// As through a view, the session's own DDL must be refused while the statement is open: the query may run as
// late as the last FETCH. For the same reason it must not be replaced meanwhile.
refresh::IdleUses* open_sources(const Scanning& scan) {
  List* sources = field_of(scan.node.ss.ps.plan, Field::Sources);
  if (sources == NIL) return nullptr;
  if (!scan.asking->answer || !scan.asking->answer->overlay)
    sources = lappend_oid(list_copy(sources), pg::entry([&] { return lock_query_view(scan.read->table); }));
  return refresh::open_idly(sources);
}

void begin_scan(CustomScanState* node, EState* statement, int flags) {
  Scanning& scan = scanning(node);
  if (Plan* stored = outerPlan(node->ss.ps.plan))
    outerPlanState(node) = scan.stored = ExecInitNode(stored, statement, flags);
  // A recheck of a row that was updated meanwhile is a copy of its statement.
  const EState* original = statement;
  while (original->es_epq_active != nullptr) original = original->es_epq_active->parentestate;
  scan.read = &read_of(original, node->ss.ss_currentRelation->rd_id);
  // A merge begins its children in order, and also takes their first rows in order.
  if (scan.part == Part::Unstored) scan.first_half = &scan.read->scans.back();
  scan.asking = pg::entry([&] { return &scan.read->scans.emplace_back(Asking{&scan, KeySets(*node)}); });
  scan.is_discreet =
      statement->es_instrument != 0 &&
      is_veiled(*exec_rt_fetch(castNode(CustomScan, node->ss.ps.plan)->scan.scanrelid, statement));
  if ((flags & (EXEC_FLAG_EXPLAIN_ONLY | EXEC_FLAG_WITH_NO_DATA)) != 0 || statement != original) return;
  pg::entry([&] { decide_early(scan); });
  if (!scan.read->stored_only) scan.sources = open_sources(scan);
}

TupleTableSlot* run_scan(CustomScanState* node) {
  TupleTableSlot* row = ExecScan(&node->ss, next_row, [](ScanState*, TupleTableSlot*) { return true; });
  if (scanning(node).is_discreet) node->ss.ps.instrument->nfiltered1 = 0;
  return row;
}

void end_scan(CustomScanState* node) {
  ExecEndNode(scanning(node).stored);
  if (scanning(node).asking->unstored) scanning(node).asking->unstored->close();
  if (scanning(node).sources != nullptr) refresh::close_idle_uses(scanning(node).sources);
}

void restart_scan(CustomScanState* node) {
  Scanning& scan = scanning(node);
  // Unless a parameter has changed, the other half's rows are kept in a sort, and fit only this answer.
  const bool keeps_answer =
      scan.part == Part::Stored && scan.phase != Scanning::Undecided && node->ss.ps.chgParam == nullptr;
  scan.phase = keeps_answer ? Scanning::AtStored : Scanning::Undecided;
  scan.asking->sets.forget_changed();
  ExecScanReScan(&node->ss);
  if (scan.stored != nullptr && scan.stored->chgParam == nullptr) ExecReScan(scan.stored);
}

void explain_scan(CustomScanState* node, List* /*ancestors*/, ExplainState* output) {
  const Scanning& scan = scanning(node);
  // The child's counts take in the rows that have left. The statement has run, so it needs the link no more.
  if (output->analyze && !pg::entry([&] { return may_see_stored_rows(scan.read->table); }))
    outerPlanState(node) = nullptr;
  if (scan.part != Part::Whole)
    ExplainPropertyText("Part", scan.part == Part::Stored ? "stored rows" : "pending rows", output);
  if (scan.part == Part::Stored || scan.read->stored_only) return;
  if (scan.has_folded && !scan.is_discreet)
    ExplainPropertyInteger("Changes Folded", nullptr, scan.changes_folded, output);
  if (scan.why_query != nullptr) ExplainPropertyText("Query Run Because", scan.why_query, output);
}

constexpr const char* kScanName = "Current Rows";

const CustomExecMethods kExecMethods{.CustomName = kScanName,
                                     .BeginCustomScan = begin_scan,
                                     .ExecCustomScan = run_scan,
                                     .EndCustomScan = end_scan,
                                     .ReScanCustomScan = restart_scan,
                                     .ExplainCustomScan = explain_scan};

Node* create_scan(CustomScan* plan) {
  Scanning& scan = scanning(newNode(sizeof(Scanning), T_CustomScanState));
  scan.node.methods = &kExecMethods;
  scan.part = static_cast<Part>(linitial_oid(field_of(&plan->scan.plan, Field::Part)));
  return reinterpret_cast<Node*>(&scan);
}

}  // namespace

const CustomScanMethods kScanMethods{kScanName, create_scan};

void fold_without_keys(const EState* statement, Oid table) {
  for (const Asking& asking : read_of(statement, table).scans) {
    if (!asking.answer) decide(*asking.scan, false);
  }
}

std::string why_it_runs_query(const EState* statement) {
  for (const Read* read = reads; read != nullptr; read = read->next) {
    if (read->statement != statement) continue;
    for (const auto& answer : read->answers) {
      if (!answer->overlay) return catalog::why_query_runs(answer->why);
    }
  }
  return "";
}

}  // namespace pg_trickle::immediate
