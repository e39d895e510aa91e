"""The workers of a cluster, the routing of ids among them, and the collectives they use."""
