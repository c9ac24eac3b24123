#!/usr/bin/env bash
# Unpacks the Slurm of Debian's next release into .tools/slurm, beside the system's own.
# Run it from the repository's root. With .tools/slurm/bin first on PATH, slurm.sh starts that one.
set -euo pipefail

source "$(dirname "$0")/packages.sh"
install_packages mmdebstrap patchelf

home=$PWD/.tools/slurm
root=$home/root
libraries=$root/usr/lib/$(uname -m)-linux-gnu
rm -rf "$home"
mkdir -p "$home/bin"
debian_sources "${SUITE:-forky}" | grep -v security |
  mmdebstrap --quiet --variant=extract --aptopt='Acquire::Check-Valid-Until "false"' \
    --include=slurmctld,slurmd,slurm-client "${SUITE:-forky}" "$root" -

# They need that release's C library, so they get its loader too.
for program in "$root"/usr/sbin/slurm{ctld,d,stepd}-wlm "$root"/usr/bin/s{batch,cancel,control,info,queue,run}; do
  patchelf --set-interpreter "$libraries"/ld-linux-*.so.? \
    --force-rpath --set-rpath "$libraries/slurm-wlm:$libraries" "$program"
  ln -s "$program" "$home/bin/$(basename "$program" -wlm)"
done
for library in "$libraries"/slurm-wlm/*.so; do patchelf --remove-rpath "$library"; done
ln -s "$libraries/slurm-wlm" "$home/plugins"
