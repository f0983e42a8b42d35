// Each aggregate call gets the state that suits it. Calls that need different rules or inputs become
// aggregates of their own, whose rows meet again through UNION ALL, since no join could use an index for keys
// that may be NULL.
#include <algorithm>
#include <map>
#include <utility>
#include "pg_trickle/delta/choices.hpp"

#include "pg_trickle/delta/accumulators.hpp"
#include "pg_trickle/delta/keys.hpp"
#include "pg_trickle/delta/rewrite.hpp"

namespace pg_trickle::delta {
namespace {

// The filtered source within a join that has all of `columns`; null if there is none.
const Node* table_holding(const Rel& rel, const ColumnSet& columns) {
  if (scan_under(rel) != nullptr) return source_under(rel) && rel->free.empty() ? rel.get() : nullptr;
  if (!rel->is<Filter, Map, Join, LeftJoin>()) return nullptr;
  const auto holder = std::ranges::find_if(
      rel->inputs, [&](const Rel& input) { return std::ranges::includes(input->columns, columns); });
  return holder != rel->inputs.end() ? table_holding(*holder, columns) : nullptr;
}

class Separator {
 public:
  Separator(Query& query, const Rel& node)
      : query_(query), whole_(*node->as<Aggregate>()), input_(node->inputs[0]) {}

  // Null if the aggregate is best left as it is.
  Rel finish() && {
    const auto reads_whole_group = [](const AggregateCall& call) {
      return call.kind == AggregateCall::Other && !call.distinct && !call.filter;
    };
    if (std::ranges::any_of(whole_.calls, reads_whole_group)) return nullptr;
    std::vector<AggregateCall> plain;
    std::vector<AggregateCall> extremes;
    std::map<ColumnList, std::vector<AggregateCall>> by_distinct;
    for (const AggregateCall& call : whole_.calls) {
      if (call.distinct) {
        by_distinct[call.arguments].push_back(call);
      } else if (can_accumulate(call)) {
        (call.is_extreme() ? extremes : plain).push_back(call);
      } else {
        parts_.push_back({{call}, call.filter});
      }
    }
    for (const auto& [arguments, calls] : by_distinct) parts_.push_back({calls, {}, arguments});
    if (const Node* table = joined_table_of(extremes)) {
      parts_.push_back({extremes, {}, {}, table});
    } else {
      plain = std::move(plain) + extremes;
    }
    if (parts_.empty()) return nullptr;
    // Some part must have every group.
    if (!plain.empty() ||
        std::ranges::all_of(parts_, [](const Part& part) { return part.filter.has_value(); }))
      parts_.push_back({plain});
    return parts_.size() == 1 ? evaluate(parts_[0], input_) : combined();
  }

 private:
  struct Part {
    std::vector<AggregateCall> calls;
    std::optional<ColumnId> filter{};
    ColumnList distinct{};
    const Node* table = nullptr;  // for extremes that are taken before the join too
  };

  // The columns of `table`, constants apart, that the rest of the input or the keys use.
  [[nodiscard]] ColumnSet used_around(const Node* table) const {
    ColumnSet used = set_of(whole_.keys);
    const std::function<void(const Rel&)> visit = [&](const Rel& rel) {
      if (rel.get() == table || rel->is<Shared>()) return;
      used.merge(uses(rel->op));
      std::ranges::for_each(rel->inputs, visit);
    };
    visit(input_);
    for (const Computed& constant : constant_columns(*table).columns) used.erase(constant.column);
    return used & table->columns;
  }

