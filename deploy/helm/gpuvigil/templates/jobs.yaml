{{- /* The watch makes the Jobs of a remediation from these. */}}
{{- if (.Values.remediate).enabled }}
{{- range list "reboot" "test" }}
---
apiVersion: v1
kind: PodTemplate
metadata: {{- include "gpuvigil.metadata" (list $ .) | nindent 2 }}
template:
  metadata:
    labels: {{- include "gpuvigil.labels" (list $ .) | nindent 6 }}
  spec: {{- include "gpuvigil.jobPod" (list $ .) | nindent 4 }}
{{- end }}
{{- end }}
