#include "pg_trickle/analyze/usage.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/names.hpp"

extern "C" {
#include <access/reloptions.h>
#include <catalog/pg_policy.h>
}

namespace pg_trickle::analyze {
namespace {

using pg::Function;

bool is_security_invoker(const pg::CatalogRow<FormData_pg_class>& view) {
  const pg::Value options = view.field(Anum_pg_class_reloptions);
  return options && reinterpret_cast<ViewOptions*>(PG(view_reloptions(*options, false)))->security_invoker;
}

bool applies_to(Oid role, Relation policies, HeapTuple policy) {
  const char command = pg::form<FormData_pg_policy>(policy)->polcmd;
  const Datum list = pg::field_of(policies, policy, Anum_pg_policy_polroles).value_or(0);
  ArrayType* roles = PG(DatumGetArrayTypeP(list));
  return (command == '*' || command == ACL_SELECT_CHR) &&
         std::ranges::any_of(
             std::span(reinterpret_cast<Oid*>(ARR_DATA_PTR(roles)), ARR_DIMS(roles)[0]),
             [&](Oid named) { return named == ACL_ID_PUBLIC || PG(has_privs_of_role(role, named)); });
}

class UsageFinder {
 public:
  UsageFinder(Oid role, pg::Watch& watch) : role_(role), watch_(watch) { watch.definitions(); }

  Usage find(Oid view, const std::string& path) && {
    visit_rule(view, {role_, role_, path});
    return std::move(found_);
  }

 private:
  // Where an expression stands.
  struct Place {
    Oid user;     // as whom its functions run
    Oid checked;  // whose privileges and policies its tables are read under
    std::string path;
    OwnedObject within{};  // if it is in a view, policy, domain or default
    Oid policy = InvalidOid;

    [[nodiscard]] Place in(Oid catalog, Oid object) const { return {user, checked, path, {catalog, object}}; }
  };

  [[nodiscard]] bool is_lesser(Oid role) const { return !PG(has_privs_of_role(role, role_)); }

  bool is_new(Oid catalog, Oid object, const Place& place) {
    PG(check_stack_depth());
    return seen_.emplace(catalog, object, place.user, place.checked, place.path).second;
  }

  void note_use_of_privileges(const Place& place) {
    if (place.within.second == InvalidOid || place.user != role_) return;
    const auto [catalog, object] =
        place.policy != InvalidOid ? OwnedObject(PolicyRelationId, place.policy) : place.within;
    found_.authored.try_emplace(place.within, pg::described({catalog, object, 0}));
  }

  void visit(Node* tree, const Place& place, Oid own_view = InvalidOid) {
    pg::walk(tree, [&](Node* node, int) {
      for (const RangeTblEntry* entry : range_table(node)) {
        if (entry->rtekind != RTE_RELATION || entry->relid == own_view) continue;
        if (place.checked == role_ && owner_of(place.within) != role_) note_use_of_privileges(place);
        visit_relation(entry->relid, place);
      }
      if (IsA(node, Var) || IsA(node, Const) || IsA(node, FuncExpr) || IsA(node, CoerceViaIO) ||
          IsA(node, CoerceToDomain))
        visit_type(PG(exprType(node)), place);
      for (const Oid type :
           pg::oids(IsA(node, RangeTblFunction) ? castNode(RangeTblFunction, node)->funccoltypes : NIL))
        visit_type(type, place);
      for (const Oid function : functions_called_by(node)) visit_function(function, place);
      return true;
    });
  }

  void visit_rule(Oid view, const Place& place) {
    watch_.relation(view);
    visit(pg::node(pg::rule_of(view)), place, view);
  }

  void visit_relation(Oid relid, const Place& place) {
    watch_.relation(relid);
    const pg::CatalogRow<FormData_pg_class> relation(RELOID, relid);
    if (!relation || !is_new(RelationRelationId, relid, place)) return;
    if (is_lesser(relation->relowner)) found_.lesser_relations.insert(relid);
    if (relation->relkind == RELKIND_VIEW) {
      Place inside = place.in(RelationRelationId, relid);
      inside.checked = is_security_invoker(relation) ? place.user : relation->relowner;
      if (is_security_invoker(relation)) note_use_of_privileges(inside);
      return visit_rule(relid, inside);
    }
    found_.tables.insert(relid);
    if (PG(check_enable_rls(relid, place.checked, true)) != RLS_ENABLED) return;
    if (PG(has_privs_of_role(place.checked, relation->relowner))) found_.forced.insert(relid);
    pg::scan(PolicyRelationId, PolicyPolrelidPolnameIndexId, {relid}, nullptr,
             [&](Relation policies, HeapTuple policy) {
               if (!applies_to(place.checked, policies, policy)) return;
               Place inside = place.in(RelationRelationId, relid);
               inside.policy = pg::form<FormData_pg_policy>(policy)->oid;
               visit(pg::tree_in(pg::field_of(policies, policy, Anum_pg_policy_polqual)), inside);
             });
  }

