// A view that selects constants, as a record with named fields.
#pragma once

#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::catalog {

class Constants {
 public:
  // Reads the rule straight from the catalog, so that it needs no lock on the view.
  explicit Constants(Oid view);

  // Nothing for a field that the view lacks, as one written by an earlier release may.
  [[nodiscard]] pg::Value find(const std::string& name, Oid type) const;
  [[nodiscard]] std::string text(const std::string& name, const std::string& otherwise) const;
  [[nodiscard]] bool flag(const std::string& name) const;

 private:
  std::map<std::string, const Const*> fields_;
};

}  // namespace pg_trickle::catalog
