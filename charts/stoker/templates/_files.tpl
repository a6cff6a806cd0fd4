{{/* A pool's files, as its engines have them. For the routers' copies, see stoker.routerFiles. */}}

{{- define "stoker.modelPath" -}}
{{- if or .weights.claim.name .weights.s3.uri }}/models/{{ .name }}{{ else }}{{ .model }}{{ end }}
{{- end }}

{{/* (list $ POOL) */}}
{{- define "stoker.fileVolumes" -}}
{{- $pool := index . 1 }}
{{- if $pool.weights.claim.name }}
- name: model-{{ $pool.name }}
  persistentVolumeClaim: {claimName: {{ quote $pool.weights.claim.name }}, readOnly: true}
{{- end }}
{{- if $pool.chatTemplate }}
- name: template-{{ $pool.name }}
  configMap: {name: {{ include "stoker.name" (index . 0) }}-pool-{{ $pool.name }}}
{{- end }}
{{- end }}

{{/* POOL: where an engine keeps its copy of a bucket. Another bucket gets another folder. */}}
{{- define "stoker.cachedWeights" -}}
name: stoker-cache
subPath: s3-{{ sha256sum .weights.s3.uri | trunc 12 }}
{{- end }}

{{/* (list POOL DOWNLOAD_MOUNT) */}}
{{- define "stoker.fileMounts" -}}
{{- $download := index . 1 }}
{{- with index . 0 }}
{{- if .weights.s3.uri }}
- {{ merge (dict "mountPath" (print "/models/" .name) "readOnly" true) $download | toJson }}
{{- else if .weights.claim.name }}
- name: model-{{ .name }}
  mountPath: /models/{{ .name }}
  readOnly: true
  {{- with .weights.claim.subPath }}
  subPath: {{ quote . }}
  {{- end }}
{{- end }}
{{- if .chatTemplate }}
- {name: template-{{ .name }}, mountPath: /templates/{{ .name }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}

{{/* (list $ POOL PATTERNS DOWNLOAD_MOUNT): with patterns, only those files. */}}
{{- define "stoker.download" -}}
{{- $pool := index . 1 }}
{{- if $pool.weights.s3.uri }}
- name: download-{{ $pool.name }}
  {{- include "stoker.container" (list (index . 0) $pool.weights.s3.image) | nindent 2 }}
  command: [aws, s3, sync, --only-show-errors]
  args:
    - {{ quote $pool.weights.s3.uri }}
    - /models/{{ $pool.name }}
    {{- with index . 2 }}
    - --exclude=*
    {{- range . }}
    - --include={{ . }}
    {{- end }}
    {{- end }}
  env:
    - {name: HOME, value: /tmp}
  {{- with $pool.weights.s3.secret }}
  envFrom:
    - secretRef: {name: {{ quote . }}}
  {{- end }}
  volumeMounts:
    - {name: tmp, mountPath: /tmp}
    - {{ merge (dict "mountPath" (print "/models/" $pool.name)) (index . 3) | toJson }}
{{- end }}
{{- end }}
