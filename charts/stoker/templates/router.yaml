{{- $router := .Values.router }}
{{- $pools := include "stoker.pools" . | fromJson }}
{{- $labels := include "stoker.labels" (list . "router") }}
{{- $tokenizer := list "tokenizer*" "special_tokens_map.json" "chat_template.*" }}
{{- $downloads := "" }}
{{- $templates := "" }}
{{- range $pools }}
{{- $downloads = print $downloads (include "stoker.download" (list $ . $tokenizer)) }}
{{- $templates = print $templates .chatTemplate }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stoker.metadata" (list . "router" "-router") | nindent 2 }}
spec:
  replicas: {{ int $router.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
      annotations:
        {{- $own := dict "stoker.dev/chat-template" (sha256sum $templates | trunc 12) "prometheus.io/scrape" "true" "prometheus.io/port" "29000" }}
        {{- mergeOverwrite $own $router.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "stoker.pod" (list . $router $labels) | nindent 6 }}
      serviceAccountName: {{ include "stoker.name" . }}-router
      terminationGracePeriodSeconds: {{ add $router.graceSeconds 10 }}
      {{- with trim $downloads }}
      initContainers:
        {{- . | nindent 8 }}
      {{- end }}
      containers:
        - name: router
          {{- include "stoker.container" (list . .Values.image) | nindent 10 }}
          args:
            - router
            - "--host={{ include "stoker.anyAddress" . }}"
            - --service-discovery
            - --service-discovery-port={{ int .Values.engines.port }}
            {{- range $key, $value := include "stoker.engineLabels" . | fromYaml }}
            - {{ printf "--selector=%s=%s" $key $value | quote }}
            {{- end }}
            - --warm-deadline-secs={{ add .Values.registry.warming.seconds 60 }}
            - --shutdown-grace-period-secs={{ int $router.graceSeconds }}
            - --log-level={{ $router.logLevel }}
            {{- if $router.learn }}
            - --learn
            {{- end }}
            {{- if $router.keysSecret.name }}
            - --keys-file=/keys/keys
            {{- end }}
            {{- if $router.isolateTenants }}
            - --isolate-tenants
            {{- end }}
            {{- if $router.registeredSchemasOnly }}
            - --registered-schemas-only
            {{- end }}
            {{- with .Values.monitoring.otlpTracesEndpoint }}
            - {{ print "--otlp-traces-endpoint=" . | quote }}
            {{- end }}
            {{- range $router.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "stoker.secretEnv" (list . "STOKER_API_KEY" "engine-key") | nindent 12 }}
            {{- include "stoker.secretEnv" (list . "STOKER_CLIENT_KEY" "client-key") | nindent 12 }}
            {{- include "stoker.secretEnv" (list . "STOKER_ADMIN_TOKEN" "admin-token") | nindent 12 }}
            {{- include "stoker.redisEnv" . | nindent 12 }}
            {{- include "stoker.reportingEnv" . | nindent 12 }}
            {{- include "stoker.hubEnv" . | nindent 12 }}
            {{- range $router.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 30000}
            - {name: admin, containerPort: 29000}
          {{- include "stoker.adminProbes" . | nindent 10 }}
          resources: {{ toJson $router.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $router.keysSecret.name }}
            - {name: keys, mountPath: /keys, readOnly: true} # with a subPath it would never change
            {{- end }}
            {{- range $pools }}
            {{- include "stoker.fileMounts" . | trim | nindent 12 }}
            {{- end }}
            {{- range $router.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $router.keysSecret.name }}
        - name: keys
          secret:
            secretName: {{ quote . }}
            items: [{key: {{ quote $router.keysSecret.key }}, path: keys}]
        {{- end }}
        {{- range $pools }}
        {{- include "stoker.fileVolumes" (list $ .) | trim | nindent 8 }}
        {{- end }}
        {{- range $router.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stoker.metadata" (list . "router" "") | nindent 2 }}
  {{- with $router.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $router.service.type }}
  selector:
    {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ int $router.service.port }}, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stoker.metadata" (list . "router" "-admin") | nindent 2 }}
spec:
  selector:
    {{- $labels | nindent 4 }}
  ports:
    - {name: admin, port: 29000, targetPort: admin}
---
{{ include "stoker.disruptionBudget" (list . "router" "-router" $labels) }}
