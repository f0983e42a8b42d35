#include "pg_trickle/delta/advice.hpp"

#include <algorithm>
#include <span>

#include "pg_trickle/delta/indexes.hpp"

namespace pg_trickle::delta {
namespace {

using fmt::format;

// Costs are in rows of a scan. An index entry takes a descent, WAL and later a vacuum.
constexpr double kEntryCost = 50;
// Its space makes an index cost about one scan, so a single change earns one only on a large table.
constexpr double kMaxSpaceCost = 1e6;
// A lookup that leaves no more than these to sift needs no better index.
constexpr double kFewRows = 32;
constexpr double kWorthwhileNarrowing = 10;
constexpr double kSmallTable = 5000;
// A page or two, which the planner would rather scan than look up.
constexpr double kTinyTable = 200;
// For a partial index: the share of a table that it may hold, and the lookups that it must save for each
// write to the table, and in all.
constexpr double kSmallShare = 0.05;
constexpr double kLookupsPerWrite = 100;
constexpr double kManyLookups = 5000;

std::string in_words(const Predicate& predicate) {
  Strings conjuncts;
  for (const auto& conjunct : predicate) conjuncts.push_back(conjunct.first);
  return joined(conjuncts, " AND ");
}

// One that has not been analysed may be about to be filled.
bool is_tiny(const Traffic& table) { return !table.distinct.empty() && table.rows <= kTinyTable; }

// The trade for the indexes of one source.
class Adviser {
 public:
  Adviser(const Plan& plan, const Workload& workload, int source)
      : plan_(plan),
        workload_(workload),
        source_(source),
        traffic_(workload.sources.at(source)),
        indexes_(plan.query.sources[source].indexes) {
    std::ranges::copy_if(plan.source_lookups, std::back_inserter(lookups_),
                         [&](const SourceLookup& lookup) { return lookup.source == source; });
    // The index for a demanding lookup often serves the others.
    std::ranges::stable_sort(lookups_, std::greater<>(), [](const SourceLookup& lookup) {
      return std::tuple(lookup.where.empty() && !lookup.order.empty(), lookup.order.size(),
                        lookup.equal.size());
    });
  }

  void add_missing(std::vector<Advice>& found) && {
    std::vector<std::pair<SourceIndex, std::string>> advised;
    for (const SourceLookup& lookup : lookups_) {
      if (is_served(lookup, nullptr)) continue;
      const SourceIndex index = index_for(lookup);
      if (index.keys.empty()) continue;
      const Use use = use_of(index);
      if (!is_worthwhile(lookup, use)) continue;
      advised.emplace_back(index, format("It saves {}. It costs {}.{}", saving_in_words(use),
                                         cost_in_words(use), replacement_in_words(index)));
      indexes_.push_back(index);
    }
    for (const auto& [index, reason] : advised) {
      if (!has_longer(index)) found.push_back({source_, index, reason});
    }
    for (const SourceLookup& lookup : lookups_) add_partial(lookup, found);
  }

  void add_needless(std::vector<Advice>& found) && {
    for (const SourceIndex& index : indexes_) {
      const auto serves_it = [&](const SourceLookup& lookup) { return is_served_by(lookup, index); };
      if (index.unique || std::ranges::none_of(lookups_, serves_it)) continue;
      const Use use = use_of(index);
      // One more change must not turn the advice round.
      const bool costs_more = workload_.evidence == Workload::Refreshes && !use.sources.empty() &&
                              (use.scans + 1) * traffic_.rows < traffic_.index_entries * kEntryCost;
      if (has_longer(index)) {
        found.push_back({source_, index, "Another index begins with the same columns."});
      } else if (costs_more) {
        found.push_back({source_, index,
                         format("It costs {}. It saves only {}.", cost_in_words(use), saving_in_words(use))});
      }
    }
  }

 private:
  // What one index does for the lookups that no other serves.
  struct Use {
    std::set<int> sources;  // whose changes make them
    bool by_clock = false;
    double scans = 0;
    bool may_move_updates = false;
  };

  // Where a join throws nearly all that it looks up away, the planner can hash the few other rows instead.
  void add_partial(SourceLookup lookup, std::vector<Advice>& found) {
    if (workload_.evidence == Workload::None || lookup.kept.empty() || !lookup.order.empty() ||
        traffic_.rows < kSmallTable)
      return;
    double made = 0;
    for (const int source : causes_of({lookup}).sources) made += workload_.sources.at(source).changed_rows;
    lookup.where = lookup.kept;
    const auto holds_them = [&](const SourceIndex& index) {
      return !index.where.empty() && serves(plan_.query, index, lookup);
    };
    if (made <
            std::max(kManyLookups, kLookupsPerWrite * (traffic_.index_entries + traffic_.updates_in_place)) ||
        std::ranges::any_of(indexes_, holds_them))
      return;
    const SourceIndex index = index_for(lookup);
    const double kept = workload_.rows_where(source_, in_words(lookup.kept));
    if (index.keys.empty() || kept > kSmallShare * traffic_.rows) return;
    found.push_back(
        {source_, index,
         format("It saves up to {:.0f} lookups {}, of rows that the query then leaves out. It costs the "
                "space for about {:.0f} rows, in a table that is seldom written.",
                made,
                workload_.evidence == Workload::Refreshes ? format("in {} refreshes", workload_.refreshes)
                                                          : "for the changes that the server has counted",
                kept)});
    indexes_.push_back(index);
  }

