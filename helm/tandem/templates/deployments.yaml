{{- range $tier := list "gateway" "encoder" "decoder" }}
{{- $part := list $ $tier }}
{{- $own := get $.Values $tier }}
{{- $isGateway := eq $tier "gateway" }}
{{- $scheme := ternary "HTTPS" "HTTP" (and $isGateway (not (empty $.Values.secrets.gatewayTls))) }}
{{- $watchdogSeconds := get ($own.flags | default dict) "watchdog-timeout" | default 60 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tandem.name" $part }}
  {{- include "tandem.metadata" $part | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  {{- with $own.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  {{- if not $isGateway }}
  # Keep an old pod until cached DNS answers include its replacement.
  minReadySeconds: 30
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "tandem.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "tandem.podMetadata" $part | nindent 6 }}
    spec:
      terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 20 }}
      {{- include "tandem.podSpec" $part | nindent 6 }}
          {{- include "tandem.tierCommand" $part | nindent 10 }}
          ports:
            - {name: grpc, containerPort: {{ include "tandem.grpcPort" $tier }}}
            - {name: http, containerPort: {{ include "tandem.httpPort" $tier }}}
          startupProbe:
            {{- /* A gateway's /ready needs the other tiers, and restarting the gateway cannot fix those. */}}
            httpGet: {path: {{ ternary "/health" "/ready" $isGateway }}, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ divf $.Values.startupSeconds 5 | ceil | int }}
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            {{- /* Fail later than the tier's own watchdog, which prints the stacks. */}}
            failureThreshold: {{ divf $watchdogSeconds 10 | ceil | add 3 }}
          {{- if $isGateway }}
          lifecycle:
            # Requests keep coming until every node has taken this pod out of the Service.
            preStop:
              sleep: {seconds: 10}
          {{- end }}
{{- end }}
