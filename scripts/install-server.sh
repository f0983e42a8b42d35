#!/usr/bin/env bash
# Makes sure that the server of PG_CONFIG, by default the system's, is installed with its headers.
#
#   scripts/install-server.sh PG_CONFIG
set -euo pipefail

pg_config=$1
install_packages=$(dirname "$0")/install-packages.sh

has_server() {
  command -v "$pg_config" >/dev/null &&
    [[ -x $("$pg_config" --bindir)/postgres && -f $("$pg_config" --includedir-server)/postgres.h ]]
} 2>/dev/null

has_server && exit 0
"$install_packages" postgresql-common
# The newest version that is installed, or else the one that the distribution ships.
version=$({ /usr/share/postgresql-common/supported-versions | tail -1; } 2>/dev/null)
for server in /usr/lib/postgresql/*/bin/postgres; do
  [[ ! -x $server ]] || version=$(cut -d/ -f5 <<<"$server")
done
"$install_packages" "postgresql-$version" "postgresql-server-dev-$version"
if ! has_server; then
  echo "$pg_config does not lead to a PostgreSQL server with its headers; set PG_CONFIG" >&2
  exit 1
fi
