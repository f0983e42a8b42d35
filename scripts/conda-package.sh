#!/usr/bin/env bash
# Prints the bin directory of some conda-forge packages, installing them first if needed.
#
#   scripts/conda-package.sh postgresql=18 [PACKAGE...]
set -euo pipefail
umask 022

packages=$*
prefix=$("$(dirname "$0")/tools-directory.sh")/${packages//[= ]/-}

if [[ ! -d $prefix/bin ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "$packages must come from conda-forge, which needs micromamba on PATH" >&2
    exit 1
  fi
  echo "Installing $packages from conda-forge into $prefix" >&2
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2
fi
echo "$prefix/bin"
