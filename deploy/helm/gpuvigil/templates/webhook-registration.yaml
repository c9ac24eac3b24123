{{- define "gpuvigil.rules.certificate" }}
- {apiGroups: [""], resources: [secrets], resourceNames: [gpuvigil-webhook-own], verbs: [get, patch]}
{{- end }}

{{- define "gpuvigil.rules.registration" }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [gpuvigil]
  verbs: [get, patch]
{{- end }}

{{- if .Values.webhook.enabled }}
{{- $it := list . "webhook" }}
{{- $webhook := .Values.webhook }}
{{- $host := printf "gpuvigil-webhook.%s.svc" .Release.Namespace }}
{{- $client := dict "service" (dict "namespace" .Release.Namespace "name" "gpuvigil-webhook" "path" "/mutate") }}

{{- if $webhook.certManager.enabled }}
{{- if not $webhook.certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "gpuvigil.metadata" $it | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "gpuvigil.metadata" $it | nindent 2 }}
spec:
  secretName: gpuvigil-webhook-issued
  commonName: gpuvigil-webhook
  dnsNames: [{{ $host }}]
  issuerRef: {{ $webhook.certManager.issuerRef | default (dict "name" "gpuvigil-webhook") | toJson }}
{{- else if eq (include "gpuvigil.certifier" .) "pod" }}
---
# The webhook's init container fills it.
apiVersion: v1
kind: Secret
metadata:
  name: gpuvigil-webhook-own
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuvigil.labels" $it | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuvigil.metadata" $it | nindent 2 }}
{{- include "gpuvigil.grant" (dict "for" $it "rules" "certificate" "namespace" .Release.Namespace) }}
{{- include "gpuvigil.grant" (dict "for" $it "rules" "registration") }}
{{- else }}
{{- /* Keep the certificate. With a new one, pods would start unchanged until each replica has it. */}}
{{- $files := (lookup "v1" "Secret" .Release.Namespace "gpuvigil-webhook").data }}
{{- if not $files }}
{{- $ca := genCA "gpuvigil" 3650 }}
{{- $issued := genSignedCert "gpuvigil-webhook" nil (list $host) 3650 $ca }}
{{- $files = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $issued.Cert) "tls.key" (b64enc $issued.Key) }}
{{- end }}
{{- $_ := set $client "caBundle" (get $files "ca.crt") }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "gpuvigil.metadata" $it | nindent 2 }}
type: kubernetes.io/tls
data: {{ toJson $files }}
{{- end }}

{{- /* An upgrade fails if it changes a selector that AKS has added to, so what is there stays. */}}
{{- $operator := dict "matchLabels" (dict "kubernetes.io/metadata.name" $webhook.operatorNamespace) }}
{{- $registered := lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "gpuvigil" }}
{{- $selectors := dict }}
{{- range $kind := list "pods" "claims" }}
{{- $_ := set $selectors $kind $operator }}
{{- range default list $registered.webhooks }}
{{- if hasPrefix $kind .name }}
{{- $_ := set $selectors $kind (merge (pick .namespaceSelector "matchExpressions") $operator) }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuvigil
  labels: {{- include "gpuvigil.labels" $it | nindent 4 }}
  annotations:
    # It keeps AKS from editing the selectors.
    admissions.enforcer/disabled: "true"
    {{- if $webhook.certManager.enabled }}
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/gpuvigil-webhook
    {{- end }}
webhooks:
  - name: pods.{{ $host }}
    admissionReviewVersions: [v1]
    sideEffects: None
    # While the webhook is down, pods start as the operator made them.
    failurePolicy: Ignore
    timeoutSeconds: 5
    reinvocationPolicy: IfNeeded
    clientConfig: {{ toJson $client }}
    namespaceSelector: {{ toJson $selectors.pods }}
    objectSelector:
      matchExpressions:
        - key: app
          operator: In
          values:
            - nvidia-dcgm
            - nvidia-dcgm-dra
            - nvidia-dcgm-exporter
            - nvidia-dcgm-exporter-dra
            - nvidia-device-plugin-daemonset
            - gpu-feature-discovery
            - nvidia-mig-manager
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  - name: claims.{{ $host }}
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig: {{ toJson $client }}
    namespaceSelector: {{ toJson $selectors.claims }}
    rules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1, v1beta2, v1beta1]
        operations: [CREATE]
        resources: [resourceclaims]
{{- end }}
