// This uses no SPI, no planner and no index.
//
// The triggers alone capture everything, but the server spends more on queueing a trigger than we do on
// recording its row, and the queue grows with the statement. So a WHEN condition records the row on the spot,
// and is false. Each row takes one way or the other, never both, and what is not recognised here takes the
// queue.
//
//   - For the tables that a plan names, the executor's private copy of our trigger gets a condition in C.
//   - COPY, and rows routed to a partition, find their table only as they run. For them the insert trigger
//     has a condition in the catalog, which records if the statement has a Batch to write its records out
//     at its end.
//
// Most of a small write's cost here is cache and TLB misses, so its whole path is marked hot: the linker then
// keeps it in two pages.
#include "pg_trickle/capture/writer.hpp"

#include <bit>

#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/events.hpp"
#include "pg_trickle/capture/own_changes.hpp"
#include "pg_trickle/capture/recorder.hpp"
#include "pg_trickle/capture/triggers.hpp"
#include "pg_trickle/pg/settings.hpp"

namespace pg_trickle::capture {

struct Batch {
  // That of the statement's executor state, or for COPY its parent. The batch goes with it.
  MemoryContext context;
  List* recorders;
  Batch* next;
  MemoryContextCallback on_reset;
  CommandId command;
  bool is_copy = false;
  const EState* executor = nullptr;  // null for COPY
};

namespace {

Batch* batches = nullptr;
constexpr const char* kOnlyOurTriggers = "only pg_trickle's own triggers may capture changes";

void record_event(Target& target, const TriggerData& event) {
  if (TRIGGER_FIRED_BY_TRUNCATE(event.tg_event)) return append_truncation(target);
  own_changes.may_be_queued = true;
  Recorder recorder(target, GetCurrentCommandId(true));
  if (TRIGGER_FIRED_BY_INSERT(event.tg_event)) {
    recorder.add(nullptr, event.tg_trigslot);
  } else {
    recorder.add(event.tg_trigslot, TRIGGER_FIRED_BY_UPDATE(event.tg_event) ? event.tg_newslot : nullptr);
  }
  recorder.finish();
}

// From here to the hooks, errors are raised the server's way: nothing may have a destructor.

// The server offers a WHEN condition OLD as the inner row and NEW as the outer.
[[gnu::hot]] Datum record_on_the_spot(ExprState* condition, ExprContext* rows, bool* is_null) {
  if (auto* recorder = static_cast<Recorder*>(condition->evalfunc_private))
    recorder->add(rows->ecxt_innertuple, rows->ecxt_outertuple);
  *is_null = false;
  return BoolGetDatum(false);
}

std::span<Trigger> triggers_in(const TriggerDesc* description) {
  if (description == nullptr) return {};
  return {description->triggers, static_cast<size_t>(description->numtriggers)};
}

bool named_like_ours(const Trigger& trigger) {
  return trigger.tgisinternal &&
         std::strncmp(trigger.tgname, kTriggerPrefix.data(), kTriggerPrefix.size()) == 0;
}

// Null for someone else's trigger.
[[gnu::hot]] Target* our_target(const Trigger& trigger, Relation table) {
  if (!named_like_ours(trigger)) return nullptr;
  Target* target = pg::entry([&] { return &target_of(trigger, table); });
  return target->ours ? target : nullptr;
}

[[gnu::hot]] Recorder* new_recorder(Target& target, CommandId command) {
  return target.capturing ? new (palloc(sizeof(Recorder))) Recorder(target, command) : nullptr;
}

// Replaces the condition of the executor's private copy of one of the table's triggers.
[[gnu::hot]] void record_in_condition(const ResultRelInfo& table, Trigger& trigger, Recorder* recorder) {
  auto* condition = static_cast<ExprState*>(palloc(sizeof(ExprState)));
  *condition = {.flags = EEO_FLAG_IS_QUAL, .evalfunc = record_on_the_spot, .evalfunc_private = recorder};
  NodeSetTag(condition, T_ExprState);
  // The text is parsed only while there is no compiled condition.
  trigger.tgqual = trigger.tgname;
  table.ri_TrigWhenExprs[&trigger - table.ri_TrigDesc->triggers] = condition;
}

// The catalog's condition has to fetch each row again, so it hands the rest of a partition's rows over.
void shortcut_routed_rows(const EState& executor, TriggerAddress address, Recorder* recorder) {
  // The partition is among the newest.
  for (int i = list_length(executor.es_tuple_routing_result_relations); i-- > 0;) {
    const ResultRelInfo& table = *list_nth_node(ResultRelInfo, executor.es_tuple_routing_result_relations, i);
    for (Trigger& trigger : triggers_in(table.ri_TrigDesc)) {
      if (trigger.tgoid == address.trigger) return record_in_condition(table, trigger, recorder);
    }
  }
}

// Takes a batch out of the list, so that no more rows are left to it.
void close_batch(void* batch) {
  Batch** link = &batches;
  while (*link != nullptr && *link != batch) link = &(*link)->next;
  if (*link != nullptr) *link = (*link)->next;
}

// In the current memory context.
Batch* open_batch(CommandId command) {
  auto* batch = static_cast<Batch*>(palloc(sizeof(Batch)));
  *batch = {CurrentMemoryContext, NIL, std::exchange(batches, batch), {close_batch, batch, nullptr}, command};
  MemoryContextRegisterResetCallback(batch->context, &batch->on_reset);
  return batch;
}

Batch* find_batch(MemoryContext context) {
  Batch* batch = batches;
  while (batch != nullptr && batch->context != context) batch = batch->next;
  return batch;
}

void finish_batch(Batch* batch) {
  close_batch(batch);
  for (int i = 0; i < list_length(batch->recorders); ++i)
    static_cast<Recorder*>(list_nth(batch->recorders, i))->finish();
}

// What the catalog's condition knows for one statement and table.
struct Inserts {
  bool queued;
  Recorder* recorder;
  Relation table;  // the statement keeps it open
  TupleTableSlot* row;
};

Inserts* prepare_inserts(MemoryContext statement, TriggerAddress address) {
  auto* inserts = static_cast<Inserts*>(MemoryContextAllocZero(statement, sizeof(Inserts)));
  Batch* batch = find_batch(statement);
  if (batch == nullptr && (batch = find_batch(statement->parent)) != nullptr && !batch->is_copy)
    batch = nullptr;
  inserts->queued = batch == nullptr;
  own_changes.may_be_queued |= inserts->queued;
  if (inserts->queued) return inserts;
  MemoryContext previous = MemoryContextSwitchTo(batch->context);
  inserts->table = relation_open(address.table, NoLock);
  const std::span<Trigger> triggers = triggers_in(inserts->table->trigdesc);
  const auto found = std::ranges::find(triggers, address.trigger, &Trigger::tgoid);
  // A copy, since looking up its target can reload the table's triggers.
  Trigger trigger = found != triggers.end() ? *found : Trigger{};
  if (trigger.tgname != nullptr) trigger.tgname = pstrdup(trigger.tgname);
  Target* target = our_target(trigger, inserts->table);
  inserts->recorder = target != nullptr ? new_recorder(*target, batch->command) : nullptr;
  if (inserts->recorder != nullptr) batch->recorders = lappend(batch->recorders, inserts->recorder);
  if (inserts->recorder != nullptr && batch->executor != nullptr)
    shortcut_routed_rows(*batch->executor, address, inserts->recorder);
  inserts->row = MakeSingleTupleTableSlot(CreateTupleDescCopy(inserts->table->rd_att),
                                          table_slot_callbacks(inserts->table));
  relation_close(inserts->table, NoLock);
  MemoryContextSwitchTo(previous);
  return inserts;
}

// False if the trigger need not be queued.
bool record_insert(FmgrInfo* call, TriggerAddress address, ItemPointer row) {
  if (call->fn_extra == nullptr) {
    if (call->fn_expr == nullptr || !IsA(call->fn_expr, FuncExpr) ||
        castNode(FuncExpr, call->fn_expr)->funcformat != kConditionForm)
      ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED), errmsg("%s", kOnlyOurTriggers));
    call->fn_extra = prepare_inserts(call->fn_mcxt, address);
  }
  const Inserts& inserts = *static_cast<Inserts*>(call->fn_extra);
  if (inserts.recorder == nullptr) return inserts.queued;
  if (!table_tuple_fetch_row_version(inserts.table, row, SnapshotAny, inserts.row)) return true;
  inserts.recorder->add(nullptr, inserts.row);
  ExecClearTuple(inserts.row);
  return false;
}

