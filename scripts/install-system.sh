#!/usr/bin/env bash
# What the tests need of the system: a browser for the HTML report (the one in $CHROMIUM, or one on
# PATH), `ip` for network namespaces, a C compiler for the fake NVML, Slurm with munge,
# git, systemd-analyze, journalctl with the tool that writes a journal, locales, and promtool.
set -euo pipefail

has() {
  for program in "$@"; do
    if PATH=$PATH:/sbin:/usr/sbin command -v "$program" >/dev/null; then return 0; fi
  done
  return 1
}

missing=()
has "${CHROMIUM:-}" chromium chromium-browser google-chrome || missing+=(chromium fonts-dejavu-core)
has git || missing+=(git)
has ip || missing+=(iproute2)
has cc || missing+=(gcc libc6-dev)
has systemd-analyze || missing+=(systemd)
has /usr/lib/systemd/systemd-journal-remote /lib/systemd/systemd-journal-remote ||
  missing+=(systemd-journal-remote)
[[ -e /usr/share/i18n/locales/ja_JP ]] || missing+=(locales)
for program in slurmctld slurmd; do has "$program" || missing+=("$program"); done
has scontrol || missing+=(slurm-client)
has munged || missing+=(munge)
unpacked=()
has promtool .tools/debian/usr/bin/promtool || unpacked+=(prometheus)
if ((${#missing[@]} + ${#unpacked[@]} == 0)); then exit 0; fi

if ! has apt-get; then
  echo "Install these, then run make again: ${missing[*]} ${unpacked[*]}" >&2
  exit 1
fi
as_root=()
if ((EUID != 0)); then as_root=(sudo); fi
"${as_root[@]}" apt-get update -qq
# Slurm finds its plugins and slurmstepd only where they are installed. This keeps it from starting.
policy=/usr/sbin/policy-rc.d
if [[ -e $policy ]]; then
  "${as_root[@]}" mv "$policy" "$policy.before-gpuvigil"
  trap '"${as_root[@]}" mv "$policy.before-gpuvigil" "$policy"' EXIT
else
  trap '"${as_root[@]}" rm "$policy"' EXIT
fi
printf '#!/bin/sh\nexit 101\n' | "${as_root[@]}" install -m 755 /dev/stdin "$policy"
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}"
# Nor at the next boot.
for unit in slurmctld slurmd munge; do
  if [[ " ${missing[*]} " == *" $unit "* ]] && has systemctl; then
    "${as_root[@]}" systemctl --quiet disable "$unit" || true
  fi
done

# Installing these would start their services, so they are only unpacked.
mkdir -p .tools/debian
cd .tools/debian
for package in "${unpacked[@]}"; do
  # Newer releases of Debian have split promtool off.
  if [[ $package == prometheus ]] && apt-cache show promtool 2>/dev/null | grep -q .; then
    package=promtool
  fi
  apt-get download -qq "$package"
  dpkg-deb --extract "$package"_*.deb .
  rm "$package"_*.deb
done
