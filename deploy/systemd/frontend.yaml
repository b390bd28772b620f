frontend:
  host: 0.0.0.0
  broker: 127.0.0.1:7771  # or several: broker-1:7771,broker-2:7771
  workers: 2
  drain_delay: 10s  # for your load balancer to see /-/healthz fail
  drain_timeout: 10m  # if you raise it, raise TimeoutStopSec too
