{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.enabled }}
{{- range $component, $port := dict "router" "admin" "operator" "admin" "engine" "http" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "stoker.metadata" (list $ $component (print "-" $component) $monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- if eq $component "engine" }}
      {{- include "stoker.engineLabels" $ | nindent 6 }}
      {{- else }}
      {{- include "stoker.labels" (list $ $component) | nindent 6 }}
      {{- end }}
  podMetricsEndpoints:
    - port: {{ $port }}
      interval: {{ $monitoring.interval }}
      relabelings:
        - {action: replace, targetLabel: stoker_release, replacement: {{ quote $.Release.Name }}}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "stoker.metadata" (list . "alerts" "" $monitoring.labels) | nindent 2 }}
spec:
  {{- /* Each release watches its own pods, or two would raise every alert twice. */}}
  {{- $own := include "stoker.ownSeries" . }}
  {{- $rules := regexReplaceAll `(stoker_\w+)\{` (.Files.Get "files/alerts.yaml") (printf "${1}{%s," $own) }}
  {{- regexReplaceAll `(stoker_\w+)([\[)])` $rules (printf "${1}{%s}${2}" $own) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards.enabled }}
{{- /* Releases of one name in several namespaces may all write to Grafana's. */}}
{{- $isElsewhere := ne ($monitoring.dashboards.namespace | default .Release.Namespace) .Release.Namespace }}
{{- $name := print (ternary (print .Release.Namespace "-") "" $isElsewhere) (include "stoker.name" .) }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $monitoring.dashboards.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- $labels := include "stoker.labels" (list $ "dashboard") | fromYaml }}
    {{- mergeOverwrite $labels ($monitoring.dashboards.labels | default dict) | toYaml | nindent 4 }}
data:
  stoker-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
