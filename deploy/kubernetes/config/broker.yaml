broker:
  host: 0.0.0.0
  admin_host: 0.0.0.0
  admin_port: 7772
pools:
  chat:
    discovery:
      kubernetes: {service: vllm}  # the Service of your model servers, in this namespace
    capacity: 32
    target_use: 0.8
