#include "pg_trickle/delta/relevance.hpp"

#include <algorithm>

namespace pg_trickle::delta {
namespace {

using Equalities = std::vector<std::pair<ColumnId, ColumnId>>;

void add_test(KeyTests& tests, const KeyTest& test) {
  if (std::ranges::count(tests, test) == 0) tests.push_back(test);
}

bool is_test_of(const KeyTest& test, ColumnId column) { return test.derivation == Derivation{{column}}; }

KeyTests only_on(KeyTests tests, const ColumnSet& columns) {
  std::erase_if(
      tests, [&](const KeyTest& test) { return !std::ranges::includes(columns, test.derivation.needs()); });
  return tests;
}

class RelevanceFinder {
 public:
  RelevanceFinder(const Plan& plan, int conditions) : plan_(plan), conditions_(conditions) {
    for (const Stage& stage : plan.stages) {
      for (const Node* node : nodes(stage.body)) {
        for (const auto& [a, b] : equalities_of(*node)) equated_.insert({a, b});
      }
    }
  }

  Relevance from_last_stage(const KeyTests& tests) && {
    enter_stage(static_cast<int>(plan_.stages.size()) - 1, tests);
    if (visits_ > kMostVisits) return {};
    std::erase_if(found_.uses,
                  [](const auto& input) { return std::ranges::any_of(input.second, &KeyTests::empty); });
    return std::move(found_);
  }

 private:
  // A stage is entered once for each way to it, and there can be very many.
  static constexpr int kMostVisits = 4 * kMaxOperators;

  // A foreign key is often an integer of another width than the key, a varchar to its text, or a domain.
  [[nodiscard]] bool are_kin(ColumnId a, ColumnId b) const {
    const std::string& kinship = plan_.query.type(a).kinship;
    return plan_.query.are_alike(a, b) || (!kinship.empty() && kinship == plan_.query.type(b).kinship);
  }

  [[nodiscard]] Equalities equalities_of(const Node& node) const {
    Equalities found;
    for (const Expr* condition :
         node.is<Filter, LeftJoin>() ? expressions(node.op) : std::vector<const Expr*>{}) {
      if (condition->equates && are_kin(condition->equates->first, condition->equates->second))
        found.push_back(*condition->equates);
    }
    return found;
  }

  // A function can tell apart two values that a group takes for one, as the text of 1.0 and 1.00 does.
  [[nodiscard]] KeyTests on_whole_groups(const Node& node, KeyTests tests) const {
    if (node.is<Recursive>()) return {};
    if (!makes_groups(node)) return tests;
    std::erase_if(tests, [&](const KeyTest& test) {
      const auto is_exact = [&](ColumnId column) { return plan_.query.type(column).exact; };
      return !test.derivation.steps.empty() && !std::ranges::all_of(test.derivation.needs(), is_exact);
    });
    return only_on(std::move(tests), set_of(group_keys(node)) | node.free);
  }

  // False if the test cannot be put in terms of what the columns are computed from.
  bool substitute(Derivation& derivation, const std::vector<Computed>& columns) const {
    const ColumnSet needs = derivation.needs();
    ColumnList keys = derivation.keys;
    std::vector<Computed> steps;
    for (const Computed& computed : columns) {
      if (!needs.contains(computed.column) || computed.value.sql == name(computed.column)) continue;
      if (!computed.value.unstable.empty() || plan_.query.columns[computed.column].costly) return false;
      const ColumnId first = computed.value.uses.empty() ? computed.column : *computed.value.uses.begin();
      if (derivation.steps.empty() && computed.value.sql == name(first) &&
          plan_.query.are_alike(first, computed.column)) {
        for (size_t i = 0; i < keys.size(); ++i)
          keys[i] = derivation.keys[i] == computed.column ? first : keys[i];
      } else {
        steps.push_back(computed);
      }
    }
    derivation = {keys, steps + derivation.steps};
    return true;
  }

  [[nodiscard]] KeyTests below(const KeyTests& tests, const std::vector<Computed>& columns) const {
    KeyTests kept;
    for (KeyTest test : tests) {
      if (substitute(test.derivation, columns)) add_test(kept, test);
    }
    return kept;
  }

  KeyTests enter_stage(int number, const KeyTests& tests) {
    const Rel& body = plan_.stages[number].body;
    found_.uses[{Input::Stage, number}].push_back(on_whole_groups(*body, tests));
    return visit(body, tests, {});
  }

