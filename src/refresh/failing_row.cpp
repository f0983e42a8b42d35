// The search goes down the query's tree to the lowest operator that fails as the query did. That operator's
// input can still be computed, so it is stored, and halved until one row is left on which the operator fails.
#include "pg_trickle/refresh/failing_row.hpp"

#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/delta/rewrite.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/time_limit.hpp"
#include "pg_trickle/refresh/cursor.hpp"

extern "C" {
#include <mb/pg_wchar.h>
}

namespace pg_trickle::refresh {
namespace {

using delta::Rel;
using delta::operator+;
using Suspects = std::unique_ptr<pg::RowStore>;

bool is_inner_join(const Rel& rel) {
  return rel->is<delta::Filter>() ? is_inner_join(rel->inputs[0]) : rel->is<delta::Join>();
}

// The largest parts below `rel` that can be run alone. A join without its conditions would be a product.
std::vector<Rel> operands_of(const Rel& rel) {
  std::vector<Rel> operands;
  for (const Rel& input : rel->inputs) {
    const bool is_part = !input->free.empty() || (is_inner_join(rel) && is_inner_join(input));
    operands = operands + (is_part ? operands_of(input) : std::vector{input});
  }
  return operands;
}

std::string printed_value(TupleTableSlot* row, int position) {
  constexpr int kMostBytes = 64;
  if (row->tts_isnull[position]) return "null";
  const std::string text =
      pg::printed(TupleDescAttr(row->tts_tupleDescriptor, position)->atttypid, row->tts_values[position]);
  return text.size() <= kMostBytes ? text : pg::clipped(text, kMostBytes) + "...";
}

class RowSearch {
 public:
  RowSearch(const Compiled& compiled, const pg::Error& error) : compiled_(compiled), error_(error) {
    const delta::Strings& names = compiled.plan().stages.back().column_names;
    // In mode FULL, the compiled plan does not look into the query.
    analysis_ = analyze::analyze(compiled.definition.query_view, names, "");
    const delta::Query& query = analysis_.plan.query;
    root_ = delta::push_filters_down(delta::prune(analysis_.plan.as_written, delta::set_of(query.outputs)));
    root_ = transform(root_, [&](const Rel& node) { return with_unique_key(node); });
    Table& own = tables_.emplace_back(Table{compiled.definition.table});
    for (size_t i = 0; i < names.size(); ++i) own.names.emplace(query.outputs[i], names[i]);
  }

  // A sentence, or nothing.
  std::string run() {
    Rel failing = root_;
    while (const Rel lower = failing_operand(failing)) failing = lower;
    std::vector<Rel> operands = operands_of(failing);
    if (!is_inner_join(failing) && operands.size() > 1) operands.resize(1);
    delta::Strings rows;
    for (const Rel& operand : operands) rows = rows + narrow(failing, operand);
    if (rows.empty()) return "";
    if (message_ == error_.what()) return fmt::format("It fails on {}.", delta::joined(rows, " with "));
    return fmt::format("It also fails on {}: {}.", delta::joined(rows, " with "), message_);
  }

 private:
  // One scan of a source, or the stream table.
  struct Table {
    Oid relid;
    std::map<delta::ColumnId, std::string> names{};
    delta::ColumnList key{};
  };

  static bool may_read(Oid table, int attnum) {
    return PG(pg_class_aclcheck(table, GetUserId(), ACL_SELECT) == ACLCHECK_OK ||
              pg_attribute_aclcheck(table, static_cast<AttrNumber>(attnum), GetUserId(), ACL_SELECT) ==
                  ACLCHECK_OK);
  }

  Rel with_unique_key(const Rel& node) {
    if (!node->is<delta::Scan>()) return node;
    delta::Scan scan = *node->as<delta::Scan>();
    delta::Query& query = analysis_.plan.query;
    Table& table = tables_.emplace_back(Table{analysis_.sources[scan.input.index].relid});
    for (const delta::ColumnId column : scan.columns) table.names[column] = query.columns[column].source_name;
    for (const std::vector<int>& key : query.sources[scan.input.index].unique_keys) {
      if (!std::ranges::all_of(key, [&](int attnum) { return may_read(table.relid, attnum); })) continue;
      for (const int attnum : key) {
        const std::string name =
            pg::quote_name(PG(get_attname(table.relid, static_cast<AttrNumber>(attnum), false)));
        table.key.push_back(query.add_column({{}, name, attnum}));
        table.names[table.key.back()] = name;
      }
      break;
    }
    scan.columns = scan.columns + table.key;
    return make(scan);
  }

  void for_each_row(const Rel& rel, const std::function<void(TupleTableSlot*)>& visit) const {
    struct Visiting : DeltaSink {
      const std::function<void(TupleTableSlot*)>* visit = nullptr;
      void take(std::span<Netter::Version> versions) override { (*visit)(versions[0].row); }
      std::optional<catalog::RowCounts> finish() override { return std::nullopt; }
    } sink;
    sink.visit = &visit;
    const std::string sql = delta::select(analysis_.plan, rel, delta::names(delta::list_of(rel->columns)));
    execute_into(compiled_.plans.once(sql), sink);
  }

