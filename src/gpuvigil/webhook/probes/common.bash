# The start of each probe. Arguments: host, port, the path of the probe that this one replaces if
# it had one, and the deadline in seconds.
#
# Only built-ins: the exporter's image has little else. A probe fails only on clear evidence, since
# the kubelet's restarts have no budget. The kubelet reads a doubled dollar sign as a single one.

host=$1 port=$2 replaced_path=$3 deadline=$4
export LC_ALL=C

pass() { echo "$1"; exit 0; }
fail() { echo "$1"; exit 1; }

# Sets `said` to what a command prints in time, and `late` if it does not end. It runs apart, since
# /dev/tcp has no timeout.
listen_to() {
  late=
  exec 3< <("$@" 2>&1)
  local child=$!
  IFS= read -r -d '' -t "$deadline" said <&3
  if (($? > 128)); then late=1; kill -KILL "$child"; fi 2>/dev/null
  exec 3<&-
  # The container's first process reaps no orphans.
  wait "$child" 2>/dev/null
}

connect() { exec 4<>"/dev/tcp/$host/$port"; }

fail_if_refused() {
  if [[ $said == *'connect: Connection refused'* ]]; then fail "port $port refuses connections"; fi
}
