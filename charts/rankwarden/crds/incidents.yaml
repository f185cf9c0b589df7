# Generated from operator/src/api by `rankwarden crd`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: incidents.rankwarden.dev
spec:
  group: rankwarden.dev
  names:
    kind: Incident
    plural: incidents
    singular: incident
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.job.name
      name: Job
      type: string
    - jsonPath: .spec.cause
      name: Cause
      type: string
    - jsonPath: .spec.culpritRanks
      name: Culprit
      type: string
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .spec.actedAt
      name: Time
      type: string
    - jsonPath: .metadata.namespace
      name: Job namespace
      priority: 1
      type: string
    - jsonPath: .spec.job.owner.name
      name: Owner
      priority: 1
      type: string
    - jsonPath: .spec.number
      name: Number
      priority: 1
      type: integer
    - jsonPath: .spec.observed
      name: Observed
      priority: 1
      type: boolean
    - jsonPath: .spec.summary
      name: Summary
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One fault of one job. The operator writes it, and it outlives the job.
        properties:
          spec:
            description: One fault of one job. The operator writes it, and it outlives the job.
            properties:
              actedAt:
                description: When the action was decided.
                format: date-time
                type: string
              action:
                description: restart, quarantine, fail, hold or none.
                type: string
              attempt:
                description: The attempt in which it happened.
                format: int32
                type: integer
              bundle:
                description: 'Where its evidence goes: a URL, or the operator''s pod that first stores it and a folder.'
                nullable: true
                type: string
              cause:
                description: Such as crashed, absent, frozen, mismatch, preempted or unknown.
                type: string
              culpritRanks:
                description: The ranks at fault, as ranges.
                nullable: true
                type: string
              decision:
                description: Why this action was chosen.
                type: string
              detectedAt:
                description: When it was first named.
                format: date-time
                type: string
              errorLines:
                description: The first culprit's last lines about errors.
                items:
                  type: string
                type: array
              evidence:
                default: []
                description: The facts behind it, each after its source.
                items:
                  type: string
                type: array
              evidenceKey:
                description: Lets whoever can read this fetch its bundle from the operator.
                nullable: true
                type: string
              exitCode:
                description: The code with which the culprit ended, if it died. A signal counts as 128 plus its number.
                format: int32
                nullable: true
                type: integer
              gpu:
                description: The culprit's GPU.
                nullable: true
                type: string
              group:
                description: The communicator in which it showed.
                nullable: true
                type: string
              job:
                description: The job that it happened to.
                properties:
                  kind:
                    description: NcclJob or WatchedJob.
                    type: string
                  name:
                    description: Its name, in the same namespace.
                    type: string
                  owner:
                    description: Whose pods a WatchedJob stood for.
                    nullable: true
                    properties:
                      apiVersion:
                        description: Such as batch/v1.
                        type: string
                      kind:
                        description: Such as Job, JobSet or StatefulSet.
                        type: string
                      name:
                        description: Its name, in the same namespace.
                        type: string
                    required:
                    - apiVersion
                    - kind
                    - name
                    type: object
                  uid:
                    description: Tells it from other jobs of that name.
                    type: string
                required:
                - kind
                - name
                - uid
                type: object
              node:
                description: The culprits' node.
                nullable: true
                type: string
              number:
                description: Its place among the job's incidents, from 1.
                format: int32
                type: integer
              observed:
                description: Whether the action was only named, because recovery.mode is observe.
                type: boolean
              program:
                description: 'Set if the fault counts against its node: a hash of the job''s namespace, image and script.'
                nullable: true
                type: string
              quarantine:
                description: What became of the nodes that it blames.
                nullable: true
                type: string
              rescue:
                description: Where the next attempt has resumed, if the script calls rankwarden.protect.
                nullable: true
                properties:
                  attempt:
                    description: The attempt that has resumed.
                    format: int32
                    type: integer
                  reason:
                    description: Why nothing was rescued. If it is set, step is that of the script's own checkpoint.
                    nullable: true
                    type: string
                  step:
                    description: The number of steps that were finished in the state that it began with, if that is known.
                    format: int64
                    nullable: true
                    type: integer
                  stepsLost:
                    description: How many finished steps it has to repeat, if that is known.
                    format: int64
                    nullable: true
                    type: integer
                  summary:
                    description: The same in words.
                    type: string
                required:
                - attempt
                - summary
                type: object
              stack:
                description: The first culprit's Python stack or traceback, innermost frame first.
                items:
                  type: string
                type: array
              summary:
                description: What happened, in one sentence.
                type: string
              suspectRanks:
                description: Where evidence only narrows it down, the ranks that may be at fault, as ranges.
                nullable: true
                type: string
            required:
            - actedAt
            - action
            - attempt
            - cause
            - decision
            - detectedAt
            - job
            - number
            - summary
            type: object
        required:
        - spec
        title: Incident
        type: object
    served: true
    storage: true
