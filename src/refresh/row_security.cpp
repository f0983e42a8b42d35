#include "pg_trickle/refresh/row_security.hpp"

#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/consent.hpp"

namespace pg_trickle::refresh {
namespace {

using catalog::Gap;

std::set<Oid> tables_reaching(const catalog::Definition& definition) {
  std::set<Oid> sources = usage_of(definition)->tables;
  sources.merge(find_consent(definition).value_or(Consent{}).opened);
  return sources;
}

Oid find_protected(const std::set<Oid>& sources, const std::string& path, std::set<Oid>& seen) {
  PG(check_stack_depth());
  for (const Oid source : sources) {
    if (!seen.insert(source).second) continue;
    // A partition's rows are read through its parent, which has the policies.
    for (const Oid table : pg::with_ancestors(source)) {
      if (pg::has_flag(table, &FormData_pg_class::relrowsecurity)) return table;
    }
    std::set<Oid> under;
    if (const auto upstream = catalog::find_definition(source)) under = tables_reaching(*upstream);
    if (PG(get_rel_relkind(source)) == RELKIND_MATVIEW)
      under = analyze::usage_of(source, pg::relation_owner(source), path)->tables;
    if (const Oid found = find_protected(under, path, seen)) return found;
  }
  return InvalidOid;
}

Oid exposed_among(const std::set<Oid>& sources, const catalog::Definition& definition) {
  std::set<Oid> seen;
  return pg::has_flag(definition.table, &FormData_pg_class::relrowsecurity)
             ? InvalidOid
             : find_protected(sources, search_path_of(definition), seen);
}

bool is_forced_on(Oid role, Oid source) {
  return pg::has_flag(source, &FormData_pg_class::relforcerowsecurity) &&
         PG(check_enable_rls(source, role, true)) == RLS_ENABLED &&
         PG(has_privs_of_role(role, pg::relation_owner(source)));
}

bool hides_every_row(const Compiled& compiled, Oid source) {
  if (!is_forced_on(compiled.owner, source)) return false;
  const AsOwner owner(compiled.definition);
  if (!pg::select(fmt::format("SELECT FROM {} LIMIT 1", pg::relation_name(source))).empty()) return false;
  bool has_rows = false;
  for (const Oid table : pg::inheritors(source, AccessShareLock)) {
    if (has_rows || PG(get_rel_relkind(table)) != RELKIND_RELATION) continue;
    pg::scan(
        table, InvalidOid, {}, GetActiveSnapshot(), [&](Relation, HeapTuple) { has_rows = true; }, 1);
  }
  return has_rows;
}

bool is_being_repaired(Oid table) {
  return state::find_state(table).value_or(State{}).gap == Gap{Gap::RepairRequested};
}

bool is_accepted(const Compiled& compiled, Oid source) {
  const Oid table = compiled.definition.table;
  if (is_being_repaired(table)) return true;
  const auto consent = find_consent(compiled.definition);
  const State state = state::find_state(table).value_or(State{});
  if (!consent || state.gap == Gap{Gap::NotFilled} || state.gap == Gap{Gap::QueryReplaced})
    return !hides_every_row(compiled, source);
  return consent->forced.contains(source) && (!state.frontier || state.owner == compiled.owner);
}

}  // namespace

Oid exposed_source(const catalog::Definition& definition) {
  return exposed_among(tables_reaching(definition), definition);
}

void protect_rows(const catalog::Definition& definition, void (*execute)(Oid, const std::string&)) {
  const Oid source = exposed_source(definition);
  if (source == InvalidOid) return;
  const std::string name = pg::relation_name(definition.table);
  execute(pg::relation_owner(definition.table),
          fmt::format("ALTER TABLE {} ENABLE ROW LEVEL SECURITY", name));
  pg::notice(
      fmt::format("row security is enabled on {}, so other roles see none of its rows until it has a policy",
                  name),
      fmt::format("Its rows come from {}, whose policies do not apply to its readers.",
                  pg::relation_name(source)),
      fmt::format("Say who may see which rows with CREATE POLICY ... ON {} USING (...).", name));
}

RowSecurityCheck::RowSecurityCheck(const Compiled& compiled, bool is_defining)
    : compiled_(compiled), is_defining_(is_defining) {
  Assert(ActiveSnapshotSet());
  const auto usage = usage_of(compiled.definition);
  require_accepted(usage->forced);
}

void RowSecurityCheck::observe(const PlannedStmt& statement) {
  RowSecurityCheck* const* check = InContext::find(&Context::security);
  // What a trigger on the stream table reads does not reach its rows.
  if (check == nullptr || PG(get_func_rettype(pg::running_functions().front())) == TRIGGEROID) return;
  for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(statement.rtable)) {
    if (entry->rtekind != RTE_RELATION || entry->relkind == RELKIND_VIEW) continue;
    (*check)->opened_.insert(entry->relid);
    if (is_forced_on(GetUserId(), entry->relid)) (*check)->forced_.insert(entry->relid);
  }
}

