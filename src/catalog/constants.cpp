#include "pg_trickle/catalog/constants.hpp"

namespace pg_trickle::catalog {

Constants::Constants(Oid view) {
  const Query* query = pg::rule_of(view);
  for (const TargetEntry* entry : pg::items<TargetEntry>(query != nullptr ? query->targetList : NIL)) {
    if (IsA(entry->expr, Const) && !entry->resjunk) fields_[entry->resname] = castNode(Const, entry->expr);
  }
}

pg::Value Constants::find(const std::string& name, Oid type) const {
  const auto field = fields_.find(name);
  if (field == fields_.end() || field->second->consttype != type || field->second->constisnull)
    return std::nullopt;
  return field->second->constvalue;
}

std::string Constants::text(const std::string& name, const std::string& otherwise) const {
  const pg::Value value = find(name, TEXTOID);
  return value ? pg::text_of(*value) : otherwise;
}

bool Constants::flag(const std::string& name) const { return DatumGetBool(find(name, BOOLOID).value_or(0)); }

}  // namespace pg_trickle::catalog
