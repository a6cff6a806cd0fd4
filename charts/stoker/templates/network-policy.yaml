{{- define "stoker.ownClients" -}}
{{- range list "router" "operator" }}
- podSelector:
    matchLabels:
      {{- include "stoker.labels" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- range $name, $pool := include "stoker.pools" . | fromJson }}
{{- $labels := include "stoker.poolLabels" (list $ $pool) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stoker.metadata" (list $ "engine" (printf "-pool-%s" $name)) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- include "stoker.ownClients" $ | trim | nindent 8 }}
        {{- range $.Values.networkPolicy.engineScrapers }}
        - {{ toJson . }}
        {{- end }}
        {{- if ($.Values.inferencePool).enabled }}
        {{- range $.Values.inferencePool.gateways }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      ports:
        - port: {{ int $.Values.engines.port }}
    {{- if $pool.kvEvents }}
    - from:
        - podSelector:
            matchLabels:
              {{- include "stoker.labels" (list $ "router") | nindent 14 }}
      ports:
        - {port: 5500, endPort: 5699}
    {{- end }}
    {{- with $pool.partners }}
    - from: # apart from the bootstrap port, a transfer chooses its own ports
        {{- range . }}
        - podSelector:
            matchLabels:
              {{- include "stoker.poolLabels" (list $ (dict "name" .)) | nindent 14 }}
        {{- end }}
    {{- end }}
    {{- if gt (int $pool.nodes) 1 }}
    - from: # the pods of one engine choose their own ports
        - podSelector:
            matchLabels:
              {{- $labels | nindent 14 }}
    {{- end }}
{{- end }}
{{- if include "stoker.hasOwnRedis" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stoker.metadata" (list . "redis" "-redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stoker.labels" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- include "stoker.ownClients" . | trim | nindent 8 }}
      ports:
        - port: 6379
{{- end }}
{{- end }}
