apiVersion: v2
name: rankwarden
description: Names the rank that hangs or kills a training job, and restarts the job in place
type: application
keywords: [gpu, nccl, pytorch, training, fault-tolerance, operator]
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
# `hack/release assemble` adds `home` and `sources`.
annotations:
  artifacthub.io/category: ai-machine-learning
  artifacthub.io/license: Apache-2.0
  artifacthub.io/operator: "true"
