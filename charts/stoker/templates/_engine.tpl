{{/* (list $ POOL) */}}
{{- define "stoker.poolLabels" -}}
{{ include "stoker.labels" (list (index . 0) "engine") }}
stoker.dev/pool: {{ (index . 1).name | quote }}
{{- end }}

{{/* (list $ POOL) */}}
{{- define "stoker.engineArgs" -}}
{{- $ := index . 0 }}
{{- $pool := index . 1 }}
{{- $flags := dict
  "model-path" (include "stoker.modelPath" $pool)
  "served-model-name" ($pool.servedModelName | default $pool.model)
  "revision" $pool.revision
  "host" (include "stoker.anyAddress" $)
  "port" (int $.Values.engines.port)
  "api-key" "$(ENGINE_KEY)"
  "tp-size" (int $pool.tensorParallel)
  "pp-size" (int $pool.pipelineParallel)
  "dp-size" (int $pool.dataParallel)
  "grammar-backend" $pool.grammarBackend
  "schedule-policy" $pool.schedulePolicy
  "tool-call-parser" $pool.toolCallParser
  "reasoning-parser" $pool.reasoningParser
  "log-level" $pool.logLevel }}
{{- if $pool.chatTemplate }}
{{- $_ := set $flags "chat-template" (printf "/templates/%s/chat.jinja" $pool.name) }}
{{- end }}
{{- if $pool.kvEvents }}
{{- /* Rank r publishes on each port plus r. */}}
{{- $_ := set $flags "kv-events-config" (toJson (dict "publisher" "zmq" "endpoint" "tcp://*:5500" "replay_endpoint" "tcp://*:5600")) }}
{{- end }}
{{- if gt (int $pool.nodes) 1 }}
{{- $_ := merge $flags (dict "nnodes" (int $pool.nodes) "node-rank" "$(LWS_WORKER_INDEX)" "dist-init-addr" "$(LWS_LEADER_ADDRESS):20000") }}
{{- end }}
{{- range $flag, $value := $flags }}
{{- if $value }}
- {{ printf "--%s=%v" $flag $value | quote }}
{{- end }}
{{- end }}
- --enable-metrics
- --enable-cache-report
{{- range $pool.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* A pod template: (list $ POOL TAKES_REQUESTS) */}}
{{- define "stoker.enginePod" -}}
{{- $ := index . 0 }}
{{- $pool := index . 1 }}
{{- $serves := index . 2 }}
{{- $gpus := $pool.gpus }}
{{- if eq (toString $gpus) "auto" }}
{{- $all := mul $pool.tensorParallel $pool.pipelineParallel $pool.dataParallel }}
{{- if mod $all $pool.nodes }}
{{- fail (printf "pools.%s: %d GPUs do not divide among %v nodes" $pool.name $all $pool.nodes) }}
{{- end }}
{{- $gpus = div $all $pool.nodes }}
{{- end }}
{{- $resources := deepCopy $pool.resources }}
{{- if $gpus }}
{{- $resources = merge $resources (dict "limits" (dict $pool.gpuResource (int $gpus))) }}
{{- end -}}
metadata:
  labels:
    {{- merge (include "stoker.poolLabels" . | fromYaml) (include "stoker.engineLabels" $ | fromYaml) | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "stoker.dev/chat-template" (sha256sum $pool.chatTemplate | trunc 12)) $pool.podAnnotations | toYaml | nindent 4 }}
spec:
  {{- include "stoker.pod" (list $ $pool (include "stoker.poolLabels" .)) | nindent 2 }}
  serviceAccountName: {{ include "stoker.name" $ }}-engine
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ int $pool.graceSeconds }}
  {{- if $serves }}
  readinessGates:
    - conditionType: stoker.dev/warm
  {{- end }}
  {{- with include "stoker.download" (list $ $pool list) | trim }}
  initContainers:
    {{- . | nindent 4 }}
  {{- end }}
  containers:
    - name: engine
      {{- include "stoker.container" (list $ $pool.image) | nindent 6 }}
      command: {{ toJson $pool.command }}
      args:
        {{- include "stoker.engineArgs" . | trim | nindent 8 }}
      env:
        {{- include "stoker.secretEnv" (list $ "ENGINE_KEY" "engine-key") | nindent 8 }}
        {{- include "stoker.hubEnv" $ | nindent 8 }}
        - {name: USER, value: sglang} # torch asks for a name, and the user id may have none
        {{- range $pool.env }}
        - {{ toJson . }}
        {{- end }}
      resources: {{ toJson $resources }}
      {{- if $serves }}
      ports:
        - {name: http, containerPort: {{ int $.Values.engines.port }}}
      startupProbe:
        httpGet: {path: /ready, port: http}
        periodSeconds: 1
        timeoutSeconds: 5
        failureThreshold: {{ int $pool.startupSeconds }}
      readinessProbe:
        httpGet: {path: /ready, port: http}
        periodSeconds: 2
        timeoutSeconds: 30
      # /health generates a token, and is slow when the engine is busy.
      livenessProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 60
        timeoutSeconds: 60
        failureThreshold: 5
      # Routers see the deletion meanwhile. After SIGTERM, the engine finishes its streams.
      lifecycle:
        preStop:
          sleep: {seconds: 3}
      {{- end }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        {{- include "stoker.fileMounts" $pool | trim | nindent 8 }}
        {{- range $pool.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote $pool.sharedMemory }}}
    {{- include "stoker.fileVolumes" . | trim | nindent 4 }}
    {{- range $pool.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
