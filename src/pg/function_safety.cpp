#include "pg_trickle/pg/function_safety.hpp"

#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/names.hpp"

extern "C" {
#include <utils/bytea.h>
#include <utils/float.h>
}

namespace pg_trickle::pg {
namespace {

using Schemas = std::vector<Oid>;
// The type that each word of a function's body names, if any.
using Meanings = std::vector<Oid>;

// The form of a function that serves every call with the default collation, when we have seen it made.
struct Compilation {
  TransactionId version = InvalidTransactionId;
  std::set<std::pair<Oid, Meanings>> callers{};  // until one returned
  bool is_done = false;
};

// What a cached plan's literals and constants were read under.
auto literal_settings() {
  return std::tuple(session_timezone, DateStyle, DateOrder, IntervalStyle, extra_float_digits, bytea_output,
                    Array_nulls);
}

struct Uses {
  // Each role that may have had the function compiled, with its search path if that is known.
  std::set<std::pair<Oid, Schemas>> callers;
  std::optional<Compilation> usual;
  // What has been found safe since those last changed: the role, its path, and whether for a usual call.
  std::set<std::tuple<Oid, Schemas, bool>> admitted;
  TimestampTz unwatched_in = 0;  // the transaction, by its start
  decltype(literal_settings()) planned_under = literal_settings();
  bool planned_for_owner = false;

