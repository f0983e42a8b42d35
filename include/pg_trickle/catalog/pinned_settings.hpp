// The settings that can change a query's result. A stream table keeps the values that it was created under.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::catalog {

// The session's values of the settings to pin.
PinnedSettings settings_to_pin();
void apply_pinned_settings(const Definition& definition, const pg::LocalSettings& settings);

}  // namespace pg_trickle::catalog
