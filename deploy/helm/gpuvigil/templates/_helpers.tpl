{{/*
Names do not follow the release. A cluster has room for one: two would each spend a whole budget.
*/}}

{{- define "gpuvigil.selector" -}}
app.kubernetes.io/name: gpuvigil
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Empty where the chart is only rendered, as by `helm template` and Argo CD. */}}
{{- define "gpuvigil.live" -}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}true{{ end }}
{{- end }}

{{/* Takes a list of the root and a component. Ours win, since selectors depend on them. */}}
{{- define "gpuvigil.labels" -}}
{{- $root := first . -}}
{{- $ours := include "gpuvigil.selector" (last .) | fromYaml -}}
{{- $_ := set $ours "app.kubernetes.io/instance" $root.Release.Name -}}
{{- $_ := set $ours "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{ merge $ours (default dict $root.Values.commonLabels) | toYaml }}
{{- end }}

{{/* Takes the root, a component, its values, and labels and annotations of our own. */}}
{{- define "gpuvigil.podMetadata" -}}
{{- $all := (first .).Values -}}
{{- $own := index . 2 -}}
{{- $base := include "gpuvigil.labels" (slice . 0 2) | fromYaml -}}
{{- $fixed := pick $base "app.kubernetes.io/name" "app.kubernetes.io/component" -}}
labels: {{ merge $fixed (index . 3) (default dict $own.podLabels) (default dict $all.podLabels) $base | toJson }}
{{- with merge (index . 4) (default dict $own.podAnnotations) (default dict $all.podAnnotations) }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes a list of the root and a component's values. */}}
{{- define "gpuvigil.affinity" -}}
{{- with (last .).affinity | default (first .).Values.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- end }}

{{/*
Not empty while the watch may write GPUHealthy. That lasts for one upgrade after quarantine is
switched off, so that the new watch can take back what the old one has said.
*/}}
{{- define "gpuvigil.writesConditions" -}}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace "gpuvigil-watch" -}}
{{- $args := dig "spec" "template" "spec" "containers" (list dict) $running | first | dig "args" list -}}
{{- if or .Values.quarantine.enabled (has "--quarantine" $args) }}true{{ end }}
{{- end }}

{{/* Not empty if the uninstall Job is rendered. `kubectl apply` would run it at once. */}}
{{- define "gpuvigil.hasUninstallJob" -}}
{{- $runsHooks := or (include "gpuvigil.live" .) (.Capabilities.APIVersions.Has "argoproj.io/v1alpha1") -}}
{{- $choice := default "auto" .Values.uninstall.job -}}
{{- if or (eq $choice "always") (and (eq $choice "auto") $runsHooks) }}true{{ end }}
{{- end }}

{{/* Who makes the webhook's certificate. A chart that is only rendered would make a new one each time. */}}
{{- define "gpuvigil.certifier" -}}
{{- if .Values.webhook.certManager.enabled }}cert-manager
{{- else if include "gpuvigil.live" . }}chart
{{- else }}pod{{ end }}
{{- end }}

{{/* The same list. The metadata of a component's objects in the release's namespace. */}}
{{- define "gpuvigil.metadata" -}}
name: gpuvigil-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "gpuvigil.labels" . | nindent 2 }}
{{- end }}

{{/* That list and, third, the labels by which the user's Prometheus or Grafana finds the object. */}}
{{- define "gpuvigil.selectedMetadata" -}}
{{- $metadata := include "gpuvigil.metadata" (initial .) | fromYaml -}}
{{ mergeOverwrite $metadata (dict "labels" (last .)) | toYaml }}
{{- end }}

{{/* Takes a list of the root and a component's values. */}}
{{- define "gpuvigil.pod" -}}
# The variables for our Services would start with GPUVIGIL_, like those for our options.
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "gpuvigil.image" -}}
image: {{ required "image is required: build deploy/Containerfile, push it, and --set image=NAME:TAG" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{/* What the restricted Pod Security level asks of a container, and a read-only root. */}}
{{- define "gpuvigil.restricted" -}}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A user's list, as further items of ours. */}}
{{- define "gpuvigil.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes a component. Its replicas go to different nodes if they can. */}}
{{- define "gpuvigil.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "gpuvigil.selector" . | nindent 8 }}
{{- end }}

{{/* Takes a component. The uninstall Job's rights exist only while it runs. */}}
{{- define "gpuvigil.lifetime" }}
{{- if eq . "uninstall" }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: "-1"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
{{- end }}

{{/* The ConfigMaps that the watch writes. */}}
{{- define "gpuvigil.configMaps" -}}
[gpuvigil-ledger, gpuvigil-counts, gpuvigil-status, gpuvigil-links, gpuvigil-history{{ range until 4 }}, gpuvigil-history-{{ . }}{{ end }}]
{{- end }}
