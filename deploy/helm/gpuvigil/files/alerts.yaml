# Rules for the metrics of `gpuvigil watch`. docs/alerts.md has a runbook entry for each alert.
# Critical ones are meant to page. Every rule gives one alert, however many replicas are scraped.
groups:
  - name: gpuvigil-nodes
    rules:
      # It keeps its last value, so that alerts have a link while no watch is scraped.
      - record: gpuvigil:runbook
        expr: topk(1, max by (runbook_url) (gpuvigil_info)) or on () gpuvigil:runbook
      # These look back, so that a repair or a new watch pod does not reset an alert's timer.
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
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            has a broken GPU that can still get work
          description: &faults >-
            {{ range printf "max by (gpu, code, xid, check, fix) (gpuvigil_gpu_fault{node=%q})" $labels.node
            | query | sortByLabel "gpu" }}{{ .Labels.gpu }}:
            {{ with .Labels.xid }}XID {{ . }}{{ else }}{{ or .Labels.check .Labels.code }}{{ end }}.
            Fix: {{ .Labels.fix }}. {{ end }}For the steps, run
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "command" }}{{ else }}gpuvigil status{{ end }}
          runbook: docs/alerts.md#gpuvigilgpufaulty
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilgpufaulty{{ end }}'

      - alert: GpuvigilGpuQuarantined
        expr: >-
          max by (node) (max_over_time(gpuvigil_node_quarantined[2m]))
          unless on (node) gpuvigil_node_refused{reason="no-access"}
          unless on (node) (
          max_over_time(gpuvigil_node_remediation{step!~"waiting|needs-person"}[3m])
          unless on (node) gpuvigil_node_remediation{step="needs-person"})
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            has a broken GPU in quarantine
          description: *faults
          runbook: docs/alerts.md#gpuvigilgpuquarantined
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilgpuquarantined{{ end }}'

      - alert: GpuvigilNeedsPerson
        expr: max by (node, waits_for) (gpuvigil_node_remediation{step="needs-person"})
        labels: {severity: warning}
        annotations:
          summary: "The remediation of {{ $labels.node }} has stopped ({{ $labels.waits_for }}), and needs a person"
          description: &remediation "Run gpuvigil status {{ $labels.node }} for the cause and the next step."
          runbook: docs/alerts.md#gpuvigilneedsperson
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilneedsperson{{ end }}'

      - alert: GpuvigilRemediationSlow
        expr: max by (node, step) (gpuvigil_node_remediation{step!~"done|needs-person"})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: >-
            The remediation of {{ $labels.node }} has been {{ $labels.step }} for an hour{{
            with printf "gpuvigil_node_remediation{node=%q}" $labels.node | query }}, and waits for:
            {{ first . | label "waits_for" }}{{ end }}
          description: *remediation
          runbook: docs/alerts.md#gpuvigilremediationslow
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilremediationslow{{ end }}'

      - alert: GpuvigilGpuDegraded
        expr: max by (node) (max_over_time(gpuvigil_node_check{severity="degraded", UUID!=""}[2m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            has a GPU that is slow or at risk
          description: &degraded >-
            {{ range printf "max by (part, check, fix) (gpuvigil_node_check{node=%q, severity='degraded'})"
            $labels.node | query | sortByLabel "check" | sortByLabel "part" }}{{ .Labels.part }}:
            {{ .Labels.check }}. Fix: {{ .Labels.fix }}. {{ end }}For the steps, run
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "command" }}{{ else }}gpuvigil status{{ end }}
          runbook: docs/alerts.md#gpuvigilgpudegraded
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilgpudegraded{{ end }}'

      - alert: GpuvigilNodeDegraded
        expr: max by (node) (max_over_time(gpuvigil_node_check{severity="degraded", UUID=""}[2m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            has a network port or another part that is down, slow or at risk
          description: *degraded
          runbook: docs/alerts.md#gpuvigilnodedegraded
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilnodedegraded{{ end }}'

      - alert: GpuvigilPausedTooLong
        expr: max by (node) (max_over_time(gpuvigil_node_finding{code="paused-too-long"}[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            has been in maintenance, and not monitored, for over an hour
          description: &findings >-
            {{ range printf "max by (code) (gpuvigil_node_finding{node=%q})" $labels.node
            | query | sortByLabel "code" }}Finding: {{ .Labels.code }}. {{ end }}For the steps, run
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "command" }}{{ else }}gpuvigil status{{ end }}
          runbook: docs/alerts.md#gpuvigilpausedtoolong
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilpausedtoolong{{ end }}'

      - alert: GpuvigilNodeDark
        # A node with a broken GPU or a long pause has an alert that names that cause.
        expr: >-
          gpuvigil:node_dark unless on (node) gpuvigil:node_faulty
          unless on (node) ALERTS{alertname="GpuvigilPausedTooLong", alertstate="firing"}
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            has GPUs that are not monitored
          description: *findings
          runbook: docs/alerts.md#gpuvigilnodedark
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilnodedark{{ end }}'

      - alert: GpuvigilNodeDarkForADay
        # Its own name makes it fire even if the first alert is silenced. Each gap would reset
        # `for: 1d`, so the node must be dark now, a day ago, and in 260 of the 288 steps between.
        # A GPU in quarantine explains its own missing metrics, but not those of the other GPUs.
        expr: >-
          gpuvigil:node_dark
          and max_over_time(gpuvigil:node_dark[1h] offset 1d)
          and count_over_time(gpuvigil:node_dark[1d:5m]) >= 260
          unless on (node) ALERTS{alertname="GpuvigilGpuFaulty", alertstate="firing"}
          unless on (node) (gpuvigil:node_faulty unless on (node) gpuvigil_node_finding{
          kind="monitoring", code!~"gpu-missing|field-missing|value-wrong|exporter-(frozen|leaking)"})
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            has GPUs that have not been monitored for a day
          description: *findings
          runbook: docs/alerts.md#gpuvigilnodedarkforaday
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilnodedarkforaday{{ end }}'

      - alert: GpuvigilFleetShort
        # If no node is dark, the finding is about the whole fleet.
        expr: max(gpuvigil_findings{code="gpu-missing"}) > 0 unless on () gpuvigil:node_dark
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The fleet has fewer GPUs than --expect-total
          description: Look for a node that has left the cluster, or lower the number.
          runbook: docs/alerts.md#gpuvigilfleetshort
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilfleetshort{{ end }}'

      - alert: GpuvigilExporterLeaking
        expr: max by (node) (gpuvigil_node_finding{code="exporter-leaking"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            has an exporter that will run out of memory
          description: *findings
          runbook: docs/alerts.md#gpuvigilexporterleaking
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilexporterleaking{{ end }}'

      - alert: GpuvigilRepairFailed
        expr: max by (node) (max_over_time(gpuvigil_node_repair_failed[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            is still not monitored after a repair
          description: *findings
          runbook: docs/alerts.md#gpuvigilrepairfailed
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilrepairfailed{{ end }}'

      - alert: GpuvigilRepairRefused
        # Only a watch that may act counts. Three reasons need no person, and `faulty` has its alert.
        expr: >-
          max by (node, reason) (gpuvigil_node_refused{reason!~"hands-off|paused|busy|faulty"}
          and on (job, instance) gpuvigil_acting == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            has a problem, but the watch does not act ({{ $labels.reason }})
          description: *findings
          runbook: docs/alerts.md#gpuvigilrepairrefused
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilrepairrefused{{ end }}'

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
          description: &status Run gpuvigil status for the cause and the fix.
          runbook: docs/alerts.md#gpuvigilcannotsee
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilcannotsee{{ end }}'

      - alert: GpuvigilFreshnessUnproven
        expr: max(gpuvigil_findings{code="freshness-unknown"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A frozen exporter cannot be detected on {{ $value }} node(s)"
          description: Add DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION to the exporter's counters.
          runbook: docs/alerts.md#gpuvigilfreshnessunproven
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilfreshnessunproven{{ end }}'

      - alert: GpuvigilCountUnproven
        expr: max by (code) (gpuvigil_findings{code=~"count-suspect|count-unknown"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A missing GPU cannot be detected on {{ $value }} node(s)"
          description: State the count with the label gpuvigil/expect-gpus, or with --expect-gpus.
          runbook: docs/alerts.md#gpuvigilcountunproven
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilcountunproven{{ end }}'

      - alert: GpuvigilAgentUnheard
        expr: max(gpuvigil_findings{code="agent-unheard"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The agent does not answer on {{ $value }} node(s), so GPU faults are not seen"
          description: *status
          runbook: docs/alerts.md#gpuvigilagentunheard
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilagentunheard{{ end }}'

      - alert: GpuvigilFaultsUnknown
        expr: max by (node) (gpuvigil_node_finding{code="faults-unknown"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with printf "gpuvigil_node_info{node=%q}" $labels.node | query
            }}{{ first . | label "host" }}{{ else }}{{ $labels.node }}{{ end }}
            may have a GPU fault that its agent could not see
          description: *findings
          runbook: docs/alerts.md#gpuvigilfaultsunknown
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilfaultsunknown{{ end }}'

      - alert: GpuvigilNodeDown
        expr: max(gpuvigil_nodes{state="down"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} GPU node(s) are down, so their GPUs are not checked"
          description: *status
          runbook: docs/alerts.md#gpuvigilnodedown
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilnodedown{{ end }}'

  - name: gpuvigil-itself
    rules:
      - alert: GpuvigilWatchGone
        expr: absent(gpuvigil_sweeps_total)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No watch is scraped, so no other alert of gpuvigil can fire
          description: Check that gpuvigil watch runs, and then Prometheus's targets.
          runbook: docs/alerts.md#gpuvigilwatchgone
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilwatchgone{{ end }}'

      - alert: GpuvigilWatchStuck
        expr: time() - max by (job) (gpuvigil_last_sweep_timestamp_seconds) > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The watch has finished no sweep for ten minutes
          description: Read the watch's log, and restart it.
          runbook: docs/alerts.md#gpuvigilwatchstuck
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilwatchstuck{{ end }}'

      - alert: GpuvigilLedgerUnusable
        expr: min by (job) (gpuvigil_ledger_ok) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The watch cannot use its ledger, so it repairs and quarantines nothing
          description: &log The watch's log says why.
          runbook: docs/alerts.md#gpuvigilledgerunusable
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilledgerunusable{{ end }}'

      - alert: GpuvigilNobodyActs
        expr: max by (job) (gpuvigil_may_act) > max by (job) (gpuvigil_acting)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No watch is the leader, so nothing is repaired or quarantined
          description: *log
          runbook: docs/alerts.md#gpuvigilnobodyacts
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilnobodyacts{{ end }}'

      - alert: GpuvigilPolicyInvalid
        expr: max(gpuvigil_findings{code="policy-invalid"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The policy file is not valid, so the last good one is still in force
          description: *status
          runbook: docs/alerts.md#gpuvigilpolicyinvalid
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilpolicyinvalid{{ end }}'

      - alert: GpuvigilNotifyFailing
        expr: min by (job) (gpuvigil_notify_ok) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The watch cannot send its notifications
          description: The watch's log says which --notify URL fails.
          runbook: docs/alerts.md#gpuvigilnotifyfailing
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilnotifyfailing{{ end }}'

      - alert: GpuvigilHistoryFailing
        expr: min by (job) (gpuvigil_history_ok) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The watch cannot store its history
          description: *log
          runbook: docs/alerts.md#gpuvigilhistoryfailing
          runbook_url: '{{ range query "gpuvigil:runbook" }}{{ .Labels.runbook_url }}#gpuvigilhistoryfailing{{ end }}'
