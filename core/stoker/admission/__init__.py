"""Who goes next when the replicas are saturated. The router and the simulator both drive this."""
