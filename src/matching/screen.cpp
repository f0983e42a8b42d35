// What is remembered here can only keep a table from being tried. Whether it answers is decided anew for each
// plan.
#include "pg_trickle/matching/screen.hpp"

#include <unordered_map>

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/matching/attempt.hpp"
#include "pg_trickle/matching/search.hpp"

namespace pg_trickle::matching {
namespace {

struct Memory {
  std::vector<Oid> tables;
  bool turns_on_constants = false;
};

// By the hash of a statement.
std::unordered_map<uint64, Memory>& memories() {
  static auto* all = new std::unordered_map<uint64, Memory>;
  return *all;
}

// The tables that read one source, and have the rewrite property.
struct Readers {
  std::vector<Oid> tables;
  bool all_aggregate = true;
};

std::shared_ptr<const Readers> load_readers(Oid source, pg::Watch& watch) {
  watch.relation(source);
  auto readers = std::make_shared<Readers>();
  for (const Oid table : catalog::readers_through_views(source)) {
    const auto definition = catalog::find_definition(table);
    if (!definition || !definition->rewrite) continue;
    watch.relation(table);
    attempt([&] {
      const auto stored = stored_query_of(table);
      if (stored == nullptr) return;
      watch.add(stored->watch);
      readers->tables.push_back(table);
      readers->all_aggregate = readers->all_aggregate && is_aggregated(*stored->forms.back().level.query);
    });
  }
  if (readers->tables.empty()) return nullptr;
  memories().clear();
  return readers;
}

[[gnu::hot]] std::shared_ptr<const Readers> readers_of_source(Oid source) {
  static auto& cache = *new pg::Cache<Oid, std::shared_ptr<const Readers>>;
  return cache.get(source, [&](pg::Watch& watch) { return load_readers(source, watch); });
}

template <class State>
pg::compat::Walker as_walker(bool (*walker)(Node*, State*)) {
  return reinterpret_cast<pg::compat::Walker>(reinterpret_cast<void (*)()>(walker));
}

struct Glance {
  bool has_readers = false;
  bool readers_aggregate = true;
  bool aggregates = false;
};

// It looks at no expression unless there is a subquery in one.
[[gnu::hot]] bool glance_at(Node* node, Glance* glance) {
  if (node == nullptr) return false;
  if (!IsA(node, Query)) return expression_tree_walker(node, as_walker(glance_at), glance);
  Query* query = castNode(Query, node);
  glance->aggregates = glance->aggregates || is_aggregated(*query) || query->distinctClause != NIL;
  const bool is_plain = !query->hasSubLinks && query->cteList == NIL;
  for (int i = 0; i < list_length(query->rtable); ++i) {
    const auto* entry = list_nth_node(RangeTblEntry, query->rtable, i);
    if (entry->rtekind == RTE_SUBQUERY && is_plain) glance_at(pg::node(entry->subquery), glance);
    if (entry->rtekind != RTE_RELATION || entry->relid < FirstNormalObjectId ||
        entry->relkind == RELKIND_VIEW)
      continue;
    pg::entry([&] {
      const auto readers = readers_of_source(entry->relid);
      if (readers == nullptr) return;
      glance->has_readers = true;
      glance->readers_aggregate = glance->readers_aggregate && readers->all_aggregate;
    });
  }
  return !is_plain && query_tree_walker(query, as_walker(glance_at), glance, QTW_IGNORE_JOINALIASES);
}

// Many drivers send literals. A constant that no table has counts only for which others it equals.
struct Hashes {
  static constexpr uint64 kPrime = 0x100000001b3;

  void add(uint64 value) { of_shape = (of_shape ^ value) * kPrime + (of_shape >> 32); }
  void add(uint64 first, uint64 second) { add(first << 32 | second); }

  void add_constant(const Const& constant) {
    const uint32 hash = hash_of_constant(constant);
    of_constants = (of_constants ^ hash) * kPrime;
    auto* const end = seen.begin() + count;
    const auto* const found = std::find(seen.begin(), end, hash);
    if (found == end && count < seen.size()) seen[count++] = hash;
    add(constant.consttype, is_stored_constant(hash) ? hash : found - seen.begin());
  }

