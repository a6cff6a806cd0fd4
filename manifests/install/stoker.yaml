# Written by `make generate`. Change the source, not this file.
---
# Source: stoker/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker-pool-default
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: engine
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: engine
      stoker.dev/pool: "default"
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: router
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: operator
      ports:
        - port: 30000
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: router
      ports:
        - {port: 5500, endPort: 5699}
---
# Source: stoker/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker-redis
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: redis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: redis
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: router
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: operator
      ports:
        - port: 6379
---
# Source: stoker/templates/operator.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stoker-operator
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: operator
---
# Source: stoker/templates/pools.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stoker-pool-default
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: engine
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: engine
      stoker.dev/pool: "default"
---
# Source: stoker/templates/router.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stoker-router
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: router
---
# Source: stoker/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker-engine
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: engine
---
# Source: stoker/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker-router
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: router
---
# Source: stoker/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker-operator
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
---
# Source: stoker/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-router
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
# Source: stoker/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-operator
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [stoker.dev], resources: [schemaregistries], verbs: [list, watch]}
  - {apiGroups: [stoker.dev], resources: [schemaregistries/status], verbs: [patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [stoker-operator]
    verbs: [get, update]
---
# Source: stoker/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stoker-router
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stoker-router}
subjects:
  - {kind: ServiceAccount, name: stoker-router, namespace: "stoker"}
---
# Source: stoker/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stoker-operator
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stoker-operator}
subjects:
  - {kind: ServiceAccount, name: stoker-operator, namespace: "stoker"}
---
# Source: stoker/templates/pools.yaml
apiVersion: v1
kind: Service
metadata:
  name: stoker-pool-default
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: engine
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: engine
    stoker.dev/pool: "default"
  ports:
    - {name: http, port: 30000}
---
# Source: stoker/templates/redis.yaml
apiVersion: v1
kind: Service
metadata:
  name: stoker-redis
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: redis
spec:
  selector:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: redis
  ports:
    - {name: redis, port: 6379}
---
# Source: stoker/templates/router.yaml
apiVersion: v1
kind: Service
metadata:
  name: stoker
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: router
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Source: stoker/templates/router.yaml
apiVersion: v1
kind: Service
metadata:
  name: stoker-admin
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: router
spec:
  selector:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: router
  ports:
    - {name: admin, port: 29000, targetPort: admin}
---
# Source: stoker/templates/operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-operator
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stoker
        app.kubernetes.io/instance: "stoker"
        app.kubernetes.io/component: operator
      annotations:
        prometheus.io/port: "29000"
        prometheus.io/scrape: "true"
    spec:
      enableServiceLinks: false
      securityContext: {"fsGroup":65534,"fsGroupChangePolicy":"OnRootMismatch","runAsGroup":65534,"runAsNonRoot":true,"runAsUser":65534,"seccompProfile":{"type":"RuntimeDefault"}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: operator
      serviceAccountName: stoker-operator
      containers:
        - name: operator
          image: "stoker:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - operator
            - "--host=0.0.0.0"
            - --prometheus-port=29000
            - --log-level=info
          env:
            - name: STOKER_API_KEY
              valueFrom:
                secretKeyRef: {name: "stoker", key: engine-key}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: "stoker", key: redis-password}
            - name: STOKER_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@stoker-redis:6379/0
            - {name: STOKER_LOG_FORMAT, value: json}
          ports:
            - {name: admin, containerPort: 29000}
          startupProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {"requests":{"cpu":"50m","memory":"200Mi"}}
