"""Copy conversations to other replicas, so that none is lost when its own leaves."""
