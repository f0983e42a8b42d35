// What is remembered here can only keep a table from being tried. Whether it answers is decided anew for each
// plan.
#include "pg_trickle/matching/screen.hpp"

#include <unordered_map>

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/matching/attempt.hpp"
#include "pg_trickle/matching/fingerprint.hpp"
#include "pg_trickle/matching/search.hpp"

namespace pg_trickle::matching {
namespace {

// What is known of the statements that differ only in their constants.
struct Shape {
  std::vector<Oid> tables;        // all that could match any of them
  std::vector<uint32> constants;  // the hashes of those tables', in order
};

struct Survey {
  std::vector<Oid> matching;
  std::vector<Oid> undecided;  // they might match with other constants
};

// By hashes of statements.
struct Memory {
  std::unordered_map<uint64, std::shared_ptr<const Shape>> shapes;
  std::unordered_map<uint64, Survey> surveys;
};

Memory& memory() {
  static auto* known = new Memory;
  return *known;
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
      readers->all_aggregate = readers->all_aggregate && pg::is_aggregated(*stored->forms.back().level.query);
    });
  }
  if (readers->tables.empty()) return nullptr;
  memory() = {};
  return readers;
}

[[gnu::hot]] std::shared_ptr<const Readers> readers_of_source(Oid source) {
  static auto& cache = *new pg::Cache<Oid, std::shared_ptr<const Readers>>;
  return cache.get(source, [&](pg::Watch& watch) { return load_readers(source, watch); });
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
  glance->aggregates = glance->aggregates || pg::is_aggregated(*query) || query->distinctClause != NIL;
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

// All that the statement's tables could match, with whatever constants. A table that has a condition on some
// column can only answer a query that has one too.
std::shared_ptr<const Shape> shape_of(Query* statement) {
  auto shape = std::make_shared<Shape>();
  if (!only_reads(statement)) return shape;
  std::set<Oid> tables;
  for (const Oid source : tables_in(statement)) {
    if (const auto readers = readers_of_source(source))
      tables.insert(readers->tables.begin(), readers->tables.end());
  }
  std::set<uint32> constants;
  attempt([&] {
    Query* plain = pg::copy(statement);
    normalize(plain, Barriers::Ignored);
    ColumnSet tested;
    bool is_complete = true;
    pg::walk(pg::node(plain), [&](Node* node, int) {
      if (IsA(node, Query) && !add_tested_columns(castNode(Query, node), tested)) is_complete = false;
      return true;
    });
    for (const Oid table : tables) {
      const auto stored = stored_query_of(table);
      if (stored == nullptr || (is_complete && !std::ranges::includes(tested, stored->tested))) continue;
      shape->tables.push_back(table);
      constants.insert(stored->constants.begin(), stored->constants.end());
    }
  });
  shape->constants.assign(constants.begin(), constants.end());
  return shape;
}

Survey survey(Query* statement, const std::vector<Oid>& tables) {
  Survey result;
  std::optional<Search> search;
  if (attempt([&] { search.emplace(statement, false); })) return result;
  for (const Oid table : tables) {
    attempt([&] {
      const auto stored = stored_query_of(table);
      const Match found = stored != nullptr ? search->best_for(*stored) : Match{};
      if (found.replacement != nullptr) result.matching.push_back(table);
      if (found.replacement == nullptr && found.turns_on_constants) result.undecided.push_back(table);
    });
  }
  return result;
}

// Finding out may make us forget, so nothing refers to the memory meanwhile.
template <class Value, class Find>
[[gnu::hot]] Value recalled(std::unordered_map<uint64, Value>& known, uint64 hash, Find find) {
  constexpr size_t kMaxKnown = 4096;
  if (const auto found = known.find(hash); found != known.end()) return found->second;
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  Value value = find();
  if (known.size() >= kMaxKnown) known.clear();
  return known[hash] = std::move(value);
}

}  // namespace

[[gnu::hot]] bool reads_source(Query* statement) {
  Glance glance;
  glance_at(pg::node(statement), &glance);
  return glance.has_readers && (glance.aggregates || !glance.readers_aggregate);
}

[[gnu::hot]] std::vector<Oid> tables_worth_trying(Query* statement) {
  const Fingerprint print(statement);
  const auto shape = recalled(memory().shapes, print.of_shape(), [&] { return shape_of(statement); });
  if (shape->tables.empty()) return {};
  Survey alike = recalled(memory().surveys, print.telling_apart(shape->constants),
                          [&] { return survey(statement, shape->tables); });
  if (!alike.undecided.empty()) {
    const Survey exact =
        recalled(memory().surveys, print.of_all(), [&] { return survey(statement, alike.undecided); });
    alike.matching.insert(alike.matching.end(), exact.matching.begin(), exact.matching.end());
  }
  return std::move(alike.matching);
}

}  // namespace pg_trickle::matching
