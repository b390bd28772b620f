"""Discovery, elections and the manifests, against a real kube-apiserver."""
