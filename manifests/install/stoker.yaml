# Written by `make generate`. Change the source, not this file.
---
# Source: stoker/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker-pool-default
  namespace: "stoker"
  labels:
    app.kubernetes.io/component: engine
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: redis
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: engine
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: engine
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
---
# Source: stoker/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker-router
  namespace: "stoker"
  labels:
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
---
# Source: stoker/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker-operator
  namespace: "stoker"
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
---
# Source: stoker/templates/models.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: stoker-models
  namespace: "stoker"
  labels:
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
data: {"models.yaml":"format: 1\nmodels: {}\npaths: {}"}
---
# Source: stoker/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-router
  namespace: "stoker"
  labels:
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch]} # to know of other releases
  - {apiGroups: [stoker.dev], resources: [schemaregistries, modeladapters], verbs: [list, watch]}
  - {apiGroups: [stoker.dev], resources: [schemaregistries/status, modeladapters/status], verbs: [patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    # The first is also what operators that know of no release hold, until they are replaced.
    resourceNames:
      - stoker-operator
    verbs: [get, update]
---
# Source: stoker/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stoker-router
  namespace: "stoker"
  labels:
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: engine
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: redis
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: operator
  template:
    metadata:
      annotations:
        prometheus.io/port: "29000"
        prometheus.io/scrape: "true"
      labels:
        app.kubernetes.io/component: operator
        app.kubernetes.io/instance: stoker
        app.kubernetes.io/name: stoker
    spec:
      containers:
      - args:
        - operator
        - --host=0.0.0.0
        - --prometheus-port=29000
        - --log-level=info
        env:
        - name: STOKER_RELEASE
          value: stoker
        - name: STOKER_API_KEY
          valueFrom:
            secretKeyRef:
              key: engine-key
              name: stoker
        - name: REDIS_PASSWORD
          valueFrom:
            secretKeyRef:
              key: redis-password
              name: stoker
        - name: STOKER_REDIS_URL
          value: redis://:$(REDIS_PASSWORD)@stoker-redis:6379/0
        - name: STOKER_LOG_FORMAT
          value: json
        image: stoker:0.1.0
        imagePullPolicy: IfNotPresent
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /livez
            port: admin
          periodSeconds: 10
          timeoutSeconds: 10
        name: operator
        ports:
        - containerPort: 29000
          name: admin
        readinessProbe:
          httpGet:
            path: /readyz
            port: admin
          periodSeconds: 2
          timeoutSeconds: 5
        resources:
          requests:
            cpu: 50m
            memory: 200Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        startupProbe:
          failureThreshold: 120
          httpGet:
            path: /livez
            port: admin
          periodSeconds: 1
          timeoutSeconds: 5
      enableServiceLinks: false
      securityContext:
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65534
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: stoker-operator
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: operator
            app.kubernetes.io/instance: stoker
            app.kubernetes.io/name: stoker
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
---
# Source: stoker/templates/router.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-router
  namespace: "stoker"
  labels:
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
spec:
  replicas: 2
  strategy: {"rollingUpdate":{"maxSurge":1,"maxUnavailable":0}}
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: router
  template:
    metadata:
      annotations:
        prometheus.io/port: "29000"
        prometheus.io/scrape: "true"
      labels:
        app.kubernetes.io/component: router
        app.kubernetes.io/instance: stoker
        app.kubernetes.io/name: stoker
    spec:
      containers:
      - args:
        - router
        - --host=0.0.0.0
        - --service-discovery
        - --service-discovery-port=30000
        - --selector=stoker.dev/engine-of=stoker
        - --models-file=/models-file/models.yaml
        - --warm-deadline-secs=180
        - --shutdown-grace-period-secs=180
        - --log-level=info
        env:
        - name: STOKER_API_KEY
          valueFrom:
            secretKeyRef:
              key: engine-key
              name: stoker
        - name: STOKER_CLIENT_KEY
          valueFrom:
            secretKeyRef:
              key: client-key
              name: stoker
        - name: STOKER_ADMIN_TOKEN
          valueFrom:
            secretKeyRef:
              key: admin-token
              name: stoker
        - name: REDIS_PASSWORD
          valueFrom:
            secretKeyRef:
              key: redis-password
              name: stoker
        - name: STOKER_REDIS_URL
          value: redis://:$(REDIS_PASSWORD)@stoker-redis:6379/0
        - name: STOKER_LOG_FORMAT
          value: json
        - name: HOME
          value: /tmp
        image: stoker:0.1.0
        imagePullPolicy: IfNotPresent
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /livez
            port: admin
          periodSeconds: 10
          timeoutSeconds: 10
        name: router
        ports:
        - containerPort: 30000
          name: http
        - containerPort: 29000
          name: admin
        readinessProbe:
          httpGet:
            path: /readyz
            port: admin
          periodSeconds: 2
          timeoutSeconds: 5
        resources:
          requests:
            cpu: 500m
            memory: 768Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        startupProbe:
          failureThreshold: 120
          httpGet:
            path: /livez
            port: admin
          periodSeconds: 1
          timeoutSeconds: 5
        volumeMounts:
        - mountPath: /tmp
          name: tmp
        - mountPath: /models-file
          name: stoker-models
          readOnly: true
      enableServiceLinks: false
      securityContext:
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65534
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: stoker-router
      terminationGracePeriodSeconds: 190
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: router
            app.kubernetes.io/instance: stoker
            app.kubernetes.io/name: stoker
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - emptyDir: {}
        name: tmp
      - configMap:
          name: stoker-models
        name: stoker-models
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
    app.kubernetes.io/component: engine
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
spec:
  replicas: 1
  serviceName: stoker-pool-default
  podManagementPolicy: Parallel
  updateStrategy: {"rollingUpdate":{"partition":0},"type":"RollingUpdate"}
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: engine
      stoker.dev/pool: "default"
  template:
    metadata:
      annotations:
        stoker.dev/chat-template: e3b0c44298fc
      labels:
        app.kubernetes.io/component: engine
        app.kubernetes.io/instance: stoker
        app.kubernetes.io/name: stoker
        stoker.dev/engine-of: stoker
        stoker.dev/pool: default
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - --api-key=$(ENGINE_KEY)
        - --dp-size=1
        - --grammar-backend=xgrammar
        - --host=0.0.0.0
        - --kv-events-config={"endpoint":"tcp://*:5500","publisher":"zmq","replay_endpoint":"tcp://*:5600"}
        - --log-level=warning
        - --model-path=Qwen/Qwen3-8B
        - --port=30000
        - --pp-size=1
        - --served-model-name=Qwen/Qwen3-8B
        - --tp-size=1
        - --enable-metrics
        - --enable-cache-report
        command:
        - python3
        - -m
        - sglang.launch_server
        env:
        - name: ENGINE_KEY
          valueFrom:
            secretKeyRef:
              key: engine-key
              name: stoker
        - name: HOME
          value: /tmp
        - name: STOKER_POD
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: USER
          value: sglang
        - name: SGLANG_HEALTH_CHECK_TIMEOUT
          value: "300"
        image: lmsysorg/sglang:v1.0.1
        imagePullPolicy: IfNotPresent
        lifecycle:
          preStop:
            exec:
              command:
              - python3
              - -c
              - |
                """An engine's preStop hook: keep it running until the routers have moved its conversations.
                It takes the routers' admin URL and the most seconds to wait, and needs only Python.
                """
                import json
                import os
                import sys
                import time
                import urllib.request
                #: Routers see the deletion meanwhile. If none has spoken of a drain for this long, none will.
                PATIENCE = 3
                def ask(url):
                    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    try:
                        with opener.open(url, timeout=2) as answer:
                            return json.load(answer)["state"]
                    except (OSError, ValueError, KeyError):
                        return None
                def wait(url, seconds):
                    began = heard_at = time.monotonic()
                    while time.monotonic() < min(began + seconds, heard_at + PATIENCE):
                        state = ask(url)
                        if state == "drained":
                            return
                        if state == "draining":
                            heard_at = time.monotonic()
                        time.sleep(0.25)
                wait(f"{sys.argv[1]}/drain?worker={os.environ['STOKER_POD']}", float(sys.argv[2]))
              - http://stoker-admin:29000
              - "120"
        livenessProbe:
          failureThreshold: 2
          httpGet:
            path: /health
            port: http
          periodSeconds: 60
          timeoutSeconds: 310
        name: engine
        ports:
        - containerPort: 30000
          name: http
        readinessProbe:
          httpGet:
            path: /ready
            port: http
          periodSeconds: 2
          timeoutSeconds: 30
        resources:
          limits:
            nvidia.com/gpu: 1
          requests:
            cpu: 2000m
            ephemeral-storage: 20480Mi
            memory: 8192Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        startupProbe:
          failureThreshold: 1800
          httpGet:
            path: /ready
            port: http
          periodSeconds: 1
          timeoutSeconds: 5
        volumeMounts:
        - mountPath: /tmp
          name: tmp
        - mountPath: /dev/shm
          name: shm
        - mountPath: /tmp/.cache
          name: stoker-cache
      enableServiceLinks: false
      readinessGates:
      - conditionType: stoker.dev/warm
      securityContext:
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65534
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: stoker-engine
      terminationGracePeriodSeconds: 240
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: engine
            app.kubernetes.io/instance: stoker
            app.kubernetes.io/name: stoker
            stoker.dev/pool: default
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - emptyDir: {}
        name: tmp
      - emptyDir:
          medium: Memory
          sizeLimit: 16Gi
        name: shm
      - emptyDir: {}
        name: stoker-cache
---
# Source: stoker/templates/redis.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stoker-redis
  namespace: "stoker"
  labels:
    app.kubernetes.io/component: redis
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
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
        app.kubernetes.io/component: redis
        app.kubernetes.io/instance: stoker
        app.kubernetes.io/name: stoker
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - --dir
        - /data
        - --save
        - ""
        - --appendonly
        - "yes"
        - --appendfsync
        - always
        - --maxmemory-policy
        - noeviction
        - --requirepass
        - $(REDIS_PASSWORD)
        command:
        - redis-server
        env:
        - name: REDIS_PASSWORD
          valueFrom:
            secretKeyRef:
              key: redis-password
              name: stoker
        image: redis:8.2
        imagePullPolicy: IfNotPresent
        name: redis
        ports:
        - containerPort: 6379
          name: redis
        readinessProbe:
          periodSeconds: 2
          tcpSocket:
            port: redis
          timeoutSeconds: 5
        resources:
          requests:
            cpu: 50m
            memory: 128Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /data
          name: data
      enableServiceLinks: false
      securityContext:
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65534
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: redis
            app.kubernetes.io/instance: stoker
            app.kubernetes.io/name: stoker
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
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
    app.kubernetes.io/component: registry
    app.kubernetes.io/instance: stoker
    app.kubernetes.io/name: stoker
    stoker.dev/release: stoker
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
