// Each scan of a divided source gives a row an *origin*: the shard that it came from. On one shard, a tree
// gives those of its rows whose origins are all that shard. An equality between two origins' columns makes
// them one. So the shards' results add up to the query's if a single origin is left at the root.
//
// That holds through an operator that needs whole groups if each origin is among its keys. It holds through a
// subquery or an outer join if the right side has no origin left but those equated with the left row's, since
// it then finds all of its rows on that row's shard.
#include "pg_trickle/delta/locality.hpp"

#include <algorithm>

namespace pg_trickle::delta {
namespace {

// The origin of whatever an enclosing row supplies, which is on this shard already.
constexpr int kEnclosing = 0;

struct Origins {
  struct Carrier {
    int origin;
    bool padded = false;  // it may be NULL instead
  };

  std::set<int> all{};
  std::map<ColumnId, Carrier> carriers{};

  void merge(int from, int into) {
    all.erase(from);
    for (auto& [column, carrier] : carriers) {
      if (carrier.origin == from) carrier.origin = into;
    }
  }
  [[nodiscard]] bool carries(ColumnId column, int origin) const {
    const auto found = carriers.find(column);
    return found != carriers.end() && found->second.origin == origin && !found->second.padded;
  }
};

class OriginFinder {
 public:
  OriginFinder(const Query& query, const std::map<int, int>& divided_by)
      : query_(query), divided_by_(divided_by) {}

  // `enclosing` are the carriers of the rows that the tree can refer to.
  Origins find(const Rel& rel, const ColumnSet& enclosing) {
    const Node& node = *rel;
    if (const auto* scan = node.as<Scan>()) return of_scan(*scan);
    if (const auto* rows = node.as<Generate>(); rows != nullptr && !rows->opaque.empty())
      throw Unsupported("it has " + rows->opaque);
    if (node.inputs.empty()) return {};
    if (node.is<Union, Recursive>()) return of_union(node, enclosing);
    Origins origins = find(node.inputs[0], enclosing);
    if (node.inputs.size() > 1) add_right_side(node, enclosing, origins);
    if (const auto* filter = node.as<Filter>()) equate(filter->condition, enclosing, origins);
    if (const auto* map = node.as<Map>()) add_copies(*map, origins);
    if (makes_groups(node)) require_whole_groups(node, origins);
    std::erase_if(origins.carriers, [&](const auto& entry) { return !node.columns.contains(entry.first); });
    return origins;
  }

 private:
  Origins of_scan(const Scan& scan) {
    const auto divided = divided_by_.find(scan.input.index);
    if (divided == divided_by_.end()) return {};
    Origins origins{{++last_origin_}};
    for (const ColumnId column : scan.columns) {
      if (query_.columns[column].attnum == divided->second) origins.carriers[column] = {last_origin_};
    }
    return origins;
  }

  Origins of_union(const Node& node, const ColumnSet& enclosing) {
    std::vector<Origins> branches;
    branches.reserve(node.inputs.size());
    for (const Rel& input : node.inputs) branches.push_back(find(input, enclosing));
    const auto all_have = [&](size_t count) {
      return std::ranges::all_of(branches, [&](const Origins& branch) { return branch.all.size() == count; });
    };
    if (all_have(0)) return {};
    if (node.is<Recursive>()) throw Unsupported("it recurses over a distributed table");
    if (!all_have(1))
      throw Unsupported(
          "a set operation or a full join has a part that does not follow the distribution column");
    const Union& rows = *node.as<Union>();
    Origins origins{{++last_origin_}};
    for (size_t position = 0; position < rows.columns.size(); ++position) {
      bool carried = true;
      for (size_t i = 0; i < branches.size(); ++i)
        carried = carried && branches[i].carries(rows.branches[i][position], *branches[i].all.begin());
      if (carried) origins.carriers[rows.columns[position]] = {last_origin_};
    }
    return origins;
  }