  uint64 of_shape = 0;
  uint64 of_constants = 1;
  std::array<uint32, 16> seen;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  size_t count = 0;
};

// What the node says beside its tag and its children.
[[gnu::hot]] uint64 detail_of(const Node* node) {
  switch (nodeTag(node)) {
    case T_TargetEntry:
      return castNode(TargetEntry, node)->ressortgroupref * 2 +
             (castNode(TargetEntry, node)->resjunk ? 1 : 0);
    case T_OpExpr:
      return castNode(OpExpr, node)->opno;
    case T_ScalarArrayOpExpr:
      return castNode(ScalarArrayOpExpr, node)->opno * 2 + (castNode(ScalarArrayOpExpr, node)->useOr ? 1 : 0);
    case T_FuncExpr:
      return castNode(FuncExpr, node)->funcid;
    case T_Aggref:
      return castNode(Aggref, node)->aggfnoid;
    case T_WindowFunc:
      return castNode(WindowFunc, node)->winfnoid;
    case T_BoolExpr:
      return castNode(BoolExpr, node)->boolop;
    case T_NullTest:
      return castNode(NullTest, node)->nulltesttype;
    case T_BooleanTest:
      return castNode(BooleanTest, node)->booltesttype;
    case T_MinMaxExpr:
      return castNode(MinMaxExpr, node)->op;
    case T_CoerceViaIO:
      return castNode(CoerceViaIO, node)->resulttype;
    case T_CollateExpr:
      return castNode(CollateExpr, node)->collOid;
    case T_FieldSelect:
      return castNode(FieldSelect, node)->fieldnum;
    case T_SQLValueFunction:
      return castNode(SQLValueFunction, node)->op;
    case T_Param:
      return castNode(Param, node)->paramid;
    case T_SubLink:
      return castNode(SubLink, node)->subLinkType;
    case T_JoinExpr:
      return castNode(JoinExpr, node)->jointype;
    case T_SetOperationStmt:
      return castNode(SetOperationStmt, node)->op * 2 + (castNode(SetOperationStmt, node)->all ? 1 : 0);
    case T_SortGroupClause:
      return castNode(SortGroupClause, node)->sortop * 2 +
             (castNode(SortGroupClause, node)->nulls_first ? 1 : 0) +
             (castNode(SortGroupClause, node)->tleSortGroupRef << 24);
    case T_WindowClause:
      return castNode(WindowClause, node)->frameOptions;
    default:
      return 0;
  }
}

[[gnu::hot]] bool add_to_hashes(Node* node, Hashes* hashes) {
  if (node == nullptr) return false;
  if (IsA(node, Var)) {
    const Var* column = castNode(Var, node);
    hashes->add(column->varno + (column->varlevelsup << 16), static_cast<uint16>(column->varattno));
  } else if (IsA(node, Const)) {
    hashes->add_constant(*castNode(Const, node));
  } else if (IsA(node, List)) {
    const List* list = castNode(List, node);
    hashes->add(list->length);
    for (int i = 0; i < list->length; ++i)
      add_to_hashes(static_cast<Node*>(list->elements[i].ptr_value), hashes);
  } else if (IsA(node, RangeTblEntry)) {
    hashes->add(castNode(RangeTblEntry, node)->relid, castNode(RangeTblEntry, node)->inh ? 1 : 0);
  } else if (IsA(node, Query)) {
    Query* query = castNode(Query, node);
    hashes->add(list_length(query->groupClause) + (list_length(query->groupingSets) << 16),
                list_length(query->distinctClause) + (list_length(query->rowMarks) << 16));
    query_tree_walker(query, as_walker(add_to_hashes), hashes,
                      QTW_IGNORE_JOINALIASES | QTW_EXAMINE_RTES_BEFORE | QTW_EXAMINE_SORTGROUP);
  } else {
    hashes->add(nodeTag(node), detail_of(node));
    expression_tree_walker(node, as_walker(add_to_hashes), hashes);
  }
  return false;
}

Memory survey(Query* statement) {
  Memory memory;
  if (!only_reads(statement)) return memory;
  std::set<Oid> tables;
  for (const Oid source : tables_in(statement)) {
    if (const auto readers = readers_of_source(source))
      tables.insert(readers->tables.begin(), readers->tables.end());
  }
  std::optional<Search> search;
  if (attempt([&] { search.emplace(statement, false); })) return memory;
  for (const Oid table : tables) {
    attempt([&] {
      const auto stored = stored_query_of(table);
      const Match found = stored != nullptr ? search->best_for(*stored) : Match{};
      if (found.replacement != nullptr) memory.tables.push_back(table);
      if (found.replacement == nullptr && found.turns_on_constants) memory.turns_on_constants = true;
    });
  }
  return memory;
}

}  // namespace

[[gnu::hot]] bool reads_source(Query* statement) {
  Glance glance;
  glance_at(pg::node(statement), &glance);
  return glance.has_readers && (glance.aggregates || !glance.readers_aggregate);
}

[[gnu::hot]] std::vector<Oid> tables_worth_trying(Query* statement) {
  constexpr size_t kMaxMemories = 4096;
  Hashes hashes;
  PG(add_to_hashes(pg::node(statement), &hashes));
  const uint64 whole = hashes.of_shape + hashes.of_constants;
  auto known = memories().find(hashes.of_shape);
  if (known != memories().end() && known->second.turns_on_constants) known = memories().find(whole);
  if (known != memories().end()) return known->second.tables;
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  const Memory memory = survey(statement);
  if (memories().size() >= kMaxMemories) memories().clear();
  if (memories().try_emplace(hashes.of_shape, memory).first->second.turns_on_constants)
    memories()[whole] = memory;
  return memory.tables;
}

}  // namespace pg_trickle::matching
