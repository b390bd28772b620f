version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
  # KEDA has chosen the names in this one.
  ignore_only:
    PACKAGE_DIRECTORY_MATCH: [protos/capq/v1/keda]
    PACKAGE_VERSION_SUFFIX: [protos/capq/v1/keda]
    RPC_REQUEST_RESPONSE_UNIQUE: [protos/capq/v1/keda]
    RPC_REQUEST_STANDARD_NAME: [protos/capq/v1/keda]
    RPC_RESPONSE_STANDARD_NAME: [protos/capq/v1/keda]
    SERVICE_SUFFIX: [protos/capq/v1/keda]
breaking:
  use:
    - FILE
