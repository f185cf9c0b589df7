# Generated from operator/src/api by `rankwarden crd`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodequarantines.rankwarden.dev
spec:
  group: rankwarden.dev
  names:
    kind: NodeQuarantine
    plural: nodequarantines
    singular: nodequarantine
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.incident.cause
      name: Cause
      type: string
    - jsonPath: .spec.incident.job
      name: Job
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Keeps new pods off the node with the same name. Deleting it releases the node.
        properties:
          spec:
            description: Keeps new pods off the node with the same name. Deleting it releases the node.
            properties:
              incident:
                description: The incident behind it. The operator sets this.
                nullable: true
                properties:
                  bundle:
                    description: Where its full evidence goes.
                    nullable: true
                    type: string
                  cause:
                    description: Such as gpu-fault or link.
                    type: string
                  evidence:
                    default: []
                    description: The facts behind it, each after its source.
                    items:
                      type: string
                    type: array
                  failedCheck:
                    description: Whether the node failed the job's pair tests.
                    type: boolean
                  gpu:
                    description: The GPU, where it is known.
                    nullable: true
                    type: string
                  job:
                    description: The job's namespace and name.
                    type: string
                  number:
                    description: The incident's number in that job.
                    format: int32
                    type: integer
                  sparedBecause:
                    description: Why the operator only reported it.
                    nullable: true
                    type: string
                  time:
                    description: When it was acted on.
                    format: date-time
                    type: string
                required:
                - cause
                - job
                - number
                - time
                type: object
              reason:
                description: Why, in words.
                maxLength: 1024
                type: string
              release:
                default: manual
                description: |-
                  manual: the node stays quarantined until this is deleted. automatic: it is probed after a wait, and
                  released if it passes.
                enum:
                - manual
                - automatic
                type: string
              reportOnly:
                default: false
                description: Leaves the node in service. Set it to false to carry a reported quarantine out.
                type: boolean
            required:
            - reason
            type: object
          status:
            description: How far the quarantine has come.
            nullable: true
            properties:
              message:
                description: What it waits for.
                type: string
              offence:
                description: How many quarantines of this node have followed each other within a week, this one included.
                format: int32
                nullable: true
                type: integer
              phase:
                description: Reported, Quarantined, Probing, ProbeFailed or NoSuchNode.
                type: string
            required:
            - message
            - phase
            type: object
        required:
        - spec
        title: NodeQuarantine
        type: object
    served: true
    storage: true
    subresources:
      status: {}
