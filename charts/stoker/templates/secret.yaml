{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "stoker.name" .)).data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "stoker.metadata" (list . "keys" "") | nindent 2 }}
data:
  {{- range list "client-key" "admin-token" "engine-key" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
