# Generated from operator/src/owners.
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
- {apiGroups: [batch], resources: [jobs], verbs: [get]}
- {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [get]}
- {apiGroups: [kubeflow.org], resources: [mpijobs], verbs: [get]}
- {apiGroups: [ray.io], resources: [rayjobs], verbs: [get]}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [get]}
- {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get]}
