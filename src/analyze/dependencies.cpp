#include "pg_trickle/analyze/dependencies.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/rows.hpp"

extern "C" {
#include <rewrite/rewriteSupport.h>
}

namespace pg_trickle::analyze {
namespace {

class Follower {
 public:
  explicit Follower(Dependencies& found) : found_(found) { found.watch.definitions(); }

  bool lists_labels = false;  // some function may

  void visit(Oid catalog, Oid object, int column = 0) {
    if (is_builtin(object) || !seen_.insert({catalog, object, column}).second) return;
    PG(check_stack_depth());
    if (catalog == RelationRelationId)
      return column == 0 ? visit_relation(object) : visit_column(object, column);
    if (catalog == ProcedureRelationId) visit_function(object);
    if (catalog == TSConfigRelationId || catalog == TSDictionaryRelationId) found_.add_text_search();
    if (catalog == TypeRelationId && !visit_type(object)) return;
    if (catalog == NamespaceRelationId) {
      found_.watch.row(NAMESPACEOID, object);
      return note_row(pg::CatalogRow<FormData_pg_namespace>(NAMESPACEOID, object).tuple());
    }
    for (const FormData_pg_depend& need : pg::needs_of(catalog, object)) {
      if (need.deptype != DEPENDENCY_EXTENSION) {
        visit(need.refclassid, need.refobjid, need.refobjsubid);
      } else if (catalog == ProcedureRelationId) {
        note_extension(object, need.refobjid);
      }
    }
  }

 private:
  void note(Dependency dependency, uint64 version) {
    // A sum of distinct parts, so that neither the order nor the number of visits matters.
    if (noted_.insert({dependency, version}).second)
      found_.versions[dependency] += murmurhash32(version) + version;
  }

  void note_row(HeapTuple row) {
    if (row == nullptr) return;
    found_.catalog_version += hash_bytes_uint32_extended(HeapTupleHeaderGetRawXmin(row->t_data),
                                                         ItemPointerGetOffsetNumber(&row->t_self));
  }

  // Another version may read an aggregate's stored states differently.
  void note_extension(Oid function, Oid extension) {
    const pg::CatalogRow<FormData_pg_aggregate> aggregate(AGGFNOID, function);
    if (!aggregate || aggregate->aggcombinefn == InvalidOid) return;
    pg::scan(ExtensionRelationId, ExtensionOidIndexId, {extension}, nullptr,
             [&](Relation extensions, HeapTuple row) {
               const Datum version = pg::field_of(extensions, row, Anum_pg_extension_extversion).value_or(0);
               note({Dependency::Function, function}, pg::text_hash(pg::text_of(version)));
             });
  }

  void for_each_column(Oid relid, const std::function<void(HeapTuple)>& each) {
    pg::scan(AttributeRelationId, AttributeRelidNumIndexId, {relid}, nullptr, [&](Relation, HeapTuple tuple) {
      const auto* column = pg::form<FormData_pg_attribute>(tuple);
      if (column->attnum > 0 && !column->attisdropped) each(tuple);
    });
  }

