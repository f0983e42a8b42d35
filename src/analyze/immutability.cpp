#include "pg_trickle/analyze/immutability.hpp"

#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/leftovers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/plpgsql.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/store.hpp"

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
  std::span<const Oid> functions = pg::running_functions();
  // What goes into a message does not reach the result.
  const auto raising = std::ranges::find(functions.rbegin(), functions.rend(), pg::raising_function());
  for (const Oid function : std::span(raising.base(), functions.end()))
    observations.consulted.try_emplace(function, deed);
}

// One in SQL or a procedural language is judged by its own statements. Wrapping a function that depends on
// settings is common, and sound since those are pinned.
bool consults_outside(FuncExpr call, const pg::Function& function) {
  // Sleeping and locking give no data, and a size is that of the argument.
  if (function->prorettype == VOIDOID || pg::Leftovers::is_advisory(call.funcid) ||
      call.funcid == F_PG_COLUMN_SIZE)
    return false;
  if (!is_builtin(call.funcid))
    return function->prolang == ClanguageId && function->provolatile == PROVOLATILE_VOLATILE;
  call.args = NIL;
  return !stability(pg::node(&call)).why.empty();
}

void observe_setting(const std::string& name) {
  if (is_pinned_setting(name)) return;
  if (PG(GetConfigOption(name.c_str(), true, false)) != nullptr)
    return blame_running_functions("reads " + name);
  for (const Oid function : pg::running_functions()) observations.sought_settings[function].insert(name);
}

void observe(Node* tree);

void observe_function(const FuncExpr& call) {
  if ((call.funcid == F_CURRENT_SETTING_TEXT || call.funcid == F_CURRENT_SETTING_TEXT_BOOL) &&
      IsA(linitial(call.args), Const)) {
    if (const Const* name = constant(pg::node(linitial(call.args))))
      observe_setting(pg::text_of(name->constvalue));
    return;
  }
  const pg::Function function(call.funcid);
  if (consults_outside(call, function))
    blame_running_functions(fmt::format("calls {}()", NameStr(function->proname)));
  // The planner fills in the defaults.
  if (list_length(call.args) < function->pronargs) observe(function.defaults());
}

void observe(Node* tree) {
  for (const Oid relid : pg::relations_in(tree)) blame_running_functions("reads " + pg::relation_name(relid));
  pg::walk(tree, [](Node* node, int) {
    // The current role is always the owner.
    if (IsA(node, SQLValueFunction) && stability(node).only_clock) blame_running_functions("reads the clock");
    if (IsA(node, FuncExpr)) observe_function(*castNode(FuncExpr, node));
    return true;
  });
}

bool is_time(Oid type) {
  bool found = false;
  for_each_type_within(type,
                       [&](Oid part) { found = found || PG(TypeCategory(part)) == TYPCATEGORY_DATETIME; });
  return found;
}

::Expr* with_time_observed(::Expr* value) {
  Node* text = pg::node(value);
  // A database without the update has no such function.
  const Oid function = pg::store_function("watched_time");
  const Oid type = PG(exprType(text));
  if (function == InvalidOid || (PG(getBaseType(type)) != TEXTOID && type != VARCHAROID && type != BPCHAROID))
    return value;
  const Oid collation = PG(exprCollation(text));
  text = converted(text, TEXTOID);
  text = pg::node(
      PG(makeFuncExpr(function, TEXTOID, lappend(NIL, text), collation, collation, COERCE_EXPLICIT_CALL)));
  return reinterpret_cast<::Expr*>(converted(text, type));
}

void observe_times(Query* statement, std::string_view text) {
  pg::walk(pg::node(statement), [&](Node* node, int) {
    if (IsA(node, CoerceViaIO) && is_time(castNode(CoerceViaIO, node)->resulttype))
      castNode(CoerceViaIO, node)->arg = with_time_observed(castNode(CoerceViaIO, node)->arg);
    // The parser has read a literal already.
    const Const* literal = IsA(node, Const) ? castNode(Const, node) : nullptr;
    if (literal != nullptr && literal->location >= 0 && literal->location < std::ssize(text) &&
        text[literal->location] == '\'' && is_time(literal->consttype)) {
      const std::string_view rest = text.substr(literal->location + 1);
      observe_time(rest.substr(0, rest.find('\'')));
    }
    return true;
  });
  // PL/pgSQL casts these itself.
  const std::vector<Oid> types = pg::assigned_types();
  const auto results = pg::items<TargetEntry>(statement->targetList);
  for (size_t i = 0; i < std::min(types.size(), results.size()); ++i) {
    if (is_time(types[i]) && results[i]->ressortgroupref == 0 && statement->setOperations == nullptr)
      results[i]->expr = with_time_observed(results[i]->expr);
  }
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

void observe_statement(Query* statement, const char* text) {
  observe(pg::node(statement));
  observe_times(statement, text != nullptr ? text : "");
}

void observe_time(std::string_view text) {
  if (const std::string word = word_of_clock(text); !word.empty())
    blame_running_functions(fmt::format("reads the clock for \"{}\"", word));
}

std::string find_false_immutable(const Dependencies& dependencies) {
  std::string found;
  for (const auto& seen : observations.consulted) {
    if (!found.empty() || !dependencies.versions.contains({Dependency::Function, seen.first})) continue;
    const pg::Function function(seen.first);
    if (function && function->provolatile == PROVOLATILE_IMMUTABLE)
      found = fmt::format("{}() is marked IMMUTABLE, but {}", NameStr(function->proname), seen.second);
    if (function && dependencies.taken_for_immutable.contains(seen.first))
      found = fmt::format("{}() is part of an aggregate, but {}", NameStr(function->proname), seen.second);
  }
  // A function may have been mended. Only now, so that nothing is forgotten before it has been asked for.
  observations.has_caught_one = observations.has_caught_one || !found.empty();
  if (observations.watch.is_current() || pg::is_confined()) return found;
  // A plan may have taken its result for a constant, and would not show it again.
  if (std::exchange(observations, {}).has_caught_one) PG(ResetPlanCache());
  return found;
}

}  // namespace pg_trickle::analyze
