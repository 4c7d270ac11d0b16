{{- define "tandem.podMetadata" -}}
{{- $own := get (first .).Values (last .) -}}
labels:
  {{- merge (include "tandem.selector" . | fromYaml) ($own.podLabels | default dict) | toYaml | nindent 2 }}
{{- with $own.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The pod spec that all parts share. It ends inside the container, so the caller can add to that. */}}
{{- define "tandem.podSpec" -}}
{{- $ := first . }}
{{- $part := last . }}
{{- $own := get $.Values $part }}
{{- $storage := include "tandem.storage" . | fromYamlArray }}
{{- $resources := $own.resources | default dict | deepCopy }}
{{- if $own.gpus }}
  {{- $_ := mergeOverwrite $resources (dict "limits" (dict $own.gpuResource $own.gpus)) }}
{{- end -}}
# With service links, a Service named tandem would set TANDEM_PORT, and so --port.
enableServiceLinks: false
# As process 1, Tandem would not get a SIGTERM while it loads, and nothing would reap orphans.
shareProcessNamespace: true
automountServiceAccountToken: false
{{- with $.Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
  {{- mergeOverwrite $restricted ($.Values.podSecurityContext | default dict) | toYaml | nindent 2 }}
{{- range $name, $value := pick $own "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{ $name }}: {{ toJson $value }}
{{- end }}
volumes:
  {{- range $storage }}
  - {{ omit . "mountPath" | toJson }}
  {{- end }}
  {{- range $own.volumes }}
  - {{ toJson . }}
  {{- end }}
containers:
  - name: {{ $part }}
    image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
    imagePullPolicy: {{ $.Values.image.pullPolicy }}
    securityContext:
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
    terminationMessagePolicy: FallbackToLogsOnError
    resources: {{ toJson $resources }}
    {{- include "tandem.env" . | nindent 4 }}
    volumeMounts:
      {{- range $storage }}
      - {{ pick . "name" "mountPath" | toJson }}
      {{- end }}
      {{- range $own.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
{{- end }}

{{/* The chart's own volumes, each with its mountPath. */}}
{{- define "tandem.storage" -}}
{{- $ := first . }}
{{- $part := last . }}
{{- $own := get $.Values $part }}
{{- $secrets := $.Values.secrets }}
{{- $flags := $own.flags | default dict }}
{{- $defaults := dict "gateway" (dict "files-gb" 8) "encoder" (dict "spool-gb" 16) }}
{{- range $flag, $default := get $defaults $part | default dict }}
  {{- $gb := get $flags $flag | default $default }}
  {{- if and (ge (float64 $gb) (float64 $own.scratchGb)) (not (get $flags "spool-dir")) }}
    {{- fail (printf "%s.flags.%s does not fit in /tmp: lower it, or raise %s.scratchGb above %v." $part $flag $part $gb) }}
  {{- end }}
{{- end }}
# At the limit, the pod is replaced.
- name: scratch
  mountPath: /tmp
  emptyDir: {sizeLimit: {{ int $own.scratchGb }}G}
{{- if eq $part "batch" }}
{{- with $own.dataClaim }}
- name: data
  mountPath: /data
  persistentVolumeClaim: {claimName: {{ quote . }}}
{{- end }}
{{- with $secrets.gatewayTls }}
- name: gateway-ca
  mountPath: /etc/tandem/gateway-ca
  secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}
{{- else }}
- name: models
  mountPath: /models
  {{- with $.Values.modelClaim }}
  persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: {{ not (empty $.Values.modelClaimReadOnly) }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- with $secrets.tierTls }}
- name: tier-tls
  mountPath: /etc/tandem/tier-tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}
{{- if and (eq $part "gateway") $secrets.gatewayTls }}
- name: gateway-tls
  mountPath: /etc/tandem/gateway-tls
  secret: {secretName: {{ quote $secrets.gatewayTls }}}
{{- end }}
{{- if and (eq $part "decoder") (gt (int $own.gpus) 1) }}
# NCCL needs more than a container's usual 64 MB.
- name: shm
  mountPath: /dev/shm
  emptyDir: {medium: Memory}
{{- end }}
{{- end }}
