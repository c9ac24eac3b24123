# Rules for the metrics of `gpuvigil watch`. docs/alerts.md has a runbook entry for each alert.
# Critical ones are meant to page. Every rule gives one alert, however many replicas are scraped.
groups:
  - name: gpuvigil-nodes
    rules:
      # These look back, so that a repair or a new watch pod does not start an alert's clock anew.
      - record: gpuvigil:node_dark
        expr: >-
          max by (node) (max_over_time(
          gpuvigil_node_finding{kind="monitoring", code!="exporter-leaking", node!=""}[5m]))
      - record: gpuvigil:node_faulty
        expr: max by (node) (max_over_time(gpuvigil_node_finding{kind="gpu"}[2m]))

      - alert: GpuvigilGpuFaulty
        # A quarantine is recorded before it is marked, and the marking can fail.
        expr: >-
          gpuvigil:node_faulty unless on (node) (
          max_over_time(gpuvigil_node_quarantined[2m]) unless on (node)
          gpuvigil_node_refused{reason="no-access"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has a broken GPU that can still get work"
          runbook: docs/alerts.md#gpuvigilgpufaulty

      - alert: GpuvigilGpuQuarantined
        expr: max by (node) (max_over_time(gpuvigil_node_quarantined[2m]))
        labels: {severity: warning}
        annotations:
          summary: "Work is kept off a broken GPU of {{ $labels.node }}"
          runbook: docs/alerts.md#gpuvigilgpuquarantined

      - alert: GpuvigilPausedTooLong
        expr: max by (node) (max_over_time(gpuvigil_node_finding{code="paused-too-long"}[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Maintenance has kept {{ $labels.node }} dark for over an hour"
          runbook: docs/alerts.md#gpuvigilpausedtoolong

      - alert: GpuvigilNodeDark
        # A node pages once. These two say more about why it is dark.
        expr: >-
          gpuvigil:node_dark unless on (node)
          ALERTS{alertname=~"GpuvigilGpuFaulty|GpuvigilPausedTooLong", alertstate="firing"}
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "GPUs of {{ $labels.node }} are not monitored"
          runbook: docs/alerts.md#gpuvigilnodedark

      - alert: GpuvigilNodeDarkForADay
        # Under another name, so that it outlives a silence. `for: 1d` would start anew at each gap,
        # so it asks for darkness now, a day ago, and in 260 of the 288 steps between.
        expr: >-
          gpuvigil:node_dark
          and max_over_time(gpuvigil:node_dark[1h] offset 1d)
          and count_over_time(gpuvigil:node_dark[1d:5m]) >= 260
        labels: {severity: critical}
        annotations:
          summary: "GPUs of {{ $labels.node }} have not been monitored for a day"
          runbook: docs/alerts.md#gpuvigilnodedarkforaday

      - alert: GpuvigilFleetShort
        # With no dark node, the finding is the whole fleet's.
        expr: max(gpuvigil_findings{code="gpu-missing"}) > 0 unless on () gpuvigil:node_dark
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The fleet has fewer GPUs than --expect-total
          runbook: docs/alerts.md#gpuvigilfleetshort

      - alert: GpuvigilExporterLeaking
        expr: max by (node) (gpuvigil_node_finding{code="exporter-leaking"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The exporter of {{ $labels.node }} will run out of memory"
          runbook: docs/alerts.md#gpuvigilexporterleaking

      - alert: GpuvigilRepairFailed
        expr: max by (node) (max_over_time(gpuvigil_node_repair_failed[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Restarts have not brought {{ $labels.node }} back"
          runbook: docs/alerts.md#gpuvigilrepairfailed

      - alert: GpuvigilRepairRefused
        # A watch that may not act also decides, and three reasons need nobody.
        expr: >-
          max by (node, reason) (gpuvigil_node_refused{reason!~"hands-off|paused|busy"}
          and on (job, instance) gpuvigil_acting == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is left as it is: {{ $labels.reason }}"
          runbook: docs/alerts.md#gpuvigilrepairrefused

  - name: gpuvigil-sight
    rules:
      - alert: GpuvigilCannotSee
        # The four codes have their own alerts.
        expr: >-
          max by (code) (gpuvigil_findings{kind="sight",
          code!~"count-suspect|agent-unheard|faults-unknown|ledger-unusable"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The watch cannot tell whether GPUs are monitored: {{ $labels.code }}"
          runbook: docs/alerts.md#gpuvigilcannotsee

      - alert: GpuvigilFreshnessUnproven
        expr: max(gpuvigil_findings{code="freshness-unknown"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A frozen exporter would go unnoticed on {{ $value }} node(s)"
          runbook: docs/alerts.md#gpuvigilfreshnessunproven

      - alert: GpuvigilCountUnproven
        expr: max by (code) (gpuvigil_findings{code=~"count-suspect|count-unknown"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A missing GPU would go unnoticed on {{ $value }} node(s)"
          runbook: docs/alerts.md#gpuvigilcountunproven

      - alert: GpuvigilAgentUnheard
        expr: max(gpuvigil_findings{code="agent-unheard"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A GPU's fault would go unnoticed on {{ $value }} node(s)"
          runbook: docs/alerts.md#gpuvigilagentunheard

      - alert: GpuvigilFaultsUnknown
        expr: max by (node) (gpuvigil_node_finding{code="faults-unknown"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent cannot say that the GPUs of {{ $labels.node }} have no fault"
          runbook: docs/alerts.md#gpuvigilfaultsunknown

      - alert: GpuvigilNodeDown
        expr: max(gpuvigil_nodes{state="down"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The GPUs of {{ $value }} node(s) cannot be seen, since the node is down"
          runbook: docs/alerts.md#gpuvigilnodedown

  - name: gpuvigil-itself
    rules:
      - alert: GpuvigilWatchGone
        expr: absent(gpuvigil_sweeps_total)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No watch is scraped, so no other alert of gpuvigil can fire
          runbook: docs/alerts.md#gpuvigilwatchgone

      - alert: GpuvigilWatchStuck
        expr: time() - max by (job) (gpuvigil_last_sweep_timestamp_seconds) > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The watch has finished no sweep for ten minutes
          runbook: docs/alerts.md#gpuvigilwatchstuck

      - alert: GpuvigilLedgerUnusable
        expr: min by (job) (gpuvigil_ledger_ok) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The watch cannot use its ledger, so it repairs and quarantines nothing
          runbook: docs/alerts.md#gpuvigilledgerunusable

      - alert: GpuvigilNobodyActs
        expr: max by (job) (gpuvigil_may_act) > max by (job) (gpuvigil_acting)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No watch holds the lead, so nothing is repaired or quarantined
          runbook: docs/alerts.md#gpuvigilnobodyacts
