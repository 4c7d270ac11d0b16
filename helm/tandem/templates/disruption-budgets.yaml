{{- range $tier := list "gateway" "encoder" "decoder" }}
{{- $part := list $ $tier }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tandem.name" $part }}
  {{- include "tandem.metadata" $part | nindent 2 }}
spec:
  # With these two, neither a tier's only pod nor a broken one holds its node for ever.
  maxUnavailable: {{ toJson (get $.Values $tier).maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tandem.selector" $part | nindent 6 }}
{{- end }}