  [[nodiscard]] const Column& column(ColumnId id) const { return plan_.query.columns[id]; }

  [[nodiscard]] bool has_longer(const SourceIndex& index) const {
    return std::ranges::any_of(indexes_, [&](const SourceIndex& other) { return is_prefix(index, other); });
  }

  // With one value of each of the columns; nothing without statistics.
  [[nodiscard]] std::optional<double> rows_with(const ColumnList& columns) const {
    double rows = traffic_.rows;
    for (const ColumnId id : columns) {
      if (!traffic_.distinct.contains(column(id).attnum)) return std::nullopt;
      rows /= traffic_.distinct.at(column(id).attnum);
    }
    return rows;
  }

  // A probe sorts the rows that tie in as much of its order as the index has. The index must serve it.
  [[nodiscard]] bool leaves_many_ties(const SourceLookup& lookup, const SourceIndex& index) const {
    auto key = std::ranges::find(index.keys, column(lookup.order[0].column).source_name, &IndexKey::column);
    const bool backwards = key->descending != lookup.order[0].descending;
    ColumnList held = lookup.equal + ColumnList{lookup.order[0].column};
    for (const SortKey& next : std::span(lookup.order).subspan(1)) {
      const Column& info = column(next.column);
      if (info.source_name.empty() || info.type.less.empty()) return false;
      const IndexKey wanted{info.source_name, next.descending != backwards, next.nulls_first != backwards};
      if (++key == index.keys.end() || *key != wanted)
        return rows_with(held).value_or(0) > kWorthwhileNarrowing * kFewRows;
      held.push_back(next.column);
    }
    return false;
  }

  [[nodiscard]] bool is_served_by(const SourceLookup& lookup, const SourceIndex& index) const {
    const bool fits = serves(plan_.query, index, lookup);
    if (!lookup.order.empty() && (fits || !lookup.is_range || !index.where.empty()))
      return fits && !leaves_many_ties(lookup, index);
    const ColumnList leading = leading_columns(plan_.query, index, lookup.equal);
    const std::optional<double> rows = rows_with(leading);
    if (leading.empty() || (!fits && lookup.order.empty())) return fits;
    if (index.unique && leading.size() == index.keys.size()) return true;
    if (!rows) return fits;
    return *rows <= kFewRows ||
           (fits && *rows <= kWorthwhileNarrowing * rows_with(lookup.equal).value_or(*rows));
  }

  [[nodiscard]] bool is_served(const SourceLookup& lookup, const SourceIndex* without) const {
    return std::ranges::any_of(
        indexes_, [&](const SourceIndex& index) { return &index != without && is_served_by(lookup, index); });
  }

  // The fewest that leave few rows, so that lookups which differ in the others come to one index.
  [[nodiscard]] ColumnList most_selective(ColumnList columns) const {
    // A small table says little of what it will hold.
    if (traffic_.rows < kSmallTable || !rows_with(columns)) return columns;
    std::ranges::stable_sort(columns, {}, [&](ColumnId id) { return rows_with({id}); });
    while (columns.size() > 1 && rows_with({columns.begin(), columns.end() - 1}) <= kFewRows)
      columns.pop_back();
    return columns;
  }

  [[nodiscard]] SourceIndex index_for(const SourceLookup& lookup) const {
    SourceIndex index{.keys = {}, .where = lookup.where};
    Strings items;
    for (const SortKey& key :
         ascending(lookup.order.empty() ? most_selective(lookup.equal) : lookup.equal) + lookup.order) {
      if (column(key.column).source_name.empty() || column(key.column).type.less.empty()) break;
      index.keys.push_back({column(key.column).source_name, key.descending, key.nulls_first});
      items.push_back(index.keys.back().column + key.direction());
    }
    index.name =
        format("({}){}{}", joined(items), index.where.empty() ? "" : " WHERE ", in_words(index.where));
    return index;
  }

  void add_sources(const std::set<Input>& inputs, Use& use, std::set<Input>& seen) const {
    for (const Input input : inputs) {
      if (!seen.insert(input).second) continue;
      if (input.kind == Input::Source) {
        if (workload_.sources.contains(input.index)) use.sources.insert(input.index);
        continue;
      }
      use.by_clock = use.by_clock || plan_.stages[input.index].always;
      add_sources(plan_.stages[input.index].inputs, use, seen);
    }
  }

  [[nodiscard]] Use causes_of(const std::vector<SourceLookup>& lookups) const {
    Use use;
    std::set<Input> seen;
    const std::set<Input> everything{{Input::Stage, static_cast<int>(plan_.stages.size()) - 1}};
    for (const SourceLookup& lookup : lookups)
      add_sources(lookup.made_for.empty() ? everything : lookup.made_for, use, seen);
    return use;
  }

