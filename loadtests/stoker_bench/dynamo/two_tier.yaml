worker_selection:
  aggregated: two-tier
  instances:
    - {name: two-tier, type: dynamo-two-tier-cost-fn}
