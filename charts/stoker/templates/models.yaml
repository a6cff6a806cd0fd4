{{- $file := dict "format" 1 "models" (include "stoker.models" . | fromJson) }}
{{- $_ := set $file "paths" (include "stoker.routerFiles" . | fromJson).paths }}
{{- $data := dict "models.yaml" (toYaml $file) }}
{{- range include "stoker.pools" . | fromJson }}
{{- with .chatTemplate }}{{ $_ := set $data (include "stoker.templateFile" .) . }}{{ end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stoker.metadata" (list . "router" "-models") | nindent 2 }}
data: {{ toJson $data }}
