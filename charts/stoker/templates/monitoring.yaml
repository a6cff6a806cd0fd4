{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.enabled }}
{{- range $component, $port := dict "router" "admin" "operator" "admin" "engine" "http" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "stoker.metadata" (list $ $component (print "-" $component)) | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- if eq $component "engine" }}
      {{- include "stoker.engineLabels" $ | nindent 6 }}
      {{- else }}
      {{- include "stoker.labels" (list $ $component) | nindent 6 }}
      {{- end }}
  podMetricsEndpoints:
    - {port: {{ $port }}, interval: {{ $monitoring.interval }}}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "stoker.metadata" (list . "alerts" "") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- /* Each release watches its own namespace, or two would raise every alert twice. */}}
  {{- $own := printf "namespace=%q" .Release.Namespace }}
  {{- $rules := regexReplaceAll `(stoker_\w+)\{` (.Files.Get "files/alerts.yaml") (printf "${1}{%s," $own) }}
  {{- regexReplaceAll `(stoker_\w+)([\[)])` $rules (printf "${1}{%s}${2}" $own) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "stoker.name" $ }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $monitoring.dashboards.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- include "stoker.labels" (list $ "dashboard") | nindent 4 }}
    {{- with $monitoring.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  stoker-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
