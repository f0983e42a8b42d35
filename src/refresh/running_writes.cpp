#include "pg_trickle/refresh/running_writes.hpp"

#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/refresh/context.hpp"

namespace pg_trickle::refresh {

struct IdleUses {
  ResourceOwner owner;
  List* relations;
  IdleUses* next;
};

namespace {

IdleUses* open_uses = nullptr;

template <class Test>
void unlist_uses(Test test) {
  for (IdleUses** link = &open_uses; *link != nullptr;) {
    IdleUses* uses = *link;
    if (!test(*uses)) {
      link = &uses->next;
      continue;
    }
    *link = uses->next;
    list_free(uses->relations);
    pfree(uses);
  }
}

// After an error it is the owner that closes them, and the statement's memory may go before or after that.
void on_owner_release(ResourceReleasePhase phase, bool /*commit*/, bool /*top*/, void* /*argument*/) {
  if (phase == RESOURCE_RELEASE_BEFORE_LOCKS)
    unlist_uses([](const IdleUses& uses) { return uses.owner == CurrentResourceOwner; });
}

int count_idle_uses(Oid relation) {
  int count = 0;
  for (const IdleUses* uses = open_uses; uses != nullptr; uses = uses->next) {
    for (int i = 0; i < list_length(uses->relations); ++i)
      count += static_cast<Relation>(list_nth(uses->relations, i))->rd_id == relation ? 1 : 0;
  }
  return count;
}

bool is_locked_for_writing(Oid table) { return pg::holds_lock(table, RowExclusiveLock, RowExclusiveLock); }

// A statement opens a partition only for its first row there, so the tables above the source count too.
std::vector<Oid> tables_locked_for_writing(capture::SourceId source) {
  std::vector<Oid> tables = capture::member_tables(source, NoLock);
  if (PG(get_rel_relispartition(source.relid)))
    std::ranges::copy(pg::oids(PG(get_partition_ancestors(source.relid))), std::back_inserter(tables));
  std::erase_if(tables, std::not_fn(is_locked_for_writing));
  return tables;
}

bool is_being_written(Oid table, const EState* unstarted) {
  int64 idle = count_idle_uses(table);
  if (unstarted != nullptr) {
    idle += std::ranges::count_if(std::span(unstarted->es_relations, unstarted->es_range_table_size),
                                  [&](Relation open) { return open != nullptr && open->rd_id == table; });
  }
  return pg::OpenRelation(table, NoLock)->rd_refcnt > 1 + idle;
}

// A foreign key's action leaves its triggers to the statement that set it off, and they may include ours.
bool has_changes_in_flight(Oid table) { return trigger_depth() > 0 && PG(AfterTriggerPendingOnRel(table)); }

// In one that fires for the statement, or after its rows. Anywhere else a refresh would be as right, but
// would run once for each row and never see the last.
bool may_be_in_trigger_of(Oid table) {
  if (has_changes_in_flight(table)) return true;
  const pg::OpenRelation relation(table, NoLock);
  const TriggerDesc* triggers = relation->trigdesc;
  return triggers != nullptr && trigger_depth() > 0 &&
         std::ranges::any_of(std::span(triggers->triggers, triggers->numtriggers),
                             [](const Trigger& trigger) {
                               return !trigger.tgisinternal && !TRIGGER_FOR_ROW(trigger.tgtype);
                             });
}

}  // namespace

IdleUses* open_idly(const List* relations) {
  static bool registered = false;
  if (!registered) RegisterResourceReleaseCallback(on_owner_release, nullptr);
  registered = true;
  auto* uses = static_cast<IdleUses*>(MemoryContextAlloc(TopMemoryContext, sizeof(IdleUses)));
  *uses = {CurrentResourceOwner, NIL, std::exchange(open_uses, uses)};
  for (int i = 0; i < list_length(relations); ++i) {
    Relation relation = relation_open(list_nth_oid(relations, i), NoLock);
    MemoryContext previous = MemoryContextSwitchTo(TopMemoryContext);
    uses->relations = lappend(uses->relations, relation);
    MemoryContextSwitchTo(previous);
  }
  return uses;
}

void close_idle_uses(IdleUses* uses) {
  unlist_uses([&](const IdleUses& open) {
    for (int i = 0; &open == uses && i < list_length(open.relations); ++i)
      relation_close(static_cast<Relation>(list_nth(open.relations, i)), NoLock);
    return &open == uses;
  });
}

Oid find_running_write(capture::SourceId source, const EState* unstarted) {
  for (const Oid table : tables_locked_for_writing(source)) {
    if (is_being_written(table, unstarted) || has_changes_in_flight(table)) return table;
  }
  return InvalidOid;
}

bool has_volatile_trigger_condition(capture::SourceId source) {
  static pg::Cache<capture::SourceId, bool> cache;
  return cache.get(source, [&](pg::Watch& watch) {
    bool found = false;
    watch.definitions();
    for (const Oid table : capture::member_tables(source, NoLock)) {
      watch.relation(table);
      pg::scan(TriggerRelationId, TriggerRelidNameIndexId, {table}, nullptr,
               [&](Relation catalog, HeapTuple row) {
                 const auto* trigger = pg::form<FormData_pg_trigger>(row);
                 if (trigger->tgisinternal || !TRIGGER_FOR_AFTER(trigger->tgtype)) return;
                 Node* condition = pg::tree_in(pg::field_of(catalog, row, Anum_pg_trigger_tgqual));
                 found = found || PG(contain_volatile_functions(condition));
               });
    }
    return found;
  });
}

void refuse_while_writing(Oid table) {
  if (!is_locked_for_writing(table) || !is_being_written(table, nullptr)) return;
  throw pg::Error(ERRCODE_OBJECT_IN_USE,
                  fmt::format("cannot refresh a stream table inside a statement that writes {}",
                              pg::relation_name(table)),
                  "",
                  "Refresh in a statement of its own or in a statement trigger, and close any cursor on that "
                  "table first.");
}

// The rest of the statement's changes are captured after our snapshot has seen them, or are written with a
// command that it has passed. So neither this refresh nor the next can go by deltas.
std::optional<catalog::Gap> tolerate_running_write(capture::SourceId source) {
  const Oid table = find_running_write(source);
  if (table == InvalidOid) return std::nullopt;
  if (std::ranges::none_of(tables_locked_for_writing(source), may_be_in_trigger_of))
    refuse_while_writing(table);
  return catalog::gap_in(table, catalog::Gap::TriggersQueued);
}

}  // namespace pg_trickle::refresh
