apiVersion: v2
name: capq
description: The front door for a fleet of model servers, with an exact cap, one queue and cache-aware placement.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
