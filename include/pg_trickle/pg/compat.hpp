// Every difference between the supported server versions. Shims have the newest signature.
#pragma once

#include "pg_trickle/pg/server.hpp"

extern "C" {
#include <lib/dshash.h>
#include <tcop/pquery.h>
#if PG_VERSION_NUM >= 160000
#include <utils/conffiles.h>
#endif
#if PG_VERSION_NUM >= 180000
#include <commands/explain_format.h>
#include <parser/parse_agg.h>
#endif
}

#if PG_VERSION_NUM < 150000 || PG_VERSION_NUM >= 190000
#error "pg_trickle supports PostgreSQL 15 to 18"
#endif

namespace pg_trickle::pg::compat {

// In the name of a setting that hide_setting() has hidden.
inline constexpr char kHiddenMark = '\1';

#if PG_VERSION_NUM >= 160000
using Walker = tree_walker_callback;
using Mutator = tree_mutator_callback;

inline const Bitmapset* selected_columns(Query* query, RangeTblEntry* entry) {
  return getRTEPermissionInfo(query->rteperminfos, entry)->selectedCols;
}
inline void check_privileges(Query* query) { ExecCheckPermissions(query->rtable, query->rteperminfos, true); }
inline void check_privileges(PlannedStmt* plan) { ExecCheckPermissions(plan->rtable, plan->permInfos, true); }
inline void waive_privileges(PlannedStmt* plan) {
  plan->permInfos = NIL;
  for (int i = 0; i < list_length(plan->rtable); ++i)
    list_nth_node(RangeTblEntry, plan->rtable, i)->perminfoindex = 0;
}
// The planner wants a record of privileges for each table, though it may ask for none.
inline void add_table(Query* query, RangeTblEntry* entry) {
  addRTEPermissionInfo(&query->rteperminfos, entry);
  query->rtable = lappend(query->rtable, entry);
}
inline void take_range_table(Query* query, Query* from) {
  CombineRangeTables(&query->rtable, &query->rteperminfos, from->rtable, from->rteperminfos);
}
inline Node* without_join_aliases(Query* query, Node* tree) {
  return flatten_join_alias_vars(nullptr, query, tree);
}
inline void check_as(ParseState* state, RangeTblEntry* entry, Oid role) {
  getRTEPermissionInfo(state->p_rteperminfos, entry)->checkAsUser = role;
}
inline config_generic* find_setting(const char* name) { return find_option(name, false, true, ERROR); }
inline std::span<config_generic*> all_settings() {
  int count = 0;
  config_generic** all = get_guc_variables(&count);
  return {all, all + count};
}
// The server cannot forget a placeholder, but it does not find one whose name has been spoiled. Its hash
// table has the name by its address.
inline void hide_setting(config_generic* setting) {
  *std::strchr(const_cast<char*>(setting->name), '.') = kHiddenMark;
}
inline void reveal_setting(config_generic* setting) {
  *std::strchr(const_cast<char*>(setting->name), kHiddenMark) = '.';
}
inline constexpr bool kLockRightCoversWeaker = true;
inline bool pin_if_cached(Relation table, BlockNumber page, Buffer buffer) {
  return ReadRecentBuffer(table->rd_locator, MAIN_FORKNUM, page, buffer);
}
inline void remove_view_itself(Query* /*query*/) {}
// For a column that is read above the outer join at this position, from its nullable side.
inline void mark_nullable(Var* column, int join) { column->varnullingrels = bms_make_singleton(join); }
// Whether an outer join that is not among a condition's `clause_relids` can null its columns.
inline bool hides_outer_join(const RestrictInfo& /*condition*/) { return false; }
// The role whose privileges and policies apply to the table; InvalidOid for the reader's.
inline Oid checked_as(Query* query, RangeTblEntry* entry) {
  return getRTEPermissionInfo(query->rteperminfos, entry)->checkAsUser;
}
inline List*& grouping_of(PlannerInfo* root) { return root->processed_groupClause; }
inline Oid new_file_number() { return GetNewRelFileNumber(InvalidOid, nullptr, RELPERSISTENCE_PERMANENT); }
inline void create_storage(Relation table, TransactionId* frozen, MultiXactId* oldest) {
  table_relation_set_new_filelocator(table, &table->rd_locator, RELPERSISTENCE_PERMANENT, frozen, oldest);
  RelationAssumeNewRelfilelocator(table);
}
inline void give_new_file(Relation table) {
  RelationSetNewRelfilenumber(table, table->rd_rel->relpersistence);
}
// `taker` gets the new file of `giver`, and `giver` gets its old one.
inline void note_exchanged_files(Relation taker, Relation giver) {
  giver->rd_createSubid = taker->rd_createSubid;
  giver->rd_newRelfilelocatorSubid = taker->rd_newRelfilelocatorSubid;
  giver->rd_firstRelfilelocatorSubid = taker->rd_firstRelfilelocatorSubid;
  RelationAssumeNewRelfilelocator(taker);
}
inline bool may_use_schema(Oid schema, Oid role) {
  return object_aclcheck(NamespaceRelationId, schema, role, ACL_USAGE) == ACLCHECK_OK;
}
inline bool may_execute(Oid function, Oid role) {
  return object_aclcheck(ProcedureRelationId, function, role, ACL_EXECUTE) == ACLCHECK_OK;
}
inline bool is_json_construct(Node* node) {
  if (IsA(node, JsonConstructorExpr)) return castNode(JsonConstructorExpr, node)->func == nullptr;
  return IsA(node, JsonValueExpr) || IsA(node, JsonIsPredicate) || IsA(node, JsonFormat) ||
         IsA(node, JsonReturning);
}
// The ordinary aggregate that JSON_ARRAYAGG or JSON_OBJECTAGG stands for, unless it converts the result.
inline Node* call_of_json_aggregate(Node* node) {
  const auto* constructor = IsA(node, JsonConstructorExpr) ? castNode(JsonConstructorExpr, node) : nullptr;
  return constructor != nullptr && constructor->coercion == nullptr
             ? reinterpret_cast<Node*>(constructor->func)
             : nullptr;
}
#else
using Walker = bool (*)();
using Mutator = Node* (*)();

inline const Bitmapset* selected_columns(Query* /*query*/, RangeTblEntry* entry) {
  return entry->selectedCols;
}
inline void check_privileges(Query* query) { ExecCheckRTPerms(query->rtable, true); }
inline void check_privileges(PlannedStmt* plan) { ExecCheckRTPerms(plan->rtable, true); }
inline void waive_privileges(PlannedStmt* plan) {
  for (int i = 0; i < list_length(plan->rtable); ++i)
    list_nth_node(RangeTblEntry, plan->rtable, i)->requiredPerms = 0;
}
inline void add_table(Query* query, RangeTblEntry* entry) { query->rtable = lappend(query->rtable, entry); }
inline void take_range_table(Query* query, Query* from) {
  query->rtable = list_concat(query->rtable, from->rtable);
}
inline Node* without_join_aliases(Query* query, Node* tree) { return flatten_join_alias_vars(query, tree); }
inline void check_as(ParseState* /*state*/, RangeTblEntry* entry, Oid role) { entry->checkAsUser = role; }
inline std::span<config_generic*> all_settings() {
  return std::span(get_guc_variables(), GetNumConfigOptions());
}
// The server searches a sorted array, in which a name with the mark at its end keeps its place.
inline void hide_setting(config_generic* setting) {
  const size_t length = std::strlen(setting->name);
  auto* name = static_cast<char*>(std::realloc(const_cast<char*>(setting->name), length + 2));
  if (name == nullptr) return;
  name[length] = kHiddenMark;
  name[length + 1] = '\0';
  setting->name = name;
}
inline void reveal_setting(config_generic* setting) {
  if (char* mark = std::strchr(const_cast<char*>(setting->name), kHiddenMark)) *mark = '\0';
}
inline config_generic* find_setting(const char* name) {
  for (config_generic* setting : all_settings()) {
    if (pg_strcasecmp(setting->name, name) == 0) return setting;
  }
  return nullptr;
}
inline constexpr bool kLockRightCoversWeaker = false;
inline bool pin_if_cached(Relation table, BlockNumber page, Buffer buffer) {
  return ReadRecentBuffer(table->rd_node, MAIN_FORKNUM, page, buffer);
}
inline Oid new_file_number() { return GetNewRelFileNode(InvalidOid, nullptr, RELPERSISTENCE_PERMANENT); }
inline void create_storage(Relation table, TransactionId* frozen, MultiXactId* oldest) {
  table_relation_set_new_filenode(table, &table->rd_node, RELPERSISTENCE_PERMANENT, frozen, oldest);
  RelationAssumeNewRelfilenode(table);
}
inline void mark_nullable(Var* /*column*/, int /*join*/) {}
inline bool hides_outer_join(const RestrictInfo& condition) {
  return bms_overlap(condition.nullable_relids, condition.clause_relids);
}
inline Oid checked_as(Query* /*query*/, RangeTblEntry* entry) { return entry->checkAsUser; }
inline void give_new_file(Relation table) { RelationSetNewRelfilenode(table, table->rd_rel->relpersistence); }
inline void note_exchanged_files(Relation taker, Relation giver) {
  giver->rd_createSubid = taker->rd_createSubid;
  giver->rd_newRelfilenodeSubid = taker->rd_newRelfilenodeSubid;
  giver->rd_firstRelfilenodeSubid = taker->rd_firstRelfilenodeSubid;
  RelationAssumeNewRelfilenode(taker);
}
inline List*& grouping_of(PlannerInfo* root) { return root->parse->groupClause; }
// A view's stored query begins with two entries for the view, OLD and NEW.
inline void remove_view_itself(Query* query) {
  query->rtable = list_copy_tail(query->rtable, 2);
  OffsetVarNodes(reinterpret_cast<Node*>(query), -2, 0);
}
inline bool may_use_schema(Oid schema, Oid role) {
  return pg_namespace_aclcheck(schema, role, ACL_USAGE) == ACLCHECK_OK;
}
inline bool may_execute(Oid function, Oid role) {
  return pg_proc_aclcheck(function, role, ACL_EXECUTE) == ACLCHECK_OK;
}
inline bool is_json_construct(Node* /*node*/) { return false; }
inline Node* call_of_json_aggregate(Node* /*node*/) { return nullptr; }
#endif

inline constexpr bool kHasTransactionTimeout = PG_VERSION_NUM >= 170000;

#if PG_VERSION_NUM >= 170000
inline bool may_maintain(Oid table) {
  return pg_class_aclcheck(table, GetUserId(), ACL_MAINTAIN) == ACLCHECK_OK;
}
inline uint64 completed_transactions() { return TransamVariables->xactCompletionCount; }
inline void copy_keys_plainly(dshash_parameters& parameters) { parameters.copy_function = dshash_memcpy; }
inline VirtualTransactionId transaction_of(const LockInstanceData& lock) { return lock.vxid; }
inline bool lock_held(const LOCKTAG& tag, LOCKMODE mode) { return LockHeldByMe(&tag, mode, false); }
inline void forget_not_null(RelOptInfo* rows) { rows->notnullattnums = nullptr; }
inline bool is_json_query(Node* node) { return IsA(node, JsonExpr); }
// With any other, 18.6 gives a NULL document the result of the row before it.
inline bool is_plain_json_behavior(Node* node) {
  return IsA(node, JsonBehavior) && (castNode(JsonBehavior, node)->btype == JSON_BEHAVIOR_NULL ||
                                     castNode(JsonBehavior, node)->btype == JSON_BEHAVIOR_ERROR);
}
#else
inline bool may_maintain(Oid /*table*/) { return false; }
inline uint64 completed_transactions() { return ShmemVariableCache->xactCompletionCount; }
inline void copy_keys_plainly(dshash_parameters& /*parameters*/) {}
inline VirtualTransactionId transaction_of(const LockInstanceData& lock) { return {lock.backend, lock.lxid}; }
inline bool lock_held(const LOCKTAG& tag, LOCKMODE mode) { return LockHeldByMe(&tag, mode); }
inline void forget_not_null(RelOptInfo* /*rows*/) {}
inline bool is_json_query(Node* /*node*/) { return false; }
inline bool is_plain_json_behavior(Node* /*node*/) { return false; }
#endif

#if PG_VERSION_NUM >= 180000
// Puts the grouping expressions back where the query refers to them.
inline void flatten_grouping(Query* query) {
  if (!query->hasGroupRTE) return;
  query->targetList =
      castNode(List, flatten_group_exprs(nullptr, query, reinterpret_cast<Node*>(query->targetList)));
  query->havingQual = flatten_group_exprs(nullptr, query, query->havingQual);
}
// The same, and the entry for them goes.
inline void remove_group_entry(Query* query) {
  flatten_grouping(query);
  query->hasGroupRTE = false;
  for (int i = 0; i < list_length(query->rtable); ++i) {
    RangeTblEntry* entry = list_nth_node(RangeTblEntry, query->rtable, i);
    if (entry->rtekind != RTE_GROUP) continue;
    entry->rtekind = RTE_RESULT;
    entry->groupexprs = entry->eref->colnames = NIL;
  }
}
// Without that entry the planner would not know that grouping sets make a key NULL.
inline void restore_group_entry(Query* query) {
  if (query->groupingSets == NIL || query->hasGroupRTE) return;
  ParseState* state = make_parsestate(nullptr);
  state->p_rtable = query->rtable;
  state->p_hasAggs = query->hasAggs;
  parseCheckAggregates(state, query);
  query->rtable = state->p_rtable;
}
// Null unless the column is a virtual generated one.
inline Node* virtual_column(Relation relation, int attnum) {
  const bool is_virtual =
      TupleDescAttr(relation->rd_att, attnum - 1)->attgenerated == ATTRIBUTE_GENERATED_VIRTUAL;
  return is_virtual ? build_generation_expression(relation, attnum) : nullptr;
}
// Rows may break a constraint that is NOT VALID.
inline bool is_never_null(TupleDesc columns, int attnum) {
  return TupleDescCompactAttr(columns, attnum - 1)->attnullability == ATTNULLABLE_VALID;
}
// The entry's column names and variables, with placeholders for dropped columns.
inline void expand_entry(RangeTblEntry* entry, List** names, List** variables) {
  expandRTE(entry, 1, 0, VAR_RETURNING_DEFAULT, -1, true, names, variables);
}
inline IndexScanDesc begin_index_scan(Relation table, Relation index, Snapshot snapshot, int keys) {
  return index_beginscan(table, index, snapshot, nullptr, keys, 0);
}
// Only so does it get parallel workers.
inline void run_to_end(Portal portal, DestReceiver* receiver) {
  PortalRun(portal, FETCH_ALL, false, receiver, receiver, nullptr);
}
inline void swap_frozen_pages(FormData_pg_class& one, FormData_pg_class& other) {
  std::swap(one.relallfrozen, other.relallfrozen);
}
#else
inline void flatten_grouping(Query* /*query*/) {}
inline void remove_group_entry(Query* /*query*/) {}
inline void restore_group_entry(Query* /*query*/) {}
inline bool is_never_null(TupleDesc columns, int attnum) {
  return TupleDescAttr(columns, attnum - 1)->attnotnull;
}
inline Node* virtual_column(Relation /*relation*/, int /*attnum*/) { return nullptr; }
inline void expand_entry(RangeTblEntry* entry, List** names, List** variables) {
  expandRTE(entry, 1, 0, -1, true, names, variables);
}
inline IndexScanDesc begin_index_scan(Relation table, Relation index, Snapshot snapshot, int keys) {
  return index_beginscan(table, index, snapshot, keys, 0);
}
inline void run_to_end(Portal portal, DestReceiver* receiver) {
  PortalRun(portal, FETCH_ALL, false, true, receiver, receiver, nullptr);
}
inline void swap_frozen_pages(FormData_pg_class& /*one*/, FormData_pg_class& /*other*/) {}
#endif

}  // namespace pg_trickle::pg::compat
