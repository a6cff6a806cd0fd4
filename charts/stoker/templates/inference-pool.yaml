{{- with .Values.inferencePool }}
{{- if .enabled }}
{{- $name := include "stoker.name" $ }}
{{- $routers := include "stoker.labels" (list $ "router") }}
{{- if not .parentRefs }}
{{- fail "inferencePool.parentRefs must name a Gateway" }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stoker.metadata" (list $ "router" "-picker") | nindent 2 }}
spec:
  selector:
    {{- $routers | nindent 4 }}
  ports:
    - name: grpc-picker
      port: 9002
      targetPort: picker
      appProtocol: {{ empty .tlsSecret | ternary "kubernetes.io/h2c" "http2" }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "stoker.metadata" (list $ "router" "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "stoker.engineLabels" $ | nindent 6 }}
  targetPorts:
    - number: {{ int $.Values.engines.port }}
  endpointPickerRef:
    name: {{ $name }}-picker
    port: {number: 9002}
    failureMode: FailClose # only the picker checks keys, and keeps the engines' other routes shut
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "stoker.metadata" (list $ "router" "-picker") | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ $name }}}
      timeouts: {request: 0s} # no limit on a whole answer; the picker ends a silent one
    - matches: # the router writes these answers itself
        - path: {type: Exact, value: /v1/structured}
        - path: {type: Exact, value: /health/stream}
      backendRefs:
        - {name: {{ $name }}, port: {{ int $.Values.router.service.port }}}
      timeouts: {request: 0s}
{{- if $.Values.networkPolicy.enabled }}
{{- if not .gateways }}
{{- fail "inferencePool.gateways must select the gateway's pods, for the network policies" }}
{{- end }}
---
# The picker's answers hold the engines' key, so only the gateway may ask it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stoker.metadata" (list $ "router" "-picker") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- $routers | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .gateways }}
      ports:
        - port: 9002
    - ports:
        - {port: 1, endPort: 9001}
        - {port: 9003, endPort: 65535}
{{- end }}
{{- end }}
{{- end }}