  KeyTests at_source(const Rel& rel, Input input, const KeyTests& tests) {
    if (std::ranges::count(found_.uses[input], tests) == 0) found_.uses[input].push_back(tests);
    KeyTests known = tests;
    for (const ColumnId column : tests.empty() ? ColumnSet{} : rel->columns& equated_) {
      if (std::ranges::any_of(tests, [&](const KeyTest& test) { return is_test_of(test, column); })) continue;
      const auto is_same = [&](const Tie& tie) { return tie.column == column && tie.tests == tests; };
      const auto number = std::ranges::find_if(found_.ties, is_same) - found_.ties.begin();
      if (number == std::ssize(found_.ties)) found_.ties.push_back({rel, column, tests});
      known.push_back({conditions_ + static_cast<int>(number), {{column}}});
    }
    return known;
  }

  void visit_branches(const Node& node, const Union& all, const KeyTests& tests) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      std::vector<Computed> columns;
      for (size_t j = 0; j < all.columns.size(); ++j) {
        columns.push_back({all.columns[j], reference(all.branches[i][j])});
        if (!plan_.query.are_alike(all.columns[j], all.branches[i][j]))
          columns.back().value.unstable = {"a conversion"};
      }
      visit(node.inputs[i], below(tests, columns), {});
    }
  }

  // The side that has tests of its own goes first, and what is learnt there serves the other.
  KeyTests visit_join(const Node& node, KeyTests tests, const Equalities& equalities) {
    const bool right_first = node.inputs[1]->free.empty() && only_on(tests, node.inputs[0]->columns).empty();
    for (const size_t side : {right_first ? 1 : 0, right_first ? 0 : 1}) {
      for (const KeyTest& test : visit(node.inputs[side], tests, equalities)) add_test(tests, test);
    }
    return tests;
  }

  // `tests` and `equalities` hold for the rows that matter, or for the outer rows that these are tied to.
  // Returns what is then known of the former.
  KeyTests visit(const Rel& rel, KeyTests tests, Equalities equalities) {
    if (++visits_ > kMostVisits) return {};
    for (size_t i = 0; i < tests.size(); ++i) {
      for (const auto& [a, b] : equalities) {
        if (is_test_of(tests[i], a)) add_test(tests, {tests[i].condition, {{b}}});
        if (is_test_of(tests[i], b)) add_test(tests, {tests[i].condition, {{a}}});
      }
    }
    // Further down, the same numbers can stand for other rows' columns.
    const ColumnSet in_scope = rel->columns | rel->free;
    tests = only_on(std::move(tests), in_scope);
    std::erase_if(equalities, [&](const auto& pair) {
      return !in_scope.contains(pair.first) || !in_scope.contains(pair.second);
    });
    return only_on(visit_inputs(rel, tests, equalities), rel->columns);
  }

  KeyTests visit_inputs(const Rel& rel, const KeyTests& tests, const Equalities& equalities) {
    if (const auto* scan = rel->as<Scan>()) {
      return scan->input.kind == Input::Stage ? enter_stage(scan->input.index, tests)
                                              : at_source(rel, scan->input, tests);
    }
    if (const auto* all = rel->as<Union>()) visit_branches(*rel, *all, tests);
    if (rel->inputs.empty() || rel->is<Union>()) return tests;
    if (rel->is<Recursive>()) {
      for (const Rel& input : rel->inputs) visit(input, {}, {});
      return {};
    }
    if (makes_groups(*rel)) return visit(rel->inputs[0], on_whole_groups(*rel, tests), {});
    if (rel->is<Join>()) return visit_join(*rel, tests, equalities);
    if (const auto* map = rel->as<Map>())
      return tests + visit(rel->inputs[0], below(tests, map->columns), equalities);
    if (rel->inputs.size() == 1) return visit(rel->inputs[0], tests, equalities + equalities_of(*rel));
    // A row that is looked up matters even if it fails a test of its own columns: it keeps NULLs from taking
    // its place.
    const Rel& left = rel->inputs[0];
    KeyTests known = visit(left, only_on(tests, left->columns | rel->free), equalities);
    const KeyTests of_matches = visit(rel->inputs[1], known + only_on(tests, rel->free), equalities_of(*rel));
    // A row that is padded with NULLs may fail these. But they go on only through equalities, as it does not.
    for (const KeyTest& test : rel->is<LeftJoin>() ? of_matches : KeyTests{}) add_test(known, test);
    return known;
  }

  const Plan& plan_;
  int conditions_;
  ColumnSet equated_;
  Relevance found_;
  int visits_ = 0;
};

}  // namespace

Relevance find_relevance(const Plan& plan, const std::vector<ColumnList>& conditions) {
  KeyTests tests;
  for (const ColumnList& keys : conditions) tests.push_back({static_cast<int>(tests.size()), {keys}});
  return RelevanceFinder(plan, static_cast<int>(tests.size())).from_last_stage(tests);
}

}  // namespace pg_trickle::delta
