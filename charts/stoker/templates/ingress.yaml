{{- $port := int .Values.router.service.port }}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "stoker.metadata" (list $ "router" "") | nindent 2 }}
  annotations:
    {{- toYaml .annotations | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ required "ingress.tlsSecret needs ingress.host" .host | quote }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "stoker.name" $ }}
                port: {number: {{ $port }}}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
{{- with .Values.httpRoute }}
{{- if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "stoker.metadata" (list $ "router" "") | nindent 2 }}
spec:
  {{- if not .parentRefs }}
  {{- fail "httpRoute.parentRefs must name a Gateway" }}
  {{- end }}
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ include "stoker.name" $ }}, port: {{ $port }}}
      timeouts: {request: 0s} # no limit on a whole answer; the router ends a silent one
{{- end }}
{{- end }}
