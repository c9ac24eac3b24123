import sys

from bench import agent, cluster, history, largest, quarantine, reader, targets, watch, xid

BENCHMARKS = {
    "reader": reader.run,
    "targets": targets.run,
    "cluster": cluster.run,
    "sweep": watch.sweep,
    "sweep-kept": watch.kept_connections,
    "sweep-tls": watch.over_tls,
    "largest": largest.sweep,
    "largest-faults": largest.faults,
    "checks": watch.checks,
    "churn": watch.churn,
    "agent": agent.run,
    "agent-checks": agent.checks,
    "agent-flat": agent.flat,
    "xid": xid.run,
    "quarantine": quarantine.real_agents,
    "quarantine-fleet": quarantine.simulated_agents,
    "history": history.run,
    "history-delay": quarantine.with_history,
}


def main():
    names = sys.argv[1:] or BENCHMARKS
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"no benchmark named {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
    missed = False
    for name in names:
        print(f"\n{name}", flush=True)
        for goal in BENCHMARKS[name]():
            print(goal, flush=True)
            missed |= not goal.met
    sys.exit(missed)


main()