void RowSecurityCheck::require_accepted(const std::set<Oid>& forced) const {
  for (const Oid source : forced) {
    if (is_accepted(compiled_, source)) continue;
    throw pg::Error(ERRCODE_INSUFFICIENT_PRIVILEGE,
                    fmt::format("{} needs an owner with BYPASSRLS, since row security is forced on {}",
                                pg::relation_name(compiled_.definition.table), pg::relation_name(source)),
                    "It would otherwise lose the rows that the policies hide from its owner.",
                    "Give it, or the view or function that reads that table, such an owner. Or call "
                    "pgtrickle.repair_stream_table() to keep only what the policies show.");
  }
}

void RowSecurityCheck::finish() const {
  const catalog::Definition& definition = compiled_.definition;
  // A copy, since a policy can call a function.
  require_accepted(std::set<Oid>(forced_));
  if (opened_.empty() || is_defining_ || !find_consent(definition)) return;
  std::set<Oid> unforeseen = opened_;
  for (const Oid known : tables_reaching(definition)) unforeseen.erase(known);
  std::erase_if(unforeseen, [&](Oid table) {
    // A partition is opened with its parent.
    return std::ranges::any_of(pg::with_ancestors(table),
                               [&](Oid parent) { return parent != table && opened_.contains(parent); });
  });
  const Oid source = exposed_among(unforeseen, definition);
  if (source == InvalidOid || is_being_repaired(definition.table)) return;
  const std::string name = pg::relation_name(definition.table);
  throw pg::Error(ERRCODE_INSUFFICIENT_PRIVILEGE,
                  fmt::format("{} needs row security, since a function has begun to read {}", name,
                              pg::relation_name(source)),
                  "That table's policies do not apply to the stream table's readers.",
                  fmt::format("Run ALTER TABLE {} ENABLE ROW LEVEL SECURITY, and create policies. Or call "
                              "pgtrickle.repair_stream_table() to show all readers its rows.",
                              name));
}

void RowSecurityCheck::remember(bool was_rebuild) const {
  const catalog::Definition& definition = compiled_.definition;
  if (!was_rebuild && opened_.empty() && definition.consent && definition.consent->empty()) return;
  const std::optional<Consent> given = find_consent(definition);
  Consent consent = given ? *given : accept_authors(definition);
  std::erase_if(consent.forced, [&](Oid table) {
    return !consent.opened.contains(table) || !pg::has_flag(table, &FormData_pg_class::relforcerowsecurity);
  });
  consent.opened.merge(std::set<Oid>(opened_));
  consent.forced.merge(std::set<Oid>(forced_));
  consent.forced.merge(std::set<Oid>(usage_of(definition)->forced));
  save_consent(definition.table, consent);
}

}  // namespace pg_trickle::refresh
