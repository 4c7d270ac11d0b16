{{/*
Takes any value, and gives a YAML string that reaches the process as it was written. The kubelet
would expand $(NAME), and Helm would delete "<no value>".
*/}}
{{- define "tandem.text" -}}
{{- $text := ternary . (toJson .) (kindIs "string" .) -}}
{{ $text | replace "$" "$$" | quote | replace "<no value>" "\\x3cno value>" }}
{{- end }}

{{/* Takes (list $ PART FLAGS ARGUMENT). The part's own `flags` override FLAGS. */}}
{{- define "tandem.command" -}}
{{- $ := first . }}
{{- $part := index . 1 }}
{{- $flags := index . 2 }}
{{- $setElsewhere := dict
  "api-key" "use secrets.apiKeys and secrets.batchApiKey, as ps shows a command line"
  "device" (printf "use %s.gpus" $part)
  "tensor-parallel-size" "use decoder.gpus"
  "tp" "use decoder.gpus"
  "revision" "use revision"
  "adapter" "use adapter"
  "chat-template" "use chatTemplate"
  "dtype" "use dtype"
  "quantization" "use quantization"
  "drain-timeout" "use drainSeconds"
  "ssl-certfile" "use secrets.gatewayTls"
  "ssl-keyfile" "use secrets.gatewayTls"
  "tier-tls-dir" "use secrets.tierTls"
  "output" "use batch.output"
  "shard" "use batch.shards"
  "port" "ports are fixed"
  "grpc-port" "ports are fixed"
  "metrics-port" "ports are fixed"
}}
{{- range $name, $value := (get $.Values $part).flags }}
  {{- with get $setElsewhere $name }}
    {{- fail (printf "%s.flags.%s is the chart's to set: %s." $part $name .) }}
  {{- end }}
  {{- $_ := set $flags $name $value }}
{{- end -}}
command: [tandem, {{ $part }}]
args:
  {{- range $name, $value := $flags }}
  {{- if kindIs "bool" $value }}
  {{- if $value }}
  - --{{ $name }}
  {{- end }}
  {{- else if and (kindIs "slice" $value) (has $name (list "ask" "alert")) }}
  {{- range $value }}
  - {{ include "tandem.text" (printf "--%s=%v" $name .) }}
  {{- end }}
  {{- else if not (kindIs "invalid" $value) }}
  {{- if kindIs "slice" $value }}{{ $value = join "," $value }}{{ end }}
  {{- if not (kindIs "string" $value) }}{{ $value = toJson $value }}{{ end }}
  - {{ include "tandem.text" (printf "--%s=%s" $name $value) }}
  {{- end }}
  {{- end }}
  - "--"
  - {{ include "tandem.text" (last .) }}
{{- end }}

{{- define "tandem.tierCommand" -}}
{{- $ := first . }}
{{- $tier := last . }}
{{- $flags := dict "host" "0.0.0.0" "drain-timeout" $.Values.drainSeconds }}
{{- range $name, $key := dict "revision" "revision" "adapter" "adapter" "chat-template" "chatTemplate" }}
  {{- with get $.Values $key }}{{ $_ := set $flags $name . }}{{ end }}
{{- end }}
{{- if eq $tier "gateway" }}
  {{- $_ := set $flags "port" (include "tandem.httpPort" $tier) }}
  {{- $_ := set $flags "grpc-port" (include "tandem.grpcPort" $tier) }}
  {{- $_ := set $flags "decoder" (include "tandem.address" (list $ "decoder")) }}
  {{- if $.Values.secrets.gatewayTls }}
    {{- $_ := set $flags "ssl-certfile" "/etc/tandem/gateway-tls/tls.crt" }}
    {{- $_ := set $flags "ssl-keyfile" "/etc/tandem/gateway-tls/tls.key" }}
  {{- end }}
{{- else }}
  {{- $gpus := int (get $.Values $tier).gpus }}
  {{- $devices := list }}
  {{- range until $gpus }}{{ $devices = append $devices (printf "cuda:%d" .) }}{{ end }}
  {{- $_ := set $flags "device" ($devices | default "cpu") }}
  {{- $_ := set $flags "dtype" $.Values.dtype }}
  {{- with $.Values.quantization }}
    {{- if $gpus }}{{ fail (printf "quantization is for CPUs, and %s.gpus is %d." $tier $gpus) }}{{ end }}
    {{- $_ := set $flags "quantization" . }}
  {{- end }}
  {{- $_ := set $flags "port" (include "tandem.grpcPort" $tier) }}
  {{- $_ := set $flags "metrics-port" (include "tandem.httpPort" $tier) }}
  {{- if and (eq $tier "decoder") (gt $gpus 1) }}
    {{- $_ := set $flags "tp" $gpus }}
  {{- end }}
{{- end }}
{{- if ne $tier "encoder" }}
  {{- $_ := set $flags "encoder" (include "tandem.address" (list $ "encoder")) }}
{{- end }}
{{- if $.Values.secrets.tierTls }}
  {{- $_ := set $flags "tier-tls-dir" "/etc/tandem/tier-tls" }}
{{- end }}
{{- include "tandem.command" (list $ $tier $flags $.Values.model) }}
{{- end }}

{{- define "tandem.env" -}}
{{- $ := first . }}
{{- $part := last . }}
{{- $own := get $.Values $part }}
{{- $secrets := $.Values.secrets }}
{{- /* The root is read-only. Triton and the hub's client keep their caches under HOME. */}}
{{- $env := dict "HOME" "/tmp" "TMPDIR" "/tmp" }}
{{- if ne $part "batch" }}
  {{- $_ := set $env "HF_HUB_CACHE" "/models" }}
  {{- $_ := set $env "HF_HUB_DISABLE_PROGRESS_BARS" "1" }}
  {{- with $secrets.hubToken }}
    {{- $_ := set $env "HF_TOKEN" (dict "secretKeyRef" (dict "name" . "key" "token")) }}
  {{- end }}
{{- end }}
{{- with get (dict "gateway" $secrets.apiKeys "batch" $secrets.batchApiKey) $part }}
  {{- $_ := set $env "TANDEM_API_KEY" (dict "secretKeyRef" (dict "name" . "key" "api-key")) }}
{{- end }}
{{- if has $part (list "encoder" "decoder") }}
  {{- /* Without this, the tier would start a thread for each of the node's cores. */}}
  {{- range $kind := list "requests" "limits" }}
    {{- if (get ($own.resources | default dict) $kind | default dict).cpu }}
      {{- $cores := dict "resource" (printf "%s.cpu" $kind) "divisor" "1" }}
      {{- $_ := set $env "TANDEM_THREADS" (dict "resourceFieldRef" $cores) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range list $.Values.env $own.env }}
  {{- range $name, $value := . }}{{ $_ := set $env $name $value }}{{ end }}
{{- end -}}
env:
  {{- range $name, $value := $env }}
  {{- if kindIs "map" $value }}
  - name: {{ quote $name }}
    valueFrom: {{ toJson $value }}
  {{- else if not (kindIs "invalid" $value) }}
  - name: {{ quote $name }}
    value: {{ include "tandem.text" $value }}
  {{- end }}
  {{- end }}
{{- end }}
