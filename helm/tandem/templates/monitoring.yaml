{{- define "tandem.monitoringMetadata" -}}
{{- $metadata := include "tandem.metadata" . | fromYaml }}
{{- $_ := mergeOverwrite $metadata.labels ((first .).Values.monitoring.labels | default dict) -}}
name: {{ include "tandem.name" . }}
{{ toYaml $metadata }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
{{- range $tier := list "gateway" "encoder" "decoder" }}
{{- $part := list $ $tier }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tandem.monitoringMetadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tandem.selector" $part | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      {{- if and (eq $tier "gateway") $.Values.secrets.gatewayTls }}
      scheme: https
      tlsConfig:
        serverName: {{ include "tandem.host" $part }}
        ca:
          secret: {name: {{ quote $.Values.secrets.gatewayTls }}, key: ca.crt}
      {{- end }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tandem.monitoringMetadata" (list $ "alerts") | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
{{- $metadata := include "tandem.monitoringMetadata" (list $ "dashboard") | fromYaml }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge $metadata (dict "labels" (dict "grafana_dashboard" "1")) | toYaml | nindent 2 }}
data:
  tandem.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
