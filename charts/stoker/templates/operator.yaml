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
    metadata:
      labels:
        {{- $labels | nindent 8 }}
      annotations:
        {{- $own := dict "prometheus.io/scrape" "true" "prometheus.io/port" "29000" }}
        {{- mergeOverwrite $own $operator.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "stoker.pod" (list . $operator $labels) | nindent 6 }}
      serviceAccountName: {{ include "stoker.name" . }}-operator
      containers:
        - name: operator
          {{- include "stoker.container" (list . .Values.image) | nindent 10 }}
          args:
            - operator
            - "--host={{ include "stoker.anyAddress" . }}"
            - --prometheus-port=29000
            - --log-level={{ $operator.logLevel }}
          env:
            {{- include "stoker.secretEnv" (list . "STOKER_API_KEY" "engine-key") | nindent 12 }}
            {{- include "stoker.redisEnv" . | nindent 12 }}
            {{- include "stoker.reportingEnv" . | nindent 12 }}
          ports:
            - {name: admin, containerPort: 29000}
          {{- include "stoker.adminProbes" . | nindent 10 }}
          resources: {{ toJson $operator.resources }}
---
{{ include "stoker.disruptionBudget" (list . "operator" "-operator" $labels) }}
