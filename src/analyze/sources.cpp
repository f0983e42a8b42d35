// The tables that a query reads, and the parts of it that are recomputed from them.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::analyze {
namespace {

std::vector<std::vector<int>> unique_keys(Relation table) {
  std::vector<std::vector<int>> keys;
  for (const Oid oid : pg::oids(PG(RelationGetIndexList(table)))) {
    const pg::CatalogRow<FormData_pg_index> index(INDEXRELID, oid);
    const std::vector<int> key(index->indkey.values, index->indkey.values + index->indnkeyatts);
    const bool partial = !PG(heap_attisnull(index.tuple(), Anum_pg_index_indpred, nullptr));
    const bool never_null = std::ranges::all_of(
        key, [&](int attnum) { return attnum > 0 && TupleDescAttr(table->rd_att, attnum - 1)->attnotnull; });
    if (index->indisunique && index->indisvalid && !partial && never_null) keys.push_back(key);
  }
  return keys;
}

void add_cte_names(Node* tree, std::set<std::string>& names) {
  pg::walk(tree, [&](Node* node, int) {
    for (const RangeTblEntry* entry : range_table(node)) {
      if (entry->rtekind == RTE_CTE) names.insert(entry->ctename);
    }
    return true;
  });
}

// WITH the CTEs of `outer` that `query` needs, SELECT * FROM (query).
Query* within(Query* query, const Query& outer) {
  Query* wrapper = select_all_from(pg::call([&] {
    return addRangeTableEntryForSubquery(make_parsestate(nullptr), query, makeAlias("part", NIL), false, true)
        ->p_rte;
  }));
  std::set<std::string> needed;
  add_cte_names(pg::node(query), needed);
  std::vector<CommonTableExpr*> ctes = pg::items<CommonTableExpr>(outer.cteList);
  for (size_t before = 0; before != needed.size();) {
    before = needed.size();
    for (const CommonTableExpr* cte : ctes) {
      if (needed.contains(cte->ctename)) add_cte_names(cte->ctequery, needed);
    }
  }
  std::erase_if(ctes, [&](const CommonTableExpr* cte) { return !needed.contains(cte->ctename); });
  wrapper->cteList = pg::list_of(ctes);
  wrapper->hasRecursive = outer.hasRecursive;
  return wrapper;
}

}  // namespace

bool refers_outside(Query* query) {
  return pg::contains(pg::node(query), [](Node* node, int depth) {
    const Index up = IsA(node, Var)      ? castNode(Var, node)->varlevelsup
                     : IsA(node, Aggref) ? castNode(Aggref, node)->agglevelsup
                                         : 0;
    // Printed alone, a working table would stand for the whole recursion.
    return static_cast<int>(up) > depth ||
           std::ranges::any_of(range_table(node), [&](const RangeTblEntry* entry) {
             return entry->self_reference && static_cast<int>(entry->ctelevelsup) > depth;
           });
  });
}

Query* select_all_from(RangeTblEntry* entry) {
  return pg::call([&] {
    Query* query = makeNode(Query);
    query->commandType = CMD_SELECT;
    query->rtable = lappend(NIL, entry);
    RangeTblRef* reference = makeNode(RangeTblRef);
    reference->rtindex = 1;
    query->jointree = makeFromExpr(lappend(NIL, reference), nullptr);
    List* variables = NIL;
    pg::compat::expand_entry(entry, nullptr, &variables);
    for (int i = 0; i < list_length(variables); ++i) {
      TargetEntry* target =
          makeTargetEntry(static_cast<::Expr*>(list_nth(variables, i)), static_cast<AttrNumber>(i + 1),
                          psprintf("column%d", i + 1), false);
      query->targetList = lappend(query->targetList, target);
    }
    return query;
  });
}

std::set<int> columns_read(Query* query, RangeTblEntry* entry) {
  const pg::OpenRelation table(entry->relid, NoLock);
  Bitmapset* selected = PG(bms_copy(pg::compat::selected_columns(query, entry)));
  const auto is_selected = [&](int attnum) {
    return PG(bms_is_member(attnum - FirstLowInvalidHeapAttributeNumber, selected));
  };
  std::vector<int> stored;
  for (int attnum = 1; attnum <= table->rd_att->natts; ++attnum) {
    if (TupleDescAttr(table->rd_att, attnum - 1)->attisdropped) continue;
    Node* generation = PG(pg::compat::virtual_column(table.get(), attnum));
    if (generation == nullptr) stored.push_back(attnum);
    if (generation != nullptr && is_selected(attnum)) PG(pull_varattnos(generation, 1, &selected));
  }
  std::erase_if(stored, [&](int attnum) { return !is_selected(0) && !is_selected(attnum); });
  return {stored.begin(), stored.end()};
}

