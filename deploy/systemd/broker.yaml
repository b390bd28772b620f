broker:
  host: 0.0.0.0
  # For a standby, run a broker on a second host, and give both the same lines:
  # elect: etcd://etcd-1:2379/capq
  # store: postgresql://capq@db-1/capq
pools:
  chat:
    replicas: [http://gpu-1:8000, http://gpu-2:8000]
