{{- define "tandem.jobSpec" -}}
{{- $part := list . "batch" }}
{{- $batch := .Values.batch }}
{{- $secrets := .Values.secrets }}
{{- if not (or $batch.dataClaim $batch.volumeMounts) }}
  {{- fail "The Job needs a volume for its input and output: set batch.dataClaim." }}
{{- end }}
{{- if and $secrets.apiKeys (not $secrets.batchApiKey) }}
  {{- fail "The gateways ask for a key, so the Job needs secrets.batchApiKey." }}
{{- end }}
{{- $input := required "The Job needs batch.input, such as /data/videos.jsonl." $batch.input }}
{{- $output := required "The Job needs batch.output, such as /data/captions.jsonl." $batch.output }}
{{- if hasPrefix "/tmp/" (clean $output) }}
  {{- fail "batch.output would be lost with its pod. Put it under /data." }}
{{- end }}
{{- $server := include "tandem.address" (list . "gateway") }}
{{- $flags := dict "server" $server "output" $output "shard" $batch.shards }}
{{- if $secrets.gatewayTls }}
  {{- $_ := set $flags "server" (printf "grpcs://%s" $server) }}
  {{- $_ := set $flags "ssl-ca-certs" "/etc/tandem/gateway-ca/ca.crt" }}
{{- end -}}
completionMode: Indexed
completions: {{ int $batch.shards }}
parallelism: {{ int $batch.shards }}
backoffLimitPerIndex: {{ int $batch.retries }}
podFailurePolicy:
  rules:
    # An evicted shard resumes, and that does not count as a retry.
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
    # 1 means that some rows failed, and 2 that the job was refused. A retry would end the same way.
    - action: FailIndex
      onExitCodes: {containerName: batch, operator: In, values: [1, 2]}
template:
  metadata:
    {{- include "tandem.podMetadata" $part | nindent 4 }}
  spec:
    restartPolicy: Never
    {{- include "tandem.podSpec" $part | nindent 4 }}
        {{- include "tandem.command" (list . "batch" $flags $input) | nindent 8 }}
{{- end }}

{{- if .Values.batch.enabled }}
{{- $spec := include "tandem.jobSpec" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job is immutable. The hash makes an upgrade create a new Job, which resumes the work.
  name: {{ trunc 44 .Release.Name | trimSuffix "-" }}-batch-{{ fromYaml $spec | toJson | sha256sum | trunc 6 }}
  {{- include "tandem.metadata" (list . "batch") | nindent 2 }}
spec:
  {{- $spec | nindent 2 }}
{{- end }}
