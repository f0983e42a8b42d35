#include "pg_trickle/immediate/sources.hpp"

#include "pg_trickle/capture/registry.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/rows.hpp"
#include "pg_trickle/refresh/compiled.hpp"

extern "C" {
#include <optimizer/tlist.h>
#include <partitioning/partdesc.h>
#include <partitioning/partprune.h>
#include <utils/partcache.h>
}

namespace pg_trickle::immediate {
namespace {

// Whether a condition on this output can be tested before the query's windows, DISTINCT and limits.
bool lets_conditions_in(const Query& query, const TargetEntry& output) {
  const auto is_in = [&](List* keys) {
    return PG(get_sortgroupref_clause_noerr(output.ressortgroupref, keys)) != nullptr;
  };
  return query.limitCount == nullptr && query.limitOffset == nullptr && query.groupingSets == NIL &&
         (!query.hasDistinctOn || is_in(query.distinctClause)) &&
         std::ranges::all_of(pg::items<WindowClause>(query.windowClause),
                             [&](const WindowClause* window) { return is_in(window->partitionClause); });
}

// The column of the query's own range table that `value` repeats, if any.
const Var* repeated_column(const Query& query, Node* value) {
  if (value == nullptr || !IsA(value, Var)) return nullptr;
  const Var* column = castNode(Var, value);
  if (column->varlevelsup != 0 || column->varattno <= 0) return nullptr;
  const RangeTblEntry* entry = rt_fetch(column->varno, query.rtable);
  if (entry->rtekind != RTE_JOIN) return column;
  return repeated_column(query, static_cast<Node*>(list_nth(entry->joinaliasvars, column->varattno - 1)));
}

// By position in the range table.
std::map<int, ColumnMap> columns_by_entry(Query* query, const ColumnMap& outputs) {
  PG(pg::compat::flatten_grouping(query));
  std::map<int, ColumnMap> found;
  for (const auto& [asked, position] : outputs) {
    const TargetEntry* output = get_tle_by_resno(query->targetList, position);
    const Var* column = output != nullptr ? repeated_column(*query, pg::node(output->expr)) : nullptr;
    if (column == nullptr || !lets_conditions_in(*query, *output)) continue;
    if (query->setOperations == nullptr) found[column->varno][asked] = column->varattno;
    for (int entry = 1; query->setOperations != nullptr && entry <= list_length(query->rtable); ++entry)
      found[entry][asked] = position;
  }
  return found;
}

// In the order of the server's AcquireRewriteLocks().
void add_uses(Query* query, const ColumnMap& outputs, Oid view, std::vector<Use>& uses) {
  PG(check_stack_depth());
  std::map<int, ColumnMap> columns = columns_by_entry(query, outputs);
  std::map<std::string_view, ColumnMap> of_ctes;
  for (int number = 0; const RangeTblEntry* entry : pg::items<RangeTblEntry>(query->rtable)) {
    const ColumnMap& own = columns[++number];
    if (entry->rtekind == RTE_RELATION && entry->relid != view)
      uses.push_back({entry->relid, entry->inh, own});
    if (entry->rtekind == RTE_SUBQUERY) add_uses(entry->subquery, own, view, uses);
    if (entry->rtekind == RTE_CTE && entry->ctelevelsup == 0) of_ctes[entry->ctename] = own;
  }
  for (const CommonTableExpr* cte : pg::items<CommonTableExpr>(query->cteList)) {
    const bool is_inlined =
        cte->cterefcount == 1 && !cte->cterecursive && cte->ctematerialized != CTEMaterializeAlways;
    add_uses(castNode(Query, cte->ctequery), is_inlined ? of_ctes[cte->ctename] : ColumnMap{}, view, uses);
  }
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (IsA(node, SubLink)) add_uses(castNode(Query, castNode(SubLink, node)->subselect), {}, view, uses);
    return node == pg::node(query) || !IsA(node, Query);
  });
}

