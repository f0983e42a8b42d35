#!/usr/bin/env bash
# Prints the directory for the servers and linters that are not the system's, making it first if needed.
set -euo pipefail
umask 022

# Not in a home directory: for root, the server runs as a user who cannot read that.
tools=${PG_TRICKLE_TOOLS:-/var/tmp/pg_trickle-tools-$EUID}
mkdir -p "$tools"
if [[ ! -O $tools ]]; then
  echo "$tools belongs to another user; set PG_TRICKLE_TOOLS to a directory of your own" >&2
  exit 1
fi
echo "$tools"