  void visit_relation(Oid relid) {
    found_.watch.relation(relid);
    const pg::CatalogRow<FormData_pg_class> relation(RELOID, relid);
    if (!relation) return;
    note_row(relation.tuple());
    visit(NamespaceRelationId, relation->relnamespace);
    for_each_column(relid, [&](HeapTuple tuple) { note_row(tuple); });
    if (relation->relkind == RELKIND_VIEW) {
      std::vector<Oid> rules;
      pg::scan(RewriteRelationId, RewriteRelRulenameIndexId, {relid}, nullptr,
               [&](Relation rewrite, HeapTuple tuple) {
                 const Datum action = pg::field_of(rewrite, tuple, Anum_pg_rewrite_ev_action).value_or(0);
                 note({Dependency::Relation, relid}, pg::text_hash(pg::text_of(action)));
                 rules.push_back(pg::form<FormData_pg_rewrite>(tuple)->oid);
               });
      for (const Oid rule : rules) visit(RewriteRelationId, rule);
      return;
    }
    if (relation->relkind != RELKIND_COMPOSITE_TYPE) found_.tables.insert(relid);
    const std::vector<Oid> members = pg::inheritors(relid, NoLock);
    const bool partitioned = relation->relkind == RELKIND_PARTITIONED_TABLE;
    if (partitioned) found_.catalog_version += (found_.partitions[relid] = read_partitions(relid))->digest;
    for (const Oid member : members) {
      found_.watch.relation(member);
      found_.unlogged = found_.unlogged || pg::is_unlogged(member);
      if (partitioned) continue;
      if (member != relid) note({Dependency::Member, member, relid}, 0);
      if (const pg::CatalogRow<FormData_pg_class> stored(RELOID, member); stored)
        found_.versions[{Dependency::Storage, member}] = stored->relfilenode;
    }
    note({Dependency::Relation, relid}, why_uncapturable(members).empty() ? 0 : 1);
    for (const auto& index : pg::forms<FormData_pg_index>(IndexRelationId, IndexIndrelidIndexId, {relid}))
      found_.catalog_version += index.indisvalid ? index.indexrelid : 0;
  }

  void visit_column(Oid relid, int attnum) {
    visit(RelationRelationId, relid);
    const auto number = static_cast<AttrNumber>(attnum);
    const Oid type = PG(get_atttype(relid, number));
    if (type == InvalidOid) return;
    visit(TypeRelationId, type);
    visit_generation(relid, number);
  }

  void visit_generation(Oid relid, AttrNumber number) {
    if (PG(get_attgenerated(relid, number)) == '\0') return;
    const Oid generation = PG(GetAttrDefaultOid(relid, number));
    note({Dependency::Relation, relid}, generation);
    visit(AttrDefaultRelationId, generation);
  }

  // False when nothing more is to be followed.
  bool visit_type(Oid oid) {
    found_.watch.row(TYPEOID, oid);
    const pg::CatalogRow<FormData_pg_type> type(TYPEOID, oid);
    if (!type) return false;
    note_row(type.tuple());
    visit_json_cast(oid);
    if (type->typtype == TYPTYPE_ENUM) {
      for (const auto& label : pg::forms<FormData_pg_enum>(EnumRelationId, EnumTypIdLabelIndexId, {oid}))
        note({Dependency::EnumLabel, label.oid, oid}, pg::text_hash(NameStr(label.enumlabel)));
    }
    if (type->typrelid == InvalidOid) return true;
    found_.watch.relation(type->typrelid);
    for_each_column(type->typrelid, [&](HeapTuple tuple) {
      const auto* field = pg::form<FormData_pg_attribute>(tuple);
      note({Dependency::Type, oid},
           pg::text_hash(fmt::format("{} {} {} {} {}", field->attnum, NameStr(field->attname),
                                     field->atttypid, field->atttypmod, field->attcollation)));
      visit(TypeRelationId, field->atttypid);
      visit_generation(field->attrelid, field->attnum);
    });
    return false;
  }

  // A body in text has no recorded dependencies, so every function that it may name counts.
  void visit_function(Oid oid) {
    const pg::Function function(oid);
    if (!function) return;
    const std::string body = function.source();
    // The body too: replacing a function twice in one transaction leaves the same version.
    note({Dependency::Function, oid}, pg::text_hash(body) + function.version());
    for (const Oid support : support_functions(oid)) {
      if (is_left_volatile(support)) found_.taken_for_immutable.insert(support);
    }
    if (function.is_in_c()) return;
    for (const std::string& word : pg::words(body)) {
      for (const auto& callee : pg::rows_named<FormData_pg_proc>(PROCNAMEARGSNSP, word))
        visit(ProcedureRelationId, callee.oid);
      for (const auto& op : pg::rows_named<FormData_pg_operator>(OPERNAMENSP, word))
        visit(OperatorRelationId, op.oid);
      if (word.ends_with("to_tsvector") || word.ends_with("to_tsquery") || word.starts_with("ts_") ||
          word == "@@" || word == "unaccent")
        found_.add_text_search();
      lists_labels = lists_labels || word.starts_with("enum_");
    }
  }

