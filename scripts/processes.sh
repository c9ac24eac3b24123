# Shared by cluster.sh and slurm.sh: the processes of a throwaway cluster in $DIR, known by their ids.

die() { echo "${0##*/}: $*" >&2; exit 1; }

# They are below the range that the kernel gives out, so that no other test gets one before its
# daemon binds it.
free_ports() {
  python3 - "$1" <<'PY'
import contextlib, random, socket, sys
ports = []
for port in range(random.randrange(20000, 32000), 32768):
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind(("127.0.0.1", port))
        ports.append(port)
    if len(ports) == int(sys.argv[1]):
        break
print(*ports)
PY
}

# True if the recorded pid is alive and is still a process of this cluster.
running() {
  local pid
  pid=$(cat "$DIR/pids/$1" 2>/dev/null) || return 1
  grep -qaF -- "$DIR/" "/proc/$pid/cmdline" 2>/dev/null
}

end() {
  local pid
  if running "$1"; then
    pid=$(cat "$DIR/pids/$1")
    kill "$pid" 2>/dev/null || true
    for _ in {1..50}; do running "$1" || break; sleep 0.1; done
    if running "$1"; then kill -KILL "$pid" 2>/dev/null || true; fi
  fi
  rm -f "$DIR/pids/$1"
}
