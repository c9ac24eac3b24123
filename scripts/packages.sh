# Shared by the install scripts: Debian's packages, with no service started.

as_root=()
if ((EUID != 0)); then as_root=(sudo); fi

# install_packages NAME...: those that are missing.
install_packages() (
  local name missing=() policy=/usr/sbin/policy-rc.d
  if ! command -v apt-get >/dev/null; then
    echo "Install these, then run make again: $*" >&2
    exit 1
  fi
  for name in "$@"; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] ||
      missing+=("$name")
  done
  ((${#missing[@]})) || exit 0
  "${as_root[@]}" apt-get update -qq
  # This file keeps a package from starting its service.
  if [[ -e $policy ]]; then
    "${as_root[@]}" mv "$policy" "$policy.before-gpuvigil"
    trap '"${as_root[@]}" mv /usr/sbin/policy-rc.d{.before-gpuvigil,}' EXIT
  else
    trap '"${as_root[@]}" rm /usr/sbin/policy-rc.d' EXIT
  fi
  printf '#!/bin/sh\nexit 101\n' | "${as_root[@]}" install -m 755 /dev/stdin "$policy"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
)

# debian_sources [SUITE]: this machine's own mirrors of Debian, as lines of a sources.list.
debian_sources() {
  apt-get indextargets --format "deb \$(REPO_URI) ${1:-\$(RELEASE)} main" 'Origin: Debian' | sort -u
}