---
# Source: stoker/templates/router.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-router
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: router
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stoker
        app.kubernetes.io/instance: "stoker"
        app.kubernetes.io/component: router
      annotations:
        prometheus.io/port: "29000"
        prometheus.io/scrape: "true"
        stoker.dev/chat-template: e3b0c44298fc
    spec:
      enableServiceLinks: false
      securityContext: {"fsGroup":65534,"fsGroupChangePolicy":"OnRootMismatch","runAsGroup":65534,"runAsNonRoot":true,"runAsUser":65534,"seccompProfile":{"type":"RuntimeDefault"}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: router
      serviceAccountName: stoker-router
      terminationGracePeriodSeconds: 190
      containers:
        - name: router
          image: "stoker:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - router
            - "--host=0.0.0.0"
            - --service-discovery
            - --service-discovery-port=30000
            - "--selector=stoker.dev/engine-of=stoker"
            - --warm-deadline-secs=180
            - --shutdown-grace-period-secs=180
            - --log-level=info
          env:
            - name: STOKER_API_KEY
              valueFrom:
                secretKeyRef: {name: "stoker", key: engine-key}
            - name: STOKER_CLIENT_KEY
              valueFrom:
                secretKeyRef: {name: "stoker", key: client-key}
            - name: STOKER_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: "stoker", key: admin-token}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: "stoker", key: redis-password}
            - name: STOKER_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@stoker-redis:6379/0
            - {name: STOKER_LOG_FORMAT, value: json}
            - {name: HOME, value: /tmp}
          ports:
            - {name: http, containerPort: 30000}
            - {name: admin, containerPort: 29000}
          startupProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {"requests":{"cpu":"500m","memory":"768Mi"}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
# Source: stoker/templates/pools.yaml
# A StatefulSet ends a pod before it starts the next, so a rollout needs no spare GPU, and the
# new pod inherits the old one's name and with it the old one's prefixes.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stoker-pool-default
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: engine
spec:
  replicas: 1
  serviceName: stoker-pool-default
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: engine
      stoker.dev/pool: "default"
  template:
    metadata:
      labels:
        app.kubernetes.io/component: engine
        app.kubernetes.io/instance: stoker
        app.kubernetes.io/name: stoker
        stoker.dev/engine-of: stoker
        stoker.dev/pool: default
      annotations:
        stoker.dev/chat-template: e3b0c44298fc
    spec:
      enableServiceLinks: false
      securityContext: {"fsGroup":65534,"fsGroupChangePolicy":"OnRootMismatch","runAsGroup":65534,"runAsNonRoot":true,"runAsUser":65534,"seccompProfile":{"type":"RuntimeDefault"}}
      tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"}]
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: engine
              stoker.dev/pool: "default"
      serviceAccountName: stoker-engine
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 240
      readinessGates:
        - conditionType: stoker.dev/warm
      containers:
        - name: engine
          image: "lmsysorg/sglang:v0.5.23"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          command: ["python3","-m","sglang.launch_server"]
          args:
            - "--api-key=$(ENGINE_KEY)"
            - "--dp-size=1"
            - "--grammar-backend=xgrammar"
            - "--host=0.0.0.0"
            - "--kv-events-config={\"endpoint\":\"tcp://*:5500\",\"publisher\":\"zmq\",\"replay_endpoint\":\"tcp://*:5600\"}"
            - "--log-level=warning"
            - "--model-path=Qwen/Qwen3-8B"
            - "--port=30000"
            - "--pp-size=1"
            - "--served-model-name=Qwen/Qwen3-8B"
            - "--tp-size=1"
            - --enable-metrics
            - --enable-cache-report
          env:
            - name: ENGINE_KEY
              valueFrom:
                secretKeyRef: {name: "stoker", key: engine-key}
            - {name: HOME, value: /tmp}
            - {name: USER, value: sglang} # torch asks for a name, and the user id may have none
          resources: {"limits":{"nvidia.com/gpu":1}}
          ports:
            - {name: http, containerPort: 30000}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 30
          # /health generates a token, and is slow when the engine is busy.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 60
            timeoutSeconds: 60
            failureThreshold: 5
          # Routers see the deletion meanwhile. After SIGTERM, the engine finishes its streams.
          lifecycle:
            preStop:
              sleep: {seconds: 3}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: "16Gi"}
---
# Source: stoker/templates/redis.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stoker-redis
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: redis
spec:
  replicas: 1
  serviceName: stoker-redis
  podManagementPolicy: Parallel # or a pod with a bad image would hold up its own rollback
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stoker
        app.kubernetes.io/instance: "stoker"
        app.kubernetes.io/component: redis
    spec:
      enableServiceLinks: false
      securityContext: {"fsGroup":65534,"fsGroupChangePolicy":"OnRootMismatch","runAsGroup":65534,"runAsNonRoot":true,"runAsUser":65534,"seccompProfile":{"type":"RuntimeDefault"}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: redis
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: "redis:8.2"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          command: [redis-server]
          args: [--dir, /data, --save, "", --appendonly, "yes", --appendfsync, always,
                 --maxmemory-policy, noeviction, --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: "stoker", key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {"requests":{"cpu":"50m","memory":"128Mi"}}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: "2Gi"}
---
# Source: stoker/templates/registry.yaml
apiVersion: stoker.dev/v1alpha1
kind: SchemaRegistry
metadata:
  name: stoker
  namespace: "stoker"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: registry
spec:
  selector:
    matchLabels:
      stoker.dev/engine-of: stoker
  port: 30000
  compatibility: backward
  prefixes: []
  schemas: []
  warming:
    cachePercent: 80
    seconds: 120
