#!/usr/bin/env bash
# What the tests need of the system: a browser for the HTML report (the one in $CHROMIUM, or one on
# PATH), and `ip` for the pod proxy's network namespace.
set -euo pipefail

has() {
  for program in "$@"; do
    if PATH=$PATH:/sbin command -v "$program" >/dev/null; then return 0; fi
  done
  return 1
}

missing=()
has "${CHROMIUM:-}" chromium chromium-browser google-chrome || missing+=(chromium fonts-dejavu-core)
has ip || missing+=(iproute2)
if ((${#missing[@]} == 0)); then exit 0; fi

if ! has apt-get; then
  echo "Install these, then run make again: ${missing[*]}" >&2
  exit 1
fi
as_root=()
if ((EUID != 0)); then as_root=(sudo); fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}"
