# Only brokers call the API server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: capq-broker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capq-broker
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [capq]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [capq-changes]
    verbs: [get, update]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: capq-broker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: capq-broker}
subjects:
  - {kind: ServiceAccount, name: capq-broker}
