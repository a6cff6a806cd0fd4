# stoker.yaml is the chart, rendered with these values.
existingSecret: stoker
pools:
  default:
    model: Qwen/Qwen3-8B
