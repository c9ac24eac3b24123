{{/*
It runs after the release is deleted: the watch is then on its way out, and a Job that cannot start
does not keep the release installed. Its rights do not follow the switches, which may once have been on.
*/}}

{{- define "gpuvigil.rules.uninstall" }}
- {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
- {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
- {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, delete]}
{{- end }}

{{- define "gpuvigil.rules.uninstall-ledger" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: {{ include "gpuvigil.configMaps" . }}, verbs: [get, delete]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuvigil], verbs: [get, delete]}
{{- end }}

{{- if include "gpuvigil.hasUninstallJob" . }}
{{- $it := list . "uninstall" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpuvigil.metadata" $it | nindent 2 }}
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  # Argo CD makes all hooks at once, so the first try can come before its permissions.
  backoffLimit: 3
  activeDeadlineSeconds: 280
  # Its log names what was kept.
  ttlSecondsAfterFinished: 86400
  template:
    metadata: {{- include "gpuvigil.podMetadata" (list . "uninstall" .Values.watch dict dict) | nindent 6 }}
    spec:
      serviceAccountName: gpuvigil-uninstall
      restartPolicy: Never
      {{- include "gpuvigil.pod" (list . .Values.watch) | nindent 6 }}
      {{- include "gpuvigil.affinity" (list . .Values.watch) | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "gpuvigil.image" . | nindent 10 }}
          command: [gpuvigil, uninstall]
          args:
            - --namespace={{ .Release.Namespace }}
            {{- if .Values.uninstall.liftMarks }}
            - --lift-marks
            {{- end }}
          resources: {{ toJson .Values.watch.resources }}
          {{- include "gpuvigil.restricted" . | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuvigil.metadata" $it | nindent 2 }}
  {{- include "gpuvigil.lifetime" "uninstall" | indent 2 }}
{{- include "gpuvigil.grant" (dict "for" $it "rules" "uninstall") }}
{{- include "gpuvigil.grant" (dict "for" $it "rules" "uninstall-ledger" "namespace" .Release.Namespace) }}
{{- end }}