  void add_caller(Oid role, Schemas path) {
    if (callers.emplace(role, std::move(path)).second) admitted.clear();
  }
  // Neither a session nor a stream table may get plans that were made under the other's settings.
  void replan_if_needed(bool for_owner) {
    const auto before = std::exchange(planned_under, literal_settings());
    if (before == planned_under) {
      planned_for_owner = planned_for_owner || for_owner;
    } else if (std::exchange(planned_for_owner, for_owner) || for_owner) {
      PG(ResetPlanCache());
    }
  }
};

std::map<Oid, Uses> function_uses;
bool has_unwatched_uses = false;
bool has_refused = false;

struct Traits {
  Oid owner = InvalidOid;
  TransactionId version = InvalidTransactionId;
  bool is_definer = false;
  bool is_trigger = false;
  bool is_procedural = false;
  // Unless the function is compiled under its caller's search path, InvalidOid.
  Oid validator = InvalidOid;
  // It is compiled once for each collation, and not for each table or type as well, and a delta may call it.
  bool has_usual_form = false;
  Oid usual_collation = InvalidOid;
};

bool has_own_search_path(const Function& function) {
  auto settings = function.settings();
  return settings.contains("search_path") && settings["search_path"].find("$user") == std::string::npos;
}

Traits traits_of(Oid function) {
  static Cache<Oid, Traits> cache;
  return cache.get(function, [&](Watch& watch) -> Traits {
    watch.definitions();
    const Function row(function);
    if (!row) return {};
    const CatalogRow<FormData_pg_language> language(LANGOID, row->prolang);
    Traits traits{row->proowner, row.version(), row->prosecdef, row->prorettype == TRIGGEROID,
                  language->lanispl};
    if (!language->lanispl || has_own_search_path(row)) return traits;
    traits.validator =
        language->lanvalidator != InvalidOid ? language->lanvalidator : language->lanplcallfoid;
    traits.has_usual_form = row->provolatile != PROVOLATILE_VOLATILE && !traits.is_trigger;
    for (const Oid type : std::span(row->proargtypes.values, row->pronargs)) {
      if (PG(get_typtype(type)) == TYPTYPE_PSEUDO) traits.has_usual_form = false;
      if (PG(type_is_collatable(type))) traits.usual_collation = DEFAULT_COLLATION_OID;
    }
    return traits;
  });
}

// With the temporary schema.
Schemas whole_path() { return oids(PG(fetch_search_path(true))); }

Oid type_named(const std::string& name, const Schemas& path) {
  for (const Oid schema : path) {
    const Oid type = PG(GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum(name.c_str()),
                                        ObjectIdGetDatum(schema)));
    if (type != InvalidOid) return type;
  }
  return InvalidOid;
}

Meanings meanings_under(const Schemas& path, Oid function) {
  Meanings meanings;
  for (const std::string& word : words(Function(function).source()))
    meanings.push_back(type_named(word, path));
  return meanings;
}

// Null unless the call uses a form of the function whose making we see.
Compilation* usual_form(const FmgrInfo& call, const Traits& traits) {
  if (!traits.has_usual_form || call.fn_expr == nullptr ||
      PG(exprInputCollation(call.fn_expr)) != traits.usual_collation)
    return nullptr;
  std::optional<Compilation>& usual = function_uses[call.fn_oid].usual;
  return usual && usual->version == traits.version ? &*usual : nullptr;
}

// A new version may be compiled through an old lookup, unseen. So this is only for a function's first use.
Uses& begin_use(Oid function, const Traits& traits) {
  const auto [entry, is_first] = function_uses.try_emplace(function);
  if (is_first && traits.has_usual_form) entry->second.usual = Compilation{traits.version};
  return entry->second;
}

void note_compiler(const FmgrInfo& call, const Traits& traits, Oid role) {
  if (Compilation* usual = usual_form(call, traits); usual != nullptr && !usual->is_done)
    usual->callers.emplace(role, meanings_under(whole_path(), call.fn_oid));
}

// Whether a role that lacks the privileges of `role` may have had it compiled otherwise than `role` would
// now.
template <class Circumstances>
bool has_lesser_caller(const std::set<std::pair<Oid, Circumstances>>& callers, Oid role,
                       const Circumstances& now) {
  return std::ranges::any_of(callers, [&](const auto& earlier) {
    return earlier.second != now && !PG(has_privs_of_role(earlier.first, role));
  });
}

bool has_lesser_caller(Oid function, Oid role, const Schemas& path) {
  const auto found = function_uses.find(function);
  return found != function_uses.end() && has_lesser_caller(found->second.callers, role, path);
}

// For the rest of a transaction, PL/pgSQL keeps the lookups of the functions that an expression calls. A call
// through one that was made unwatched would not come to admit_function().
void forget_unwatched_lookups(Oid role, const Schemas& path) {
  if (!has_unwatched_uses) return;
  const bool matters = std::ranges::any_of(function_uses, [&](const auto& entry) {
    if (entry.second.unwatched_in != GetCurrentTransactionStartTimestamp()) return false;
    const Traits traits = traits_of(entry.first);
    return traits.validator != InvalidOid && !traits.is_trigger &&
           (has_lesser_caller(entry.first, role, path) || has_lesser_caller(traits.validator, role, path));
  });
  if (!matters) return;
  PG(ResetPlanCache());
  has_unwatched_uses = false;
}

// InvalidOid if it comes last in the path, or does not exist.
Oid early_temporary_schema() {
  Oid temporary = InvalidOid;
  Oid toast = InvalidOid;
  GetTempNamespaceState(&temporary, &toast);
  return temporary != InvalidOid && PG(llast_oid(fetch_search_path(true))) != temporary ? temporary
                                                                                        : InvalidOid;
}

// A procedural function keeps a type that has been renamed since, so for that any temporary object counts.
bool is_exposed_to_temporary_objects(const Traits& traits, const Schemas& path) {
  const Oid temporary = early_temporary_schema();
  if (temporary == InvalidOid) return false;
  return std::ranges::any_of(dependants_of(NamespaceRelationId, temporary), [&](const auto& object) {
    std::string name;
    if (object.classid == RelationRelationId) name = PG(get_rel_name(object.objid));
    if (object.classid == TypeRelationId)
      name = NameStr(CatalogRow<FormData_pg_type>(TYPEOID, object.objid)->typname);
    return traits.is_procedural || type_named(name, path) != InvalidOid;
  });
}

constexpr const char* kCompiledByAnother =
    "It has no search_path of its own, and this session may have compiled it under another role's.";

std::string why_unsafe_to_share(const FmgrInfo& call, const Traits& traits, Oid role, const Schemas& path,
                                const Host& host) {
  const Compilation* usual = usual_form(call, traits);
  std::set<std::tuple<Oid, Schemas, bool>>& admitted = function_uses[call.fn_oid].admitted;
  const bool is_settled = usual == nullptr || usual->is_done;
  if (is_settled && admitted.contains({role, path, usual != nullptr})) return "";
  const Meanings meanings = meanings_under(path, call.fn_oid);
  if (usual != nullptr ? has_lesser_caller(usual->callers, role, meanings)
                       : has_lesser_caller(call.fn_oid, role, path))
    return kCompiledByAnother;
  // The other way round, the session would be left with that role's version of a function that it trusts.
  if (MyBackendType != B_BG_WORKER && !PG(has_privs_of_role(role, host.role)) &&
      !PG(has_privs_of_role(role, traits.owner)) && meanings != meanings_under(host.schemas, call.fn_oid))
    return "It has no search_path of its own, and this session would keep it compiled under another role's.";
  if (is_settled) admitted.emplace(role, path, usual != nullptr);
  return "";
}

std::string why_unsafe(const FmgrInfo& call, const Traits& traits, Oid role, const Schemas& path,
                       const Host& host) {
  if (is_exposed_to_temporary_objects(traits, path))
    return "Its search_path does not end in pg_temp, and this session has temporary objects.";
  if (traits.validator == InvalidOid) return "";
  // Anyone can have a function compiled by calling its language's validator.
  if (has_lesser_caller(traits.validator, role, path)) return kCompiledByAnother;
  return why_unsafe_to_share(call, traits, role, path, host);
}

}  // namespace