  void add_right_side(const Node& node, const ColumnSet& enclosing, Origins& left) {
    ColumnSet supplied = enclosing;
    for (const auto& entry : left.carriers) supplied.insert(entry.first);
    Origins right = find(node.inputs[1], supplied);
    const auto* outer_join = node.as<LeftJoin>();
    for (const Expr& condition : outer_join != nullptr ? outer_join->on : std::vector<Expr>{})
      equate(condition, supplied, right);
    if (!node.is<Join>() && !right.all.empty()) {
      throw Unsupported(outer_join != nullptr
                            ? "an outer join is not on the distribution column"
                            : "a subquery is not tied to its row by the distribution column");
    }
    // What the right side took for enclosing is the left's origin, if it can be no other.
    const bool is_left = left.all.size() == 1 && enclosing.empty();
    for (auto [column, carrier] : right.carriers) {
      // An outer join's condition need not hold for a row of its left side.
      if (!node.inputs[1]->columns.contains(column)) continue;
      if (carrier.origin == kEnclosing && !left.all.empty() && !is_left) continue;
      if (carrier.origin == kEnclosing && is_left) carrier.origin = *left.all.begin();
      left.carriers[column] = {carrier.origin, carrier.padded || !node.is<Join>()};
    }
    left.all.insert(right.all.begin(), right.all.end());
  }

  void equate(const Expr& condition, const ColumnSet& enclosing, Origins& origins) const {
    if (!condition.equates) return;
    const auto origin_of = [&](ColumnId column) -> std::optional<int> {
      if (origins.carriers.contains(column)) return origins.carriers.at(column).origin;
      return enclosing.contains(column) ? std::optional(kEnclosing) : std::nullopt;
    };
    const auto [first, second] = *condition.equates;
    const auto [lower, higher] = std::minmax({origin_of(first), origin_of(second)});
    if (!higher || !query_.are_alike(first, second)) return;
    if (lower && *lower != *higher) origins.merge(*higher, *lower);
    for (const ColumnId column : {first, second}) {
      if (!enclosing.contains(column)) origins.carriers[column] = {lower.value_or(*higher)};
    }
  }

  void add_copies(const Map& map, Origins& origins) const {
    for (const Computed& computed : map.columns) {
      if (computed.value.uses.size() != 1) continue;
      const ColumnId original = *computed.value.uses.begin();
      if (computed.value.sql == name(original) && origins.carriers.contains(original) &&
          query_.are_alike(computed.column, original))
        origins.carriers[computed.column] = origins.carriers.at(original);
    }
  }

  static void require_whole_groups(const Node& node, const Origins& origins) {
    for (const int origin : origins.all) {
      if (std::ranges::any_of(group_keys(node), [&](ColumnId key) { return origins.carries(key, origin); }))
        continue;
      if (origins.all.size() > 1) throw Unsupported("a join is not on the distribution column");
      throw Unsupported(
          node.is<Aggregate>() ? "an aggregate or DISTINCT is not grouped by the distribution column"
          : node.is<Window>()  ? "a window is not partitioned by the distribution column"
                               : "a LIMIT or DISTINCT ON spans values of the distribution column");
    }
  }

  const Query& query_;
  const std::map<int, int>& divided_by_;
  int last_origin_ = kEnclosing;
};

}  // namespace

Locality locality(const Query& query, const Rel& root, const std::map<int, int>& divided_by) {
  try {
    const Origins origins = OriginFinder(query, divided_by).find(root, {});
    if (origins.all.empty()) return {"its rows come from no distributed table"};
    if (origins.all.size() > 1) return {"a join is not on the distribution column"};
    for (int position = 0; position < std::ssize(query.outputs); ++position) {
      if (origins.carries(query.outputs[position], *origins.all.begin())) return {.key = position};
    }
    return {};
  } catch (const Unsupported& obstacle) {
    return {obstacle.what()};
  }
}

}  // namespace pg_trickle::delta
