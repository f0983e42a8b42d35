#include "pg_trickle/matching/permit.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/analyze/session_use.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/matching/attempt.hpp"
#include "pg_trickle/matching/stored_query.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::matching {
namespace {

class Needs final : public analyze::SessionUse {
 public:
  using SessionUse::SessionUse;

  analyze::SettingNames settings;
  std::set<Oid> functions;
  mutable std::string why_refused;

 private:
  [[nodiscard]] pg::Error refusal(const std::string& why) const override {
    why_refused = open_functions().empty() ? why
                                           : fmt::format("calls {}, which {}",
                                                         PG(format_procedure(open_functions().front())), why);
    return {ERRCODE_FEATURE_NOT_SUPPORTED, why_refused};
  }
  void on_setting(const std::string& name, const std::string& /*use*/) override { settings.insert(name); }
  void on_call(Oid function) override { functions.insert(function); }
  void on_names_in_text() override { settings.insert("search_path"); }
};

// A reader's query takes in its session's temporary children, and leaves out a partition as soon as that
// begins to be detached. A stream table does neither.
Obstacle unless_members_agree(Oid table, pg::Watch& watch) {
  PG(check_stack_depth());
  watch.relation(table);
  if (!pg::has_flag(table, &FormData_pg_class::relhassubclass)) return {};
  const bool is_partitioned = pg::is_partitioned(table);
  for (const pg::Child& child : pg::children(table)) {
    if (child.detaching || PG(get_rel_persistence(child.table)) == RELPERSISTENCE_TEMP)
      return {Obstacle::Children, pg::relation_name(child.table)};
    if (is_partitioned && !pg::is_partitioned(child.table)) continue;
    if (Obstacle below = unless_members_agree(child.table, watch)) return below;
  }
  return {};
}

// The table's rows have been computed without regard to the order of any subquery.
bool counts_on_order(Query* query) {
  const Level level(query);
  return shows_order(level, level.relations, false) || std::ranges::any_of(sublevels(query), counts_on_order);
}

// Sums of integers and of numerics are too wide to overflow.
bool never_fails(Oid function, Node* call) {
  if (!analyze::is_builtin(function)) return false;
  const std::string name = analyze::function_name(function);
  const Oid result = PG(exprType(call));
  if (name == "sum" || name == "avg") return result == INT8OID || result == NUMERICOID;
  return PG(get_func_leakproof(function)) ||
         pg::is_among(name, {"count", "min", "max", "bool_and", "bool_or", "row_number", "rank", "dense_rank",
                             "enum_eq", "enum_ne", "numeric_eq", "numeric_ne", "numeric_lt", "numeric_le",
                             "numeric_gt", "numeric_ge"});
}

bool may_raise_error(Node* node, int /*depth*/) {
  if (IsA(node, SubLink)) return castNode(SubLink, node)->subLinkType > ANY_SUBLINK;
  const bool is_plain = IsA(node, Query) || IsA(node, List) || IsA(node, FromExpr) || IsA(node, JoinExpr) ||
                        IsA(node, RangeTblRef) || IsA(node, TargetEntry) || IsA(node, Var) ||
                        IsA(node, Const) || IsA(node, Param) || IsA(node, RelabelType) ||
                        IsA(node, BoolExpr) || IsA(node, NullTest) || IsA(node, BooleanTest) ||
                        IsA(node, CoalesceExpr) || IsA(node, CaseExpr) || IsA(node, CommonTableExpr) ||
                        IsA(node, SetOperationStmt);
  if (is_plain) return false;
  const std::vector<Oid> functions = analyze::functions_called_by(node);
  return functions.empty() ||
         !std::ranges::all_of(functions, [&](Oid function) { return never_fails(function, node); });
}

void judge(const catalog::Definition& definition, pg::Watch& watch, Needs& needs, Permit& permit) {
  catalog::require_usable_store();
  watch.add(analyze::dependencies_of(definition.query_view)->watch);
  // Its owner could falsify other roles' answers, as the owner of an index could.
  const Oid owner = pg::relation_owner(definition.table);
  for (const Oid source : catalog::tables_read(definition)) {
    permit.obstacle = unless_members_agree(source, watch);
    const Oid source_owner = pg::relation_owner(source);
    if (!PG(has_privs_of_role(owner, source_owner)))
      permit.obstacle = {Obstacle::Owner, pg::relation_name(source)};
    if (permit.obstacle) return;
  }
  // So is one to whose rows a policy applies.
  for (const delta::Stage& stage : refresh::compile(definition)->plan().stages) {
    if (stage.is_recomputed()) permit.obstacle = {Obstacle::Recomputed, stage.why.words};
  }
  Query* query = expanded_query(definition.query_view, watch);
  if (query == nullptr) permit.obstacle = {Obstacle::Outdated};
  if (permit.obstacle) return;
  {
    const refresh::AsOwner as_owner(definition);
    needs.visit(pg::node(query));
  }
  normalize(query, Barriers::Ignored);
  if (counts_on_order(query)) permit.obstacle = {Obstacle::Order};
  permit.can_fail = pg::contains(pg::node(query), may_raise_error);
  permit.functions = needs.functions;
  std::ranges::copy_if(definition.pinned_settings, std::back_inserter(permit.settings),
                       [&](const auto& pinned) { return needs.settings.erase(pinned.first) > 0; });
  // An earlier release pinned fewer.
  if (!needs.settings.empty()) permit.obstacle = {Obstacle::Setting, *needs.settings.begin()};
}

}  // namespace

Obstacle Permit::obstacle_to(Query* statement) const {
  if (obstacle || settings.empty() || !PG(contain_volatile_functions(pg::node(statement)))) return obstacle;
  return {Obstacle::Volatile};
}

Obstacle Permit::obstacle_now() const {
  if (obstacle) return obstacle;
  for (const auto& [name, value] : settings) {
    if (!catalog::session_has(name, value)) return {Obstacle::Setting, name};
  }
  for (const Oid function : functions) {
    if (Obstacle refused = unless_executable(function)) return refused;
  }
  return {};
}

Obstacle unless_executable(Oid function) {
  if (PG(pg::compat::may_execute(function, GetUserId()))) return {};
  return {Obstacle::Function, PG(format_procedure(function))};
}

std::shared_ptr<const Permit> permit_of(Oid table) {
  static auto& cache = *new pg::Cache<Oid, std::shared_ptr<const Permit>>;
  struct NotNow : std::exception {};
  try {
    return cache.get(table, [&](pg::Watch& watch) {
      watch.relation(table);
      watch.definitions();
      const auto definition = catalog::find_definition(table);
      if (definition) watch.relation(definition->properties_view);
      auto permit = std::make_shared<Permit>();
      if (!definition || !definition->rewrite || definition->mode != catalog::Mode::Immediate ||
          !definition->frozen_where.empty()) {
        permit->obstacle = {Obstacle::NotEnabled};
        return permit;
      }
      Needs needs(pg::relation_owner(table));
      const Obstacle failure = attempt([&] { judge(*definition, watch, needs, *permit); });
      if (failure.cause == Obstacle::Locked) throw NotNow();
      if (failure)
        permit->obstacle =
            needs.why_refused.empty() ? failure : Obstacle{Obstacle::Session, needs.why_refused};
      return permit;
    });
  } catch (const NotNow&) {
    return std::make_shared<Permit>(Permit{{Obstacle::Locked}});
  }
}

}  // namespace pg_trickle::matching
