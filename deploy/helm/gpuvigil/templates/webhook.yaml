{{- if .Values.webhook.enabled }}
{{- $it := list . "webhook" }}
{{- $webhook := .Values.webhook }}
{{- $certifier := include "gpuvigil.certifier" . }}

{{- /* The gate runs in the operator's namespace, where a pod can use only that namespace's Secrets. */}}
{{- $pullSecrets := compact (list $webhook.gatePullSecret) }}
{{- range ternary .Values.imagePullSecrets list (empty $pullSecrets) }}
{{- $secret := lookup "v1" "Secret" $.Release.Namespace . }}
{{- $isElsewhere := ne $webhook.operatorNamespace $.Release.Namespace }}
{{- if and $secret $isElsewhere (lookup "v1" "Namespace" "" $webhook.operatorNamespace) }}
{{- $pullSecrets = append $pullSecrets (printf "gpuvigil-%s" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ last $pullSecrets | quote }}
  namespace: {{ quote $webhook.operatorNamespace }}
  labels: {{- include "gpuvigil.labels" $it | nindent 4 }}
type: {{ quote $secret.type }}
data: {{ toJson $secret.data }}
{{- else }}
{{- $pullSecrets = append $pullSecrets . }}
{{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuvigil.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $webhook.replicas }}
  selector:
    matchLabels: {{- include "gpuvigil.selector" "webhook" | nindent 6 }}
  template:
    metadata: {{- include "gpuvigil.podMetadata" (list . "webhook" $webhook dict dict) | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "gpuvigil.pod" (list . $webhook) | nindent 6 }}
      {{- include "gpuvigil.affinity" (list . $webhook) | nindent 6 }}
      {{- include "gpuvigil.spread" "webhook" | nindent 6 }}
      {{- if eq $certifier "pod" }}
      serviceAccountName: gpuvigil-webhook
      initContainers:
        - name: certificate
          {{- include "gpuvigil.image" . | nindent 10 }}
          command: [gpuvigil, certificate]
          args: [{{ printf "--namespace=%s" .Release.Namespace | quote }}, --folder=/tls]
          resources: {{ toJson $webhook.resources }}
          {{- include "gpuvigil.restricted" . | nindent 10 }}
          volumeMounts:
            - {name: tls, mountPath: /tls}
            # The server itself gets no token.
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      {{- end }}
      containers:
        - name: webhook
          {{- include "gpuvigil.image" . | nindent 10 }}
          command: [gpuvigil, webhook]
          args:
            - {{ printf "--image=%s" .Values.image | quote }}
            - --tls-cert-file=/tls/tls.crt
            - --tls-key-file=/tls/tls.key
            - --image-pull-policy={{ .Values.imagePullPolicy }}
            {{- range $pullSecrets }}
            - {{ printf "--image-pull-secret=%s" . | quote }}
            {{- end }}
            {{- range $webhook.alsoGate }}
            - --also-gate={{ . }}
            {{- end }}
            {{- include "gpuvigil.items" $webhook.extraArgs | indent 12 }}
          ports:
            - {name: https, containerPort: 8443}
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
          resources: {{ toJson $webhook.resources }}
          {{- include "gpuvigil.restricted" . | nindent 10 }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        {{- if eq $certifier "pod" }}
        - {name: tls, emptyDir: {medium: Memory}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 600}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
        {{- else }}
        - name: tls
          secret:
            secretName: gpuvigil-webhook{{ if $webhook.certManager.enabled }}-issued{{ end }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpuvigil.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "gpuvigil.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
{{- end }}
