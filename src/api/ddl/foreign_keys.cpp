// A foreign key to an IMMEDIATE table would be checked against its stored rows, which no reader sees.
#include "pg_trickle/api/ddl/statements.hpp"

#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::api {
namespace {

constexpr const char* kWhyNoKeys =
    "The key is checked against the rows of the last refresh, and not against those that a read returns.";
constexpr const char* kCureForKeys = "Let the key refer to a source table, or use another refresh_mode.";

}  // namespace

std::vector<std::string> foreign_keys_to(Oid table) {
  std::set<std::string> keys;
  pg::scan(TriggerRelationId, TriggerRelidNameIndexId, {table}, nullptr, [&](Relation, HeapTuple tuple) {
    const auto* trigger = pg::form<FormData_pg_trigger>(tuple);
    if (RI_FKey_trigger_type(trigger->tgfoid) != RI_TRIGGER_PK) return;
    if (const char* name = PG(get_constraint_name(trigger->tgconstraint)))
      keys.insert(fmt::format("{} on {}", pg::quote_name(name), pg::relation_name(trigger->tgconstrrelid)));
  });
  return {keys.begin(), keys.end()};
}

void refuse_foreign_keys_to(Oid table) {
  const std::vector<std::string> keys = foreign_keys_to(table);
  if (keys.empty()) return;
  throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                  fmt::format("stream table {} cannot be IMMEDIATE because foreign key {} refers to it",
                              pg::relation_name(table), keys.front()),
                  kWhyNoKeys, kCureForKeys);
}

void check_new_foreign_key(const FormData_pg_constraint& constraint) {
  if (constraint.contype != CONSTRAINT_FOREIGN || !immediate::is_immediate(constraint.confrelid)) return;
  const std::string message =
      fmt::format("a foreign key {} not refer to IMMEDIATE stream table {}",
                  check_function_bodies ? "may" : "should", pg::relation_name(constraint.confrelid));
  // That is how a dump asks for its definitions to be taken as they are, and 0.88.0 allowed such keys.
  if (!check_function_bodies) return pg::warn(message, kWhyNoKeys, kCureForKeys);
  throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, message, kWhyNoKeys, kCureForKeys);
}

}  // namespace pg_trickle::api
