"""The protocol in which KEDA asks how many pods a workload needs."""