// Whether the statement is likely to fire it. The server decides, before it looks at any condition.
bool may_fire(const Trigger& trigger, const ModifyTableState& write) {
  const bool replica = SessionReplicationRole == SESSION_REPLICATION_ROLE_REPLICA;
  if (!TRIGGER_FOR_ROW(trigger.tgtype) ||
      trigger.tgenabled == (replica ? TRIGGER_FIRES_ON_ORIGIN : TRIGGER_FIRES_ON_REPLICA))
    return false;
  if (TRIGGER_FOR_INSERT(trigger.tgtype))
    return write.operation == CMD_INSERT || write.operation == CMD_MERGE;
  return write.operation != CMD_INSERT ||
         castNode(ModifyTable, write.ps.plan)->onConflictAction == ONCONFLICT_UPDATE;
}

[[gnu::hot]] void shortcut_triggers(const ModifyTableState& write) {
  const bool routes =
      write.mt_partition_tuple_routing != nullptr || write.rootResultRelInfo != write.resultRelInfo;
  // The shortcut reaches only the insert trigger of a partition that a row is routed to.
  own_changes.may_be_queued |=
      routes && castNode(ModifyTable, write.ps.plan)->onConflictAction == ONCONFLICT_UPDATE;
  const CommandId command = write.ps.state->es_output_cid;
  if (routes && find_batch(CurrentMemoryContext) == nullptr) open_batch(command)->executor = write.ps.state;
  for (const ResultRelInfo& table : std::span(write.resultRelInfo, write.mt_nrels)) {
    for (Trigger& trigger : triggers_in(table.ri_TrigDesc)) {
      Target* target = may_fire(trigger, write) ? our_target(trigger, table.ri_RelationDesc) : nullptr;
      if (target != nullptr) record_in_condition(table, trigger, new_recorder(*target, command));
    }
  }
}

}  // namespace

