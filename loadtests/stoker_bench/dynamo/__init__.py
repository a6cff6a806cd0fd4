"""NVIDIA Dynamo's KV router in front of simulated replicas, with no etcd, NATS or GPU."""
