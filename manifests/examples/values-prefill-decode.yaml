# Qwen3-32B with separate prefill and decode pools, two GPUs for each pod. The KV moves by RDMA.
poolDefaults:
  model: Qwen/Qwen3-32B
  tensorParallel: 2
  toolCallParser: qwen
  reasoningParser: qwen3
  # Use your RDMA device plugin's name for the resource.
  resources:
    limits: {rdma/ib: 1}
  # RDMA pins memory. A process of another user would not get the capability.
  securityContext:
    runAsUser: 0
    capabilities: {add: [IPC_LOCK]}
pools:
  prefill: {role: prefill, replicas: 2}
  decode: {role: decode, replicas: 2}
