# Generated from operator/src/api by `rankwarden crd`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: watchedjobs.rankwarden.dev
spec:
  group: rankwarden.dev
  names:
    kind: WatchedJob
    plural: watchedjobs
    singular: watchedjob
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.owner.kind
      name: Owner
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.attempt
      name: Attempt
      type: integer
    - jsonPath: .status.incidents[0].cause
      name: Last cause
      type: string
    - jsonPath: .status.incidents[0].culpritRanks
      name: Culprit
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What is known of a group of pods with the label rankwarden.dev/watch. The operator makes it.
        properties:
          spec:
            description: What is known of a group of pods with the label rankwarden.dev/watch. The operator makes it.
            properties:
              group:
                description: Which of the owner's groups they are, or the value of that label.
                nullable: true
                type: string
              owner:
                description: Whose pods they are. Left out for pods that only the label rankwarden.dev/group joins.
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
            type: object
          status:
            description: The job's state. The operator takes a job up again from this alone.
            nullable: true
            properties:
              accusedNodes:
                description: The nodes that the latest incident blames, until they are quarantined or avoided.
                items:
                  type: string
                type: array
              activeSince:
                description: Since when activeDeadlineSeconds is counted.
                format: date-time
                nullable: true
                type: string
              activeSlots:
                description: 'For a job with minReplicas: the slots of the latest attempt, as ranges in the order of their ranks.'
                nullable: true
                type: string
              attempt:
                description: The current attempt, from 1.
                format: int32
                type: integer
              avoidedNodes:
                description: The nodes that new pods keep off, though they are not quarantined.
                items:
                  properties:
                    name:
                      description: Its name.
                      type: string
                    required:
                      description: Whether a pod waits for another node, and does not just prefer one.
                      type: boolean
                    until:
                      description: When it is no longer avoided.
                      format: date-time
                      type: string
                  required:
                  - name
                  - required
                  - until
                  type: object
                type: array
              completionTime:
                description: When the job succeeded or failed.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: |-
                  Running, Stalled, Complete and Failed. An NcclJob also has PodsReady, PodsStuck,
                  SparesRefused, Suspended and, while that is false, Watching. A WatchedJob has
                  Watching, Enforcing and BadAnnotation.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              dump:
                description: The evidence that was last saved on request, or just before the job's own timeout expired.
                nullable: true
                properties:
                  action:
                    description: restart, quarantine, fail, hold or none.
                    type: string
                  attempt:
                    description: The attempt in which it was taken.
                    format: int32
                    type: integer
                  bundle:
                    description: 'Where it goes: a URL, or the operator''s pod that first stores it and a folder.'
                    type: string
                  cause:
                    description: Such as crashed, absent, frozen, mismatch, preempted or unknown.
                    type: string
                  culpritRanks:
                    description: The ranks at fault, as ranges.
                    nullable: true
                    type: string
                  evidence:
                    default: []
                    description: The facts behind it, each after its source.
                    items:
                      type: string
                    type: array
                  gpu:
                    description: The culprit's GPU.
                    nullable: true
                    type: string
                  group:
                    description: The communicator in which it showed.
                    nullable: true
                    type: string
                  id:
                    description: The value of the annotation rankwarden.dev/dump that was last served.
                    type: string
                  node:
                    description: The culprits' node.
                    nullable: true
                    type: string
                  number:
                    description: Its place among the job's dumps, from 1.
                    format: int32
                    type: integer
                  summary:
                    description: What happened, in one sentence.
                    type: string
                  suspectRanks:
                    description: Where evidence only narrows it down, the ranks that may be at fault, as ranges.
                    nullable: true
                    type: string
                  time:
                    description: When it was taken.
                    format: date-time
                    type: string
                required:
                - action
                - attempt
                - bundle
                - cause
                - id
                - number
                - summary
                - time
                type: object
              endsPodsUpTo:
                description: 'While a WatchedJob is restarted: its pods that were created up to this time are terminated.'
                format: date-time
                nullable: true
                type: string
              evidenceKey:
                description: Lets whoever can read this status fetch the job's evidence from the operator.
                nullable: true
                type: string
              freeRestarts:
                default: 0
                description: Restarts that count against maxFreeRestarts.
                format: int32
                type: integer
              hasTrained:
                description: Whether an attempt has come past its start-up. A config error then moves its node's ranks.
                type: boolean
              incidents:
                description: The latest incidents, newest first.
                items:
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
                    evidence:
                      default: []
                      description: The facts behind it, each after its source.
                      items:
                        type: string
                      type: array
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
                  - number
                  - summary
                  type: object
                type: array
              lastError:
                description: The error that ended the last attempt, and how far that had come. The same again fails the job.
                nullable: true
                type: string
              lastNode:
                description: The node of the last fault. Another there moves the job off it.
                nullable: true
                type: string
              longestPauseSeconds:
                description: The longest recent pause that the job came back from, if that lengthens the stall deadline.
                format: int64
                nullable: true
                type: integer
              master:
                description: Where rank 0 of the current attempt listens.
                nullable: true
                type: string
              message:
                description: What the job is doing or waiting for.
                type: string
              movingSlots:
                description: The slots that get another pod for the next attempt, as ranges.
                nullable: true
                type: string
              nodeCheck:
                description: The latest check of the job's nodes, or of a spare that failed.
                nullable: true
                properties:
                  nodes:
                    description: The bad nodes.
                    items:
                      type: string
                    type: array
                  number:
                    description: Its place among the job's checks, from 1.
                    format: int32
                    type: integer
                  outcome:
                    description: Pending, Passed, BadNode, Fabric or Inconclusive.
                    type: string
                  summary:
                    description: The result in words.
                    type: string
                  trigger:
                    description: Request, Preflight, RepeatedFault or IdleSpare.
                    type: string
                required:
                - number
                - outcome
                - summary
                - trigger
                type: object
              observedGeneration:
                description: The generation of the spec that this follows.
                format: int64
                nullable: true
                type: integer
              phase:
                description: Starting, Running, Stopping, Checking, Suspended, Succeeded or Failed.
                type: string
              ranks:
                description: How many ranks the job has, once that is known.
                format: int32
                nullable: true
                type: integer
              readySpares:
                default: 0
                description: Spares that are running, and can take a slot at once.
                format: int32
                type: integer
              reason:
                description: Why it is in that phase, such as Restarting, Holding or ReachedMaxRestarts.
                nullable: true
                type: string
              repeatedStall:
                description: Where the last stall was. Each further stall there doubles the deadline.
                nullable: true
                properties:
                  count:
                    description: How many stalls in a row were there.
                    format: int32
                    type: integer
                  place:
                    description: The culprit's line of code.
                    type: string
                required:
                - count
                - place
                type: object
              rescue:
                description: Where the job has resumed after its latest restart, if its script calls rankwarden.protect.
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
              restartedFor:
                description: The value of the annotation rankwarden.dev/restart that was last served.
                nullable: true
                type: string
              restarts:
                description: Restarts that count against maxRestarts.
                format: int32
                type: integer
              slowNode:
                description: The latest node that the job has left for being slow.
                nullable: true
                properties:
                  name:
                    description: Its name.
                    type: string
                  ranks:
                    description: The stragglers that were on it, as ranges.
                    type: string
                  state:
                    description: Replaced, until the move shows its cause. Then Confirmed, or Cleared if the ranks are still slow.
                    type: string
                  summary:
                    description: The same in words.
                    type: string
                required:
                - name
                - ranks
                - state
                - summary
                type: object
              slowRanks:
                description: The ranks that were slow on two nodes, and are not moved again, as ranges.
                nullable: true
                type: string
              startTime:
                description: When the first attempt began.
                format: date-time
                nullable: true
                type: string
              suspicion:
                description: A wait that is named but not yet acted on, or a straggler. If the job goes on, it was no incident.
                nullable: true
                properties:
                  action:
                    description: restart, quarantine, fail, hold or none.
                    type: string
                  cause:
                    description: Such as crashed, absent, frozen, mismatch, preempted or unknown.
                    type: string
                  culpritRanks:
                    description: The ranks at fault, as ranges.
                    nullable: true
                    type: string
                  evidence:
                    default: []
                    description: The facts behind it, each after its source.
                    items:
                      type: string
                    type: array
                  gpu:
                    description: The culprit's GPU.
                    nullable: true
                    type: string
                  group:
                    description: The communicator in which it showed.
                    nullable: true
                    type: string
                  node:
                    description: The culprits' node.
                    nullable: true
                    type: string
                  summary:
                    description: What happened, in one sentence.
                    type: string
                  suspectRanks:
                    description: Where evidence only narrows it down, the ranks that may be at fault, as ranges.
                    nullable: true
                    type: string
                required:
                - action
                - cause
                - summary
                type: object
              sustainedProgress:
                default: false
                description: Whether this attempt has made progress for ten minutes, which earns both budgets back.
                type: boolean
              unexplainedFaults:
                description: Faults that a bad node could explain, since the last check of the nodes. The second starts one.
                format: int32
                nullable: true
                type: integer
              workload:
                description: The name of its Workload, if it is queued by Kueue.
                nullable: true
                type: string
            required:
            - attempt
            - message
            - phase
            - restarts
            type: object
        required:
        - spec
        title: WatchedJob
        type: object
    served: true
    storage: true
    subresources:
      status: {}
