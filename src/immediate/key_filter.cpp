#include "pg_trickle/immediate/key_filter.hpp"

#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/immediate/query.hpp"
#include "pg_trickle/immediate/sources.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/source_delta.hpp"

namespace pg_trickle::immediate {
namespace {

using delta::ColumnId;
using delta::Input;
using delta::KeyTest;

// Fewer are folded sooner than a tie is looked up.
constexpr int64 kChangesWorthATie = 32;
constexpr int64 kMostTiedValues = 100'000;

std::shared_ptr<const delta::Relevance> relevance_for(const std::shared_ptr<refresh::Compiled>& compiled,
                                                      const Conditions& conditions) {
  const pg::OpenRelation table(compiled->definition.table, NoLock);
  std::vector<delta::ColumnList> keys;
  for (const std::vector<AttrNumber>& columns : conditions.columns()) {
    keys.emplace_back();
    for (const AttrNumber column : columns)
      keys.back().push_back(
          compiled->plan().stages.back().columns.at(pg::live_position(table->rd_att, column)));
  }
  constexpr size_t kMostKept = 64;
  if (compiled->relevance.size() > kMostKept) {
    compiled->relevance.clear();
    compiled->keyed_costs.clear();
  }
  auto& found = compiled->relevance[keys];
  if (!found) found = std::make_shared<delta::Relevance>(delta::find_relevance(compiled->plan(), keys));
  return found;
}

Node* combined(BoolExprType how, List* parts) {
  if (parts == NIL) return PG(makeBoolConst(how == AND_EXPR, false));
  return list_length(parts) == 1 ? static_cast<Node*>(linitial(parts))
                                 : pg::node(PG(makeBoolExpr(how, parts, -1)));
}

pg::RowExpression row_test(Node* tree) {
  PG(convert_saop_to_hashed_saop(tree));
  return pg::RowExpression(tree);
}

// A domain's NULL is written as a subquery, which only a statement can run.
std::string typed(const delta::Expr& value, const delta::Type& type) {
  if (!type.compare_as.empty() && value.sql == type.null + type.collate) return "NULL" + type.compare_as;
  return fmt::format("({})::{}", value.sql, type.name);
}

int position_among(const capture::Columns& captured, const delta::Column& column) {
  return static_cast<int>(std::distance(captured.begin(), captured.find(column.attnum)));
}

// That a column is among the values. Null unless they can be hashed.
Node* is_among(const FormData_pg_attribute& column, std::vector<Datum> values) {
  const Oid type = PG(getBaseType(column.atttypid));
  const Oid array_type = PG(get_array_type(type));
  const Oid equals = PG(lookup_type_cache(type, TYPECACHE_EQ_OPR))->eq_opr;
  if (array_type == InvalidOid || equals == InvalidOid || !PG(op_hashjoinable(equals, type))) return nullptr;
  return pg::call([&] {
    ArrayType* array = construct_array(values.data(), static_cast<int>(values.size()), type, column.attlen,
                                       column.attbyval, column.attalign);
    ScalarArrayOpExpr* test = makeNode(ScalarArrayOpExpr);
    test->opno = equals;
    test->opfuncid = get_opcode(equals);
    test->useOr = true;
    test->inputcollid = column.attcollation;
    test->args =
        lappend(lappend(NIL, makeVar(1, 1, type, -1, column.attcollation, 0)),
                makeConst(array_type, -1, column.attcollation, -1, PointerGetDatum(array), false, false));
    return pg::node(test);
  });
}

}  // namespace

KeyFilter::KeyFilter(const std::shared_ptr<refresh::Compiled>& compiled, const Conditions& asked)
    : compiled_(*compiled) {
  // What becomes of frozen rows is decided from all of the changes.
  if (asked.empty() || !compiled_.definition.frozen_where.empty()) return;
  relevance_ = relevance_for(compiled, asked);
  std::set<int> used;
  for (const auto& source : compiled_.plan().captured) {
    for (const KeyTest& test : tests_of({Input::Source, source.first})) used.insert(test.condition);
  }
  for (const delta::Tie& tie : relevance_->ties) {
    for (const KeyTest& test : used.empty() ? delta::KeyTests{} : tie.tests) used.insert(test.condition);
  }
  for (int i = 0; i < std::ssize(asked.trees()); ++i) {
    if (used.contains(i)) trees_.push_back(asked.trees()[i]);
  }
  conditions_ = trees_.size() == asked.trees().size() ? asked : Conditions(trees_);
  relevance_ = relevance_for(compiled, conditions_);
  trees_ = conditions_.trees();
  trees_.resize(trees_.size() + relevance_->ties.size());
}

std::vector<KeyTest> KeyFilter::tests_of(Input input) const {
  std::vector<KeyTest> all;
  if (!relevance_ || !relevance_->uses.contains(input)) return all;
  for (const delta::KeyTests& tests : relevance_->uses.at(input))
    all.insert(all.end(), tests.begin(), tests.end());
  return all;
}

bool KeyFilter::is_tie(const KeyTest& test) const {
  return test.condition >= std::ssize(conditions_.trees());
}

Conditions KeyFilter::conditions_on(int source) const {
  const auto columns_of = [&](const KeyTest& test) {
    std::vector<int> attnums;
    for (const ColumnId key : test.derivation.keys)
      attnums.push_back(compiled_.plan().query.columns[key].attnum);
    return attnums;
  };
  const Input input{Input::Source, source};
  std::vector<Node*> found;
  for (const KeyTest& test : tests_of(input)) {
    const auto is_same = [&](const KeyTest& other) {
      return other.condition == test.condition && other.derivation.steps.empty() &&
             columns_of(other) == columns_of(test);
    };
    const auto has_it = [&](const delta::KeyTests& tests) { return std::ranges::any_of(tests, is_same); };
    if (is_tie(test) || !is_same(test) || !std::ranges::all_of(relevance_->uses.at(input), has_it)) continue;
    ColumnMap columns;
    const std::vector<int> theirs = columns_of(test);
    for (size_t i = 0; const AttrNumber own : columns_in(trees_[test.condition]))
      columns[own] = static_cast<AttrNumber>(theirs[i++]);
    found.push_back(with_columns(trees_[test.condition], columns));
  }
  return Conditions(found);
}

bool KeyFilter::ties_stages() const {
  for (int stage = 0; stage < std::ssize(compiled_.plan().stages); ++stage) {
    if (std::ranges::any_of(tests_of({Input::Stage, stage}),
                            [&](const KeyTest& test) { return is_tie(test); }))
      return true;
  }
  return false;
}

int64 KeyFilter::tied_changes(const Backlog& backlog) const {
  int64 changes = 0;
  for (const int source : backlog.changed_sources()) {
    if (std::ranges::any_of(tests_of({Input::Source, source}),
                            [&](const KeyTest& test) { return is_tie(test); }))
      changes += backlog.changes_to(source);
  }
  return changes;
}

// A test that cannot be made yet is passed.
Node* KeyFilter::tree_of(const Uses& uses, const std::function<Node*(ColumnId)>& column) const {
  std::vector<Node*> alternatives;
  for (const delta::KeyTests& tests : uses) {
    std::vector<Node*> parts;
    for (const auto& [condition, derivation] : tests) {
      if (trees_[condition] == nullptr || (!may_compute_ && !derivation.steps.empty())) continue;
      pg::Bindings names;
      for (const ColumnId needed : derivation.needs()) names[delta::name(needed)] = column(needed);
      for (const delta::Computed& step : derivation.steps)
        names[delta::name(step.column)] =
            pg::parse_expression(typed(step.value, compiled_.plan().query.type(step.column)), names);
      std::vector<Node*> keys;
      for (const ColumnId key : derivation.keys) keys.push_back(names.at(delta::name(key)));
      parts.push_back(with_operands(trees_[condition], keys));
    }
    if (parts.empty()) return nullptr;
    alternatives.push_back(combined(AND_EXPR, pg::list_of(parts)));
  }
  return combined(OR_EXPR, pg::list_of(alternatives));
}

// An update counts once, as it does among all the changes.
void KeyFilter::drop_changes(Backlog& backlog, int source) const {
  const capture::Columns& captured = compiled_.plan().captured.at(source);
  TupleTableSlot* row = refresh::change_slot(compiled_.analysis.sources[source].relid, captured);
  Node* tree = tree_of(relevance_->uses.at({Input::Source, source}), [&](ColumnId column) {
    return pg::column_of(row->tts_tupleDescriptor,
                         position_among(captured, compiled_.plan().query.columns[column]));
  });
  if (tree == nullptr) return;
  int64 kept = 0;
  bool kept_old = false;
  changes::Changes& changes = *backlog.work.changed_sources.at(source);
  const pg::RowExpression test = row_test(tree);
  const auto count = [&](TupleTableSlot* change, const changes::Origin& origin) {
    const bool keeps = origin.in_delta && test.holds(change);
    if (keeps && !(kept_old && origin.kind == changes::Origin::New)) ++kept;
    kept_old = keeps && origin.kind == changes::Origin::Old;
  };
  if (!changes.read(row, changes::Extent::Recorded, count)) throw Unfoldable({catalog::Reason::Incomplete});
  changes.keep_only([test](TupleTableSlot* change, const changes::Origin& origin) {
    return origin.in_delta && test.holds(change);
  });
  backlog.keep(source, kept);
}

void KeyFilter::compare(Backlog& backlog) {
  compared_ = true;
  for (const int source : backlog.changed_sources()) {
    if (!tests_of({Input::Source, source}).empty()) drop_changes(backlog, source);
  }
}

std::string KeyFilter::sql_of(const delta::Tie& tie, ConditionPrinter& printer) const {
  delta::Rel rows = tie.scan;
  std::vector<delta::Computed> computed;
  const auto add = [&](const delta::Computed& step) {
    if (std::ranges::count(computed, step) > 0) return true;
    if (rows->columns.contains(step.column)) return false;
    rows = make(delta::Map{{computed.emplace_back(step)}}, {rows});
    return true;
  };
  for (const auto& [condition, derivation] : tie.tests) {
    // The NULLs of a FULL JOIN have the numbers of the columns that they stand for. Such a test is passed.
    if (trees_[condition] == nullptr || !std::ranges::all_of(derivation.steps, add)) continue;
    rows = filter(rows, {{printer.print(trees_[condition], delta::names(derivation.keys)),
                          delta::set_of(derivation.keys)}});
  }
  return fmt::format("{} LIMIT {}", delta::select(compiled_.plan(), rows, {delta::name(tie.column)}),
                     kMostTiedValues);
}

// It stays unknown if finding its values would cost more than it is `worth`.
void KeyFilter::look_up(const Backlog& backlog, int condition, Cost worth) {
  if (!tried_.insert(condition).second) return;
  const delta::Tie& tie = relevance_->ties[condition - conditions_.trees().size()];
  for (const KeyTest& test : tie.tests) {
    if (is_tie(test)) look_up(backlog, test.condition, worth);
  }
  MemoryContext lasting = CurrentMemoryContext;
  const pg::SpiConnection connection;
  ConditionPrinter printer;
  const std::string sql = sql_of(tie, printer);
  OpenQuery query(compiled_, sql, printer, true);
  if (query.cost() > worth) return;
  pg::RowStore current(query.columns());
  query.run(current.get());
  if (current.size() >= kMostTiedValues) return;
  const FormData_pg_attribute& column = *TupleDescAttr(query.columns(), 0);
  std::vector<Datum> values;
  const auto add = [&](TupleTableSlot* row, int position) {
    if (row->tts_isnull[position] || std::ssize(values) > 2 * kMostTiedValues) return;
    const pg::AllocateIn with_the_filter(lasting);
    values.push_back(PG(datumCopy(row->tts_values[position], column.attbyval, column.attlen)));
  };
  current.drain([&](TupleTableSlot* row) { add(row, 0); });
  const int source = tie.scan->as<delta::Scan>()->input.index;
  if (const auto changed = backlog.work.changed_sources.find(source);
      changed != backlog.work.changed_sources.end()) {
    const capture::Columns& captured = compiled_.plan().captured.at(source);
    const int position = position_among(captured, compiled_.plan().query.columns[tie.column]);
    if (!changed->second->read(refresh::change_slot(compiled_.analysis.sources[source].relid, captured),
                               changes::Extent::Delta,
                               [&](TupleTableSlot* row, const auto&) { add(row, position); }))
      return;
  }
  // Only now, since every call of SPI leaves its own context current, and that ends with the connection.
  const pg::AllocateIn with_the_filter(lasting);
  if (std::ssize(values) <= 2 * kMostTiedValues) trees_[condition] = is_among(column, std::move(values));
}

void KeyFilter::evaluate(Backlog& backlog, bool with_ties) {
  if (conditions_.empty()) return;
  may_compute_ = true;
  for (const int source : backlog.changed_sources()) {
    const auto is_new = [&](const KeyTest& test) { return !compared_ || !test.derivation.steps.empty(); };
    if (std::ranges::any_of(tests_of({Input::Source, source}), is_new)) drop_changes(backlog, source);
  }
  for (const int source : with_ties ? backlog.changed_sources() : std::vector<int>{}) {
    const int64 changes = backlog.changes_to(source);
    bool is_tied = false;
    for (const KeyTest& test : tests_of({Input::Source, source})) {
      if (!is_tie(test) || changes < kChangesWorthATie) continue;
      look_up(backlog, test.condition, cost_of_folding(compiled_, changes));
      is_tied = is_tied || trees_[test.condition] != nullptr;
    }
    if (is_tied) drop_changes(backlog, source);
  }
  for (const auto& [input, uses] : relevance_->uses) {
    if (input.kind != Input::Stage) continue;
    const delta::Stage& stage = compiled_.plan().stages[input.index];
    backlog.work.unwanted[input.index] =
        [this, &stage, &tests = uses,
         test = std::optional<pg::RowExpression>()](TupleTableSlot* row) mutable {
          if (!test) {
            Node* tree = tree_of(tests, [&](ColumnId column) {
              return pg::column_of(row->tts_tupleDescriptor, static_cast<int>(stage.position(column)));
            });
            test = row_test(tree != nullptr ? tree : combined(AND_EXPR, NIL));
          }
          return !test->holds(row);
        };
  }
}

}  // namespace pg_trickle::immediate
