#include "pg_trickle/refresh/consent.hpp"

#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/catalog/ledger.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::refresh {
namespace {

Oid table_called(const std::string& name) {
  const RangeVar* parsed = pg::parse_name(name);
  return PG(get_relname_relid(parsed->relname, get_namespace_oid(parsed->schemaname, true)));
}

std::optional<Consent> copy_in(const catalog::Definition& definition) {
  if (!definition.consent) return std::nullopt;
  Consent consent;
  for (const auto& [kind, name] : *definition.consent) {
    if (kind == "author") {
      consent.authors.insert(PG(get_role_oid(name.c_str(), true)));
    } else if (const Oid table = table_called(name)) {
      (kind == "forced" ? consent.forced : consent.opened).insert(table);
    }
  }
  return consent;
}

void copy_to_definition(Oid table, const Consent& consent) {
  std::vector<std::pair<std::string, std::string>> names;
  for (const Oid role : consent.authors) {
    if (const char* name = PG(GetUserNameFromId(role, true))) names.emplace_back("author", name);
  }
  for (const Oid source : consent.forced) names.emplace_back("forced", pg::relation_name(source));
  for (const Oid source : consent.opened) names.emplace_back("opened", pg::relation_name(source));
  auto definition = catalog::find_definition(table);
  if (definition && std::exchange(definition->consent, names) != names)
    catalog::store_properties(*definition);
}

std::optional<Consent> find_in_ledger(Oid table) {
  std::optional<Consent> found;
  catalog::Ledger("consents").find({table}, [&](catalog::LedgerRow& row) {
    row.value();
    Consent consent;
    for (std::set<Oid>* objects : {&consent.authors, &consent.forced, &consent.opened}) {
      for (const int64 object : row.integers()) objects->insert(static_cast<Oid>(object));
    }
    found = consent;
  });
  return found;
}

}  // namespace

std::optional<Consent> find_consent(const catalog::Definition& definition) {
  const auto found = find_in_ledger(definition.table);
  return found ? found : copy_in(definition);
}

void save_consent(Oid table, Consent consent) {
  Assert(pg::holds(pg::Lock::Refresh, table));
  for (std::set<Oid>* tables : {&consent.forced, &consent.opened})
    std::erase_if(*tables, [](Oid source) { return pg::relation_owner(source) == InvalidOid; });
  copy_to_definition(table, consent);
  if (find_in_ledger(table) == consent) return;
  std::vector<pg::Value> row{ObjectIdGetDatum(table)};
  for (const std::set<Oid>* objects : {&consent.authors, &consent.forced, &consent.opened})
    row.emplace_back(catalog::integers_datum({objects->begin(), objects->end()}));
  catalog::Ledger("consents").put({table}, row);
}

void accept_authors(const catalog::Definition& definition) {
  Consent consent = find_consent(definition).value_or(Consent{});
  consent.authors.clear();
  const auto usage = usage_of(definition);
  for (const auto& author : usage->authors) consent.authors.insert(author.first);
  save_consent(definition.table, consent);
}

void require_accepted_authors(const catalog::Definition& definition) {
  std::shared_ptr<const analyze::Usage> usage;
  for (auto latest = usage_of(definition); latest != usage; latest = usage_of(definition)) {
    usage = latest;
    for (const Oid relation : usage->lesser_relations) PG(LockRelationOid(relation, AccessShareLock));
  }
  const auto consent = usage->authors.empty() ? std::nullopt : find_consent(definition);
  if (!consent) return;
  for (const auto& [author, object] : usage->authors) {
    if (consent->authors.contains(author)) continue;
    throw pg::Error(
        ERRCODE_INSUFFICIENT_PRIVILEGE,
        fmt::format("{} would run code of {} with the privileges of {}", pg::relation_name(definition.table),
                    pg::role_name(author), pg::role_name(pg::relation_owner(definition.table))),
        fmt::format("That role's {} uses them, and did not when the query was given.", object),
        "If the stream table's owner trusts that role, call pgtrickle.repair_stream_table().");
  }
}

std::string search_path_of(const catalog::Definition& definition) {
  for (const auto& [name, value] : definition.pinned_settings) {
    if (name == "search_path") return value;
  }
  return "";
}

std::shared_ptr<const analyze::Usage> usage_of(const catalog::Definition& definition) {
  return analyze::usage_of(definition.query_view, pg::relation_owner(definition.table),
                           search_path_of(definition));
}

}  // namespace pg_trickle::refresh