[[gnu::hot]] void begin_writes(QueryDesc* query) {
  const EState* state = query->estate;
  if ((state->es_top_eflags & EXEC_FLAG_EXPLAIN_ONLY) != 0) return;
  own_changes.may_be_queued |= !pg::settings().capture_shortcut ||
                               (query->operation != CMD_SELECT && !IsA(query->planstate, ModifyTableState));
  if (!pg::settings().capture_shortcut) return;
  MemoryContext previous = MemoryContextSwitchTo(state->es_query_cxt);
  // The writes in WITH clauses, and the main one. Another extension may have put its own node in their place.
  for (int i = 0; i < list_length(state->es_auxmodifytables); ++i) {
    void* write = list_nth(state->es_auxmodifytables, i);
    own_changes.may_be_queued |= !IsA(write, ModifyTableState);
    if (IsA(write, ModifyTableState)) shortcut_triggers(*castNode(ModifyTableState, write));
  }
  if (IsA(query->planstate, ModifyTableState) && castNode(ModifyTableState, query->planstate)->canSetTag)
    shortcut_triggers(*castNode(ModifyTableState, query->planstate));
  MemoryContextSwitchTo(previous);
}

[[gnu::hot]] void end_writes(QueryDesc* query) {
  if (Batch* batch = find_batch(query->estate->es_query_cxt)) finish_batch(batch);
  const List* tables = query->estate->es_opened_result_relations;
  for (int i = 0; i < list_length(tables); ++i) {
    const ResultRelInfo& table = *list_nth_node(ResultRelInfo, tables, i);
    for (const ExprState* condition :
         std::span(table.ri_TrigWhenExprs, triggers_in(table.ri_TrigDesc).size())) {
      if (condition != nullptr && condition->evalfunc == record_on_the_spot &&
          condition->evalfunc_private != nullptr)
        static_cast<Recorder*>(condition->evalfunc_private)->finish();
    }
  }
}

Batch* begin_copy() {
  MemoryContextSwitchTo(
      AllocSetContextCreate(CurrentMemoryContext, "pg_trickle COPY", ALLOCSET_DEFAULT_SIZES));
  Batch* batch = open_batch(GetCurrentCommandId(false));
  batch->is_copy = pg::settings().capture_shortcut;
  return batch;
}

void end_copy(Batch* batch) {
  finish_batch(batch);
  // Other extensions' hooks may have allocated here, so it is left to go with its parent.
  MemoryContextSwitchTo(batch->context->parent);
}

}  // namespace pg_trickle::capture

PG_TRICKLE_FUNCTION(capture_insert) {
  using namespace pg_trickle::capture;
  return BoolGetDatum(PG(record_insert(fcinfo->flinfo, std::bit_cast<TriggerAddress>(PG_GETARG_DATUM(0)),
                                       reinterpret_cast<ItemPointer>(PG_GETARG_POINTER(1)))));
}

PG_TRICKLE_FUNCTION(capture) {
  using namespace pg_trickle;
  const auto* event = CALLED_AS_TRIGGER(fcinfo) ? reinterpret_cast<TriggerData*>(fcinfo->context) : nullptr;
  if (event == nullptr || !event->tg_trigger->tgisinternal) {
    throw pg::Error(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED, capture::kOnlyOurTriggers);
  }
  capture::Target& target = capture::target_of(*event->tg_trigger, event->tg_relation);
  if (target.capturing) PG(capture::record_event(target, *event));
  return PointerGetDatum(nullptr);
}
