"""`--autoscale`: chooses the workers' roles and number."""
