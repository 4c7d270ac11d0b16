{{- range $tier := list "gateway" "encoder" "decoder" }}
{{- $part := list $ $tier }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tandem.name" $part }}
  {{- include "tandem.metadata" $part | nindent 2 }}
spec:
  # With these two settings, neither a tier's only pod nor an unhealthy pod blocks a node drain.
  maxUnavailable: {{ toJson (get $.Values $tier).maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tandem.selector" $part | nindent 6 }}
{{- end }}
