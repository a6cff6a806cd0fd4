{{- range $name, $pool := include "stoker.pools" . | fromJson }}
{{- $suffix := printf "-pool-%s" $name }}
{{- $labels := include "stoker.poolLabels" (list $ $pool) }}
---
{{- if gt (int $pool.nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- include "stoker.metadata" (list $ "engine" $suffix) | nindent 2 }}
spec:
  {{- if eq $pool.autoscaling.kind "none" }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated # a leader cannot turn ready without its workers
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 1, maxSurge: 0}
  leaderWorkerTemplate:
    size: {{ int $pool.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "stoker.enginePod" (list $ $pool true) | nindent 6 }}
    workerTemplate:
      {{- include "stoker.enginePod" (list $ $pool false) | nindent 6 }}
{{- else }}
# A StatefulSet ends a pod before it starts the next, so a rollout needs no spare GPU, and the
# new pod inherits the old one's name and with it the old one's prefixes.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "stoker.metadata" (list $ "engine" $suffix) | nindent 2 }}
spec:
  {{- if eq $pool.autoscaling.kind "none" }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  serviceName: {{ include "stoker.name" $ }}{{ $suffix }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    {{- include "stoker.enginePod" (list $ $pool true) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stoker.metadata" (list $ "engine" $suffix) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ int $.Values.engines.port }}}
{{- end }}
---
{{ include "stoker.disruptionBudget" (list $ "engine" $suffix $labels) }}
{{- with $pool.chatTemplate }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stoker.metadata" (list $ "engine" $suffix) | nindent 2 }}
data:
  chat.jinja: {{ toJson . }}
{{- end }}
{{- end }}
