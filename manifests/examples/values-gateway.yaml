# Behind a gateway that supports the Gateway API Inference Extension. See docs/gateway.md.
pools:
  default:
    model: Qwen/Qwen3-8B
inferencePool:
  enabled: true
  parentRefs:
    - {name: inference-gateway}
  gateways:
    - podSelector:
        matchLabels: {gateway.networking.k8s.io/gateway-name: inference-gateway}
