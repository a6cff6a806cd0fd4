{{- define "stoker.operatorBase" -}}
{{- $operator := .Values.operator -}}
metadata:
  annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
spec:
  serviceAccountName: {{ include "stoker.name" . }}-operator
  containers:
    - name: operator
      {{- include "stoker.container" (list . .Values.image) | nindent 6 }}
      args:
        - operator
        - "--host={{ include "stoker.anyAddress" . }}"
        - --prometheus-port=29000
        - --log-level={{ $operator.logLevel }}
      env:
        - {name: STOKER_RELEASE, value: {{ quote .Release.Name }}}
        {{- include "stoker.secretEnv" (list . "STOKER_API_KEY" "engine-key") | nindent 8 }}
        {{- include "stoker.redisEnv" . | nindent 8 }}
        {{- include "stoker.reportingEnv" . | nindent 8 }}
      ports:
        - {name: admin, containerPort: 29000}
      {{- include "stoker.adminProbes" . | nindent 6 }}
{{- end }}

{{- $operator := .Values.operator }}
{{- $labels := include "stoker.labels" (list . "operator") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stoker.metadata" (list . "operator" "-operator") | nindent 2 }}
spec:
  replicas: {{ int $operator.replicas }}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    {{- include "stoker.pod" (list . $operator $labels (include "stoker.operatorBase" .)) | nindent 4 }}
{{ include "stoker.disruptionBudget" (list . "operator" "-operator" $labels $operator) }}
