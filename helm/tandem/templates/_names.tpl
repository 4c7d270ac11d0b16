{{/* Unless it says otherwise, a helper takes (list $ PART): gateway, encoder, decoder or batch. */}}

{{- define "tandem.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{- define "tandem.host" -}}
{{ include "tandem.name" . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{/* Takes only a tier's name. */}}
{{- define "tandem.grpcPort" -}}
{{ get (dict "gateway" 50051 "encoder" 50052 "decoder" 50053) . }}
{{- end }}

{{/* Takes only a tier's name. This port has /metrics, /health and /ready. */}}
{{- define "tandem.httpPort" -}}
{{ get (dict "gateway" 8000 "encoder" 9102 "decoder" 9103) . }}
{{- end }}

{{- define "tandem.address" -}}
{{ include "tandem.host" . }}:{{ include "tandem.grpcPort" (last .) }}
{{- end }}

{{- define "tandem.selector" -}}
app.kubernetes.io/name: tandem
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* More labels can be added under it. */}}
{{- define "tandem.metadata" -}}
{{- $ := first . -}}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "tandem.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}
