// The server's lists and node trees, from C++.
#pragma once

#include "pg_trickle/pg/compat.hpp"
#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

template <class T>
Node* node(T* pointer) {
  return reinterpret_cast<Node*>(pointer);
}

template <class T>
T* copy(const T* tree) {
  return static_cast<T*>(PG(copyObjectImpl(tree)));
}

template <class T = Node>
std::vector<T*> items(const List* list) {
  std::vector<T*> result(list_length(list));
  for (int i = 0; i < list_length(list); ++i) result[i] = static_cast<T*>(list_nth(list, i));
  return result;
}

inline std::vector<Oid> oids(const List* list) {
  std::vector<Oid> result(list_length(list));
  for (int i = 0; i < list_length(list); ++i) result[i] = list_nth_oid(list, i);
  return result;
}

template <class T>
List* list_of(const std::vector<T*>& elements) {
  List* list = NIL;
  for (T* element : elements) list = PG(lappend(list, element));
  return list;
}

// Visits `root` and what is below it, parents first, until `visit` returns false for a node. `depth` counts
// the queries entered below `root`.
void walk(Node* root, const std::function<bool(Node*, int depth)>& visit);
// The same for a statement that is parsed, but not analysed.
void walk_raw(Node* root, const std::function<void(Node*)>& visit);
// A copy of an expression or a query with `replace` applied to each child.
Node* replace_children(Node* parent, const std::function<Node*(Node*)>& replace);

// Whether `test` holds for `root` or anything below it.
bool contains(Node* root, const std::function<bool(Node*, int depth)>& test);

// The relations that the queries at or below `root` name.
std::vector<Oid> relations_in(Node* root);

inline bool is_aggregated(const Query& level) {
  return level.hasAggs || level.groupClause != NIL || level.groupingSets != NIL ||
         level.havingQual != nullptr;
}
inline bool is_limited(const Query& level) {
  return level.limitCount != nullptr || level.limitOffset != nullptr;
}
// What stands in a FROM clause for the entry at this position of the range table.
Node* reference_to(int entry);
// Null for none.
Node* conjunction_of(const std::vector<Node*>& conditions);

// These two raise errors the server's way.
// CASE WHEN condition THEN value END
Node* only_when(Node* condition, Node* value);
// `value`, or NULL if one of `required` is.
Node* unless_null(const List* required, Node* value);

// As where two collations conflict. No column can hold such a value.
bool lacks_collation(Node* value);

// The rows of a catalog or bookkeeping relation whose index starts with `key`; all rows without an index.
// A null snapshot is the catalog snapshot. It takes no predicate locks.
void scan(Oid relid, Oid index, const std::vector<Oid>& key, Snapshot snapshot,
          const std::function<void(Relation, HeapTuple)>& visit, int64 limit = PG_INT64_MAX,
          ScanDirection direction = ForwardScanDirection);

template <class Form>
Form* form(HeapTuple tuple) {
  return reinterpret_cast<Form*>(GETSTRUCT(tuple));
}

// The same rows, without their columns of variable length.
template <class Form>
std::vector<Form> forms(Oid catalog, Oid index, const std::vector<Oid>& key, Snapshot snapshot = nullptr) {
  std::vector<Form> found;
  scan(catalog, index, key, snapshot, [&](Relation, HeapTuple row) { found.push_back(*form<Form>(row)); });
  return found;
}

inline std::vector<FormData_pg_depend> dependants_of(Oid catalog, Oid object) {
  return forms<FormData_pg_depend>(DependRelationId, DependReferenceIndexId, {catalog, object});
}
inline std::vector<FormData_pg_depend> needs_of(Oid catalog, Oid object) {
  return forms<FormData_pg_depend>(DependRelationId, DependDependerIndexId, {catalog, object});
}

Value field_of(Relation relation, HeapTuple row, int number);
// What a column of type pg_node_tree holds; null for NULL.
Node* tree_in(Value column);
// The query of a view or materialized view, or null. It takes no lock.
Query* rule_of(Oid view);
std::vector<Node*> checks_of_domain(Oid type);

}  // namespace pg_trickle::pg
