#include "printing.hpp"

#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::api {
namespace {

void name_distinctly(const Query* level) {
  std::set<std::string> taken;
  for (TargetEntry* entry : pg::items<TargetEntry>(level->targetList)) {
    if (entry->resjunk) continue;
    const bool is_named = entry->resname != nullptr && entry->resname != std::string("?column?");
    const std::string name =
        pg::free_name(is_named ? entry->resname : "value", [&](const std::string& choice) {
          return SystemAttributeByName(choice.c_str()) != nullptr || !taken.insert(choice).second;
        });
    entry->resname = PG(pstrdup(name.c_str()));
  }
}

// Rebuilds a level's FROM clause from joins alone, each with an ON and a new entry that lists its columns.
class FromClause {
 public:
  explicit FromClause(Query* level) : level_(level) {}

  void rebuild() {
    for (RangeTblEntry* entry : pg::items<RangeTblEntry>(level_->rtable)) {
      if (entry->rtekind != RTE_JOIN) continue;
      entry->rtekind = RTE_RESULT;
      entry->alias = entry->join_using_alias = nullptr;
      entry->eref = PG(makeAlias("unused", NIL));
      entry->joinaliasvars = NIL;
    }
    std::vector<Node*> items;
    for (Node* item : pg::items(level_->jointree->fromlist))
      items.push_back(rebuilt(item, level_->jointree->quals));
    level_->jointree->fromlist = pg::list_of(items);
  }

 private:
  // What must still filter the item's rows is added to `filter`.
  Node* rebuilt(Node* item, Node*& filter) {
    if (IsA(item, RangeTblRef)) return item;
    if (IsA(item, FromExpr)) {
      Node* joined = nullptr;
      for (Node* child : pg::items(castNode(FromExpr, item)->fromlist)) {
        Node* next = rebuilt(child, filter);
        joined = joined == nullptr ? next : join(JOIN_INNER, joined, next, nullptr);
      }
      filter = PG(make_and_qual(filter, castNode(FromExpr, item)->quals));
      return joined;
    }
    const JoinExpr* old = castNode(JoinExpr, item);
    const JoinType type = old->jointype;
    Node* on = old->quals;
    Node* nowhere = nullptr;
    Node* left = rebuilt(old->larg, type == JOIN_FULL ? nowhere : type == JOIN_LEFT ? filter : on);
    Node* right = rebuilt(old->rarg, type == JOIN_FULL ? nowhere : type == JOIN_RIGHT ? filter : on);
    if (nowhere != nullptr) throw pg::Error(ERRCODE_INTERNAL_ERROR, "a filter was merged into a FULL JOIN");
    return join(type, left, right, on);
  }

  Node* join(JoinType type, Node* left, Node* right, Node* on) {
    return pg::call([&] {
      RangeTblEntry* entry = makeNode(RangeTblEntry);
      entry->rtekind = RTE_JOIN;
      entry->jointype = type;
      entry->eref = makeAlias("unnamed_join", NIL);
      entry->joinleftcols = add_columns(left, entry);
      entry->joinrightcols = add_columns(right, entry);
      level_->rtable = lappend(level_->rtable, entry);
      JoinExpr* result = makeNode(JoinExpr);
      result->jointype = type;
      result->larg = left;
      result->rarg = right;
      result->quals = on;
      result->rtindex = list_length(level_->rtable);
      return pg::node(result);
    });
  }

  // Gives their numbers in `side`. It raises errors the server's way.
  List* add_columns(Node* side, RangeTblEntry* join) const {
    const int position =
        IsA(side, JoinExpr) ? castNode(JoinExpr, side)->rtindex : castNode(RangeTblRef, side)->rtindex;
    List* names = NIL;
    List* columns = NIL;
    pg::compat::expand_entry(rt_fetch(position, level_->rtable), &names, &columns);
    List* numbers = NIL;
    for (int i = 0; i < list_length(columns); ++i) {
      if (!IsA(list_nth(columns, i), Var)) continue;
      Var* column = list_nth_node(Var, columns, i);
      column->varnosyn = column->varno = position;
      join->eref->colnames = lappend(join->eref->colnames, list_nth(names, i));
      join->joinaliasvars = lappend(join->joinaliasvars, column);
      numbers = lappend_int(numbers, i + 1);
    }
    return numbers;
  }

  Query* level_;
};

// PostgreSQL 15 insists on an alias for a subquery, and an expanded view has none.
void give_aliases(const Query* level) {
  for (RangeTblEntry* entry : pg::items<RangeTblEntry>(level->rtable)) {
    if (entry->rtekind != RTE_SUBQUERY || level->setOperations != nullptr) continue;
    entry->eref->colnames = NIL;
    for (const TargetEntry* column : pg::items<TargetEntry>(entry->subquery->targetList)) {
      if (!column->resjunk)
        entry->eref->colnames = PG(lappend(entry->eref->colnames, makeString(column->resname)));
    }
    entry->alias = pg::copy(entry->eref);
  }
}

}  // namespace

std::string sql_of_merged(Query* query) {
  std::vector<Query*> levels;
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (IsA(node, Query)) levels.push_back(castNode(Query, node));
    if (!IsA(node, Var)) return true;
    // These say how the column was spelled, which may have been through a join's alias.
    castNode(Var, node)->varnosyn = castNode(Var, node)->varno;
    castNode(Var, node)->varattnosyn = castNode(Var, node)->varattno;
    return true;
  });
  name_distinctly(query);
  for (const Query* level : levels) {
    for (const auto* entry : pg::items<RangeTblEntry>(level->rtable)) {
      if (entry->rtekind == RTE_SUBQUERY) name_distinctly(entry->subquery);
    }
  }
  for (Query* level : levels) {
    give_aliases(level);
    FromClause(level).rebuild();
  }
  return pg::query_sql(query);
}

}  // namespace pg_trickle::api
