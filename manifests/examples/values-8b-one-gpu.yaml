# An 8B model, with one GPU of 24 GB or more for each replica.
pools:
  default:
    model: Qwen/Qwen3-8B
    replicas: 2
    toolCallParser: qwen
    reasoningParser: qwen3
    cache: {size: 40Gi} # 16 GB of weights, and the compiled kernels