  bool fails(const Rel& rel) {
    const auto error = pg::query_error_in(
        [&] { pg::in_subtransaction([&] { for_each_row(rel, [](TupleTableSlot* /*row*/) {}); }); });
    if (!error || error->sqlstate() != error_.sqlstate()) return false;
    last_message_ = error->what();
    return true;
  }

  Rel failing_operand(const Rel& rel) {
    for (const Rel& operand : operands_of(rel)) {
      if (!operand->is<delta::Scan>() && fails(operand)) return operand;
    }
    return nullptr;
  }

  // Puts one row in the operand's place, if that is enough to fail, and names it.
  delta::Strings narrow(Rel& failing, const Rel& operand) {
    const delta::Named named{fmt::format("suspects_{}", found_.size()), delta::list_of(operand->columns)};
    const Rel narrowed = replace(failing, operand.get(), make(named));
    TupleDesc columns = nullptr;
    Suspects rows;
    MemoryContext lasting = CurrentMemoryContext;
    for_each_row(operand, [&](TupleTableSlot* row) {
      if (!rows) {
        const pg::AllocateIn beyond_the_statement(lasting);
        columns = PG(CreateTupleDescCopy(row->tts_tupleDescriptor));
        rows = std::make_unique<pg::RowStore>(columns);
      }
      rows->add(row, {});
    });
    const auto fails_on = [&](pg::RowStore& part) {
      part.publish(named.name);
      const bool failed = fails(narrowed);
      PG(tuplestore_select_read_pointer(part.get(), 0));
      return failed;
    };
    if (!rows || fails_on(*std::make_unique<pg::RowStore>(columns))) return {};
    while (rows->size() > 1) {
      std::array halves{std::make_unique<pg::RowStore>(columns), std::make_unique<pg::RowStore>(columns)};
      const int64 half = rows->size() / 2;
      rows->drain([&](TupleTableSlot* row) { halves[halves[0]->size() < half ? 0 : 1]->add(row, {}); });
      rows = std::move(halves[fails_on(*halves[0]) ? 0 : 1]);
    }
    if (!fails_on(*rows)) return {};
    message_ = last_message_;
    failing = narrowed;
    TupleTableSlot* row = pg::make_slot(columns);
    PG(tuplestore_gettupleslot(rows->get(), true, true, row));
    PG(slot_getallattrs(row));
    found_.push_back(std::move(rows));
    return describe(row, named.columns);
  }

  // By the sources' keys where the row still has them, and otherwise by whatever values have a name.
  [[nodiscard]] delta::Strings describe(TupleTableSlot* row, const delta::ColumnList& columns) const {
    const delta::ColumnSet present = delta::set_of(columns);
    delta::Strings parts;
    for (const Table& table : tables_) {
      if (&table == &tables_.back() && !parts.empty()) break;
      const bool by_key = !table.key.empty() && present.contains(table.key[0]);
      delta::Strings names;
      delta::Strings values;
      for (const auto& [column, name] : table.names) {
        if (!present.contains(column) || (by_key && std::ranges::count(table.key, column) == 0)) continue;
        names.push_back(name);
        values.push_back(
            printed_value(row, static_cast<int>(std::ranges::find(columns, column) - columns.begin())));
      }
      if (names.empty()) continue;
      parts.push_back(fmt::format("{} ({})=({})", pg::relation_name(table.relid), delta::joined(names),
                                  delta::joined(values)));
    }
    return parts;
  }

  const Compiled& compiled_;
  const pg::Error& error_;
  analyze::Analysis analysis_;
  Rel root_;
  std::vector<Table> tables_;  // with the stream table last
  std::vector<Suspects> found_;
  std::string last_message_;
  std::string message_;  // of the failure on the rows found
};

}  // namespace

void name_failing_row(const Compiled& compiled, const pg::Error& error, int milliseconds) {
  Assert(GetUserId() == compiled.owner);
  std::string found;
  try {
    pg::in_subtransaction([&] {
      const pg::TimeLimit limit(milliseconds);
      const pg::SpiConnection connection;
      found = RowSearch(compiled, error).run();
    });
  } catch (const std::exception& trouble) {
    // The query's own error matters more than any but a cancellation.
    const auto* raised = dynamic_cast<const pg::Error*>(&trouble);
    if (raised != nullptr && raised->sqlstate() == ERRCODE_QUERY_CANCELED &&
        !pg::TimeLimit::has_caused(*raised))
      throw;
  }
  if (found.empty()) return;
  char*& detail = error.data()->detail;
  if (detail != nullptr) found = fmt::format("{} {}", found, detail);
  detail = PG(MemoryContextStrdup(GetMemoryChunkContext(error.data()), found.c_str()));
}

}  // namespace pg_trickle::refresh
