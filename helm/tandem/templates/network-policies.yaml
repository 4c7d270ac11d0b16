{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $calls := dict "gateway" (list "encoder" "decoder") "encoder" list "decoder" (list "encoder") }}
{{- if .Values.batch.enabled }}{{ $_ := set $calls "batch" (list "gateway") }}{{ end }}
{{- range $name, $callees := $calls }}
{{- $part := list $ $name }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tandem.name" $part }}
  {{- include "tandem.metadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tandem.selector" $part | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- if ne $name "batch" }}
  {{- $grpc := include "tandem.grpcPort" $name }}
  {{- $http := include "tandem.httpPort" $name }}
  ingress:
    {{- if eq $name "gateway" }}
    - ports: [{port: {{ $grpc }}}, {port: {{ $http }}}]
      {{- with $policy.clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- range $caller, $its := $calls }}
    {{- if has $name $its }}
    - ports: [{port: {{ $grpc }}}]
      from:
        - podSelector:
            matchLabels:
              {{- include "tandem.selector" (list $ $caller) | nindent 14 }}
    {{- end }}
    {{- end }}
    {{- with $policy.scrapers }}
    - ports: [{port: {{ $http }}}]
      from: {{ toJson . }}
    {{- end }}
  {{- end }}
  egress:
    # Allow DNS to any address, because some clusters run a name server on each node.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $callees }}
    - ports: [{port: {{ include "tandem.grpcPort" . }}}]
      to:
        - podSelector:
            matchLabels:
              {{- include "tandem.selector" (list $ .) | nindent 14 }}
    {{- end }}
    {{- range ternary $policy.batchEgress $policy.egress (eq $name "batch") }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
