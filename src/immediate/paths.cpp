#include "pg_trickle/immediate/paths.hpp"

#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/immediate/conditions.hpp"
#include "pg_trickle/immediate/key_sets.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/immediate/scan.hpp"
#include "pg_trickle/immediate/sources.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/refresh/context.hpp"

extern "C" {
#include <catalog/pg_statistic.h>
#include <optimizer/cost.h>
#include <optimizer/pathnode.h>
#include <optimizer/paths.h>
#include <optimizer/prep.h>
#include <optimizer/restrictinfo.h>
}

namespace pg_trickle::immediate {
namespace {

// What an overlay is taken to add.
constexpr double kUnstoredRows = 1;
// A generic plan locks every partition. This keeps a prepared statement that could prune many from taking it.
constexpr Cost kCostOfSource = 0.25;

// pg_repack copies a table with INSERT ... SELECT, and then puts the copy's file in its place. That must hold
// the stored rows, or the next refresh would apply their backlog a second time.
bool is_being_repacked(const PlannerInfo* root, Oid table) {
  while (root->parent_root != nullptr) root = root->parent_root;
  if (root->parse->commandType != CMD_INSERT) return false;
  const Oid copy = rt_fetch(root->parse->resultRelation, root->parse->rtable)->relid;
  return pg::relation_name(copy) == fmt::format("repack.table_{}", table) &&
         PG(get_extension_oid("pg_repack", true)) != InvalidOid && may_see_stored_rows(table);
}

[[gnu::hot]] bool has_overlay(const PlannerInfo* root, const RelOptInfo* rows, Oid table) {
  if (refresh::overlay_of_stage(table) != nullptr) return true;
  return pg::entry([&] { return is_immediate(table) && !is_being_repacked(root, table); }) &&
         !bms_is_member(static_cast<int>(rows->relid), root->all_result_relids);
}

// What only a stored row has, if the statement asks for it.
const char* use_of_storage(const PlannerInfo* root, const RelOptInfo* rows, const RangeTblEntry& relation) {
  const PlanRowMark* mark = get_plan_rowmark(root->rowMarks, rows->relid);
  if (mark != nullptr && RowMarkRequiresRowShareLock(mark->markType)) return "lock rows";
  if (relation.tablesample != nullptr) return "sample rows";
  Bitmapset* used = nullptr;
  pull_varattnos(pg::node(rows->reltarget->exprs), rows->relid, &used);
  for (int i = 0; i < list_length(rows->baserestrictinfo); ++i)
    pull_varattnos(pg::node(list_nth_node(RestrictInfo, rows->baserestrictinfo, i)->clause), rows->relid,
                   &used);
  used = bms_del_member(used, TableOidAttributeNumber - FirstLowInvalidHeapAttributeNumber);
  const int lowest = bms_next_member(used, -1);
  return lowest >= 0 && lowest + FirstLowInvalidHeapAttributeNumber < 0 ? "read system columns" : nullptr;
}

// A statement that may have to recheck its rows would find ours again by ctid. It must keep copies instead.
void keep_copies(PlannerInfo* root, Index number) {
  PlanRowMark* mark = get_plan_rowmark(root->rowMarks, number);
  if (mark == nullptr || mark->markType != ROW_MARK_REFERENCE) return;
  mark->markType = ROW_MARK_COPY;
  mark->allMarkTypes = 1 << ROW_MARK_COPY;
  const char* name = psprintf("ctid%u", mark->rowmarkId);
  for (int i = 0; i < list_length(root->processed_tlist); ++i) {
    TargetEntry* entry = list_nth_node(TargetEntry, root->processed_tlist, i);
    if (!entry->resjunk || entry->resname == nullptr || std::strcmp(entry->resname, name) != 0) continue;
    entry->resname = psprintf("wholerow%u", mark->rowmarkId);
    entry->expr = &makeWholeRowVar(planner_rt_fetch(number, root), static_cast<int>(number), 0, false)->xpr;
  }
}

// As for a view, the sources must be locked before the snapshot is taken. One that is truncated and filled
// again in between would look empty.
List* lock_sources_with_plan(PlannerInfo* root, Oid table, const List* conditions) {
  const std::vector<Oid> sources = lock_sources(table, conditions);
  charge_plan(kCostOfSource * static_cast<double>(sources.size()));
  return pg::call([&] {
    List* locked = NIL;
    for (const Oid source : sources) {
      locked = lappend_oid(locked, source);
      // Citus would take the statement for one that it has failed to distribute.
      if (analyze::is_distributed(source)) continue;
      RangeTblEntry* entry = makeNode(RangeTblEntry);
      entry->rtekind = RTE_RELATION;
      entry->relid = source;
      entry->relkind = get_rel_relkind(source);
      entry->rellockmode = AccessShareLock;
      entry->eref = makeAlias("source", NIL);
      root->parse->rtable = lappend(root->parse->rtable, entry);
    }
    return locked;
  });
}

// A key is evaluated ahead of the other conditions.
void add_key(CustomScan* scan, List*& operators, RelOptInfo* rows, RestrictInfo* condition, bool is_stage) {
  if (!is_opclause(condition->clause) || !restriction_is_securely_promotable(condition, rows)) return;
  const auto* equality = castNode(OpExpr, condition->clause);
  if (list_length(equality->args) != 2 || contain_volatile_functions(pg::node(condition->clause)) ||
      contain_subplans(pg::node(condition->clause)))
    return;
  const bool reversed = !bms_equal(condition->left_relids, rows->relids);
  if (bms_overlap(reversed ? condition->left_relids : condition->right_relids, rows->relids) ||
      (reversed && !bms_equal(condition->right_relids, rows->relids)))
    return;
  auto* of_row = static_cast<Node*>(list_nth(equality->args, reversed ? 1 : 0));
  const Oid op = reversed ? get_commutator(equality->opno) : equality->opno;
  if (op == InvalidOid || op >= FirstNormalObjectId || !op_hashjoinable(op, exprType(of_row))) return;
  Oid left = InvalidOid;
  Oid right = InvalidOid;
  op_input_types(op, &left, &right);
  const Node* bare = IsA(of_row, RelabelType) ? pg::node(castNode(RelabelType, of_row)->arg) : of_row;
  if (get_typtype(left) == TYPTYPE_PSEUDO || (!is_stage && !IsA(bare, Var))) return;
  scan->custom_exprs =
      lappend(lappend(scan->custom_exprs, of_row), list_nth(equality->args, reversed ? 0 : 1));
  operators = lappend_oid(lappend_oid(operators, op), equality->inputcollid);
}

// Leaves the scan only its index conditions, and has it give whole rows with their ctids.
Plan* bare_scan(Plan* scan, Index number, Oid table) {
  if (IsA(scan, Result)) scan = outerPlan(scan);
  scan->qual = scan->targetlist = NIL;
  const auto add = [&](void* value) {
    const auto position = static_cast<AttrNumber>(list_length(scan->targetlist) + 1);
    scan->targetlist =
        lappend(scan->targetlist, makeTargetEntry(static_cast<Expr*>(value), position, nullptr, false));
  };
  Relation relation = table_open(table, NoLock);
  for (int i = 0; i < relation->rd_att->natts; ++i) {
    const auto* column = TupleDescAttr(relation->rd_att, i);
    if (column->attisdropped) {
      add(makeNullConst(INT4OID, -1, InvalidOid));
    } else {
      add(makeVar(static_cast<int>(number), column->attnum, column->atttypid, column->atttypmod,
                  column->attcollation, 0));
    }
  }
  table_close(relation, NoLock);
  add(makeVar(static_cast<int>(number), SelfItemPointerAttributeNumber, TIDOID, -1, InvalidOid, 0));
  return scan;
}

Plan* plan_scan(PlannerInfo* root, RelOptInfo* rows, CustomPath* path, List* targets, List* conditions,
                List* below) {
  const Oid table = planner_rt_fetch(rows->relid, root)->relid;
  CustomScan* scan = makeNode(CustomScan);
  scan->methods = &kScanMethods;
  scan->flags = path->flags;
  scan->scan.scanrelid = rows->relid;
  scan->scan.plan.targetlist = targets;
  scan->scan.plan.qual = extract_actual_clauses(conditions, false);
  const bool is_stage = refresh::overlay_of_stage(table) != nullptr;
  List* operators = NIL;
  for (int i = 0; i < list_length(conditions); ++i)
    add_key(scan, operators, rows, list_nth_node(RestrictInfo, conditions, i), is_stage);
  List* values = NIL;
  List* safe = is_stage ? NIL : pg::entry([&] { return safe_conditions(root, rows, conditions, values); });
  scan->custom_exprs = list_concat(scan->custom_exprs, values);
  List* sources = NIL;
  if (below != NIL) {
    outerPlan(scan) = bare_scan(static_cast<Plan*>(linitial(below)), rows->relid, table);
    if (!is_stage) sources = pg::entry([&] { return lock_sources_with_plan(root, table, safe); });
  }
  List* sets = is_stage ? NIL : pg::entry([&] { return plan_key_sets(root, path->path, conditions, scan); });
  for (List* field : {path->custom_private, operators, safe, sources, sets})
    scan->custom_private = lappend(scan->custom_private, field);
  return &scan->scan.plan;
}

const CustomPathMethods kPathMethods{.CustomName = "Current Rows", .PlanCustomPath = plan_scan};

Path* path_over(Path* stored, Part part) {
  CustomPath* path = makeNode(CustomPath);
  path->path = *stored;
  path->path.type = T_CustomPath;
  path->path.pathtype = T_CustomScan;
  path->path.parallel_safe = false;
  if (part != Part::Stored) path->path.pathkeys = NIL;
  if (part == Part::Unstored) {
    path->path.rows = kUnstoredRows;
    path->path.startup_cost = path->path.total_cost = 0;
  } else {
    path->custom_paths = lappend(NIL, stored);
  }
  path->flags = CUSTOMPATH_SUPPORT_PROJECTION;
  path->custom_private = lappend_oid(NIL, static_cast<Oid>(part));
  path->methods = &kPathMethods;
  return &path->path;
}

// Each stored row that a scan gives is copied and tested above it. So an index pays sooner than it does for a
// plain table, and the planner may have dropped its paths already.
void charge_for_scanning(PlannerInfo* root, RelOptInfo* rows) {
  constexpr double kTuplesPerRow = 3;
  auto* cheapest = static_cast<Path*>(linitial(rows->pathlist));
  if (cheapest->pathtype != T_SeqScan || rows->baserestrictinfo == NIL) return;
  rows->pathlist = list_delete_first(rows->pathlist);
  cheapest->total_cost += kTuplesPerRow * cpu_tuple_cost * (rows->tuples - cheapest->rows);
  add_path(rows, cheapest);
  create_index_paths(root, rows);
}

void wrap_paths(PlannerInfo* root, RelOptInfo* rows) {
  const List* ordinary = std::exchange(rows->pathlist, NIL);
  rows->partial_pathlist = NIL;
  rows->consider_parallel = false;
  for (int i = 0; i < list_length(ordinary); ++i) {
    auto* stored = static_cast<Path*>(list_nth(ordinary, i));
    // Only the table has the ctid.
    if (stored->pathtype == T_IndexOnlyScan) stored->pathtype = T_IndexScan;
    add_path(rows, path_over(stored, Part::Whole));
    if (stored->pathkeys == NIL || stored->param_info != nullptr) continue;
    List* halves = lappend(lappend(NIL, path_over(stored, Part::Stored)), path_over(stored, Part::Unstored));
    MergeAppendPath* merged = create_merge_append_path(root, rows, halves, stored->pathkeys, nullptr);
    merged->path.rows = stored->rows;
    add_path(rows, &merged->path);
  }
}

}  // namespace

[[gnu::hot]] void on_relation_info(PlannerInfo* root, Oid table, RelOptInfo* rows) {
  if (table == StatisticRelationId) return hide_statistics(root, rows);
  if (!has_overlay(root, rows, table)) return;
  keep_copies(root, rows->relid);
  forget_constraints(root, rows);
  for (int i = 0; i < list_length(rows->indexlist); ++i) {
    IndexOptInfo* index = list_nth_node(IndexOptInfo, rows->indexlist, i);
    std::fill_n(index->canreturn, index->ncolumns, false);
  }
}

[[gnu::hot]] void on_paths(PlannerInfo* root, RelOptInfo* rows, const RangeTblEntry& relation) {
  if (relation.rtekind != RTE_RELATION || !has_overlay(root, rows, relation.relid) || is_dummy_rel(rows))
    return;
  // A delta asks for ctids, and the scan makes them up for the rows that are not stored.
  if (refresh::overlay_of_stage(relation.relid)) return wrap_paths(root, rows);
  const char* use = use_of_storage(root, rows, relation);
  if (use == nullptr) {
    charge_for_scanning(root, rows);
    return wrap_paths(root, rows);
  }
  // A foreign key's triggers lock the stored rows.
  if (InNoForceRLSOperation() || pg::entry([&] { return reads_stored_rows(relation.relid); })) return;
  pg::entry([&] {
    throw pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED,
        fmt::format("cannot {} of IMMEDIATE stream table {}", use, pg::relation_name(relation.relid)),
        "Some of its rows are computed as it is read, and are not stored.",
        "Use the tables that its query reads, or another refresh_mode.");
  });
}

}  // namespace pg_trickle::immediate
