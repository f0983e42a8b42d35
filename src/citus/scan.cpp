// Reads an IMMEDIATE shard that awaits adoption. Its stored rows lack whatever had not been applied where it
// came from, and nothing here has captured that, so the scan gives the rows of its query instead. The same
// goes for a table that awaits distribution.
#include "cluster.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/refresh/plans.hpp"
#include "shards.hpp"

extern "C" {
#include <executor/tstoreReceiver.h>
#include <nodes/extensible.h>
#include <optimizer/pathnode.h>
#include <optimizer/restrictinfo.h>
#include <replication/walsender.h>
#include <tcop/pquery.h>
}

namespace pg_trickle::citus {
namespace {

constexpr const char* kScanName = "Query of Shard";
constexpr int kCommitWaitMs = 10'000;
constexpr int kCommitPollMs = 10;

struct QueryScan {
  CustomScanState base;
  Tuplestorestate* rows;
  TupleTableSlot* row;
};

// The coordinator commits a split a moment before the nodes do, and can send a read in between.
Shard await_metadata(const Description& description) {
  const Oid table = description.definition.table;
  for (int waited = 0;; waited += kCommitPollMs) {
    if (const auto shard = find_shard(description.shard.value_or(0), named_sources(description)))
      return *shard;
    if (waited >= kCommitWaitMs) {
      throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                      fmt::format("this node has not been told of shard {}", pg::relation_name(table)), "",
                      "Call recover_prepared_transactions() on the coordinator.");
    }
    pg_usleep(kCommitPollMs * 1000L);
    pg::check_for_interrupts();
  }
}

void run_query_of_shard(QueryScan& scan) {
  const EState* reader = scan.base.ss.ps.state;
  const Oid table = RelationGetRelid(scan.base.ss.ss_currentRelation);
  const auto shard = description_of(table);
  if (!shard)
    throw pg::Error(ERRCODE_UNDEFINED_OBJECT, "a stream table lost its query while it was being read");
  const auto placed = shard->shard ? std::optional(await_metadata(*shard)) : std::nullopt;
  const pg::AllocateIn with_statement(reader->es_query_cxt);
  const pg::UseSnapshot readers(reader->es_snapshot);
  scan.rows = PG(tuplestore_begin_heap(false, false, work_mem));
  DestReceiver* receiver = PG(CreateDestReceiver(DestTuplestore));
  PG(SetTuplestoreDestReceiverParams(receiver, scan.rows, reader->es_query_cxt, false,
                                     scan.row->tts_tupleDescriptor,
                                     "the columns of a stream table differ from those of its query"));
  immediate::hiding_errors(table, [&] {
    const refresh::AsOwner owner(shard->definition);
    const std::string sql =
        pg::query_sql(placed ? query_of_shard(*shard, *placed) : api::stored_query(view_of(table)));
    const pg::SpiConnection connection;
    Portal portal = PG(SPI_cursor_open_with_args(nullptr, sql.c_str(), 0, nullptr, nullptr, nullptr, true,
                                                 CURSOR_OPT_NO_SCROLL));
    PG(PortalRunFetch(portal, FETCH_FORWARD, FETCH_ALL, receiver));
    PG(SPI_cursor_close(portal));
  });
}

TupleTableSlot* next_row(ScanState* node) {
  auto& scan = *reinterpret_cast<QueryScan*>(node);
  if (scan.rows == nullptr) pg::entry([&] { run_query_of_shard(scan); });
  if (!tuplestore_gettupleslot(scan.rows, true, false, scan.row))
    return ExecClearTuple(node->ss_ScanTupleSlot);
  return ExecCopySlot(node->ss_ScanTupleSlot, scan.row);
}

const CustomExecMethods kQueryExecution{
    .CustomName = kScanName,
    .BeginCustomScan =
        [](CustomScanState* node, EState* reader, int) {
          reinterpret_cast<QueryScan*>(node)->row = ExecInitExtraTupleSlot(
              reader, RelationGetDescr(node->ss.ss_currentRelation), &TTSOpsMinimalTuple);
        },
    .ExecCustomScan =
        [](CustomScanState* node) {
          return ExecScan(&node->ss, next_row, [](ScanState*, TupleTableSlot*) { return true; });
        },
    .EndCustomScan =
        [](CustomScanState* node) {
          if (Tuplestorestate* rows = reinterpret_cast<QueryScan*>(node)->rows) tuplestore_end(rows);
        },
    .ReScanCustomScan =
        [](CustomScanState* node) {
          if (Tuplestorestate* rows = reinterpret_cast<QueryScan*>(node)->rows) tuplestore_rescan(rows);
        }};

Node* create_query_scan(CustomScan* /*plan*/) {
  auto* scan = static_cast<QueryScan*>(palloc0(sizeof(QueryScan)));
  NodeSetTag(scan, T_CustomScanState);
  scan->base.methods = &kQueryExecution;
  return pg::node(scan);
}

const CustomScanMethods kQueryScan{.CustomName = kScanName, .CreateCustomScanState = create_query_scan};

Plan* plan_query_scan(PlannerInfo* /*root*/, RelOptInfo* rows, CustomPath* /*path*/, List* targets,
                      List* conditions, List* /*below*/) {
  CustomScan* scan = makeNode(CustomScan);
  scan->methods = &kQueryScan;
  scan->scan.scanrelid = rows->relid;
  scan->scan.plan.targetlist = targets;
  scan->scan.plan.qual = extract_actual_clauses(conditions, false);
  return &scan->scan.plan;
}

const CustomPathMethods kQueryPath{.CustomName = kScanName, .PlanCustomPath = plan_query_scan};

bool must_run_query(Oid table) {
  return (awaits_adoption(table) || awaits_distribution(table)) &&
         description_of(table)->definition.mode == catalog::Mode::Immediate;
}

}  // namespace

Node* with_current_rows(CopyStmt* statement) {
  const Oid table = PG(RangeVarGetRelid(statement->relation, AccessShareLock, true));
  return must_run_query(table) ? PG(immediate::copy_by_query(statement)) : pg::node(statement);
}

void read_by_query(PlannerInfo* root, RelOptInfo* rows, const RangeTblEntry& relation) {
  if (relation.rtekind != RTE_RELATION || !pg::entry([&] { return must_run_query(relation.relid); }) ||
      am_walsender || is_dummy_rel(rows) ||
      bms_is_member(static_cast<int>(rows->relid), root->all_result_relids))
    return;
  CustomPath* path = makeNode(CustomPath);
  path->path = *create_seqscan_path(root, rows, rows->lateral_relids, 0);
  path->path.type = T_CustomPath;
  path->path.pathtype = T_CustomScan;
  path->path.parallel_safe = rows->consider_parallel = false;
  path->methods = &kQueryPath;
  rows->pathlist = lappend(NIL, path);
  rows->partial_pathlist = NIL;
}

}  // namespace pg_trickle::citus
