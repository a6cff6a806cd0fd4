# helm install stoker charts/stoker -f manifests/examples/values-production.yaml
hub:
  tokenSecret: {name: hugging-face}
pools:
  chat:
    model: Qwen/Qwen3-32B
    tensorParallel: 2
    dataParallel: 2
    toolCallParser: qwen
    reasoningParser: qwen3
    schedulePolicy: lpm
    runtimeClassName: nvidia
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    autoscaling:
      kind: keda
      minReplicas: 2
      prometheusUrl: http://prometheus.monitoring:9090
  small:
    model: Qwen/Qwen3-4B
    weights:
      s3: {uri: "s3://models/qwen3-4b", secret: model-bucket}
    autoscaling: {kind: hpa}
  large:
    model: deepseek-ai/DeepSeek-V3
    weights:
      claim: {name: models, subPath: deepseek-v3}
    nodes: 2
    tensorParallel: 8
    pipelineParallel: 2
    startupSeconds: 3600
    extraArgs: [--trust-remote-code]
router:
  learn: true
ingress:
  enabled: true
  host: llm.example.com
  tlsSecret: llm-tls
httpRoute:
  enabled: true
  parentRefs:
    - {name: public, namespace: gateways, sectionName: https}
  hostnames: [llm.example.com]
monitoring:
  enabled: true
  labels: {release: kube-prometheus-stack}
  dashboards: {enabled: true}
  otlpTracesEndpoint: http://collector.monitoring:4318
networkPolicy:
  engineScrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