int Translator::source(RangeTblEntry* entry) {
  const pg::OpenRelation table(entry->relid, NoLock);
  const bool partitioned = pg::is_partitioned(entry->relid);
  std::vector<Oid> members = pg::inheritors(entry->relid, partitioned ? NoLock : AccessShareLock);
  const SourceId id{entry->relid, !entry->inh && (partitioned || members.size() > 1)};
  const auto known = std::ranges::find(analysis_.sources, id);
  if (known != analysis_.sources.end()) return static_cast<int>(known - analysis_.sources.begin());

  if (id.only) members.resize(1);
  delta::Source source{(id.only ? "ONLY " : "") + pg::relation_name(id.relid), why_uncapturable(members)};
  if (source.uncaptured.empty() && PG(pg_class_aclcheck(id.relid, GetUserId(), ACL_TRIGGER)) != ACLCHECK_OK) {
    source.uncaptured = {"the lack of TRIGGER privilege on " + source.table};
    analysis_.lacks_trigger_privilege = id.relid;
  }
  if (members.size() == 1 || partitioned) {
    source.unique_keys = unique_keys(table.get());
  }
  source.indexes = source_indexes(table.get());
  if (partitioned && !id.only && source.uncaptured.empty())
    source.partitioning = describe_partitioning(id.relid);
  analysis_.sources.push_back(id);
  query_.sources.push_back(source);
  return static_cast<int>(analysis_.sources.size()) - 1;
}

Table Translator::table(RangeTblEntry* entry) {
  if (entry->tablesample != nullptr) throw Unsupported("TABLESAMPLE");
  const pg::OpenRelation relation(entry->relid, NoLock);
  delta::Scan scan{{delta::Input::Source, source(entry)}, {}};
  ColumnList columns(relation->rd_att->natts + 1, kNoColumn);
  std::map<int, Node*> generations;
  // A child table can drop them.
  const bool constraints_hold =
      relation->rd_rel->relkind == RELKIND_PARTITIONED_TABLE || !PG(has_subclass(entry->relid));
  for (int attnum = 1; attnum <= relation->rd_att->natts; ++attnum) {
    const auto* attribute = TupleDescAttr(relation->rd_att, attnum - 1);
    if (attribute->attisdropped) continue;
    if (Node* generation = PG(pg::compat::virtual_column(relation.get(), attnum))) {
      generations[attnum] = generation;
      continue;
    }
    columns[attnum] = new_column({attribute->atttypid, attribute->atttypmod, attribute->attcollation});
    query_.columns.back().source_name = pg::quote_name(NameStr(attribute->attname));
    query_.columns.back().attnum = attnum;
    query_.columns.back().not_null = constraints_hold && pg::compat::is_never_null(relation->rd_att, attnum);
    scan.columns.push_back(columns[attnum]);
    Node* own = pg::node(PG(makeVar(1, static_cast<AttrNumber>(attnum), attribute->atttypid,
                                    attribute->atttypmod, attribute->attcollation, 0)));
    source_columns_[columns[attnum]] = {entry->relid, scan.columns[0], own};
  }
  Rel rows = delta::make(scan);
  Level alone{.query = nullptr, .parent = nullptr, .depth = 0, .columns = {{1, columns}}};
  for (const auto& [attnum, generation] : generations) columns[attnum] = column(alone, generation, rows);
  return {rows, {columns.begin() + 1, columns.end()}};
}

Table Translator::opaque(Query* query, Level* parent, const std::string& why) {
  for (const Level* level = parent; level != nullptr; level = level->parent) {
    if (refers_outside(query)) throw Unsupported(why);
    query = within(query, *level->query);
  }
  const auto prints_wrongly = [](Node* node, int) {
    return IsA(node, Aggref) && is_outer_only(*castNode(Aggref, node));
  };
  if (refers_outside(query) || pg::contains(pg::node(query), prints_wrongly)) throw Unsupported(why);
  // With nothing on the path every name is qualified, so no later table can capture one.
  const pg::LocalSettings settings;
  settings.set("search_path", "pg_catalog, pg_temp");
  Query* printed = pg::copy(query);
  return opaque_rows(query, PG(pg_get_querydef(printed, false)), why, {});
}

Table Translator::opaque_rows(Query* query, const std::string& sql, const std::string& why,
                              const delta::Reason& hidden) {
  delta::Generate rows{{sql, {}, hidden.empty() ? stability(pg::node(query)).why : hidden}, {}, why};
  for (TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    if (!entry->resjunk) rows.columns.push_back(new_column(type_of(pg::node(entry->expr))));
  }
  for_each_table(hidden.empty() ? query : nullptr, [&](Query* reader, RangeTblEntry* entry) {
    ColumnList read;
    for (const int attnum : columns_read(reader, entry)) {
      read.push_back(new_column({BOOLOID}));
      query_.columns.back().attnum = attnum;
    }
    rows.sources.emplace_back(source(entry), read);
  });
  return {delta::make(rows), rows.columns};
}

void for_each_table(Query* query, const std::function<void(Query*, RangeTblEntry*)>& visit) {
  pg::walk(pg::node(query), [&](Node* node, int) {
    for (RangeTblEntry* entry : range_table(node)) {
      if (entry->rtekind == RTE_RELATION && entry->relkind != RELKIND_VIEW)
        visit(castNode(Query, node), entry);
    }
    return true;
  });
}

}  // namespace pg_trickle::analyze