  // The JSON functions look for such a cast as they run.
  void visit_json_cast(Oid type) {
    Oid function = InvalidOid;
    PG(find_coercion_pathway(JSONOID, type, COERCION_EXPLICIT, &function));
    note({Dependency::Type, type}, function);
    visit(ProcedureRelationId, function);
  }

  Dependencies& found_;
  std::set<std::tuple<Oid, Oid, int>> seen_;
  std::set<std::pair<Dependency, uint64>> noted_;
};

bool is_new_root(Dependencies& found, Oid catalog, Oid object) {
  return !is_builtin(object) && found.versions.try_emplace({Dependency::Root, object, catalog}).second;
}

}  // namespace

void Dependencies::add_relation(Oid relid) {
  if (!is_new_root(*this, RelationRelationId, relid)) return;
  Follower follower(*this);
  follower.visit(RelationRelationId, relid);
  std::set<Oid> enums;
  for (const auto& entry : versions) {
    if (follower.lists_labels && entry.first.kind == Dependency::EnumLabel) enums.insert(entry.first.parent);
  }
  for (const Oid type : enums) add_label_count(type);
}

void Dependencies::add_type(Oid type) {
  if (is_new_root(*this, TypeRelationId, type)) Follower(*this).visit(TypeRelationId, type);
}

void Dependencies::add_label_count(Oid type) {
  add_type(type);
  versions[{Dependency::Type, type, type}] = std::ranges::count_if(versions, [&](const auto& entry) {
    return entry.first.kind == Dependency::EnumLabel && entry.first.parent == type;
  });
}

void Dependencies::add_text_search() {
  uint64& version = versions[{Dependency::TextSearch, InvalidOid}] = 0;
  watch.definitions();
  for (const Oid catalog : {TSConfigMapRelationId, TSDictionaryRelationId}) {
    pg::scan(catalog, InvalidOid, {}, nullptr, [&](Relation, HeapTuple tuple) {
      version += pg::text_hash({pg::form<char>(tuple), tuple->t_len - tuple->t_data->t_hoff});
    });
  }
}

int64 Dependencies::digest() const {
  uint64 sum = 0;
  for (const auto& [dependency, version] : versions)
    sum = hash_combine64(
        sum, hash_bytes_uint32_extended(dependency.object, version + dependency.kind) + dependency.parent);
  return static_cast<int64>(sum);
}

std::map<Dependency, uint64> retrace(const std::map<Dependency, uint64>& found) {
  Dependencies now;
  for (const auto& [used, version] : found) {
    if (used.kind == Dependency::Root)
      used.parent == TypeRelationId ? now.add_type(used.object) : now.add_relation(used.object);
    if (used.kind == Dependency::Type && used.parent != InvalidOid) now.add_label_count(used.object);
    if (used.kind == Dependency::TextSearch) now.add_text_search();
    // What the names in an inlined function's body mean.
    if (used.kind == Dependency::Function && used.parent != InvalidOid) now.versions[used] = version;
  }
  // The order of following decides which label counts are noted besides.
  std::erase_if(now.versions, [&](const auto& entry) {
    return entry.first.kind == Dependency::Type && !found.contains(entry.first);
  });
  return now.versions;
}

std::shared_ptr<const Dependencies> dependencies_of(Oid view) {
  static pg::Cache<Oid, std::shared_ptr<const Dependencies>> cache;
  return cache.get(view, [&](pg::Watch& watch) {
    auto found = std::make_shared<Dependencies>();
    found->add_relation(view);
    // As a source it stands for its stored rows, and is not looked into.
    if (PG(get_rel_relkind(view)) == RELKIND_MATVIEW)
      Follower(*found).visit(RewriteRelationId, PG(get_rewrite_oid(view, ViewSelectRuleName, true)));
    watch = found->watch;
    return found;
  });
}

}  // namespace pg_trickle::analyze
