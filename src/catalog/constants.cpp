#include "pg_trickle/catalog/constants.hpp"

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::catalog {

Constants::Constants(Oid view) {
  pg::scan(RewriteRelationId, RewriteRelRulenameIndexId, {view}, nullptr,
           [&](Relation rules, HeapTuple rule) {
             if (pg::form<FormData_pg_rewrite>(rule)->ev_type != '0' + CMD_SELECT) return;
             bool null = false;
             const std::string action =
                 pg::text_of(PG(heap_getattr(rule, Anum_pg_rewrite_ev_action, rules->rd_att, &null)));
             const Query* query = linitial_node(Query, static_cast<List*>(PG(stringToNode(action.c_str()))));
             for (const TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
               if (IsA(entry->expr, Const) && !entry->resjunk)
                 fields_[entry->resname] = castNode(Const, entry->expr);
             }
           });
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
