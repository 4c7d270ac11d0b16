{{- with .Values.ingress }}
{{- if .enabled }}
{{- $part := list $ "gateway" }}
{{- $host := required "An Ingress needs ingress.host." .host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "tandem.name" $part }}
  {{- include "tandem.metadata" $part | nindent 2 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tlsSecret }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        # /metrics is left out, because it needs no API key.
        paths:
          {{- range $path := list "/" "/page" "/ready" "/tokenize" "/v1" }}
          - path: {{ $path }}
            pathType: {{ ternary "Exact" "Prefix" (eq $path "/") }}
            backend:
              service:
                name: {{ include "tandem.name" $part }}
                port: {name: http}
          {{- end }}
{{- end }}
{{- end }}
