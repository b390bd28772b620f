"""What is told about requests: metrics, the access log and traces. records.py feeds all three."""
