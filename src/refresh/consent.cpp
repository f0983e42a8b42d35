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

// Empty if it is gone.
std::string identity_of(analyze::OwnedObject object) {
  if (analyze::owner_of(object) == InvalidOid) return "";
  const ObjectAddress address{object.first, object.second, 0};
  return PG(getObjectIdentity(&address, false));
}

std::optional<Consent> copy_in(const catalog::Definition& definition) {
  if (!definition.consent) return std::nullopt;
  Consent consent;
  const auto usage = usage_of(definition);
  for (const auto& [kind, name] : *definition.consent) {
    for (const auto& used : usage->authored) {
      if (kind == "authored" && name == identity_of(used.first)) consent.authored.insert(used.first);
    }
    if (const Oid table = kind != "authored" ? table_called(name) : InvalidOid)
      (kind == "forced" ? consent.forced : consent.opened).insert(table);
  }
  return consent;
}

std::vector<std::pair<std::string, std::string>> names_in(const Consent& consent) {
  std::vector<std::pair<std::string, std::string>> names;
  for (const analyze::OwnedObject& object : consent.authored)
    names.emplace_back("authored", identity_of(object));
  for (const Oid source : consent.forced) names.emplace_back("forced", pg::relation_name(source));
  for (const Oid source : consent.opened) names.emplace_back("opened", pg::relation_name(source));
  std::erase_if(names, [](const auto& entry) { return entry.second.empty(); });
  return names;
}

// By table.
std::map<Oid, Consent> read_ledger(const catalog::Ledger::Key& key) {
  std::map<Oid, Consent> found;
  catalog::Ledger("consents").read(key, [&](catalog::LedgerRow& row) {
    const Oid table = DatumGetObjectId(row.datum());
    Consent consent;
    const catalog::Integers objects = row.integers(2);
    for (size_t i = 0; i < objects.size(); i += 2) consent.authored.emplace(objects[i], objects[i + 1]);
    for (std::set<Oid>* tables : {&consent.forced, &consent.opened}) {
      for (const int64 source : row.integers()) tables->insert(static_cast<Oid>(source));
    }
    found[table] = consent;
  });
  return found;
}

}  // namespace

std::optional<Consent> find_consent(const catalog::Definition& definition) {
  const auto found = read_ledger({definition.table});
  return found.empty() ? copy_in(definition) : found.begin()->second;
}

void save_consent(Oid table, Consent consent) {
  Assert(pg::holds(pg::Lock::Refresh, table));
  for (std::set<Oid>* tables : {&consent.forced, &consent.opened})
    std::erase_if(*tables, [](Oid source) { return pg::relation_owner(source) == InvalidOid; });
  auto definition = catalog::find_definition(table);
  const auto names = names_in(consent);
  if (definition && std::exchange(definition->consent, names) != names)
    catalog::store_properties(*definition);
  if (read_ledger({table}) == std::map<Oid, Consent>{{table, consent}}) return;
  catalog::Integers objects;
  for (const auto& object : consent.authored) objects.insert(objects.end(), {object.first, object.second});
  std::vector<pg::Value> row{ObjectIdGetDatum(table), catalog::integers_datum(objects)};
  for (const std::set<Oid>* tables : {&consent.forced, &consent.opened})
    row.emplace_back(catalog::integers_datum({tables->begin(), tables->end()}));
  catalog::Ledger("consents").put({table}, row);
}

Consent accept_authors(const catalog::Definition& definition) {
  Consent consent = find_consent(definition).value_or(Consent{});
  consent.authored.clear();
  const auto usage = usage_of(definition);
  for (const auto& used : usage->authored) consent.authored.insert(used.first);
  save_consent(definition.table, consent);
  return consent;
}

void follow_renaming() {
  PG(CommandCounterIncrement());
  for (const auto& [table, consent] : read_ledger({})) {
    const auto definition = consent != Consent{} ? catalog::find_definition(table) : std::nullopt;
    if (definition && definition->consent != names_in(consent) && pg::try_lock(pg::Lock::Refresh, table))
      save_consent(table, find_consent(*definition).value_or(consent));
  }
}

void require_accepted_authors(const catalog::Definition& definition) {
  std::shared_ptr<const analyze::Usage> usage;
  for (auto latest = usage_of(definition); latest != usage; latest = usage_of(definition)) {
    usage = latest;
    for (const Oid relation : usage->lesser_relations) PG(LockRelationOid(relation, AccessShareLock));
  }
  const Oid owner = pg::relation_owner(definition.table);
  std::optional<Consent> consent;
  for (const auto& [object, description] : usage->authored) {
    const Oid author = analyze::owner_of(object);
    if (PG(has_privs_of_role(author, owner))) continue;
    if (!consent) consent = find_consent(definition);
    if (!consent) return;
    if (std::ranges::count(consent->authored, author, analyze::owner_of) > 0) continue;
    throw pg::Error(
        ERRCODE_INSUFFICIENT_PRIVILEGE,
        fmt::format("{} would run code of {} with the privileges of {}", pg::relation_name(definition.table),
                    pg::role_name(author), pg::role_name(owner)),
        fmt::format("That role's {} uses them, and did not when the query was given.", description),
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
