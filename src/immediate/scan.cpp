// Errors are raised the server's way here, so no frame may hold anything with a destructor.
#include "pg_trickle/immediate/scan.hpp"

#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/immediate/unstored_rows.hpp"
#include "pg_trickle/refresh/running_writes.hpp"
#include "pg_trickle/scheduler/read_counts.hpp"

namespace pg_trickle::immediate {
namespace {

// What all of a statement's scans of one table share. It goes with the statement's memory.
struct Read {
  const EState* statement;
  Oid table;
  Read* next;
  MemoryContextCallback on_reset{};
  std::optional<Answer> answer{};
  bool stored_only = false;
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

const Answer& decide(Read& read, bool has_begun) {
  if (read.answer) return *read.answer;
  return *pg::entry([&] {
    if (auto overlay = refresh::overlay_of_stage(read.table))
      return &read.answer.emplace(Answer{std::move(overlay)});
    read.stored_only = reads_stored_rows(read.table) || !is_immediate(read.table);
    if (read.stored_only) return &read.answer.emplace(Answer{std::make_shared<const Overlay>()});
    read.answer = answer_for(read.table, read.statement->es_snapshot, has_begun ? nullptr : read.statement);
    scheduler::count_read(read.table, read.answer->why);
    return &*read.answer;
  });
}

struct Scanning {
  CustomScanState node;
  Part part;
  Read* read;
  PlanState* stored;  // its child, which EXPLAIN may not be shown
  UnstoredRows* unstored;
  enum Phase { AtStored, BeforeUnstored, AtUnstored } phase;
  bool keys_changed;
  refresh::IdleUses* sources;
};

Scanning& scanning(void* node) { return *static_cast<Scanning*>(node); }

bool next_stored(Scanning& scan, const Overlay& overlay) {
  TupleTableSlot* slot = scan.node.ss.ss_ScanTupleSlot;
  const int columns = slot->tts_tupleDescriptor->natts;
  for (;;) {
    TupleTableSlot* stored = ExecProcNode(scan.stored);
    if (TupIsNull(stored)) return false;
    slot_getallattrs(stored);
    if (overlay.hides(*reinterpret_cast<ItemPointer>(DatumGetPointer(stored->tts_values[columns])))) continue;
    ExecClearTuple(slot);
    std::copy_n(stored->tts_values, columns, slot->tts_values);
    std::copy_n(stored->tts_isnull, columns, slot->tts_isnull);
    ExecStoreVirtualTuple(slot);
    return true;
  }
}

bool next_unstored(Scanning& scan, const Answer& answer) {
  if (scan.part == Part::Stored || (answer.overlay && answer.overlay->added().empty())) return false;
  if (scan.phase == Scanning::BeforeUnstored) {
    MemoryContext previous = MemoryContextSwitchTo(scan.node.ss.ps.state->es_query_cxt);
    if (scan.unstored == nullptr)
      scan.unstored = new (palloc(sizeof(UnstoredRows))) UnstoredRows(scan.node, answer);
    scan.unstored->begin(std::exchange(scan.keys_changed, false));
    MemoryContextSwitchTo(previous);
    scan.phase = Scanning::AtUnstored;
  }
  return scan.unstored->next();
}

TupleTableSlot* next_row(ScanState* node) {
  Scanning& scan = scanning(node);
  const Answer& answer = decide(*scan.read, true);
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
  if (scan.read->answer && !scan.read->answer->overlay)
    sources = lappend_oid(list_copy(sources), pg::entry([&] { return lock_query_view(scan.read->table); }));
  return refresh::open_idly(sources);
}

// Folding now, before the statement writes or goes parallel, keeps those from standing in its way.
void begin_scan(CustomScanState* node, EState* statement, int flags) {
  Scanning& scan = scanning(node);
  if (Plan* stored = outerPlan(node->ss.ps.plan))
    outerPlanState(node) = scan.stored = ExecInitNode(stored, statement, flags);
  // A recheck of a row that was updated meanwhile is a copy of its statement.
  const EState* original = statement;
  while (original->es_epq_active != nullptr) original = original->es_epq_active->parentestate;
  scan.read = &read_of(original, node->ss.ss_currentRelation->rd_id);
  if ((flags & (EXEC_FLAG_EXPLAIN_ONLY | EXEC_FLAG_WITH_NO_DATA)) != 0) return;
  decide(*scan.read, false);
  if (!scan.read->stored_only && statement == original) scan.sources = open_sources(scan);
}

TupleTableSlot* run_scan(CustomScanState* node) {
  return ExecScan(&node->ss, next_row, [](ScanState*, TupleTableSlot*) { return true; });
}

void end_scan(CustomScanState* node) {
  ExecEndNode(scanning(node).stored);
  if (scanning(node).unstored != nullptr) scanning(node).unstored->close();
  if (scanning(node).sources != nullptr) refresh::close_idle_uses(scanning(node).sources);
}

void restart_scan(CustomScanState* node) {
  Scanning& scan = scanning(node);
  scan.phase = Scanning::AtStored;
  scan.keys_changed = scan.keys_changed || node->ss.ps.chgParam != nullptr;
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
  const std::optional<Answer>& answer = scan.read->answer;
  if (!answer || scan.part == Part::Stored || scan.read->stored_only) return;
  if (answer->overlay) return ExplainPropertyInteger("Changes Folded", nullptr, answer->changes, output);
  pg::entry([&] {
    const std::string why = catalog::why_query_runs(answer->why);
    PG(ExplainPropertyText("Query Run Because", why.c_str(), output));
  });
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

}  // namespace pg_trickle::immediate
