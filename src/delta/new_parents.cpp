#include "pg_trickle/delta/new_parents.hpp"

#include <algorithm>

#include "pg_trickle/delta/keys.hpp"

namespace pg_trickle::delta {
namespace {

// For fewer changed rows, the longer statement costs more than it saves.
constexpr int kLeastMagnitude = 2;

// The inputs whose rows the node multiplies, and never pads or hides.
size_t factors(const Node& node) {
  if (node.is<Join>() && !looks_up_right(node)) return 2;
  return node.is<Filter, Map, Join, LeftJoin, Lookup>() ? 1 : 0;
}

void collect_factors(const Rel& rel, std::vector<Rel>& found) {
  found.push_back(rel);
  for (size_t i = 0; i < factors(*rel); ++i) collect_factors(rel->inputs[i], found);
}

std::vector<Rel> factors_of(const Rel& rel) {
  std::vector<Rel> found;
  collect_factors(rel, found);
  return found;
}

struct Family {
  Rel parent;
  Rel child;
  Rel filtered_parent{};
  ColumnList key{};  // of the parent
  Exprs ties{};
  bool child_key_has_it = false;
};

// The scan with the conditions that stand right above it.
Rel with_conditions(const std::vector<Rel>& parts, const Rel& scan) {
  const auto above = std::ranges::find_if(parts, [&](const Rel& part) {
    return part->is<Filter>() && part->inputs[0] == scan && part->free.empty();
  });
  return above != parts.end() ? with_conditions(parts, *above) : scan;
}

Family family_of(const Query& query, const std::vector<Rel>& parts, const Rel& parent, const Rel& child) {
  Family family{parent, child, with_conditions(parts, parent)};
  std::set<int> tied;
  for (const Rel& part : parts) {
    const auto* where = part->as<Filter>();
    if (where == nullptr || !where->condition.equates) continue;
    auto [own, other] = *where->condition.equates;
    if (!parent->columns.contains(own)) std::swap(own, other);
    if (!parent->columns.contains(own) || !child->columns.contains(other)) continue;
    family.key = list_of(set_of(family.key + ColumnList{own}));
    family.ties.push_back(where->condition);
    tied.insert(query.columns[other].attnum);
  }
  for (const std::vector<int>& key : query.sources[child->as<Scan>()->input.index].unique_keys) {
    const std::set<int> attnums(key.begin(), key.end());
    if (attnums.size() > tied.size() && std::ranges::includes(attnums, tied)) family.child_key_has_it = true;
  }
  return family;
}

// The two changed tables that are most likely to have gained rows together. Any would be right.
std::optional<Family> likeliest_family(const Builder& builder, const Rel& rel) {
  const std::vector<Rel> parts = factors_of(rel);
  const auto magnitude = [&](const Rel& part) {
    const std::map<Input, int>& known = builder.circumstances.magnitudes;
    const auto size =
        part->is<Scan>() && source_under(part) ? known.find(part->as<Scan>()->input) : known.end();
    return size != known.end() ? size->second : 0;
  };
  const auto rank = [&](const Family& family) {
    return std::pair(magnitude(family.child), family.child_key_has_it);
  };
  std::optional<Family> best;
  for (const Rel& child : parts) {
    // A condition of their own may leave too few children to be worth a lookup of each parent.
    if (magnitude(child) < kLeastMagnitude || with_conditions(parts, child) != child) continue;
    for (const Rel& parent : parts) {
      if (parent == child || magnitude(parent) == 0 || magnitude(parent) > magnitude(child) ||
          !builder.can_net(list_of(parent->columns)))
        continue;
      const Family family = family_of(builder.plan.query, parts, parent, child);
      if (!family.ties.empty() && is_unique(builder.plan, parent, set_of(family.key)) &&
          (!best || rank(family) > rank(*best)))
        best = family;
    }
  }
  return best;
}

// The term's scan of that table's delta; null if it reads the table itself.
Rel delta_in(const Term& term, const Rel& table) {
  for (const Rel& part : factors_of(term.rows)) {
    const auto* scan = part->as<Scan>();
    if (scan != nullptr && scan->weight && scan->columns == table->as<Scan>()->columns) return part;
  }
  return nullptr;
}

// A counted lookup adds up the delta of its left rows, and a parent inside that sum cannot be replaced.
bool hides_parent(const Family& family, const Term& term) {
  return delta_in(term, family.child) && !delta_in(term, family.parent) &&
         std::ranges::count(factors_of(term.rows), family.parent) == 0;
}

ColumnList with_weight(const Rel& delta) {
  return delta->as<Scan>()->columns + ColumnList{delta->as<Scan>()->weight.value_or(-1)};
}

// `rows` stand for the parent's.
Rel filtered(const Family& family, const Rel& rows) {
  return replace(family.filtered_parent, family.parent.get(), rows);
}

// K, with repeats.
Rel added_parents(Builder& builder, const Family& family) {
  const Scan& parent = *family.parent->as<Scan>();
  const ColumnId weight = builder.fresh();
  return filter(filtered(family, make(Scan{parent.input, parent.columns, weight})), {sql("{} > 0", weight)});
}

// dO - O|K
Named netted_parents(Builder& builder, const Family& family, const Rel& delta) {
  const ColumnList& columns = family.parent->as<Scan>()->columns;
  const ColumnId weight = with_weight(delta).back();
  const ColumnList changed = builder.fresh(family.key.size());
  const Rel current =
      semi_join(family.filtered_parent, rename(added_parents(builder, family), family.key, changed),
                pairwise_equal(builder.plan.query, family.key, changed));
  const Rel both =
      united(with_weight(delta), {filtered(family, delta), make(Map{{{weight, {"-1"}}}}, {current})});
  return builder.with(std::string(kNettedParentsPrefix), builder.netted(both, columns, weight),
                      with_weight(delta));
}

// Of an anti-join the planner would expect no rows at all, and of this test half.
Rel without_changed_parents(Builder& builder, const Family& family, const Rel& children) {
  const ColumnId found = builder.fresh();
  const Rel keys =
      make(Aggregate{family.key, {{found, {"bool_and(true)"}}}}, {added_parents(builder, family)});
  const Rel tested = make(LeftJoin{family.ties, found}, {children, keys});
  return rename(filter(tested, {sql("{} IS NOT TRUE", found)}), with_weight(children), with_weight(children));
}

}  // namespace

Terms cancel_new_parents(Builder& builder, const Rel& rel, Terms terms) {
  const std::optional<Family> family = terms.size() > 1 ? likeliest_family(builder, rel) : std::nullopt;
  if (!family || std::ranges::any_of(terms, [&](const Term& term) { return hides_parent(*family, term); }))
    return terms;
  std::optional<Named> netted;
  for (Term& term : terms) {
    const Rel children = delta_in(term, family->child);
    if (!children) continue;
    if (const Rel parents = delta_in(term, family->parent)) {
      if (!netted) netted = netted_parents(builder, *family, parents);
      term.rows = replace(term.rows, parents.get(), renamed(*netted, with_weight(parents)));
    } else {
      term.rows = replace(term.rows, children.get(), without_changed_parents(builder, *family, children));
    }
  }
  return terms;
}

}  // namespace pg_trickle::delta
