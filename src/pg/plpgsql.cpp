#include "pg_trickle/pg/plpgsql.hpp"

#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/result_set.hpp"

extern "C" {
// In 15 it declares PL/pgSQL's own entry point, which is not ours.
#define _PG_init plpgsql_entry_point
#include <plpgsql.h>
#undef _PG_init
}

namespace pg_trickle::pg {
namespace {

PLpgSQL_plugin** plugin = nullptr;
void (*on_returned_text)(std::string_view) = nullptr;

// Innermost first. Each has an error context, whose callback PL/pgSQL tells its plugin, whoever's that is.
std::vector<const PLpgSQL_execstate*> plpgsql_frames() {
  std::vector<const PLpgSQL_execstate*> frames;
  for (const ErrorContextCallback* context = error_context_stack; context != nullptr && *plugin != nullptr;
       context = context->previous) {
    if (context->callback == (*plugin)->error_callback)
      frames.push_back(static_cast<const PLpgSQL_execstate*>(context->arg));
  }
  return frames;
}

Oid type_of_variable(const void* variable) {
  const auto* scalar = static_cast<const PLpgSQL_var*>(variable);
  return scalar->dtype == PLPGSQL_DTYPE_VAR ? scalar->datatype->typoid : TEXTOID;
}

[[gnu::hot]] void before_statement(PLpgSQL_execstate* frame, PLpgSQL_stmt* statement) {
  if (statement->cmd_type != PLPGSQL_STMT_RETURN || running_functions().empty()) return;
  const int number = reinterpret_cast<PLpgSQL_stmt_return*>(statement)->retvarno;
  // A trigger has no type.
  if (number < 0 || frame->fn_rettype == InvalidOid || frame->datums[number]->dtype != PLPGSQL_DTYPE_VAR)
    return;
  const auto* variable = reinterpret_cast<PLpgSQL_var*>(frame->datums[number]);
  if (!variable->isnull && variable->datatype->typlen == -1 &&
      TypeCategory(frame->fn_rettype) == TYPCATEGORY_DATETIME &&
      TypeCategory(variable->datatype->typoid) == TYPCATEGORY_STRING)
    entry([&] { on_returned_text(text_of(variable->value)); });
}

}  // namespace

void watch_plpgsql(void (*on_cast)(std::string_view)) {
  static PLpgSQL_plugin ours{.stmt_beg = before_statement};
  on_returned_text = on_cast;
  plugin = reinterpret_cast<PLpgSQL_plugin**>(find_rendezvous_variable("PLpgSQL_plugin"));
  if (*plugin == nullptr) *plugin = &ours;
}

Oid raising_function() {
  for (const PLpgSQL_execstate* frame : plpgsql_frames()) {
    if (frame->err_stmt != nullptr && frame->err_stmt->cmd_type == PLPGSQL_STMT_RAISE)
      return frame->func->fn_oid;
  }
  return InvalidOid;
}

std::vector<Oid> assigned_types() {
  const auto frames = plpgsql_frames();
  if (frames.empty() || running_functions().empty() || frames[0]->func->fn_oid != running_functions().back())
    return {};
  const PLpgSQL_execstate& frame = *frames[0];
  if (frame.err_var != nullptr) return {type_of_variable(frame.err_var)};
  if (frame.err_stmt == nullptr) return {};
  if (frame.err_stmt->cmd_type == PLPGSQL_STMT_RETURN && frame.fn_rettype != InvalidOid)
    return {frame.fn_rettype};
  const PLpgSQL_variable* target = frame.err_stmt->cmd_type == PLPGSQL_STMT_EXECSQL
                                       ? reinterpret_cast<const PLpgSQL_stmt_execsql*>(frame.err_stmt)->target
                                       : nullptr;
  if (target == nullptr || target->dtype != PLPGSQL_DTYPE_ROW) return {};
  const auto* row = reinterpret_cast<const PLpgSQL_row*>(target);
  std::vector<Oid> types;
  for (const int number : std::span(row->varnos, row->nfields))
    types.push_back(type_of_variable(frame.datums[number]));
  return types;
}

}  // namespace pg_trickle::pg
