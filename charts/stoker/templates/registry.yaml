{{- if .Values.registry.enabled -}}
apiVersion: stoker.dev/v1alpha1
kind: SchemaRegistry
metadata:
  {{- include "stoker.metadata" (list . "registry" "" (dict "stoker.dev/release" .Release.Name)) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "stoker.engineLabels" . | nindent 6 }}
  port: {{ int .Values.engines.port }}
  {{- omit .Values.registry "enabled" | toYaml | nindent 2 }}
{{- end }}
