{{/* These limit which pods, fields and rules we may change. RBAC cannot do that. */}}

{{- define "gpuvigil.policy.pods" }}
{{- $usual := dict
  "app" (list "nvidia-dcgm" "nvidia-dcgm-dra" "nvidia-dcgm-exporter" "nvidia-dcgm-exporter-dra" "dcgm-exporter")
  "app.kubernetes.io/name" (list "dcgm-exporter" "nvidia-dcgm-exporter")
  "app.kubernetes.io/component" (list "dcgm-exporter")
  "k8s-app" (list "dcgm-exporter")
}}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
variables:
  - {name: labels, expression: "oldObject.metadata.?labels.orValue({})"}
validations:
  - reason: Forbidden
    message: gpuvigil may delete only exporter and hostengine pods
    expression: >-
      {{- range $key, $values := $usual }}
      variables.labels[?{{ toJson $key }}].orValue("") in {{ toJson $values }} ||
      {{- end }}
      {{- range $key, $value := .Values.exporterLabels }}
      variables.labels[?{{ toJson $key }}] == optional.of({{ toJson $value }}) &&
      {{- end }}
      {{ not (empty .Values.exporterLabels) }}
  - reason: Forbidden
    message: gpuvigil may delete only pods that a DaemonSet replaces
    expression: oldObject.metadata.?ownerReferences.orValue([]).exists(it, it.kind == "DaemonSet")
{{- end }}

{{/* Takes a list of a path that starts with OBJECT, and the keys that may differ under it. */}}
{{- define "gpuvigil.sameBut" -}}
{{- $new := replace "OBJECT" "object" (first .) }}
{{- $old := replace "OBJECT" "oldObject" (first .) -}}
[dyn({{ $new }}), dyn({{ $old }})].all(side, side.all(key, key in {{ toJson (rest .) }} ||
dyn({{ $new }})[?key] == dyn({{ $old }})[?key]))
{{- end }}

{{- define "gpuvigil.policy.nodes" }}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
variables:
  - {name: wasCordoned, expression: "oldObject.spec.?unschedulable.orValue(false)"}
  - {name: isCordoned, expression: "object.spec.?unschedulable.orValue(false)"}
  - {name: wasMarked, expression: 'oldObject.metadata.?annotations[?"gpuvigil/mark"].hasValue()'}
  - {name: isMarked, expression: 'object.metadata.?annotations[?"gpuvigil/mark"].hasValue()'}
validations:
  {{- range list
    (list "OBJECT.metadata" "annotations" "managedFields" "resourceVersion" "generation")
    (list "OBJECT.metadata.?annotations.orValue({})" "gpuvigil/mark")
    (list "OBJECT.spec" "unschedulable")
    (list "OBJECT.status" "conditions")
  }}
  - reason: Forbidden
    message: gpuvigil may change only a node's cordon, its mark and its GPUHealthy condition
    expression: >- {{- include "gpuvigil.sameBut" . | nindent 6 }}
  {{- end }}
  - reason: Forbidden
    message: gpuvigil may change no condition but GPUHealthy
    expression: >-
      object.status.?conditions.orValue([]).all(it,
      it.type == "GPUHealthy" || it in oldObject.status.?conditions.orValue([])) &&
      oldObject.status.?conditions.orValue([]).all(it,
      it.type == "GPUHealthy" || it in object.status.?conditions.orValue([]))
  - reason: Forbidden
    message: gpuvigil must mark its cordon, and may not take over or lift anyone else's
    expression: >-
      variables.wasMarked || (variables.wasCordoned
      ? variables.isCordoned && !variables.isMarked
      : variables.isCordoned == variables.isMarked)
{{- end }}

{{- define "gpuvigil.policy.taints" }}
matchConstraints:
  resourceRules:
    - apiGroups: [resource.k8s.io]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE, DELETE]
      resources: [devicetaintrules]
