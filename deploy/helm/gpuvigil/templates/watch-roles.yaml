{{- define "gpuvigil.rules.cluster" }}
- {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
- {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [list]}
{{- if include "gpuvigil.writesConditions" . }}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- end }}
{{- if .Values.quarantine.enabled }}
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
- {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, watch, create, delete]}
# It shows whether the feature gate for device taints is on.
- {nonResourceURLs: [/metrics], verbs: [get]}
{{- end }}
{{- end }}

{{- define "gpuvigil.rules.exporters" }}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
{{- if .Values.repair.enabled }}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
{{- end }}
{{- end }}

{{- define "gpuvigil.rules.ledger" }}
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [""], resources: [configmaps], resourceNames: {{ include "gpuvigil.configMaps" . }}, verbs: [get, patch]}
{{- if or .Values.repair.enabled (include "gpuvigil.writesConditions" .) }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuvigil], verbs: [get, update]}
{{- end }}
{{- if (.Values.remediate).enabled }}
- {apiGroups: [""], resources: [podtemplates], resourceNames: [gpuvigil-reboot, gpuvigil-test], verbs: [get]}
- {apiGroups: [batch], resources: [jobs], verbs: [get, create, delete]}
{{- end }}
{{- end }}

{{- define "gpuvigil.rules.evictions" }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- end }}

{{- define "gpuvigil.rules.events" }}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}

{{- $it := list . "watch" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuvigil.metadata" $it | nindent 2 }}

{{- /* Each set of rules, and where it holds. No namespace is the whole cluster. */}}
{{- $scopes := dict
  "cluster" (list "")
  "exporters" (.Values.exporterNamespaces | default (list ""))
  "ledger" (list .Release.Namespace)
  "events" (list (ternary "" "default" .Values.watch.podEvents))
}}
{{- if (.Values.remediate).enabled }}
{{- $_ := set $scopes "evictions" (.Values.remediate.namespaces | default (list "")) }}
{{- end }}
{{- range $rules, $namespaces := $scopes }}
{{- range $namespace := $namespaces }}
{{- include "gpuvigil.grant" (dict "for" $it "rules" $rules "namespace" $namespace) }}
{{- end }}
{{- end }}
