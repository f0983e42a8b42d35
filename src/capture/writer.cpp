// Where the application's writes enter capture. It uses no SPI, no planner and no index.
//
// The triggers alone capture everything, but the server spends more on queueing a trigger, or on copying rows
// to a transition table, than we do on recording them. So where the executor runs the statement, its private
// copy of our row trigger gets a WHEN condition that records the row on the spot, and is false. Each row
// takes one way or the other, never both.
//
// Most of a small write's cost here is cache and TLB misses, so its whole path is marked hot: the linker then
// keeps it in two pages.
#include "pg_trickle/capture/recorder.hpp"

namespace pg_trickle::capture {
namespace {

planner_hook_type next_planner_hook = nullptr;
bool executor_hooked = false;
ExecutorStart_hook_type next_start_hook = nullptr;
ExecutorFinish_hook_type next_finish_hook = nullptr;

void record_transition_table(Recorder& recorder, Tuplestorestate* rows, TupleDesc columns) {
  tuplestore_select_read_pointer(rows, tuplestore_alloc_read_pointer(rows, EXEC_FLAG_REWIND));
  tuplestore_rescan(rows);
  TupleTableSlot* row = MakeSingleTupleTableSlot(columns, &TTSOpsMinimalTuple);
  while (tuplestore_gettupleslot(rows, true, false, row)) {
    CHECK_FOR_INTERRUPTS();
    recorder.add(nullptr, row);
  }
  ExecDropSingleTupleTableSlot(row);
}

void record_event(Target& target, const TriggerData& event) {
  Recorder recorder(target);
  if (TRIGGER_FIRED_BY_TRUNCATE(event.tg_event)) {
    recorder.mark_gap();
  } else if (TRIGGER_FIRED_FOR_STATEMENT(event.tg_event)) {
    record_transition_table(recorder, event.tg_newtable, event.tg_relation->rd_att);
  } else if (TRIGGER_FIRED_BY_INSERT(event.tg_event)) {
    recorder.add(nullptr, event.tg_trigslot);
  } else {
    recorder.add(event.tg_trigslot, TRIGGER_FIRED_BY_UPDATE(event.tg_event) ? event.tg_newslot : nullptr);
  }
  recorder.finish();
}

bool has_no_rows(const TriggerData& event) {
  return TRIGGER_FIRED_FOR_STATEMENT(event.tg_event) && !TRIGGER_FIRED_BY_TRUNCATE(event.tg_event) &&
         (event.tg_newtable == nullptr || tuplestore_tuple_count(event.tg_newtable) == 0);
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
  return trigger.tgisinternal && std::string_view(trigger.tgname).starts_with(kTriggerPrefix);
}

// Null for someone else's trigger.
[[gnu::hot]] Target* our_target(const Trigger& trigger, const ResultRelInfo& table) {
  if (!named_like_ours(trigger)) return nullptr;
  Target* target = pg::entry([&] { return &target_of(trigger, table.ri_RelationDesc); });
  return target->ours ? target : nullptr;
}

// Stops the filling of a transition table of inserted rows that only our statement trigger reads. That
// trigger then has nothing to do, so it is not queued either, unless someone else's is.
bool spare_transition_table(const ModifyTableState& write) {
  TransitionCaptureState* transition = write.mt_transition_capture;
  if (transition == nullptr || !transition->tcs_insert_new_table) return false;
  const ResultRelInfo& table = *write.rootResultRelInfo;
  bool others_fire = false;
  for (const Trigger& trigger : triggers_in(table.ri_TrigDesc)) {
    const bool after_insert =
        TRIGGER_TYPE_MATCHES(trigger.tgtype, TRIGGER_TYPE_STATEMENT, TRIGGER_TYPE_AFTER, TRIGGER_TYPE_INSERT);
    if ((!after_insert && trigger.tgnewtable == nullptr) || our_target(trigger, table) != nullptr) continue;
    if (trigger.tgnewtable != nullptr) return false;
    others_fire = true;
  }
  transition->tcs_insert_new_table = false;
  table.ri_TrigDesc->trig_insert_after_statement = others_fire;
  return true;
}

bool may_fire(const Trigger& trigger, const ModifyTableState& write) {
  if (!TRIGGER_FOR_ROW(trigger.tgtype) || trigger.tgenabled != TRIGGER_FIRES_ALWAYS) return false;
  return TRIGGER_FOR_INSERT(trigger.tgtype) || write.operation != CMD_INSERT ||
         castNode(ModifyTable, write.ps.plan)->onConflictAction == ONCONFLICT_UPDATE;
}

[[gnu::hot]] void shortcut_triggers(const ModifyTableState& write) {
  const bool inserts_by_row = spare_transition_table(write);
  for (const ResultRelInfo& table : std::span(write.resultRelInfo, write.mt_nrels)) {
    for (Trigger& trigger : triggers_in(table.ri_TrigDesc)) {
      if (inserts_by_row && trigger.tgenabled == TRIGGER_FIRES_ON_REPLICA &&
          our_target(trigger, table) != nullptr)
        trigger.tgenabled = TRIGGER_FIRES_ALWAYS;
      Target* target = may_fire(trigger, write) ? our_target(trigger, table) : nullptr;
      if (target == nullptr) continue;
      ExprState* condition = makeNode(ExprState);
      condition->flags = EEO_FLAG_IS_QUAL;
      condition->evalfunc = record_on_the_spot;
      if (target->capturing) condition->evalfunc_private = new (palloc(sizeof(Recorder))) Recorder(*target);
      // The text is parsed only while there is no compiled condition.
      trigger.tgqual = trigger.tgname;
      table.ri_TrigWhenExprs[&trigger - table.ri_TrigDesc->triggers] = condition;
    }
  }
}

[[gnu::hot]] void on_executor_start(QueryDesc* query, int flags) {
  (next_start_hook != nullptr ? next_start_hook : standard_ExecutorStart)(query, flags);
  const EState* state = query->estate;
  if (state->es_opened_result_relations == NIL || (flags & EXEC_FLAG_EXPLAIN_ONLY) != 0) return;
  MemoryContext previous = MemoryContextSwitchTo(state->es_query_cxt);
  // The writes in WITH clauses, and the main one. Another extension may have put its own node in their place.
  for (int i = 0; i < list_length(state->es_auxmodifytables); ++i) {
    void* write = list_nth(state->es_auxmodifytables, i);
    if (IsA(write, ModifyTableState)) shortcut_triggers(*castNode(ModifyTableState, write));
  }
  if (IsA(query->planstate, ModifyTableState) && castNode(ModifyTableState, query->planstate)->canSetTag)
    shortcut_triggers(*castNode(ModifyTableState, query->planstate));
  MemoryContextSwitchTo(previous);
}

// After the server's part, which runs the writes in WITH clauses to their end.
[[gnu::hot]] void on_executor_finish(QueryDesc* query) {
  (next_finish_hook != nullptr ? next_finish_hook : standard_ExecutorFinish)(query);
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

void hook_executor() {
  if (std::exchange(executor_hooked, true)) return;
  next_start_hook = std::exchange(ExecutorStart_hook, on_executor_start);
  next_finish_hook = std::exchange(ExecutorFinish_hook, on_executor_finish);
}

// A session that writes to no source does without the executor hooks. New triggers make it plan again.
PlannedStmt* on_planning(Query* query, const char* text, int options, ParamListInfo parameters) {
  PlannedStmt* plan =
      (next_planner_hook != nullptr ? next_planner_hook : standard_planner)(query, text, options, parameters);
  for (int i = 0; !executor_hooked && i < list_length(plan->resultRelations); ++i) {
    Relation table =
        relation_open(rt_fetch(list_nth_int(plan->resultRelations, i), plan->rtable)->relid, NoLock);
    if (std::ranges::any_of(triggers_in(table->trigdesc), named_like_ours)) hook_executor();
    relation_close(table, NoLock);
  }
  return plan;
}

}  // namespace

void watch_writes() { next_planner_hook = std::exchange(planner_hook, on_planning); }

}  // namespace pg_trickle::capture

PG_TRICKLE_FUNCTION(capture) {
  using namespace pg_trickle;
  const auto* event = CALLED_AS_TRIGGER(fcinfo) ? reinterpret_cast<TriggerData*>(fcinfo->context) : nullptr;
  if (event == nullptr || !event->tg_trigger->tgisinternal) {
    throw pg::Error(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED,
                    "only pg_trickle's own triggers may capture changes");
  }
  // Without preloading, the statement was planned before this library was there.
  capture::hook_executor();
  if (capture::has_no_rows(*event)) return PointerGetDatum(nullptr);
  capture::Target& target = capture::target_of(*event->tg_trigger, event->tg_relation);
  if (target.capturing) PG(capture::record_event(target, *event));
  return PointerGetDatum(nullptr);
}