validations:
  - reason: Forbidden
    message: gpuvigil may touch only rules that are labelled as its own
    expression: >-
      [object, oldObject].all(it, it == null ||
      it.metadata.?labels[?"app.kubernetes.io/managed-by"].orValue("") == "gpuvigil")
  - reason: Forbidden
    message: gpuvigil may taint only one NVIDIA GPU at a time, named by driver, pool and device
    expression: >-
      object == null || (
      object.spec.?deviceSelector.?driver.orValue("") == "gpu.nvidia.com" &&
      object.spec.?deviceSelector.?pool.orValue("") != "" &&
      object.spec.?deviceSelector.?device.orValue("") != "")
  - reason: Forbidden
    message: gpuvigil may taint only with NoSchedule or None
    expression: object == null || object.spec.taint.effect in ["NoSchedule", "None"]
{{- end }}

{{- define "gpuvigil.policy.jobs" }}
matchConstraints:
  resourceRules:
    - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs]}
variables:
  - {name: pod, expression: dyn(object.spec.template.spec)}
  - {name: kind, expression: 'object.spec.template.metadata.?labels[?"app.kubernetes.io/component"].orValue("")'}
validations:
  - reason: Forbidden
    message: gpuvigil may run only one reboot pod or one test pod, on a node that it names
    expression: >-
      variables.kind in ["reboot", "test"] && "nodeName" in variables.pod &&
      object.spec.parallelism == 1 && object.spec.completions == 1 &&
      object.spec.template.metadata.?annotations.orValue({}).all(key, key == "gpuvigil/boot")
  {{- range list "reboot" "test" }}
  {{- $pod := include "gpuvigil.jobPod" (list $ .) | fromYaml }}
  - reason: Forbidden
    message: the pod of a {{ . }} must be exactly that of the PodTemplate gpuvigil-{{ . }}
    expression: {{ printf "variables.kind != %q || (%s)" . (include "gpuvigil.equals" (list "variables.pod" $pod "nodeName")) | toJson }}
  {{- end }}
{{- end }}

{{/* An Eviction does not say which node its pod is on, so no policy can limit that. */}}
{{- define "gpuvigil.policy.evictions" }}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
validations:
  - reason: Forbidden
    message: gpuvigil may evict a pod only by its UID, and with its own grace period
    expression: >-
      dyn(object).?deleteOptions.?preconditions.?uid.hasValue() &&
      dyn(object).deleteOptions.all(key, key in ["preconditions", "dryRun", "apiVersion", "kind"])
{{- end }}

{{- $held := dict "watch" (list) }}
{{- if include "gpuvigil.hasUninstallJob" . }}
{{- $_ := set $held "uninstall" (list "nodes" "taints") }}
{{- end }}
{{- if .Values.repair.enabled }}
{{- $_ := set $held "watch" (append $held.watch "pods") }}
{{- end }}
{{- if include "gpuvigil.writesConditions" . }}
{{- $_ := set $held "watch" (append $held.watch "nodes") }}
{{- end }}
{{- if .Values.quarantine.enabled }}
{{- $_ := set $held "watch" (append $held.watch "taints") }}
{{- end }}
{{- if (.Values.remediate).enabled }}
{{- $_ := set $held "watch" (concat $held.watch (list "jobs" "evictions")) }}
{{- end }}

{{- if .Values.admissionPolicies }}
{{- range $component, $policies := $held }}
{{- range $policy := $policies }}
{{- $name := printf "gpuvigil-%s-%s" $component $policy }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "gpuvigil.labels" (list $ $component) | nindent 4 }}
  {{- include "gpuvigil.lifetime" $component | indent 2 }}
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-gpuvigil
      expression: request.userInfo.username == "system:serviceaccount:{{ $.Release.Namespace }}:gpuvigil-{{ $component }}"
  {{- include (printf "gpuvigil.policy.%s" $policy) $ | indent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpuvigil.labels" (list $ $component) | nindent 4 }}
  {{- include "gpuvigil.lifetime" $component | indent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
{{- end }}
