#include "pg_trickle/api/lost_casts.hpp"

#include "pg_trickle/api/define.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/refresh/compiled.hpp"

extern "C" {
#include <parser/parse_type.h>
}

namespace pg_trickle::api {
namespace {

using Names = std::set<std::string>;

template <class T>
std::vector<T*> find_raw(Node* root, NodeTag tag) {
  std::vector<T*> found;
  pg::walk_raw(root, [&](Node* node) {
    if (nodeTag(node) == tag) found.push_back(reinterpret_cast<T*>(node));
  });
  return found;
}

// By the type cast to, the columns under each cast.
std::map<std::pair<Oid, int32>, std::set<Names>> casts_in(const std::string& text) {
  std::map<std::pair<Oid, int32>, std::set<Names>> casts;
  Node* statement = PG(linitial_node(RawStmt, raw_parser(text.c_str(), RAW_PARSE_DEFAULT))->stmt);
  for (const TypeCast* cast : find_raw<TypeCast>(statement, T_TypeCast)) {
    Names names;
    for (const ColumnRef* column : find_raw<ColumnRef>(cast->arg, T_ColumnRef)) {
      const Node* name = pg::items(column->fields).back();
      if (IsA(name, String)) names.insert(strVal(name));
    }
    if (names.empty()) continue;
    const Oid type = PG(LookupTypeNameOid(nullptr, cast->typeName, true));
    int32 typmod = -1;
    if (type != InvalidOid) PG(ReleaseSysCache(LookupTypeName(nullptr, cast->typeName, &typmod, false)));
    casts[{type, typmod}].insert(names);
  }
  return casts;
}

int count_integer_divisions(Query* query) {
  int count = 0;
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (!IsA(node, OpExpr)) return true;
    const auto* call = castNode(OpExpr, node);
    const Oid type = call->opresulttype;
    if ((type == INT2OID || type == INT4OID || type == INT8OID) &&
        std::strcmp(PG(get_opname(call->opno)), "/") == 0)
      ++count;
    return true;
  });
  return count;
}

// Empty for a column that is gone.
std::string type_of(Oid table, const std::string& column) {
  HeapTuple row = PG(SearchSysCacheCopyAttName(table, column.c_str()));
  if (row == nullptr) return "";
  const auto* attribute = pg::form<FormData_pg_attribute>(row);
  return pg::type_name(attribute->atttypid, attribute->atttypmod);
}

}  // namespace

LostCasts::LostCasts(const catalog::Definition& definition, const std::string& printed) {
  if (definition.typed_query.empty()) {
    integer_divisions_ = count_integer_divisions(stored_query(definition.query_view));
    return;
  }
  for (const catalog::ColumnAddress column : catalog::columns_read(definition)) {
    if (const char* name = PG(get_attname(column.table, column.number, true)))
      input_types_[{column.table, name}] = type_of(column.table, name);
  }
  const refresh::AsOwner owner(definition);
  auto kept = casts_in(printed);
  for (const auto& [type, casts] : casts_in(definition.typed_query)) {
    // Counted, since a column may have been renamed.
    if (casts.size() <= kept[type].size()) continue;
    for (const Names& names : casts) {
      if (!kept[type].contains(names)) cast_names_.insert(names.begin(), names.end());
    }
  }
}

bool LostCasts::matter_to(Query* query) const {
  if (integer_divisions_) return count_integer_divisions(query) > *integer_divisions_;
  Names changed;
  Names unchanged;
  for (const auto& [column, type] : input_types_)
    (type_of(column.first, column.second) == type ? unchanged : changed).insert(column.second);
  // Any other name is an alias or an old one, and may stand for a column that changed.
  return !changed.empty() && std::ranges::any_of(cast_names_, [&](const std::string& name) {
    return changed.contains(name) || !unchanged.contains(name);
  });
}

}  // namespace pg_trickle::api