std::vector<Oid> active_schemas() {
  Schemas schemas(PG(fetch_search_path_array(nullptr, 0)));
  PG(fetch_search_path_array(schemas.data(), static_cast<int>(schemas.size())));
  return schemas;
}

bool note_lookup(Oid function, bool by_executor) {
  // Such as the validator that CREATE FUNCTION runs, which compiles only the new function.
  if (!by_executor && function < FirstNormalObjectId) return false;
  const Traits traits = traits_of(function);
  Uses& uses = begin_use(function, traits);
  if (uses.usual && !uses.usual->is_done && uses.usual->version == traits.version) return true;
  uses.add_caller(GetOuterUserId(), {});
  uses.replan_if_needed(false);
  uses.unwatched_in = GetCurrentTransactionStartTimestamp();
  has_unwatched_uses = true;
  return false;
}

void note_use(const FmgrInfo& call, Oid role) {
  const Traits traits = traits_of(call.fn_oid);
  Uses& uses = begin_use(call.fn_oid, traits);
  uses.add_caller(role, {});
  uses.replan_if_needed(false);
  note_compiler(call, traits, role);
}

void note_return(const FmgrInfo& call) {
  std::optional<Compilation>& usual = function_uses[call.fn_oid].usual;
  if (usual && !usual->is_done && usual_form(call, traits_of(call.fn_oid)) != nullptr) usual->is_done = true;
}

bool has_been_used(Oid function) { return function_uses.contains(function); }

std::optional<Error> admit_function(const FmgrInfo& call, Oid role, const Host& host) {
  const Traits traits = traits_of(call.fn_oid);
  Uses& uses = begin_use(call.fn_oid, traits);
  // The server itself changes to a table's owner, as for its indexes.
  if (!traits.is_definer) role = GetUserId();
  Schemas path = active_schemas();
  if (MyBackendType == B_BG_WORKER || role != host.role) {
    if (const std::string why = why_unsafe(call, traits, role, path, host); !why.empty()) {
      has_refused = true;
      const std::string name = PG(format_procedure_qualified(call.fn_oid));
      return Error(ERRCODE_INSUFFICIENT_PRIVILEGE,
                   fmt::format("function {} cannot safely run as {} in this session", name, role_name(role)),
                   why,
                   fmt::format("Give it a search path that ends in pg_temp, as in: ALTER FUNCTION {} SET "
                               "search_path = public, pg_temp",
                               name));
    }
    forget_unwatched_lookups(role, path);
  }
  uses.add_caller(role, early_temporary_schema() != InvalidOid ? Schemas{} : std::move(path));
  if (traits.is_procedural) uses.replan_if_needed(true);
  note_compiler(call, traits, role);
  return std::nullopt;
}

bool has_refused_function() { return has_refused; }

}  // namespace pg_trickle::pg
