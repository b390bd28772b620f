# The brokers fill these in. They are made here because RBAC cannot limit `create` to a name.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: capq
---
# Run-time changes to pools, which may hold replicas' keys.
apiVersion: v1
kind: Secret
metadata:
  name: capq-changes
type: Opaque
