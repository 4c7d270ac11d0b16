{{- range $tier := list "gateway" "encoder" "decoder" }}
{{- $part := list $ $tier }}
{{- $isGateway := eq $tier "gateway" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tandem.name" $part }}
  {{- include "tandem.metadata" $part | nindent 2 }}
  {{- if and $isGateway $.Values.gateway.service.annotations }}
  annotations: {{ toJson $.Values.gateway.service.annotations }}
  {{- end }}
spec:
  {{- if $isGateway }}
  type: {{ $.Values.gateway.service.type }}
  sessionAffinity: {{ $.Values.gateway.service.sessionAffinity }}
  {{- else }}
  clusterIP: None
  # Tiers check each replica's health themselves. A decoder must resolve every encoder that a
  # gateway may have chosen, including one that is draining or has just become ready.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "tandem.selector" $part | nindent 4 }}
  ports:
    - name: grpc
      port: {{ include "tandem.grpcPort" $tier }}
      targetPort: grpc
    - name: http
      port: {{ include "tandem.httpPort" $tier }}
      targetPort: http
      appProtocol: {{ if and $isGateway $.Values.secrets.gatewayTls }}https{{ else }}http{{ end }}
{{- end }}
