# Two elected brokers and three frontends. docs/deployment.md has the steps, and makes the Secret capq-tokens.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [election.yaml, rbac.yaml, broker.yaml, frontend.yaml]
labels:
  - pairs: {app.kubernetes.io/name: capq}
    includeSelectors: true
images:
  - {name: capq, newName: registry.example.com/capq, newTag: 0.2.0}
# Its name holds a hash of the file, so a change rolls the brokers.
configMapGenerator:
  - {name: capq-broker, files: [config/broker.yaml]}