  [[nodiscard]] Use use_of(const SourceIndex& index) const {
    std::vector<SourceLookup> own = lookups_;
    std::erase_if(own, [&](const SourceLookup& lookup) {
      return !is_served_by(lookup, index) || is_served(lookup, &index);
    });
    Use use = causes_of(own);
    // What tables are joined on seldom changes. What rows are ranked by often does.
    use.may_move_updates = std::ranges::any_of(own, [&](const SourceLookup& lookup) {
      return !lookup.order.empty() && !is_indexed(lookup.order[0].column);
    });
    for (const int source : use.sources) use.scans += workload_.sources.at(source).changes;
    if (workload_.evidence == Workload::Refreshes)
      use.scans = use.by_clock ? workload_.refreshes : std::min<double>(use.scans, workload_.refreshes);
    else if (use.by_clock)
      use.scans = std::numeric_limits<float>::max();
    return use;
  }

  [[nodiscard]] bool is_worthwhile(const SourceLookup& lookup, const Use& use) const {
    const auto is_tiny_source = [&](int source) { return is_tiny(workload_.sources.at(source)); };
    const bool joins_tiny_tables = lookup.order.empty() && !use.by_clock && !use.sources.empty() &&
                                   std::ranges::all_of(use.sources, is_tiny_source);
    // Lists of countries or states seldom change.
    if (workload_.evidence == Workload::None) return !joins_tiny_tables;
    return !(joins_tiny_tables && is_tiny(traffic_)) && use.scans * traffic_.rows > cost(use);
  }

  [[nodiscard]] std::string replacement_in_words(const SourceIndex& index) const {
    Strings replaced;
    for (const SourceIndex& existing : plan_.query.sources[source_].indexes) {
      if (!existing.unique && is_prefix(existing, index)) replaced.push_back(existing.name);
    }
    return replaced.empty()
               ? ""
               : format(" It begins as {} does, which can then be dropped.", joined(replaced, " and as "));
  }

  [[nodiscard]] bool is_indexed(ColumnId id) const {
    return std::ranges::any_of(indexes_, [&](const SourceIndex& index) {
      return std::ranges::count(index.keys, column(id).source_name, &IndexKey::column) > 0;
    });
  }

  // An update that leaves its place adds an entry to every index.
  [[nodiscard]] double cost(const Use& use) const {
    const double moved = use.may_move_updates ? traffic_.updates_in_place : 0;
    return std::min(traffic_.rows, kMaxSpaceCost) +
           kEntryCost * (traffic_.index_entries + moved * static_cast<double>(indexes_.size() + 1));
  }

  [[nodiscard]] std::string saving_in_words(const Use& use) const {
    Strings causes;
    for (const int source : use.sources) causes.push_back(plan_.query.sources[source].table);
    if (use.by_clock) causes.emplace_back("the time");
    std::string scan =
        format("a scan of about {:.0f} rows when {} changes", traffic_.rows, joined(causes, " or "));
    if (workload_.evidence == Workload::Refreshes)
      return format("{}, as in {:.0f} of the last {} refreshes", scan, use.scans, workload_.refreshes);
    if (use.by_clock) return scan;
    return workload_.evidence == Workload::None
               ? scan + ", and how often that happens is not known yet"
               : format("{}, which the server has counted {:.0f} times", scan, use.scans);
  }

  [[nodiscard]] std::string cost_in_words(const Use& use) const {
    std::string words = "the writers an entry for each insert and each update that moves its row";
    if (workload_.evidence != Workload::None)
      words += format(", about {:.0f} in that time", traffic_.index_entries);
    if (use.may_move_updates) words += ", and an update of its columns can no longer stay in place";
    return words;
  }

  const Plan& plan_;
  const Workload& workload_;
  int source_;
  const Traffic& traffic_;
  std::vector<SourceIndex> indexes_;  // as they are once the advice so far is taken
  std::vector<SourceLookup> lookups_;
};

}  // namespace

bool is_prefix(const SourceIndex& shorter, const SourceIndex& longer) {
  const auto same_where = [](const auto& a, const auto& b) { return a.first == b.first; };
  return longer.ordered && std::ranges::equal(shorter.where, longer.where, same_where) &&
         shorter.keys.size() < longer.keys.size() &&
         std::equal(shorter.keys.begin(), shorter.keys.end(), longer.keys.begin());
}

std::vector<Advice> indexes_to_create(const Plan& plan, const Workload& workload) {
  std::vector<Advice> found;
  for (const auto& source : workload.sources) Adviser(plan, workload, source.first).add_missing(found);
  return found;
}

std::vector<Advice> indexes_not_needed(const Plan& plan, const Workload& workload) {
  std::vector<Advice> found;
  for (const auto& source : workload.sources) Adviser(plan, workload, source.first).add_needless(found);
  return found;
}

}  // namespace pg_trickle::delta
