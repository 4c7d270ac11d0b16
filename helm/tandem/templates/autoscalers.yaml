{{- $backlogs := dict
  "gateway" "tandem_gateway_open_requests"
  "encoder" "tandem_encoder_queued_tiles"
  "decoder" "tandem_decoder_queued_tokens"
}}
{{- range $tier, $metric := $backlogs }}
{{- $part := list $ $tier }}
{{- with (get $.Values $tier).autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
  {{- fail (printf "%s.autoscaling.minReplicas is over its maxReplicas." $tier) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "tandem.name" $part }}
  {{- include "tandem.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "tandem.name" $part }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: {{ int .target | quote }}}
  behavior:
    # Scale up slowly, because the queue stays long while new pods load the model.
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Percent, value: 100, periodSeconds: 120}]
    # Scale down one pod at a time. An empty queue does not show how many pods are unneeded, and
    # each pod that stops loses its caches.
    scaleDown:
      stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: {{ int .scaleDownSeconds }}}]
{{- end }}
{{- end }}
{{- end }}