void add_uses_below(Oid relation, const ColumnMap& columns, pg::Watch& watch, std::vector<Use>& found) {
  PG(check_stack_depth());
  std::vector<Use> uses;
  for (const Use& use : uses_of(relation, columns)) {
    if (std::ranges::count(found, use) > 0) continue;
    watch.relation(use.relation);
    PG(LockRelationOid(use.relation, AccessShareLock));
    uses.push_back(found.emplace_back(use));
  }
  for (const Use& use : uses) {
    if (stands_for_query(use.relation)) add_uses_below(use.relation, use.columns, watch, found);
  }
}

// Only the analysis knows these, so it is asked if the query depends on any function.
void add_tables_of_functions(Oid table, pg::Watch& watch, std::vector<Use>& found) {
  const catalog::Definition definition = definition_being_read(table);
  if (std::ranges::none_of(analyze::dependencies_of(definition.query_view)->versions, [](const auto& entry) {
        return entry.first.kind == analyze::Dependency::Function;
      }))
    return;
  watch.definitions();
  std::vector<capture::SourceId> sources;
  hiding_errors(table, [&] { sources = refresh::compile(definition)->analysis.sources; });
  for (const capture::SourceId source : sources) {
    if (std::ranges::count(found, source.relid, &Use::relation) > 0) continue;
    watch.relation(source.relid);
    found.push_back({source.relid, !source.only, {}});
    if (is_immediate(source.relid)) add_uses_below(source.relid, {}, watch, found);
  }
}

std::shared_ptr<const std::vector<Use>> cached_uses(Oid table) {
  // Whoever reads the stored rows must not fail for a query that its owner can no longer run.
  static pg::Cache<std::pair<Oid, bool>, std::shared_ptr<const std::vector<Use>>> cache;
  const bool is_current = !reads_stored_rows(table);
  return cache.get({table, is_current}, [&](pg::Watch& watch) {
    watch.relation(table);
    const pg::OpenRelation relation(table, NoLock);
    ColumnMap columns;
    for (AttrNumber column = 1; column <= relation->rd_rel->relnatts; ++column) {
      if (!TupleDescAttr(relation->rd_att, column - 1)->attisdropped) columns[column] = column;
    }
    auto found = std::make_shared<std::vector<Use>>();
    add_uses_below(table, columns, watch, *found);
    if (is_current) add_tables_of_functions(table, watch, *found);
    // A set operation can convert a column on the way.
    for (Use& use : *found) {
      std::erase_if(use.columns, [&](const auto& pair) {
        return PG(get_rel_relkind(use.relation) != RELKIND_PARTITIONED_TABLE ||
                  get_atttype(use.relation, pair.second) != get_atttype(table, pair.first));
      });
    }
    return found;
  });
}

List* all_with_columns(const List* conditions, const ColumnMap& columns) {
  std::vector<Node*> kept;
  for (Node* condition : pg::items(conditions)) {
    if (pg::contains(condition, [](Node* node, int) { return IsA(node, Param); })) continue;
    if (Node* translated = with_columns(condition, columns)) kept.push_back(translated);
  }
  return pg::list_of(kept);
}

// Asks the planner's own pruning. It raises errors the server's way.
List* partitions_matching(Relation parent, List* conditions) {
  PartitionKey key = RelationGetPartitionKey(parent);
  PartitionDesc partitions = RelationGetPartitionDesc(parent, true);
  PartitionSchemeData scheme{.strategy = static_cast<char>(key->strategy),
                             .partnatts = key->partnatts,
                             .partopfamily = key->partopfamily,
                             .partopcintype = key->partopcintype,
                             .partcollation = key->partcollation,
                             .parttyplen = key->parttyplen,
                             .parttypbyval = key->parttypbyval,
                             .partsupfunc = key->partsupfunc};
  std::array<List*, PARTITION_MAX_KEYS> keys{};
  for (int i = 0, expressions = 0; i < key->partnatts; ++i) {
    keys[i] = lappend(NIL, key->partattrs[i] == 0 ? list_nth(key->partexprs, expressions++)
                                                  : makeVar(1, key->partattrs[i], key->parttypid[i],
                                                            key->parttypmod[i], key->parttypcoll[i], 0));
  }
  RelOptInfo* rows = makeNode(RelOptInfo);
  rows->baserestrictinfo = conditions;
  rows->part_scheme = &scheme;
  rows->nparts = partitions->nparts;
  rows->boundinfo = partitions->boundinfo;
  rows->partexprs = keys.data();
  const Bitmapset* matching = prune_append_rel_partitions(rows);
  List* found = NIL;
  for (int i = -1; (i = bms_next_member(matching, i)) >= 0;) found = lappend_oid(found, partitions->oids[i]);
  return found;
}

