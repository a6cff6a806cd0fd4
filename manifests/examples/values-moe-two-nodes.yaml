# A mixture of experts on two nodes, each with eight GPUs of 80 GB and InfiniBand or RoCE.
# It needs the LeaderWorkerSet controller, and a namespace that allows privileged pods.
pools:
  default:
    model: Qwen/Qwen3-235B-A22B
    nodes: 2
    tensorParallel: 16
    # The model has four KV heads, so groups of four GPUs store each token once.
    dataParallel: 4
    dpAttention: true
    toolCallParser: qwen
    reasoningParser: qwen3
    startupSeconds: 5400
    sharedMemory: 64Gi
    cache: # 470 GB of weights, on each node's own disk
      volume:
        hostPath: {path: /mnt/nvme/stoker, type: DirectoryOrCreate}
    # RDMA locks memory. Only a root process gets an added capability.
    podSecurityContext: {runAsUser: 0, runAsGroup: 0}
    securityContext:
      capabilities: {add: [IPC_LOCK]}
    resources:
      limits: {rdma/ib: 1} # as your RDMA device plugin names it
    # NetworkPolicies do not apply on the host's network, and KV events hold prompts:
    # close ports 5500 to 5699 to all but the routers, or set kvEvents: false.
    podPatch:
      spec: {hostNetwork: true}
