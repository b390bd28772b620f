"""Discovery, elections and the Helm chart, against a real kube-apiserver."""
