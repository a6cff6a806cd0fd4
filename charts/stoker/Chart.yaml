apiVersion: v2
name: stoker
description: SGLang behind routers that keep its caches warm, and an operator that warms new pods
type: application
version: 0.1.0
appVersion: 0.1.0
# A preStop hook that sleeps needs 1.30.
kubeVersion: ">=1.30.0-0"