void lock_partitions(Oid table, const ColumnMap& columns, const List* conditions, std::vector<Oid>& locked) {
  PG(check_stack_depth());
  const pg::OpenRelation parent(table, NoLock);
  List* own = all_with_columns(conditions, columns);
  for (const Oid partition : pg::oids(PG(partitions_matching(parent.get(), own)))) {
    PG(LockRelationOid(partition, AccessShareLock));
    const char kind = PG(get_rel_relkind(partition));
    if (kind != '\0') locked.push_back(partition);
    if (kind != RELKIND_PARTITIONED_TABLE) continue;
    ColumnMap below = columns;
    for (auto& pair : below) pair.second = PG(get_attnum(partition, get_attname(table, pair.second, false)));
    lock_partitions(partition, below, conditions, locked);
  }
}

}  // namespace

bool stands_for_query(Oid relation) {
  return PG(get_rel_relkind(relation)) == RELKIND_VIEW || is_immediate(relation);
}

std::vector<Use> uses_of(Oid relation, const ColumnMap& columns) {
  const Oid view = is_immediate(relation) ? lock_query_view(relation) : relation;
  const pg::OpenRelation reader(relation, NoLock);
  ColumnMap outputs = columns;
  for (auto& pair : outputs)
    pair.second = static_cast<AttrNumber>(pg::live_position(reader->rd_att, pair.second) + 1);
  std::vector<Use> uses;
  {
    const pg::OpenRelation stored(view, NoLock);
    add_uses(pg::copy(PG(get_view_query(stored.get()))), outputs, view, uses);
  }
  if (view != relation) PG(UnlockRelationOid(view, AccessShareLock));
  return uses;
}

std::shared_ptr<const std::vector<Use>> lock_uses(Oid table) {
  // Whoever we wait for may change the list.
  for (auto uses = cached_uses(table);;) {
    for (const Use& use : *uses) PG(LockRelationOid(use.relation, AccessShareLock));
    const auto locked = std::exchange(uses, cached_uses(table));
    if (locked == uses || *locked == *uses) return uses;
  }
}

bool has_partitioned_source(Oid table) {
  return std::ranges::any_of(*cached_uses(table), pg::is_partitioned, &Use::relation);
}

std::vector<Oid> lock_sources(Oid table, const List* conditions) {
  const auto uses = lock_uses(table);
  std::vector<Oid> locked;
  for (const Use& use : *uses) locked.push_back(use.relation);
  for (const Use& use : *uses) {
    if (!use.with_children) continue;
    if (PG(get_rel_relkind(use.relation)) == RELKIND_PARTITIONED_TABLE) {
      lock_partitions(use.relation, use.columns, conditions, locked);
    } else {
      const std::vector<Oid> members = capture::member_tables({use.relation}, AccessShareLock);
      locked.insert(locked.end(), members.begin() + 1, members.end());
    }
  }
  return locked;
}

Node* with_columns(Node* condition, const ColumnMap& columns) {
  Node* copy = pg::copy(condition);
  const bool has_others = pg::contains(copy, [&](Node* node, int) {
    if (!IsA(node, Var)) return false;
    Var* column = castNode(Var, node);
    const auto found = columns.find(column->varattno);
    if (found == columns.end()) return true;
    column->varno = static_cast<int>(column->varnosyn = 1);
    column->varattno = column->varattnosyn = found->second;
    return false;
  });
  return has_others ? nullptr : copy;
}

}  // namespace pg_trickle::immediate
