// Which key sets a scan has. The other side of a join gets a plan of its own, since the join may not run it
// first, or only for the rows that the scan gives it.
#include "pg_trickle/immediate/key_sets.hpp"

extern "C" {
#include <optimizer/joininfo.h>
#include <optimizer/pathnode.h>
#include <optimizer/planmain.h>
#include <optimizer/tlist.h>
}

namespace pg_trickle::immediate {
namespace {

// About what the statements of one small fold cost.
constexpr Cost kCheapSet = 100;
constexpr double kFewKeys = 100;

// It must give the same when it runs again, and run no subquery that an OR or a CASE would have skipped.
bool is_repeatable(Node* tree) {
  const auto is_guard = [](Node* node, int) {
    return (IsA(node, BoolExpr) || IsA(node, CaseExpr) || IsA(node, CoalesceExpr)) &&
           has_inner_parameter(node);
  };
  return !PG(contain_volatile_functions(tree) || contain_subplans(tree)) && !pg::contains(tree, is_guard);
}

bool are_repeatable(const List* restrictions) {
  return std::ranges::all_of(pg::items<RestrictInfo>(restrictions), [](const RestrictInfo* restriction) {
    return is_repeatable(pg::node(restriction->clause));
  });
}

bool is_repeatable(PlannerInfo* root, const Path* path) {
  if (!is_repeatable(pg::node(path->pathtarget->exprs)) || !are_repeatable(path->parent->baserestrictinfo) ||
      (path->param_info != nullptr && !are_repeatable(path->param_info->ppi_clauses)))
    return false;
  switch (path->pathtype) {
    case T_SeqScan:
    case T_IndexScan:
    case T_IndexOnlyScan:
    case T_BitmapHeapScan:
      return true;
    case T_ValuesScan:
      return is_repeatable(pg::node(planner_rt_fetch(path->parent->relid, root)->values_lists));
    case T_FunctionScan:
      return is_repeatable(pg::node(planner_rt_fetch(path->parent->relid, root)->functions));
    case T_Material:
      return is_repeatable(root, reinterpret_cast<const MaterialPath*>(path)->subpath);
    case T_Memoize:
      return is_repeatable(root, reinterpret_cast<const MemoizePath*>(path)->subpath);
    case T_Gather:
      return is_repeatable(root, reinterpret_cast<const GatherPath*>(path)->subpath);
    case T_Unique:
      return IsA(path, UniquePath) && is_repeatable(root, reinterpret_cast<const UniquePath*>(path)->subpath);
    case T_NestLoop:
    case T_HashJoin:
    case T_MergeJoin: {
      const auto* join = reinterpret_cast<const JoinPath*>(path);
      return (join->jointype == JOIN_INNER || join->jointype == JOIN_SEMI) &&
             are_repeatable(join->joinrestrictinfo) && is_repeatable(root, join->outerjoinpath) &&
             is_repeatable(root, join->innerjoinpath);
    }
    default:
      return false;
  }
}

// create_plan() takes its root for that of the whole query.
Plan* plan_of_values(PlannerInfo* root, Path* path, Node* value) {
  PlannerInfo alone = *root;
  alone.init_plans = NIL;
  alone.processed_tlist = lappend(NIL, makeTargetEntry(reinterpret_cast<Expr*>(value), 1, nullptr, false));
  PathTarget* target = create_pathtarget(&alone, alone.processed_tlist);
  const bool is_parallel = root->glob->parallelModeNeeded;
  Plan* plan = create_plan(&alone, &create_projection_path(&alone, path->parent, path, target)->path);
  // It will run without workers.
  root->glob->parallelModeNeeded = is_parallel;
  return plan;
}

class KeySetPlanner {
 public:
  KeySetPlanner(PlannerInfo* root, RelOptInfo* rows, CustomScan* scan)
      : root_(root), rows_(rows), scan_(scan) {}

  void add_subquery(const RestrictInfo& restriction) {
    Node* clause = pg::node(restriction.clause);
    const bool has_choice = IsA(clause, AlternativeSubPlan);
    Node* last =
        has_choice ? static_cast<Node*>(llast(castNode(AlternativeSubPlan, clause)->subplans)) : clause;
    SubPlan* subquery = IsA(last, SubPlan) ? castNode(SubPlan, last) : nullptr;
    if (subquery == nullptr || !subquery->useHashTable || !IsA(subquery->testexpr, OpExpr)) return;
    Node* condition = membership(restriction, *castNode(OpExpr, subquery->testexpr));
    if (condition == nullptr) return;
    const double keys = planner_subplan_get_plan(root_, subquery)->plan_rows;
    sets_ = PG(lappend(sets_, PlannedKeySet{condition, true, subquery->plan_id, keys <= kFewKeys}.to_list()));
    // The server could yet choose to run an EXISTS for each row, which leaves no set.
    if (!has_choice || subquery->startup_cost > kCheapSet) return;
    AlternativeSubPlan* hashed = PG(makeNode(AlternativeSubPlan));
    hashed->subplans = PG(lappend(NIL, subquery));
    for (ListCell& qual : std::span(scan_->scan.plan.qual->elements, scan_->scan.plan.qual->length)) {
      if (qual.ptr_value == clause) qual.ptr_value = hashed;
    }
  }