  // Extremes do not mind repeated rows, so they can be taken for each join key first, by a probe of the
  // source itself. That spares a stored copy of the join, if there are few such keys.
  [[nodiscard]] const Node* joined_table_of(const std::vector<AggregateCall>& extremes) const {
    constexpr size_t kMaxJoinKeys = 2;
    ColumnSet arguments;
    for (const AggregateCall& call : extremes) arguments.insert(call.arguments[0]);
    const Node* table =
        extremes.empty() || scan_under(input_) != nullptr ? nullptr : table_holding(input_, arguments);
    // The join is then evaluated twice.
    if (table == nullptr || may_choose(query_, input_)) return nullptr;
    const ColumnSet keys = used_around(table);
    const auto key = source_key(query_, make(table->op, table->inputs));
    const auto indexable = [&](ColumnId column) {
      const Column& key = query_.columns[column];
      // A computed join key says nothing of how few its values are.
      return !key.source_name.empty() && key.type.exact &&
             (key.attnum != 0 || std::ranges::count(whole_.keys, column) > 0);
    };
    const bool few =
        keys.size() <= kMaxJoinKeys && !keys.empty() && !(key && std::ranges::includes(keys, set_of(*key)));
    return few && std::ranges::all_of(keys, indexable) ? table : nullptr;
  }

  // Such as an outer join's marker.
  static Map constant_columns(const Node& table) {
    Map constants;
    const Rel tree = make(table.op, table.inputs);
    for (const Node* node : nodes(tree)) {
      for (const Computed& computed : node->is<Map>() ? node->as<Map>()->columns : std::vector<Computed>{}) {
        if (computed.value.uses.empty()) constants.columns.push_back(computed);
      }
    }
    return constants;
  }

  Rel evaluate(Part part, Rel rows) {
    if (part.filter) rows = filter(rows, {reference(*part.filter)});
    if (part.table != nullptr) {
      Aggregate early{list_of(used_around(part.table)), {}};
      for (AggregateCall& call : part.calls) {
        early.calls.push_back(call);
        call.arguments = query_.add_copies({call.column});
        early.calls.back().column = call.arguments[0];
        call.call = sql("pg_catalog.{}({})", call.function, call.arguments[0]);
      }
      rows = replace(
          input_, part.table,
          make(constant_columns(*part.table), {make(early, {make(part.table->op, part.table->inputs)})}));
    }
    if (part.calls.empty() || !part.calls[0].distinct)
      return make(Aggregate{whole_.keys, part.calls}, {rows});
    for (AggregateCall& call : part.calls) call.over_distinct_rows = std::exchange(call.distinct, false);
    return make(Aggregate{whole_.keys, part.calls},
                {make(Aggregate{list_of(set_of(whole_.keys + part.distinct)), {}}, {rows})});
  }

  Rel combined() {
    ColumnList results;
    for (const AggregateCall& call : whole_.calls) results.push_back(call.column);
    const ColumnList values = query_.add_copies(results);
    Aggregate meet{whole_.keys, {}};
    for (size_t i = 0; i < results.size(); ++i)
      meet.calls.push_back({results[i], sql("pgtrickle_store.any_value({})", values[i])});
    const Rel shared = share(input_);
    std::vector<Rel> branches;
    for (const Part& part : parts_) {
      const Rel own = evaluate(part, shared);
      branches.push_back(padded(query_, own, set_of(results) - own->columns));
    }
    return make(meet, {make(Union{whole_.keys + values, std::vector(parts_.size(), whole_.keys + results)},
                            branches)});
  }

  Query& query_;
  Aggregate whole_;
  Rel input_;
  std::vector<Part> parts_;
};

// An index on a stage serves only the stage's own columns, so a shared one is read without its reader's names
// for them.
Rel without_renaming(const Rel& node) {
  Aggregate aggregate = *node->as<Aggregate>();
  const Node& input = *node->inputs[0];
  const auto* names = input.as<Union>();
  if (names == nullptr || input.inputs.size() != 1 || !aggregate.keys.empty() ||
      !std::ranges::all_of(aggregate.calls, &AggregateCall::is_extreme))
    return node;
  for (AggregateCall& call : aggregate.calls) {
    call.arguments = names->in_branch(names->branches[0], call.arguments);
    call.call = sql("pg_catalog.{}({})", call.function, call.arguments);
  }
  return make(aggregate, input.inputs);
}

}  // namespace

Rel separate_aggregates(Query& query, const Rel& root) {
  return transform(root, [&](const Rel& node) {
    if (!node->is<Aggregate>() || !node->free.empty()) return node;
    const Rel separated = Separator(query, node).finish();
    return separated ? separated : without_renaming(node);
  });
}

}  // namespace pg_trickle::delta
