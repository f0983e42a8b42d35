#include "pg_trickle/pg/function_safety.hpp"

#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::pg {
namespace {

using Schemas = std::vector<Oid>;

struct Uses {
  // Each role that may have had the function compiled, with its search path if that is known.
  std::set<std::pair<Oid, Schemas>> callers;
  TimestampTz unwatched_in = 0;  // the transaction, by its start
};

std::map<Oid, Uses> function_uses;
bool has_unwatched_uses = false;
bool has_refused = false;

struct Traits {
  Oid owner = InvalidOid;
  bool is_definer = false;
  bool is_trigger = false;
  // Unless the function is compiled under its caller's search path, InvalidOid.
  Oid validator = InvalidOid;
};

bool has_own_search_path(const CatalogRow<FormData_pg_proc>& function) {
  bool null = false;
  const Datum settings = PG(SysCacheGetAttr(PROCOID, function.tuple(), Anum_pg_proc_proconfig, &null));
  return !null && std::ranges::any_of(texts_of(settings), [](const std::string& setting) {
    return setting.starts_with("search_path=") && setting.find("$user") == std::string::npos;
  });
}

Traits traits_of(Oid function) {
  static Cache<Oid, Traits> cache;
  return cache.get(function, [&](Watch& watch) -> Traits {
    watch.definitions();
    const CatalogRow<FormData_pg_proc> row(PROCOID, function);
    if (!row) return {};
    const CatalogRow<FormData_pg_language> language(LANGOID, row->prolang);
    const Oid compiler =
        language->lanvalidator != InvalidOid ? language->lanvalidator : language->lanplcallfoid;
    return {row->proowner, row->prosecdef, row->prorettype == TRIGGEROID,
            language->lanispl && !has_own_search_path(row) ? compiler : InvalidOid};
  });
}

// A role that may have had it compiled otherwise than `role` would now, and lacks that role's privileges.
// Anyone can have a function compiled by calling its language's validator.
Oid earlier_caller(Oid function, Oid validator, Oid role, const Schemas& path) {
  for (const Oid used : {function, validator}) {
    const auto found = function_uses.find(used);
    if (found == function_uses.end()) continue;
    for (const auto& earlier : found->second.callers) {
      if (earlier.second != path && !PG(has_privs_of_role(earlier.first, role))) return earlier.first;
    }
  }
  return InvalidOid;
}

// For the rest of a transaction, PL/pgSQL keeps the lookups of the functions that an expression calls. A call
// through one that was made unwatched would not come to admit_function().
void forget_unwatched_lookups(Oid role, const Schemas& path) {
  if (!has_unwatched_uses) return;
  const bool matters = std::ranges::any_of(function_uses, [&](const auto& entry) {
    if (entry.second.unwatched_in != GetCurrentTransactionStartTimestamp()) return false;
    const Traits traits = traits_of(entry.first);
    return traits.validator != InvalidOid && !traits.is_trigger &&
           earlier_caller(entry.first, traits.validator, role, path) != InvalidOid;
  });
  if (!matters) return;
  PG(ResetPlanCache());
  has_unwatched_uses = false;
}

bool temporary_schema_comes_early() {
  Oid temporary = InvalidOid;
  Oid toast = InvalidOid;
  GetTempNamespaceState(&temporary, &toast);
  return temporary != InvalidOid && PG(llast_oid(fetch_search_path(true))) != temporary;
}

std::string why_unsafe(Oid function, const Traits& traits, Oid role, const Schemas& path, const Host& host) {
  if (temporary_schema_comes_early())
    return "Its search_path does not end in pg_temp, and this session has temporary objects.";
  if (traits.validator == InvalidOid) return "";
  if (earlier_caller(function, traits.validator, role, path) != InvalidOid)
    return "It has no search_path of its own, and this session may have compiled it under another role's.";
  // The other way round, the session would be left with that role's version of a function that it trusts.
  const bool as_host_would = std::ranges::mismatch(path, host.schemas).in1 == path.end();
  if (MyBackendType == B_BG_WORKER || as_host_would ||
      PG(has_privs_of_role(role, host.role) || has_privs_of_role(role, traits.owner)))
    return "";
  return "It has no search_path of its own, and this session would keep it compiled under another role's.";
}

}  // namespace

std::vector<Oid> active_schemas() {
  Schemas schemas(PG(fetch_search_path_array(nullptr, 0)));
  PG(fetch_search_path_array(schemas.data(), static_cast<int>(schemas.size())));
  return schemas;
}

void note_use(Oid function, Oid role) { function_uses[function].callers.insert({role, {}}); }

void note_unwatched_use(Oid function) {
  Uses& uses = function_uses[function];
  uses.callers.insert({GetOuterUserId(), {}});
  uses.unwatched_in = GetCurrentTransactionStartTimestamp();
  has_unwatched_uses = true;
}

bool has_been_used(Oid function) { return function_uses.contains(function); }

std::optional<Error> admit_function(Oid function, Oid role, const Host& host) {
  const Traits traits = traits_of(function);
  // The server itself changes to a table's owner, as for its indexes.
  if (!traits.is_definer) role = GetUserId();
  Schemas path = active_schemas();
  if (MyBackendType == B_BG_WORKER || role != host.role) {
    if (const std::string why = why_unsafe(function, traits, role, path, host); !why.empty()) {
      has_refused = true;
      const std::string name = PG(format_procedure_qualified(function));
      return Error(ERRCODE_INSUFFICIENT_PRIVILEGE,
                   fmt::format("function {} cannot safely run as {} in this session", name, role_name(role)),
                   why,
                   fmt::format("Give it a search path that ends in pg_temp, as in: ALTER FUNCTION {} SET "
                               "search_path = public, pg_temp",
                               name));
    }
    forget_unwatched_lookups(role, path);
  }
  function_uses[function].callers.emplace(role, temporary_schema_comes_early() ? Schemas{} : std::move(path));
  return std::nullopt;
}

bool has_refused_function() { return has_refused; }

}  // namespace pg_trickle::pg
