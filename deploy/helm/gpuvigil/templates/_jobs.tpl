{{/*
The pod of a reboot or a test. Takes a list of the root and one of those two words. The API
server's defaults are written out, because the admission policy allows exactly this spec.
*/}}
{{- define "gpuvigil.jobPod" -}}
{{- $root := first . -}}
{{- $isReboot := eq (last .) "reboot" -}}
restartPolicy: Never
serviceAccountName: gpuvigil-agent
serviceAccount: gpuvigil-agent
automountServiceAccountToken: false
dnsPolicy: ClusterFirst
schedulerName: default-scheduler
securityContext: {}
terminationGracePeriodSeconds: 30
{{- include "gpuvigil.pod" (list $root dict) | nindent 0 }}
priorityClassName: {{ $root.Values.agent.priorityClassName | default "gpuvigil-agent" | quote }}
tolerations: [{operator: Exists}]
# The kubelet refuses the pod on any other node, although the Job names its node.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
            - {key: node-role.kubernetes.io/master, operator: DoesNotExist}
            - {key: gpuvigil/hands-off, operator: NotIn, values: ["true"]}
{{- if $isReboot }}
hostPID: true
{{- else }}
volumes: [{name: host, hostPath: {path: /, type: ""}}]
{{- end }}
containers:
  - name: {{ last . }}
    {{- include "gpuvigil.image" $root | nindent 4 }}
    env:
      - {name: NODE_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
      - {name: BOOT, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: "metadata.annotations['gpuvigil/boot']"}}}
      # NVIDIA's runtime must not be asked for GPUs: one is broken, or we have tainted it.
      - {name: NVIDIA_VISIBLE_DEVICES, value: void}
    {{- if $isReboot }}
    command: [gpuvigil, reboot, --if-boot=$(BOOT)]
    {{- else }}
    command: [gpuvigil, test, --level=quick, --require-all, --timeout=5m, --host-root=/host, {{ printf "--state-dir=/host%s" $root.Values.agent.stateDir | quote }}]
    volumeMounts: [{name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}]
    {{- end }}
    resources: {}
    securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* A CEL expression: that the value at a path equals ours. Takes the path, ours, and more keys to allow. */}}
{{- define "gpuvigil.equals" -}}
{{- $path := first . -}}
{{- $ours := index . 1 -}}
{{- if kindIs "map" $ours -}}
{{ $path }}.all(key, key in {{ concat (keys $ours | sortAlpha) (slice . 2) (list "") | toJson }})
{{- range $key, $value := $ours }} && {{ toJson $key }} in {{ $path }} && {{ include "gpuvigil.equals" (list (printf "%s[%q]" $path $key) $value) }}{{ end }}
{{- else if kindIs "slice" $ours -}}
size({{ $path }}) == {{ len $ours }}
{{- range $index, $value := $ours }} && {{ include "gpuvigil.equals" (list (printf "%s[%d]" $path $index) $value) }}{{ end }}
{{- else -}}
{{ $path }} == {{ toJson $ours }}
{{- end }}
{{- end }}
