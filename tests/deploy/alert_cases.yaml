# For `promtool test rules`. Each check lists every alert that fires at that time.
rule_files: [../../deploy/alerts.yaml]
evaluation_interval: 1m
group_eval_order: [gpuvigil-nodes, gpuvigil-sight, gpuvigil-itself]

tests:
  - name: a dark node pages once, through two replicas, two findings and a gap
    interval: 1m
    input_series:
      - &watch {series: gpuvigil_sweeps_total, values: 0+4x1600}
      - series: gpuvigil_node_finding{instance="1", node="a", kind="monitoring", code="exporter-empty"}
        values: 1x7 stale _x2 1x20 stale
      - series: gpuvigil_node_finding{instance="2", node="a", kind="monitoring", code="hostengine-blind"}
        values: 1x7 stale _x2 1x20 stale
      - series: gpuvigil_node_finding{node="mended", kind="monitoring", code="exporter-frozen"}
        values: 1x7 stale
    promql_expr_test:
      - expr: &firing sum by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="GpuvigilNodeDark", node="a"}', value: 1}]
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: after a day it pages under another name, though the watch was away for half an hour
    interval: 1m
    input_series:
      - *watch
      - series: gpuvigil_node_finding{node="a", kind="monitoring", code="exporter-empty"}
        values: 1x600 stale _x30 1x900
      - series: gpuvigil_node_finding{node="twice", kind="monitoring", code="exporter-empty"}
        values: 1x60 stale _x1300 1x200
      - {series: 'gpuvigil_node_finding{node="one", kind="monitoring", code="gpu-missing"}', values: 1x1500}
      - {series: 'gpuvigil_node_finding{node="all", kind="monitoring", code="exporter-down"}', values: 1x1500}
      - {series: 'gpuvigil_node_finding{node="one", kind="gpu"}', values: 1x1500}
      - {series: 'gpuvigil_node_finding{node="all", kind="gpu"}', values: 1x1500}
      - {series: 'gpuvigil_node_quarantined{node="one"}', values: 1x1500}
      - {series: 'gpuvigil_node_quarantined{node="all"}', values: 1x1500}
    promql_expr_test:
      - expr: &pages sum by (alertname, node) (ALERTS{alertstate="firing", severity="critical"})
        eval_time: 23h55m
        exp_samples:
          - {labels: '{alertname="GpuvigilNodeDark", node="a"}', value: 1}
          - {labels: '{alertname="GpuvigilNodeDark", node="twice"}', value: 1}
      - expr: *pages
        eval_time: 24h5m
        exp_samples:
          - {labels: '{alertname="GpuvigilNodeDarkForADay", node="all"}', value: 1}
          - {labels: '{alertname="GpuvigilNodeDark", node="a"}', value: 1}
          - {labels: '{alertname="GpuvigilNodeDark", node="twice"}', value: 1}
          - {labels: '{alertname="GpuvigilNodeDarkForADay", node="a"}', value: 1}

  - name: a long pause, a broken GPU and a leak page in the dark alert's place, or not at all
    interval: 1m
    input_series:
      - *watch
      - {series: 'gpuvigil_node_finding{node="paused", kind="monitoring", code="paused-too-long"}', values: 1x30}
      - {series: 'gpuvigil_node_finding{node="paused", kind="monitoring", code="exporter-missing"}', values: 1x30}
      - {series: 'gpuvigil_node_finding{node="lost", kind="gpu", code="gpu-lost"}', values: 1x30}
      - {series: 'gpuvigil_node_finding{node="lost", kind="monitoring", code="gpu-missing"}', values: 1x30}
      - {series: 'gpuvigil_findings{kind="monitoring", code="gpu-missing"}', values: 1x30}
      - {series: 'gpuvigil_node_finding{node="leaky", kind="monitoring", code="exporter-leaking"}', values: 1x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GpuvigilPausedTooLong", node="paused"}', value: 1}
          - {labels: '{alertname="GpuvigilGpuFaulty", node="lost"}', value: 1}
          - {labels: '{alertname="GpuvigilExporterLeaking", node="leaky"}', value: 1}

  - name: a GPU in quarantine only warns, though its node is dark, unless its marks cannot be made
    interval: 1m
    input_series:
      - *watch
      - {series: 'gpuvigil_node_finding{node="a", kind="gpu", code="xid"}', values: 1x20 stale}
      - {series: 'gpuvigil_node_quarantined{node="a"}', values: 1x20 stale}
      - {series: 'gpuvigil_node_finding{node="a", kind="monitoring", code="gpu-missing"}', values: 1x18 stale}
      - {series: 'gpuvigil_node_refused{node="a", reason="faulty"}', values: 1x20 stale}
      - {series: gpuvigil_acting, values: 1x20 stale}
      - {series: 'gpuvigil_node_finding{node="b", kind="gpu", code="xid"}', values: 1x10 stale}
      - {series: 'gpuvigil_node_quarantined{node="b"}', values: 1x10 stale}
      - {series: 'gpuvigil_node_refused{node="b", reason="no-access"}', values: 1x10 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="GpuvigilGpuQuarantined", node="a"}', value: 1}
          - {labels: '{alertname="GpuvigilGpuFaulty", node="b"}', value: 1}
      - expr: *firing
        eval_time: 18m
        exp_samples: [{labels: '{alertname="GpuvigilGpuQuarantined", node="a"}', value: 1}]
      - {expr: *firing, eval_time: 25m, exp_samples: []}

  - name: repairs that fail or are refused, by a watch that may act
    interval: 1m
    input_series:
      - *watch
      - {series: 'gpuvigil_acting{instance="acts"}', values: 1x20}
      - {series: 'gpuvigil_acting{instance="looks"}', values: 0x20}
      - {series: 'gpuvigil_node_repair_failed{node="a"}', values: 0x4 1x15}
      - {series: 'gpuvigil_node_repair_failed{node="untried"}', values: 0x20}
      - {series: 'gpuvigil_node_refused{instance="acts", node="b", reason="outage"}', values: 1x20}
      - {series: 'gpuvigil_node_refused{instance="acts", node="c", reason="hands-off"}', values: 1x20}
      - {series: 'gpuvigil_node_refused{instance="looks", node="d", reason="outage"}', values: 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GpuvigilRepairFailed", node="a"}', value: 1}
          - {labels: '{alertname="GpuvigilRepairRefused", node="b"}', value: 1}

  - name: what cannot be seen or proven, and a fleet that is short
    interval: 1m
    input_series:
      - *watch
      - {series: 'gpuvigil_findings{kind="sight", code="no-access"}', values: 3x60 0x10}
      - {series: 'gpuvigil_findings{kind="sight", code="count-suspect"}', values: 1x60 0x10}
      - {series: 'gpuvigil_findings{kind="note", code="freshness-unknown"}', values: 2x60 0x10}
      - {series: 'gpuvigil_findings{kind="sight", code="agent-unheard"}', values: 1x60 0x10}
      - {series: 'gpuvigil_findings{kind="monitoring", code="gpu-missing"}', values: 1x60 0x10}
      - {series: 'gpuvigil_node_finding{kind="monitoring", code="gpu-missing"}', values: 1x60 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="GpuvigilCannotSee"}', value: 1}
          - {labels: '{alertname="GpuvigilCountUnproven"}', value: 1}
          - {labels: '{alertname="GpuvigilFreshnessUnproven"}', value: 1}
          - {labels: '{alertname="GpuvigilAgentUnheard"}', value: 1}
          - {labels: '{alertname="GpuvigilFleetShort"}', value: 1}
      - {expr: *firing, eval_time: 62m, exp_samples: []}

  - name: the watch sweeps for 20 minutes, is stuck without its ledger for 20, and is gone
    interval: 1m
    input_series:
      - {series: gpuvigil_sweeps_total, values: 0+4x20 80x19 stale}
      - {series: gpuvigil_last_sweep_timestamp_seconds, values: 0+60x20 1200x19 stale}
      - {series: gpuvigil_ledger_ok, values: 1x20 0x19 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="GpuvigilWatchStuck"}', value: 1}
          - {labels: '{alertname="GpuvigilLedgerUnusable"}', value: 1}
      - expr: *firing
        eval_time: 55m
        exp_samples: [{labels: '{alertname="GpuvigilWatchGone"}', value: 1}]

  - name: a remediation drains for long, and then needs a person
    interval: 1m
    input_series:
      - *watch
      - {series: 'gpuvigil_node_quarantined{node="a"}', values: 1x80}
      - {series: 'gpuvigil_node_remediation{node="a", step="draining", waits_for="jobs"}', values: 1x69 stale}
      - {series: 'gpuvigil_node_remediation{node="a", step="needs-person", waits_for="deadline"}', values: _x70 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - expr: *firing
        eval_time: 65m
        exp_samples: [{labels: '{alertname="GpuvigilRemediationSlow", node="a"}', value: 1}]
      - expr: *firing
        eval_time: 71m
        exp_samples:
          - {labels: '{alertname="GpuvigilNeedsPerson", node="a"}', value: 1}
          - {labels: '{alertname="GpuvigilGpuQuarantined", node="a"}', value: 1}

  - name: a bad policy, and notifications and a history that fail
    interval: 1m
    input_series:
      - *watch
      - {series: 'gpuvigil_findings{kind="note", code="policy-invalid"}', values: 1x20 0x9}
      - {series: gpuvigil_notify_ok, values: 0x20 1x9}
      - {series: gpuvigil_history_ok, values: 0x20 1x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GpuvigilPolicyInvalid"}', value: 1}
          - {labels: '{alertname="GpuvigilNotifyFailing"}', value: 1}
          - {labels: '{alertname="GpuvigilHistoryFailing"}', value: 1}
      - {expr: *firing, eval_time: 22m, exp_samples: []}

  - name: one replica stands by for 20 minutes, and then nobody leads
    interval: 1m
    input_series:
      - *watch
      - {series: 'gpuvigil_may_act{instance="a"}', values: 1x40}
      - {series: 'gpuvigil_acting{instance="a"}', values: 1x20 0x19}
      - {series: 'gpuvigil_acting{instance="b"}', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="GpuvigilNobodyActs"}', value: 1}]

  - name: what hides a fault warns under its own name, and does not page
    interval: 1m
    input_series:
      - *watch
      - {series: 'gpuvigil_findings{kind="sight", code="faults-unknown"}', values: 1x40 0x9}
      - {series: 'gpuvigil_findings{kind="sight", code="ledger-unusable"}', values: 1x40 0x9}
      - {series: 'gpuvigil_findings{kind="sight", code="agent-unheard"}', values: 1x20 0x29}
      - {series: 'gpuvigil_node_finding{node="a", code="faults-unknown"}', values: 1x40 stale}
      - {series: 'gpuvigil_nodes{state="down"}', values: 9x40 0x9}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 19m
        exp_samples: [{labels: '{alertname="GpuvigilFaultsUnknown", node="a"}', value: 1}]
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GpuvigilFaultsUnknown", node="a"}', value: 1}
          - {labels: '{alertname="GpuvigilNodeDown"}', value: 1}
      - {expr: *firing, eval_time: 42m, exp_samples: []}

  - name: a degraded part warns once it has lasted. One burst of errors, and a failed check, do not
    interval: 1m
    input_series:
      - *watch
      - {series: 'gpuvigil_node_check{node="a", severity="degraded", check="pcie-width", UUID="GPU-1"}', values: 1x30}
      - {series: 'gpuvigil_node_check{node="a", severity="degraded", check="slow-gpu", UUID="GPU-2"}', values: 1x30}
      - {series: 'gpuvigil_node_check{node="b", severity="degraded", check="nic-down"}', values: 1x30}
      - {series: 'gpuvigil_node_check{node="burst", severity="degraded", check="pcie-errors", UUID="GPU-3"}', values: 1x10 stale}
      - {series: 'gpuvigil_node_check{node="failed", severity="failed", check="fabric", UUID="GPU-4"}', values: 1x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GpuvigilGpuDegraded", node="a"}', value: 1}
          - {labels: '{alertname="GpuvigilNodeDegraded", node="b"}', value: 1}
