"""The operator's routes: the cluster's state and its controls."""
