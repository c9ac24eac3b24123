{{- $it := list . "watch" }}
{{- $watch := deepCopy .Values.watch }}
{{- if (.Values.remediate).enabled }}
{{- /* If the only node that is left has our cordon, a new watch must still start, to remove it. */}}
{{- $cordon := dict "key" "node.kubernetes.io/unschedulable" "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set $watch "tolerations" (append (default list $watch.tolerations) $cordon) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuvigil.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $watch.replicas }}
  selector:
    matchLabels: {{- include "gpuvigil.selector" "watch" | nindent 6 }}
  template:
    metadata: {{- include "gpuvigil.podMetadata" (list . "watch" $watch dict dict) | nindent 6 }}
    spec:
      serviceAccountName: gpuvigil-watch
      {{- include "gpuvigil.pod" (list . $watch) | nindent 6 }}
      {{- include "gpuvigil.affinity" (list . $watch) | nindent 6 }}
      {{- include "gpuvigil.spread" "watch" | nindent 6 }}
      containers:
        - name: watch
          {{- include "gpuvigil.image" . | nindent 10 }}
          command: [gpuvigil, watch]
          args:
            - --platform=kubernetes
            - --namespace={{ .Release.Namespace }}
            - --via=direct
            - --listen=:9401
            - --policy=/etc/gpuvigil-policy/policy.yaml
            {{- $ownRunbook := printf "http://gpuvigil-watch.%s.svc:9401/runbook" .Release.Namespace }}
            - {{ printf "--runbook-url=%s" (default $ownRunbook $watch.runbookUrl) | quote }}
            {{- if .Values.repair.enabled }}
            - --repair
            {{- end }}
            {{- if .Values.quarantine.enabled }}
            - --quarantine
            {{- end }}
            {{- if (.Values.remediate).enabled }}
            - --remediate
            {{- end }}
            {{- if $watch.tokenSecret }}
            - --history-token-file=/etc/gpuvigil-token/token
            {{- end }}
            {{- with $watch.prometheus }}
            - {{ printf "--prometheus=%s" . | quote }}
            {{- end }}
            {{- with .Values.exporterLabels }}
            {{- $pairs := list }}
            {{- range $key, $value := . }}
            {{- $pairs = append $pairs (printf "%s=%s" $key $value) }}
            {{- end }}
            - {{ printf "--exporter-selector=%s" (join "," $pairs) | quote }}
            {{- end }}
            {{- include "gpuvigil.items" $watch.extraArgs | indent 12 }}
          env: {{ toJson $watch.env }}
          ports:
            - {name: metrics, containerPort: 9401}
          readinessProbe:
            tcpSocket: {port: metrics}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $watch.resources }}
          {{- include "gpuvigil.restricted" . | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: gpuvigil-policy, mountPath: /etc/gpuvigil-policy, readOnly: true}
            {{- if $watch.tokenSecret }}
            - {name: gpuvigil-token, mountPath: /etc/gpuvigil-token, readOnly: true}
            {{- end }}
            {{- include "gpuvigil.items" $watch.volumeMounts | indent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: gpuvigil-policy, configMap: {name: gpuvigil-policy}}
        {{- with $watch.tokenSecret }}
        - {name: gpuvigil-token, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- include "gpuvigil.items" $watch.volumes | indent 8 }}
