{{- with .Values }}
{{- if and .quarantine.enabled (not .agent.enabled) }}
{{- fail "quarantine.enabled needs agent.enabled: it acts on the faults that the agent reports" }}
{{- end }}
{{- if and (.remediate).enabled (not .quarantine.enabled) }}
{{- fail "remediate.enabled needs quarantine.enabled" }}
{{- end }}
{{- if and (.remediate).enabled (not .admissionPolicies) }}
{{- fail "remediate.enabled needs admissionPolicies: else the watch's token could run any privileged Job" }}
{{- end }}
{{- if and .agent.asExporter (not .agent.enabled) }}
{{- fail "agent.asExporter needs agent.enabled" }}
{{- end }}
{{- if and .repair.enabled (not .admissionPolicies) (not .exporterNamespaces) }}
{{- fail "without admissionPolicies, repair.enabled needs exporterNamespaces: else the watch could delete any pod" }}
{{- end }}
{{- if and .quarantine.enabled (not .admissionPolicies) (not .quarantine.withoutAdmissionPolicies) }}
{{- fail "without admissionPolicies, quarantine.enabled lets the watch change any node and write any taint rule: set quarantine.withoutAdmissionPolicies=true to accept that" }}
{{- end }}
{{- end }}

{{- /* A pod with a misspelt flag would only fail once it runs. */}}
{{- range $command, $flags := .Files.Get "files/flags.yaml" | fromYaml }}
{{- range (get $.Values $command).extraArgs }}
{{- $flag := regexFind "^(--?[A-Za-z][^=]+|-[A-Za-z])" . }}
{{- if eq $flag "--fleet" }}
{{- fail "watch.extraArgs: the chart has no permissions for --fleet. See docs/watch.md#several-fleets" }}
{{- end }}
{{- $known := splitList " " $flags }}
{{- /* The agent takes one dash or two, as dcgm-exporter does. The others take -nVALUE. */}}
{{- $other := ternary (printf "-%s" $flag) (trunc 2 $flag) (eq $command "agent") }}
{{- if and $flag (not (has $flag $known)) (not (has $other $known)) }}
{{- fail (printf "%s.extraArgs: `gpuvigil %s` has no flag %q. Give each flag as an item of its own, such as --flag=value" $command $command $flag) }}
{{- end }}
{{- end }}
{{- end }}
