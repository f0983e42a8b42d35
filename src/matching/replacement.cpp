#include "pg_trickle/matching/replacement.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/immediate/paths.hpp"
#include "pg_trickle/matching/guards.hpp"

namespace pg_trickle::matching {
namespace {

template <class T>
T* flat_copy(const T* node) {
  return static_cast<T*>(std::memcpy(PG(palloc(sizeof(T))), node, sizeof(T)));
}

// It asks for no privilege: the reader's are checked on the original plan.
RangeTblEntry* entry_for(Oid table) {
  return pg::call([&] {
    const char* name = get_rel_name(table);
    RangeTblEntry* entry = makeNode(RangeTblEntry);
    entry->rtekind = RTE_RELATION;
    entry->relid = table;
    entry->relkind = RELKIND_RELATION;
    entry->rellockmode = AccessShareLock;
    entry->inFromCl = true;
    entry->eref = makeAlias(name != nullptr ? name : "dropped", NIL);
    immediate::mark_as_stand_in(*entry);
    return entry;
  });
}

std::set<int> relations_named(Node* condition) {
  std::set<int> found;
  pg::walk(condition, [&](Node* node, int depth) {
    if (IsA(node, Var) && static_cast<int>(castNode(Var, node)->varlevelsup) == depth)
      found.insert(castNode(Var, node)->varno);
    return true;
  });
  return found;
}

bool names_outer_level(Node* condition) {
  return pg::contains(condition, [](Node* node, int depth) {
    return IsA(node, Var) && static_cast<int>(castNode(Var, node)->varlevelsup) > depth;
  });
}

// The planner looks for each outer join that has an entry.
void drop_unused_joins(Query* query) {
  std::set<int> used;
  pg::walk(pg::node(query->jointree), [&](Node* node, int depth) {
    if (IsA(node, JoinExpr)) used.insert(castNode(JoinExpr, node)->rtindex);
    return depth == 0;
  });
  for (int number = 1; number <= list_length(query->rtable); ++number) {
    if (rt_fetch(number, query->rtable)->rtekind == RTE_JOIN && !used.contains(number))
      list_nth_cell(query->rtable, number - 1)->ptr_value = unused_entry();
  }
}

// By name, in the level and below it.
std::map<std::string, int> cte_references(Query* query) {
  std::map<std::string, int> counts;
  pg::walk(pg::node(query), [&](Node* node, int depth) {
    for (const RangeTblEntry* entry : analyze::range_table(node)) {
      if (entry->rtekind == RTE_CTE && !entry->self_reference &&
          static_cast<int>(entry->ctelevelsup) == depth)
        ++counts[entry->ctename];
    }
    return true;
  });
  return counts;
}

}  // namespace

void keep_apart(Query* level) {
  if (level->limitOffset == nullptr)
    level->limitOffset = pg::node(PG(makeNullConst(INT8OID, -1, InvalidOid)));
}

Replacement::Replacement(Pairing& pairing, const Form& form, const Join& rest)
    : query(flat_copy(pairing.asked.query)),
      columns(pairing, form, list_length(query->rtable) + 1),
      pairing_(pairing),
      form_(form),
      number_(list_length(query->rtable) + 1) {
  add_entries(rest);
  place_conditions(rest);
  List* from = pg::list_of<Node>({joined(rest)});
  query->jointree = PG(makeFromExpr(from, nullptr));
  if (!columns.lack) drop_unused_joins(query);
}

void Replacement::add_entries(const Join& rest) {
  query->rtable = NIL;
  for (int number = 1; number < number_; ++number) {
    RangeTblEntry* entry = pairing_.covers(number) ? unused_entry() : flat_copy(pairing_.asked.entry(number));
    query->rtable = PG(lappend(query->rtable, entry));
    if (!entry->lateral) continue;
    const auto translate = [&]<class T>(T*& tree) {
      tree = reinterpret_cast<T*>(columns.of_each_row(pg::node(tree)));
    };
    translate(entry->subquery);
    translate(entry->functions);
    translate(entry->tablefunc);
    translate(entry->values_lists);
  }
  RangeTblEntry* table = entry_for(form_.table);
  PG(pg::compat::add_table(query, table));
  // The left joins come last, and a lateral relation may need one of them.
  if (!rest.outer_joins.empty() && pairing_.asked.relations.size() > pairing_.covered.size() + 1 &&
      std::ranges::any_of(pairing_.asked.relations, [&](int number) {
        return !pairing_.covers(number) && pairing_.asked.entry(number)->lateral;
      }))
    columns.fail({Obstacle::OtherJoins});
}

// The original tests policies first, then what concerns one relation, then what concerns several, and only
// then groups its rows and shows them to the levels above. A later test must not see a row that an earlier
// one rejects, since it could fail on it, or reveal it. So the earlier ones become security conditions of the
// scan.
void Replacement::place_conditions(const Join& rest) {
  RangeTblEntry* table = rt_fetch(number_, query->rtable);
  const bool is_grouped = pg::is_aggregated(*form_.level.query);
  std::vector<Node*> security;
  std::vector<Node*> of_one;
  std::vector<Node*> of_several;
  for (const Condition& condition : rest.conditions) {
    Node* test = columns.of_each_row(condition.test);
    if (columns.lack) return;
    const std::set<int> named = relations_named(condition.test);
    if (condition.policy_of != 0) {
      security.push_back(test);
    } else if (!std::ranges::all_of(named, [&](int number) { return pairing_.covers(number); }) ||
               (!is_grouped && (pairing_.covered.size() == 1 || names_outer_level(test)))) {
      where_.push_back(test);
    } else {
      (named.size() > 1 ? of_several : of_one).push_back(test);
    }
  }
  if (pairing_.covered.size() > 1 && !order_guards(security, pairing_.asked.query))
    columns.fail({Obstacle::Guards});
  for (const auto* tests : {&of_one, &of_several}) {
    if (!tests->empty()) security.push_back(pg::conjunction_of(*tests));
  }
  table->securityQuals = pg::list_of(security);
}

Node* Replacement::joined(const Join& rest) {
  std::vector<Node*> items{pg::reference_to(number_)};
  for (const int number : rest.relations) items.push_back(pg::reference_to(number));
  for (const OuterJoin& join : rest.outer_joins) {
    if (join.node->jointype == JOIN_FULL) items.push_back(columns.of_each_row(pg::node(join.node)));
  }
  List* inner = pg::list_of(items);
  Node* tree = items.size() == 1 ? items[0] : pg::node(PG(makeFromExpr(inner, nullptr)));
  for (const OuterJoin& join : rest.outer_joins) {
    if (join.node->jointype == JOIN_FULL) continue;
    JoinExpr* node = flat_copy(join.node);
    const bool is_left = node->jointype == JOIN_LEFT;
    Node*& padded = is_left ? node->rarg : node->larg;
    padded = columns.of_each_row(padded);
    node->quals = columns.of_each_row(node->quals);
    (is_left ? node->larg : node->rarg) = std::exchange(tree, pg::node(node));
  }
  return tree;
}

void Replacement::drop_grouping() const {
  query->hasAggs = query->groupDistinct = false;
  query->groupClause = query->groupingSets = NIL;
  query->havingQual = nullptr;
}

void Replacement::drop_distinct() const {
  // The rest of the order only chose a row for each key.
  if (query->hasDistinctOn)
    query->sortClause = PG(list_truncate(list_copy(query->sortClause), list_length(query->distinctClause)));
  query->distinctClause = NIL;
  query->hasDistinctOn = false;
}

void Replacement::drop_limit() const {
  query->limitCount = query->limitOffset = nullptr;
  query->limitOption = LIMIT_OPTION_COUNT;
}

void Replacement::filter(Node* condition) { where_.push_back(condition); }

void Replacement::translate_outputs(const Columns::Translation& translate) {
  std::vector<TargetEntry*> outputs = pg::items<TargetEntry>(query->targetList);
  std::set<Index> references;
  const auto add_keys = [&](const List* keys) {
    for (const auto* key : pg::items<SortGroupClause>(keys)) references.insert(key->tleSortGroupRef);
  };
  for (const List* keys : {query->groupClause, query->distinctClause, query->sortClause}) add_keys(keys);
  std::set<int> pending;
  std::set<Index> windows;
  for (TargetEntry*& output : outputs) {
    output = flat_copy(output);
    if (output->resjunk && !references.contains(output->ressortgroupref)) {
      pending.insert(output->resno);
      continue;
    }
    output->expr = reinterpret_cast<Expr*>(translate(pg::node(output->expr)));
    pg::walk(query->hasWindowFuncs && !columns.lack ? pg::node(output->expr) : nullptr,
             [&](Node* node, int depth) {
               if (depth == 0 && IsA(node, WindowFunc)) windows.insert(castNode(WindowFunc, node)->winref);
               return true;
             });
  }
  auto kept = pg::items<WindowClause>(query->windowClause);
  std::erase_if(kept, [&](const WindowClause* window) { return !windows.contains(window->winref); });
  for (const WindowClause* window : kept) {
    add_keys(window->partitionClause);
    add_keys(window->orderClause);
  }
  query->windowClause = pg::list_of(kept);
  query->hasWindowFuncs = !kept.empty();
  query->targetList = NIL;
  for (TargetEntry* output : outputs) {
    if (!references.contains(output->ressortgroupref)) output->ressortgroupref = 0;
    if (pending.contains(output->resno)) {
      // A set multiplies the rows, whether or not anything sorts by it.
      if (output->ressortgroupref == 0 &&
          !(query->hasTargetSRFs && PG(expression_returns_set(pg::node(output->expr)))))
        continue;
      output->expr = reinterpret_cast<Expr*>(translate(pg::node(output->expr)));
    }
    output->resno = static_cast<AttrNumber>(list_length(query->targetList) + 1);
    query->targetList = PG(lappend(query->targetList, output));
  }
}

// False if the table has replaced some of a CTE's references only: they must all see the same choice of rows.
bool Replacement::drop_unused_ctes() const {
  if (query->cteList == NIL) return true;
  auto before = cte_references(pairing_.asked.query);
  auto ctes = pg::items<CommonTableExpr>(query->cteList);
  for (;;) {
    auto now = cte_references(query);
    if (std::erase_if(ctes, [&](const CommonTableExpr* cte) { return now[cte->ctename] == 0; }) == 0)
      return std::ranges::all_of(ctes,
                                 [&](const auto* cte) { return now[cte->ctename] >= before[cte->ctename]; });
    query->cteList = pg::list_of(ctes);
  }
}

Match Replacement::finish(const Columns::Translation& translate) {
  if (!columns.lack) translate_outputs(translate);
  if (!columns.lack && query->havingQual != nullptr) query->havingQual = translate(query->havingQual);
  if (columns.lack) return {.obstacle = columns.lack};
  query->jointree->quals = pg::conjunction_of(where_);
  if (!drop_unused_ctes()) return {};
  // A security condition must not become a join's.
  if (names_outer_level(pg::node(rt_fetch(number_, query->rtable)->securityQuals))) keep_apart(query);
  return {query, {}};
}

}  // namespace pg_trickle::matching