  // The conditions are those by which the server could look rows up for each of the other side's.
  void add_join(RelOptInfo* table) {
    if (bms_overlap(table->relids, joined_) || !can_run_alone(table) ||
        !PG(have_relevant_joinclause(root_, as_joined(), table)))
      return;
    RelOptInfo* other = with_its_joins(table);
    joined_ = PG(bms_union(joined_, other->relids));
    for (const RestrictInfo* restriction :
         pg::items<RestrictInfo>(PG(get_baserel_parampathinfo(root_, rows_, other->relids))->ppi_clauses)) {
      if (!restriction->can_join || !is_repeatable(pg::node(restriction->clause))) continue;
      // The other side alone lacks the rows that an outer join pads, which may yet give a key.
      if (PG(pg::compat::hides_outer_join(*restriction) &&
             contain_nonstrict_functions(pg::node(restriction->clause))))
        continue;
      OpExpr* test = pg::copy(castNode(OpExpr, restriction->clause));
      if (!bms_equal(restriction->left_relids, rows_->relids)) {
        if (!bms_equal(restriction->right_relids, rows_->relids) ||
            PG(get_commutator(test->opno)) == InvalidOid)
          continue;
        PG(CommuteOpExpr(test));
      }
      if (Node* condition = membership(*restriction, *test)) add_joined_values(condition, *test, other);
    }
  }

  [[nodiscard]] List* sets() const { return sets_; }

 private:
  // The UNION ALL of which the scan is a branch, if any.
  RelOptInfo* as_joined() const {
    return IS_OTHER_REL(rows_) ? find_base_rel(root_, bms_singleton_member(rows_->top_parent_relids)) : rows_;
  }

  bool can_run_alone(const RelOptInfo* other) const {
    const Path* path = other->cheapest_total_path;
    return !bms_overlap(other->relids, rows_->relids) && path != nullptr && path->param_info == nullptr &&
           is_repeatable(root_, path);
  }

  // The more tables, the fewer keys.
  RelOptInfo* with_its_joins(RelOptInfo* table) const {
    RelOptInfo* widest = table;
    for (RelOptInfo* join : pg::items<RelOptInfo>(root_->join_rel_list)) {
      if (join->reloptkind == RELOPT_JOINREL && bms_is_subset(table->relids, join->relids) &&
          bms_num_members(join->relids) > bms_num_members(widest->relids) && can_run_alone(join))
        widest = join;
    }
    return widest;
  }

  void add_joined_values(Node* condition, const OpExpr& test, const RelOptInfo* other) {
    Path* path = other->cheapest_total_path;
    const auto keys_in_all = [&] {
      return PG(estimate_num_groups(root_, list_copy_head(test.args, 1), rows_->tuples, nullptr, nullptr));
    };
    const bool is_cheap =
        path->total_cost <= kCheapSet && path->rows <= kFewKeys && 2 * path->rows <= keys_in_all();
    sets_ = PG(lappend(
        sets_, PlannedKeySet{condition, false, list_length(scan_->custom_plans), is_cheap}.to_list()));
    scan_->custom_plans =
        PG(lappend(scan_->custom_plans, plan_of_values(root_, path, static_cast<Node*>(lsecond(test.args)))));
  }

  // `test` has the scan's column on its left. Null unless it is an equality, and safe.
  Node* membership(const RestrictInfo& origin, const OpExpr& test) const {
    const Oid type = PG(exprType(static_cast<Node*>(lsecond(test.args))));
    const Oid array_type = PG(get_array_type(type));
    if (array_type == InvalidOid || !PG(op_mergejoinable(test.opno, type))) return nullptr;
    ScalarArrayOpExpr* any = PG(makeNode(ScalarArrayOpExpr));
    any->opno = test.opno;
    any->opfuncid = PG(get_opcode(test.opno));
    any->useOr = true;
    any->inputcollid = test.inputcollid;
    any->location = -1;
    any->args =
        PG(lappend(list_copy_head(test.args, 1), makeNullConst(array_type, -1, get_typcollation(type))));
    RestrictInfo restriction = origin;
    restriction.clause = &any->xpr;
    restriction.leakproof = !PG(contain_leaked_vars(pg::node(any)));
    List* no_values = NIL;
    const List* safe = safe_conditions(root_, rows_, PG(lappend(NIL, &restriction)), no_values);
    return safe != NIL ? static_cast<Node*>(linitial(safe)) : nullptr;
  }

  PlannerInfo* root_;
  RelOptInfo* rows_;
  CustomScan* scan_;
  Relids joined_ = nullptr;
  List* sets_ = NIL;
};

}  // namespace

List* PlannedKeySet::to_list() const {
  return PG(lappend(lappend(lappend(lappend(NIL, condition), makeBoolean(is_subquery)), makeInteger(number)),
                    makeBoolean(is_cheap)));
}

PlannedKeySet PlannedKeySet::from_list(const List* fields) {
  return {static_cast<Node*>(linitial(fields)), boolVal(lsecond(fields)), intVal(lthird(fields)),
          boolVal(lfourth(fields))};
}

List* plan_key_sets(PlannerInfo* root, const Path& path, const List* restrictions, CustomScan* scan) {
  RelOptInfo* rows = path.parent;
  KeySetPlanner planner(root, rows, scan);
  for (const RestrictInfo* restriction : pg::items<RestrictInfo>(restrictions))
    planner.add_subquery(*restriction);
  if (rows->lateral_relids != nullptr) return planner.sets();
  for (RelOptInfo* table : std::span(root->simple_rel_array, root->simple_rel_array_size)) {
    // A nested loop brings its own keys, one at a time.
    if (table != nullptr && table->reloptkind == RELOPT_BASEREL &&
        !bms_overlap(table->relids, PATH_REQ_OUTER(&path)))
      planner.add_join(table);
  }
  return planner.sets();
}

}  // namespace pg_trickle::immediate
