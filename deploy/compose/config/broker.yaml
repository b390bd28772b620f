broker:
  host: 0.0.0.0
  admin_host: 0.0.0.0
pools:
  chat:
    replicas:
      - http://host.docker.internal:8000  # a server on this host, which must listen beyond loopback
