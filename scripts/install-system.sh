#!/usr/bin/env bash
# What the tests need of the system: a browser for the HTML report (the one in $CHROMIUM, or one on
# PATH), `ip` for network namespaces, a C compiler for the fake NVML, Slurm with munge,
# git, systemd-analyze, journalctl with the tool that writes a journal, locales, bubblewrap for the
# chart's containers, promtool and VictoriaMetrics.
set -euo pipefail

source "$(dirname "$0")/packages.sh"

has() {
  for program in "$@"; do
    if PATH=$PATH:/sbin:/usr/sbin command -v "$program" >/dev/null; then return 0; fi
  done
  return 1
}

missing=()
has "${CHROMIUM:-}" chromium chromium-browser google-chrome || missing+=(chromium fonts-dejavu-core)
has bwrap || missing+=(bubblewrap)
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
has victoria-metrics .tools/debian/usr/bin/victoria-metrics || unpacked+=(victoria-metrics)
if ((${#missing[@]} + ${#unpacked[@]} == 0)); then exit 0; fi

if ! has apt-get; then
  echo "Install these, then run make again: ${missing[*]} ${unpacked[*]}" >&2
  exit 1
fi
# Slurm finds its plugins and slurmstepd only where they are installed.
install_packages "${missing[@]}"
((${#missing[@]})) || "${as_root[@]}" apt-get update -qq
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
