#!/usr/bin/env bash
# Makes the root folder of a Debian node in .tools/node/base, and fetches a kubelet for it.
# It needs root and Debian on x86-64. Run it from the repository's root, after install-cluster.sh.
set -euo pipefail

source "$(dirname "$0")/packages.sh"
((EUID == 0)) || { echo "make test-node needs root, to build the node's disk" >&2; exit 1; }
install_packages qemu-system-x86 qemu-utils mmdebstrap e2fsprogs openssh-client make gcc libc6-dev

home=$PWD/.tools/node
root=$home/base
rm -rf "$home"
mkdir -p "$home"

micromamba=$(command -v micromamba || echo .tools/micromamba/bin/micromamba)
"$micromamba" create --quiet --yes --no-rc --prefix "$home/kubelet" --channel conda-forge \
  kubernetes-node=1.34.3

debian_sources |
  mmdebstrap --quiet --mode=root --skip=chroot/mount --variant=apt \
    --aptopt='Acquire::Check-Valid-Until "false"' --dpkgopt=force-unsafe-io \
    --include=linux-image-cloud-amd64,systemd-sysv,udev,dbus,openssh-server,python3-venv,curl \
    --include=procps,iproute2,containerd,runc,containernetworking-plugins,iptables \
    "$(source /etc/os-release && echo "$VERSION_CODENAME")" "$root" -
install_packages "linux-headers-$(ls "$root/lib/modules")"

echo node >"$root/etc/hostname"
echo '127.0.0.1 localhost node' >"$root/etc/hosts"
: >"$root/etc/resolv.conf"
printf '[Match]\nName=eth0\n[Network]\nDHCP=ipv4\n' >"$root/etc/systemd/network/eth0.network"
systemctl --quiet --root="$root" enable systemd-networkd
systemctl --quiet --root="$root" disable containerd apt-daily.timer apt-daily-upgrade.timer
