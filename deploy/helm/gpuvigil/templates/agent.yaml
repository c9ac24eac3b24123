{{- if .Values.agent.enabled }}
{{- $agent := .Values.agent }}

{{- /*
An open NVML session blocks a driver upgrade, so the pod must leave for one. From v26.7 the operator
waits for the pods that have its client label in their nodeSelector. Other nodes lack that label, and
get a second DaemonSet, which leaves along with the operator's own pods.
*/}}
{{- $client := "nvidia.com/gpu.deploy.client" }}
{{- $paused := list "paused-for-driver-upgrade" "paused-for-mig-change" }}
{{- $neverOn := dict
  "gpuvigil/exclude" (list "true")
  "nvidia.com/gpu.deploy.operands" (list "false")
  "nvidia.com/gpu.workload.config" (list "vm-passthrough" "vm-vgpu")
}}
{{- $leavesOn := dict
  $client (concat (list "true" "false") $paused)
  "nvidia.com/gpu.deploy.device-plugin" $paused
  "nvidia.com/gpu.deploy.dcgm-exporter" $paused
  "nvidia.com/gpu.deploy.operator-validator" $paused
  "nvidia.com/gpu.deploy.dra-validator" $paused
  "nvidia.com/gpu-driver-upgrade-state" (list "pod-deletion-required" "drain-required" "pod-restart-required")
}}

{{- range $name, $isClient := dict "gpuvigil-agent" false "gpuvigil-agent-client" true }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuvigil.labels" (list $ "agent") | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuvigil.selector" "agent" | nindent 6 }}
      gpuvigil/client: {{ quote $isClient }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    {{- $labels := dict "gpuvigil/client" (toString $isClient) }}
    {{- $annotations := dict "gpuvigil/counters" (sha256sum $agent.counters) }}
    metadata: {{- include "gpuvigil.podMetadata" (list $ "agent" $agent $labels $annotations) | nindent 6 }}
    spec:
      serviceAccountName: gpuvigil-agent
      automountServiceAccountToken: false
      {{- include "gpuvigil.pod" (list $ $agent) | nindent 6 }}
      {{- if $agent.hostPID }}
      hostPID: true
      {{- end }}
      {{- if $isClient }}
      nodeSelector:
        {{ $client }}: "true"
      {{- end }}
      {{- if not $agent.priorityClassName }}
      priorityClassName: gpuvigil-agent
      {{- end }}
      {{- $limits := list }}
      {{- range $key, $values := ternary $neverOn (merge dict $neverOn $leavesOn) $isClient }}
      {{- $limits = append $limits (dict "key" $key "operator" "NotIn" "values" $values) }}
      {{- end }}
      {{- /* A node must match one of our terms, and one of the user's. */}}
      {{- $affinity := default dict $agent.affinity | deepCopy }}
      {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
      {{- $terms := list }}
      {{- range $gpuNode := $agent.nodes }}
      {{- range dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity }}
      {{- $expressions := concat (list $gpuNode) $limits (default list .matchExpressions) }}
      {{- $terms = append $terms (set (deepCopy .) "matchExpressions" $expressions) }}
      {{- end }}
      {{- end }}
      {{- $ours := dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms)) }}
      affinity: {{ mergeOverwrite $affinity $ours | toJson }}
      containers:
        - name: agent
          {{- include "gpuvigil.image" $ | nindent 10 }}
          command: [gpuvigil, agent]
          args:
            - --host-root=/host
            - --state-dir=/var/lib/gpuvigil
            - --policy=/etc/gpuvigil-policy/policy.yaml
            {{- if $agent.asExporter }}
            - --kubernetes=true
            - --kubernetes-enable-dra=true
            - {{ printf "--pod-resources-kubelet-socket=/host%s/pod-resources/kubelet.sock" $agent.kubeletDir | quote }}
            {{- end }}
            {{- if $agent.counters }}
            - --collectors=/etc/gpuvigil/counters.csv
            {{- end }}
            {{- include "gpuvigil.items" $agent.extraArgs | indent 12 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # With a broken driver, NVIDIA's runtime would fail to start a container that asks for
            # GPUs. The agent loads NVML from the host's root instead.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- include "gpuvigil.items" $agent.env | indent 12 }}
          ports:
            - {name: metrics, containerPort: 9400}
          readinessProbe:
            tcpSocket: {port: metrics}
          {{- with $agent.livenessProbe }}
          livenessProbe: {{ toJson . }}
          {{- end }}
          resources: {{ toJson $agent.resources }}
          # For /dev/kmsg, and for /dev/nvidia*, which NVML makes in our own /dev if they are missing.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            # The driver container's root comes and goes beneath it.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/gpuvigil}
            - {name: gpuvigil-policy, mountPath: /etc/gpuvigil-policy, readOnly: true}
            {{- if $agent.counters }}
            - {name: counters, mountPath: /etc/gpuvigil, readOnly: true}
            {{- end }}
            {{- include "gpuvigil.items" $agent.volumeMounts | indent 12 }}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: state, hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}}
        - {name: gpuvigil-policy, configMap: {name: gpuvigil-policy}}
        {{- if $agent.counters }}
        - {name: counters, configMap: {name: gpuvigil-agent}}
        {{- end }}
        {{- include "gpuvigil.items" $agent.volumes | indent 8 }}
{{- end }}
---
# It has no role. It exists so that an OpenShift SCC, for example, can name it.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuvigil.metadata" (list . "agent") | nindent 2 }}
automountServiceAccountToken: false
{{- if not $agent.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuvigil-agent
  labels: {{- include "gpuvigil.labels" (list . "agent") | nindent 4 }}
description: No job preempts the gpuvigil agent, and the agent preempts no job.
# The highest that is not a system class. GKE allows those only with a quota.
value: 1000000000
preemptionPolicy: Never
{{- end }}
{{- with $agent.counters }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuvigil.metadata" (list $ "agent") | nindent 2 }}
data:
  counters.csv: {{ toJson . }}
{{- end }}
{{- end }}
