{{- /* It is always mounted, so that the first policy needs no restart either. */}}
{{- $policy := default "version: 1\n" .Values.policy }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuvigil.metadata" (list . "policy") | nindent 2 }}
data:
  policy.yaml: {{ ternary $policy (toYaml $policy) (kindIs "string" $policy) | toJson }}