  void visit_type(Oid oid, const Place& place) {
    if (is_builtin(oid) || !is_new(TypeRelationId, oid, place)) return;
    watch_.row(TYPEOID, oid);
    const pg::CatalogRow<FormData_pg_type> type(TYPEOID, oid);
    if (!type) return;
    for (const Oid part : {type->typbasetype, type->typelem, PG(get_range_subtype(oid))})
      visit_type(part, place);
    if (type->typrelid != InvalidOid) {
      watch_.relation(type->typrelid);
      for (const auto& field :
           pg::forms<FormData_pg_attribute>(AttributeRelationId, AttributeRelidNumIndexId, {type->typrelid}))
        visit_type(field.atttypid, place);
    }
    for (Node* check : pg::checks_of_domain(oid)) visit(check, place.in(TypeRelationId, oid));
    Oid cast = InvalidOid;
    PG(find_coercion_pathway(JSONOID, oid, COERCION_EXPLICIT, &cast));
    if (const Function function(cast); function && !function.is_in_c()) found_.has_sql_code = true;
  }

  // Whether its caller gains nothing by having it run with more privileges.
  [[nodiscard]] bool is_harmless(const Function& function, const Place& place) const {
    if (function->prosecdef) return true;
    // An author's own code counts even while that role has the privileges, since it may lose them.
    if (!is_builtin(function->oid))
      return function->provolatile == PROVOLATILE_IMMUTABLE && !is_lesser(function->proowner) &&
             (function.is_in_c() || function->proowner != owner_of(place.within));
    // table_to_xml() and its kin read any table.
    return function->provolatile != PROVOLATILE_VOLATILE &&
           std::strstr(NameStr(function->proname), "_to_xml") == nullptr;
  }

  void visit_function(Oid oid, const Place& place) {
    const Function function(oid);
    if (!function) return;
    if (!is_harmless(function, place)) note_use_of_privileges(place);
    if (is_builtin(oid) || !is_new(ProcedureRelationId, oid, place)) return;
    found_.functions.insert(oid);
    Place inside{place.user, place.user, place.path};
    // Defaults run as the caller, even those of a SECURITY DEFINER function.
    visit(function.defaults(), function->prosecdef ? inside.in(ProcedureRelationId, oid) : inside);
    if (const pg::CatalogRow<FormData_pg_aggregate> aggregate(AGGFNOID, oid); aggregate) {
      for (const Oid support : {aggregate->aggtransfn, aggregate->aggfinalfn, aggregate->aggcombinefn})
        visit_function(support, inside);
    }
    if (function.is_in_c()) return;
    found_.has_sql_code = true;
    if (function->prosecdef) inside.user = inside.checked = function->proowner;
    if (auto settings = function.settings(); settings.contains("search_path"))
      inside.path = settings["search_path"];
    visit(function.parsed_source(), inside);
    visit_text(function.source(), inside);
  }

  // A qualifier that is no schema may be a piece of a name that the function builds.
  static std::vector<Oid> schemas_to_search(const pg::DottedName& name, const Place& place) {
    if (const Oid schema = PG(get_namespace_oid(name.qualifier.c_str(), true))) return {schema};
    List* path = NIL;
    PG(SplitIdentifierString(pstrdup(place.path.c_str()), ',', &path));
    std::vector<Oid> schemas;
    for (const char* schema : pg::items<char>(path)) {
      const std::string spelled = std::strcmp(schema, "$user") == 0 ? pg::role_name(place.user) : schema;
      schemas.push_back(PG(get_namespace_oid(spelled.c_str(), true)));
    }
    return schemas;
  }

  void visit_text(const std::string& body, const Place& place) {
    const pg::Tokens tokens = pg::tokens_of(body);
    for (const pg::DottedName& name : pg::relations_named(tokens)) {
      Oid relid = InvalidOid;
      for (const Oid schema : schemas_to_search(name, place)) {
        if (relid == InvalidOid) relid = PG(get_relname_relid(name.name.c_str(), schema));
      }
      if (relid != InvalidOid) visit_relation(relid, place);
    }
    for (const pg::DottedName& name : pg::functions_named(tokens)) {
      for (const FormData_pg_proc& callee : pg::rows_named<FormData_pg_proc>(PROCNAMEARGSNSP, name.name)) {
        if (!is_builtin(callee.oid) &&
            std::ranges::count(schemas_to_search(name, place), callee.pronamespace) > 0)
          visit_function(callee.oid, place);
      }
    }
  }

  Oid role_;
  pg::Watch& watch_;
  Usage found_;
  std::set<std::tuple<Oid, Oid, Oid, Oid, std::string>> seen_;
};

}  // namespace

Oid owner_of(OwnedObject object) {
  if (object.second == InvalidOid) return InvalidOid;
  const pg::CatalogRow<void> row(PG(get_object_catcache_oid(object.first)), object.second);
  return row ? DatumGetObjectId(row.field(PG(get_object_attnum_owner(object.first))).value_or(0))
             : InvalidOid;
}

std::shared_ptr<const Usage> usage_of(Oid view, Oid role, const std::string& search_path) {
  static pg::Cache<std::tuple<Oid, Oid, std::string>, std::shared_ptr<const Usage>> cache;
  return cache.get({view, role, search_path}, [&](pg::Watch& watch) {
    return std::make_shared<const Usage>(UsageFinder(role, watch).find(view, search_path));
  });
}

}  // namespace pg_trickle::analyze
