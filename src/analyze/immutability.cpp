#include "pg_trickle/analyze/immutability.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/leftovers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::analyze {
namespace {

struct Observations {
  Observations() { watch.definitions(); }

  pg::Watch watch;
  std::set<Oid> planned_under_watch;
  // By function: what it was seen to do, and the settings that it asked for while they did not exist.
  std::map<Oid, std::string> consulted;
  std::map<Oid, std::set<std::string>> sought_settings;
  bool has_caught_one = false;
} observations;

void blame_running_functions(const std::string& deed) {
  for (const Oid function : pg::running_functions()) observations.consulted.try_emplace(function, deed);
}

// One in SQL or a procedural language is judged by its own statements. Wrapping a function that depends on
// settings is common, and sound since those are pinned.
bool consults_outside(FuncExpr call, const pg::CatalogRow<FormData_pg_proc>& function) {
  // Sleeping and locking give no data.
  if (function->prorettype == VOIDOID || pg::Leftovers::is_advisory(call.funcid)) return false;
  if (!is_builtin(call.funcid))
    return function->prolang == ClanguageId && function->provolatile == PROVOLATILE_VOLATILE;
  call.args = NIL;
  return !stability(pg::node(&call)).why.empty();
}

void observe_setting(const std::string& name) {
  if (PG(GetConfigOption(name.c_str(), true, false)) != nullptr)
    return blame_running_functions("reads " + name);
  for (const Oid function : pg::running_functions()) observations.sought_settings[function].insert(name);
}

void observe(Node* tree);

void observe_function(const FuncExpr& call) {
  if (call.funcid == F_CURRENT_SETTING_TEXT_BOOL && IsA(linitial(call.args), Const)) {
    if (const Const* name = constant(pg::node(linitial(call.args))))
      observe_setting(pg::text_of(name->constvalue));
    return;
  }
  const pg::CatalogRow<FormData_pg_proc> function(PROCOID, call.funcid);
  if (consults_outside(call, function))
    blame_running_functions(fmt::format("calls {}()", NameStr(function->proname)));
  if (list_length(call.args) >= function->pronargs) return;
  // The planner fills in the defaults.
  bool null = false;
  const Datum defaults = PG(SysCacheGetAttr(PROCOID, function.tuple(), Anum_pg_proc_proargdefaults, &null));
  if (!null) observe(pg::node(PG(stringToNode(TextDatumGetCString(defaults)))));
}

void observe(Node* tree) {
  pg::walk(tree, [](Node* node, int) {
    // The current role is always the owner.
    if (IsA(node, SQLValueFunction) && stability(node).only_clock) blame_running_functions("reads the clock");
    if (IsA(node, FuncExpr)) observe_function(*castNode(FuncExpr, node));
    for (const RangeTblEntry* entry :
         pg::items<RangeTblEntry>(IsA(node, Query) ? castNode(Query, node)->rtable : NIL)) {
      if (entry->rtekind == RTE_RELATION) blame_running_functions("reads " + pg::relation_name(entry->relid));
    }
    return true;
  });
}

}  // namespace

void observe_call(Oid function, bool was_used) {
  // It may have plans from before, which would not pass through the planner again.
  if (observations.planned_under_watch.insert(function).second && was_used) PG(ResetPlanCache());
  if (const auto known = observations.consulted.find(function); known != observations.consulted.end())
    blame_running_functions(known->second);
  if (const auto sought = observations.sought_settings.find(function);
      sought != observations.sought_settings.end())
    std::ranges::for_each(sought->second, observe_setting);
}

void observe_statement(Query* statement) { observe(pg::node(statement)); }

std::string find_false_immutable(const Dependencies& dependencies) {
  std::string found;
  for (const auto& seen : observations.consulted) {
    if (!found.empty() || !dependencies.versions.contains({Dependency::Function, seen.first})) continue;
    const pg::CatalogRow<FormData_pg_proc> function(PROCOID, seen.first);
    if (function && function->provolatile == PROVOLATILE_IMMUTABLE)
      found = fmt::format("{}() is marked IMMUTABLE, but {}", NameStr(function->proname), seen.second);
  }
  // A function may have been mended. Only now, so that nothing is forgotten before it has been asked for.
  observations.has_caught_one = observations.has_caught_one || !found.empty();
  if (observations.watch.is_current() || pg::is_confined()) return found;
  // A plan may have taken its result for a constant, and would not show it again.
  if (std::exchange(observations, {}).has_caught_one) PG(ResetPlanCache());
  return found;
}

}  // namespace pg_trickle::analyze
