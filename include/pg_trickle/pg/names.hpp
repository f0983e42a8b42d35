// Names and queries as SQL text.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

std::string quote_name(const std::string& name);
std::string quote_text(const std::string& text);
std::string qualified_name(Oid schema, const std::string& name);
// Quoted and schema-qualified; empty for a relation that is gone.
std::string relation_name(Oid relid);
// As the server's messages have it; empty for an object that is gone.
std::string described(const ObjectAddress& object);
RangeVar* parse_name(const std::string& name);
std::string role_name(Oid role);
std::string type_name(Oid type, int32 typmod);
// " COLLATE x", or nothing for the type's default.
std::string collate_clause(Oid type, Oid collation);
// OPERATOR(schema.name)
std::string operator_name(Oid op);
// At most so many bytes of it, in whole characters.
std::string clipped(const std::string& text, size_t bytes);
// The stem, or else the first of stem_2, stem_3 and so on that is not taken. It fits an identifier.
std::string free_name(const std::string& stem, const std::function<bool(const std::string&)>& is_taken);
// By the type's output function.
char* printed(Oid type, Datum value);

// Makes constants print so that they read back exactly, under any settings.
void print_exactly(const LocalSettings& settings);
// With every name that needs it qualified.
std::string query_sql(Query* query);
}  // namespace pg_trickle::pg
