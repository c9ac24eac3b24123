# For `promtool test rules`: the text of each alert.
rule_files: [../../deploy/alerts.yaml]
evaluation_interval: 1m
group_eval_order: [gpuvigil-nodes, gpuvigil-sight, gpuvigil-itself]

tests:
  - name: alerts about a node. Two replicas report the first, and two have no host name
    interval: 1m
    input_series:
      - {series: 'gpuvigil_info{runbook_url="http://watch:9401/runbook"}', values: 1x1450}
      - {series: 'gpuvigil_acting', values: 1x30}
      - {series: 'gpuvigil_node_info{node="10.0.0.1:9400", host="gpu-01", command="gpuvigil status 10.0.0.1:9400 --state-dir=/s"}', values: 1x30}
      - {series: 'gpuvigil_node_info{node="10.0.0.2:9400", host="gpu-02", command="gpuvigil status 10.0.0.2:9400 --state-dir=/s"}', values: 1x1450}
      - {series: 'gpuvigil_node_finding{node="10.0.0.1:9400", kind="gpu", code="xid"}', values: 1x30}
      - {series: 'gpuvigil_gpu_fault{node="10.0.0.1:9400", instance="a", gpu="GPU 3 (GPU-aa, PCI 0000:18:00)", code="xid", xid="79", fix="reboot the node"}', values: 1x30}
      - {series: 'gpuvigil_gpu_fault{node="10.0.0.1:9400", instance="b", gpu="GPU 3 (GPU-aa, PCI 0000:18:00)", code="xid", xid="79", fix="reboot the node"}', values: 1x30}
      - {series: 'gpuvigil_gpu_fault{node="10.0.0.1:9400", gpu="GPU 4 (GPU-bb)", code="memory-failed", fix="have the GPU replaced"}', values: 1x30}
      - {series: 'gpuvigil_node_quarantined{node="gone"}', values: 1x30}
      - {series: 'gpuvigil_node_finding{node="paused", kind="monitoring", code="paused-too-long"}', values: 1x30}
      - {series: 'gpuvigil_node_finding{node="10.0.0.2:9400", kind="monitoring", code="exporter-empty"}', values: 1x1450}
      - {series: 'gpuvigil_node_finding{node="10.0.0.2:9400", kind="monitoring", code="exporter-leaking"}', values: 1x1450}
      - {series: 'gpuvigil_node_finding{node="10.0.0.2:9400", kind="sight", code="faults-unknown"}', values: 1x1450}
      - {series: 'gpuvigil_node_repair_failed{node="10.0.0.2:9400"}', values: 1x30}
      - {series: 'gpuvigil_node_refused{node="10.0.0.2:9400", reason="outage"}', values: 1x30}
    alert_rule_test:
      - alertname: GpuvigilGpuFaulty
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: "10.0.0.1:9400", severity: critical}
            exp_annotations:
              summary: "gpu-01 has a broken GPU that can still get work"
              description: "GPU 3 (GPU-aa, PCI 0000:18:00): XID 79. Fix: reboot the node. GPU 4 (GPU-bb): memory-failed. Fix: have the GPU replaced. For the steps, run gpuvigil status 10.0.0.1:9400 --state-dir=/s"
              runbook: docs/alerts.md#gpuvigilgpufaulty
              runbook_url: http://watch:9401/runbook#gpuvigilgpufaulty
      - alertname: GpuvigilGpuQuarantined
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: gone, severity: warning}
            exp_annotations:
              summary: "gone has a broken GPU in quarantine"
              description: "For the steps, run gpuvigil status"
              runbook: docs/alerts.md#gpuvigilgpuquarantined
              runbook_url: http://watch:9401/runbook#gpuvigilgpuquarantined
      - alertname: GpuvigilPausedTooLong
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: paused, severity: critical}
            exp_annotations:
              summary: "paused has been in maintenance, and not monitored, for over an hour"
              description: "Finding: paused-too-long. For the steps, run gpuvigil status"
              runbook: docs/alerts.md#gpuvigilpausedtoolong
              runbook_url: http://watch:9401/runbook#gpuvigilpausedtoolong
      - alertname: GpuvigilNodeDark
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: "10.0.0.2:9400", severity: critical}
            exp_annotations:
              summary: "gpu-02 has GPUs that are not monitored"
              description: "Finding: exporter-empty. Finding: exporter-leaking. Finding: faults-unknown. For the steps, run gpuvigil status 10.0.0.2:9400 --state-dir=/s"
              runbook: docs/alerts.md#gpuvigilnodedark
              runbook_url: http://watch:9401/runbook#gpuvigilnodedark
      - alertname: GpuvigilNodeDarkForADay
        eval_time: 24h5m
        exp_alerts:
          - exp_labels: {node: "10.0.0.2:9400", severity: critical}
            exp_annotations:
              summary: "gpu-02 has GPUs that have not been monitored for a day"
              description: "Finding: exporter-empty. Finding: exporter-leaking. Finding: faults-unknown. For the steps, run gpuvigil status 10.0.0.2:9400 --state-dir=/s"
              runbook: docs/alerts.md#gpuvigilnodedarkforaday
              runbook_url: http://watch:9401/runbook#gpuvigilnodedarkforaday
      - alertname: GpuvigilExporterLeaking
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: "10.0.0.2:9400", severity: warning}
            exp_annotations:
              summary: "gpu-02 has an exporter that will run out of memory"
              description: "Finding: exporter-empty. Finding: exporter-leaking. Finding: faults-unknown. For the steps, run gpuvigil status 10.0.0.2:9400 --state-dir=/s"
              runbook: docs/alerts.md#gpuvigilexporterleaking
              runbook_url: http://watch:9401/runbook#gpuvigilexporterleaking
      - alertname: GpuvigilRepairFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: "10.0.0.2:9400", severity: warning}
            exp_annotations:
              summary: "gpu-02 is still not monitored after a repair"
              description: "Finding: exporter-empty. Finding: exporter-leaking. Finding: faults-unknown. For the steps, run gpuvigil status 10.0.0.2:9400 --state-dir=/s"
              runbook: docs/alerts.md#gpuvigilrepairfailed
              runbook_url: http://watch:9401/runbook#gpuvigilrepairfailed
      - alertname: GpuvigilRepairRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: "10.0.0.2:9400", reason: outage, severity: warning}
            exp_annotations:
              summary: "gpu-02 has a problem, but the watch does not act (outage)"
              description: "Finding: exporter-empty. Finding: exporter-leaking. Finding: faults-unknown. For the steps, run gpuvigil status 10.0.0.2:9400 --state-dir=/s"
              runbook: docs/alerts.md#gpuvigilrepairrefused
              runbook_url: http://watch:9401/runbook#gpuvigilrepairrefused
      - alertname: GpuvigilFaultsUnknown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: "10.0.0.2:9400", severity: warning}
            exp_annotations:
              summary: "gpu-02 may have a GPU fault that its agent could not see"
              description: "Finding: exporter-empty. Finding: exporter-leaking. Finding: faults-unknown. For the steps, run gpuvigil status 10.0.0.2:9400 --state-dir=/s"
              runbook: docs/alerts.md#gpuvigilfaultsunknown
              runbook_url: http://watch:9401/runbook#gpuvigilfaultsunknown

  - name: alerts about the fleet and the watch. The link outlasts its metric
    interval: 1m
    input_series:
      - {series: 'gpuvigil_info{runbook_url="http://watch:9401/runbook"}', values: 1x5 stale}
      - {series: 'gpuvigil_findings{kind="monitoring", code="gpu-missing"}', values: 1x70}
      - {series: 'gpuvigil_findings{kind="sight", code="no-access"}', values: 1x70}
      - {series: 'gpuvigil_findings{kind="note", code="freshness-unknown"}', values: 2x70}
      - {series: 'gpuvigil_findings{kind="note", code="count-unknown"}', values: 3x70}
      - {series: 'gpuvigil_findings{kind="sight", code="agent-unheard"}', values: 4x70}
      - {series: 'gpuvigil_findings{kind="note", code="policy-invalid"}', values: 1x70}
      - {series: 'gpuvigil_nodes{state="down"}', values: 5x70}
      - {series: 'gpuvigil_last_sweep_timestamp_seconds', values: 0x70}
      - {series: 'gpuvigil_ledger_ok', values: 0x70}
      - {series: 'gpuvigil_notify_ok', values: 0x70}
      - {series: 'gpuvigil_history_ok', values: 0x70}
      - {series: 'gpuvigil_may_act', values: 1x70}
      - {series: 'gpuvigil_acting', values: 0x70}
    alert_rule_test:
      - alertname: GpuvigilFleetShort
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The fleet has fewer GPUs than --expect-total"
              description: "Look for a node that has left the cluster, or lower the number."
              runbook: docs/alerts.md#gpuvigilfleetshort
              runbook_url: http://watch:9401/runbook#gpuvigilfleetshort
      - alertname: GpuvigilCannotSee
        eval_time: 65m
        exp_alerts:
          - exp_labels: {code: no-access, severity: critical}
            exp_annotations:
              summary: "The watch cannot tell whether GPUs are monitored: no-access"
              description: "Run gpuvigil status for the cause and the fix."
              runbook: docs/alerts.md#gpuvigilcannotsee
              runbook_url: http://watch:9401/runbook#gpuvigilcannotsee
      - alertname: GpuvigilFreshnessUnproven
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A frozen exporter cannot be detected on 2 node(s)"
              description: "Add DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION to the exporter's counters."
              runbook: docs/alerts.md#gpuvigilfreshnessunproven
              runbook_url: http://watch:9401/runbook#gpuvigilfreshnessunproven
      - alertname: GpuvigilCountUnproven
        eval_time: 65m
        exp_alerts:
          - exp_labels: {code: count-unknown, severity: warning}
            exp_annotations:
              summary: "A missing GPU cannot be detected on 3 node(s)"
              description: "State the count with the label gpuvigil/expect-gpus, or with --expect-gpus."
              runbook: docs/alerts.md#gpuvigilcountunproven
              runbook_url: http://watch:9401/runbook#gpuvigilcountunproven
      - alertname: GpuvigilAgentUnheard
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The agent does not answer on 4 node(s), so GPU faults are not seen"
              description: "Run gpuvigil status for the cause and the fix."
              runbook: docs/alerts.md#gpuvigilagentunheard
              runbook_url: http://watch:9401/runbook#gpuvigilagentunheard
      - alertname: GpuvigilNodeDown
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "5 GPU node(s) are down, so their GPUs are not checked"
              description: "Run gpuvigil status for the cause and the fix."
              runbook: docs/alerts.md#gpuvigilnodedown
              runbook_url: http://watch:9401/runbook#gpuvigilnodedown
      - alertname: GpuvigilWatchGone
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No watch is scraped, so no other alert of gpuvigil can fire"
              description: "Check that gpuvigil watch runs, and then Prometheus's targets."
              runbook: docs/alerts.md#gpuvigilwatchgone
              runbook_url: http://watch:9401/runbook#gpuvigilwatchgone
      - alertname: GpuvigilWatchStuck
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The watch has finished no sweep for ten minutes"
              description: "Read the watch's log, and restart it."
              runbook: docs/alerts.md#gpuvigilwatchstuck
              runbook_url: http://watch:9401/runbook#gpuvigilwatchstuck
      - alertname: GpuvigilLedgerUnusable
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The watch cannot use its ledger, so it repairs and quarantines nothing"
              description: "The watch's log says why."
              runbook: docs/alerts.md#gpuvigilledgerunusable
              runbook_url: http://watch:9401/runbook#gpuvigilledgerunusable
      - alertname: GpuvigilNobodyActs
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No watch is the leader, so nothing is repaired or quarantined"
              description: "The watch's log says why."
              runbook: docs/alerts.md#gpuvigilnobodyacts
              runbook_url: http://watch:9401/runbook#gpuvigilnobodyacts
      - alertname: GpuvigilPolicyInvalid
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The policy file is not valid, so the last good one is still in force"
              description: "Run gpuvigil status for the cause and the fix."
              runbook: docs/alerts.md#gpuvigilpolicyinvalid
              runbook_url: http://watch:9401/runbook#gpuvigilpolicyinvalid
      - alertname: GpuvigilNotifyFailing
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The watch cannot send its notifications"
              description: "The watch's log says which --notify URL fails."
              runbook: docs/alerts.md#gpuvigilnotifyfailing
              runbook_url: http://watch:9401/runbook#gpuvigilnotifyfailing
      - alertname: GpuvigilHistoryFailing
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The watch cannot store its history"
              description: "The watch's log says why."
              runbook: docs/alerts.md#gpuvigilhistoryfailing
              runbook_url: http://watch:9401/runbook#gpuvigilhistoryfailing

  - name: remediations
    interval: 1m
    input_series:
      - {series: 'gpuvigil_info{runbook_url="http://watch:9401/runbook"}', values: 1x65}
      - {series: 'gpuvigil_node_remediation{node="a", step="draining", waits_for="disruption-budget"}', values: 1x65}
      - {series: 'gpuvigil_node_remediation{node="b", step="needs-person", waits_for="failed"}', values: 1x65}
    alert_rule_test:
      - alertname: GpuvigilRemediationSlow
        eval_time: 62m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, step: draining}
            exp_annotations:
              summary: "The remediation of a has been draining for an hour, and waits for: disruption-budget"
              description: "Run gpuvigil status a for the cause and the next step."
              runbook: docs/alerts.md#gpuvigilremediationslow
              runbook_url: http://watch:9401/runbook#gpuvigilremediationslow
      - alertname: GpuvigilNeedsPerson
        eval_time: 62m
        exp_alerts:
          - exp_labels: {severity: warning, node: b, waits_for: failed}
            exp_annotations:
              summary: "The remediation of b has stopped (failed), and needs a person"
              description: "Run gpuvigil status b for the cause and the next step."
              runbook: docs/alerts.md#gpuvigilneedsperson
              runbook_url: http://watch:9401/runbook#gpuvigilneedsperson

  - name: degraded parts
    interval: 1m
    input_series:
      - {series: 'gpuvigil_info{runbook_url="http://watch:9401/runbook"}', values: 1x30}
      - {series: 'gpuvigil_node_check{node="a", severity="degraded", check="pcie-width", part="GPU 3 (GPU-aa)", UUID="GPU-aa", fix="power cycle the node"}', values: 1x30}
      - {series: 'gpuvigil_node_check{node="b", severity="degraded", check="nic-down", part="mlx5_3 port 1", fix="check the cable"}', values: 1x30}
    alert_rule_test:
      - alertname: GpuvigilGpuDegraded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: "a has a GPU that is slow or at risk"
              description: "GPU 3 (GPU-aa): pcie-width. Fix: power cycle the node. For the steps, run gpuvigil status"
              runbook: docs/alerts.md#gpuvigilgpudegraded
              runbook_url: http://watch:9401/runbook#gpuvigilgpudegraded
      - alertname: GpuvigilNodeDegraded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: b, severity: warning}
            exp_annotations:
              summary: "b has a network port or another part that is down, slow or at risk"
              description: "mlx5_3 port 1: nic-down. Fix: check the cable. For the steps, run gpuvigil status"
              runbook: docs/alerts.md#gpuvigilnodedegraded
              runbook_url: http://watch:9401/runbook#gpuvigilnodedegraded
