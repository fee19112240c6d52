---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: stagedservices.towpath.dev
  annotations:
    towpath.dev/revision: "1"
spec:
  group: towpath.dev
  names:
    kind: StagedService
    categories:
    - towpath
    plural: stagedservices
    shortNames:
    - tss
    singular: stagedservice
  scope: Namespaced
  versions:
  - name: v1alpha1
    additionalPrinterColumns:
    - name: Version
      jsonPath: ".status.version"
      type: string
    - name: Sync
      jsonPath: ".status.sync"
      type: string
    - name: Health
      jsonPath: ".status.health"
      type: string
    - name: Age
      jsonPath: ".metadata.creationTimestamp"
      type: date
    - name: Message
      jsonPath: ".status.message"
      type: string
    schema:
      openAPIV3Schema:
        description: Towpath's record of one service in one stage.
        properties:
          spec:
            description: "One service in one stage: what Git asks for, what was applied, and how it is doing."
            properties:
              cluster:
                default:
                  moves: 0
                  uid: ""
                description: The cluster that the inventory is on.
                properties:
                  kubeconfigSecret:
                    description: Absent for the cluster that holds this record.
                    nullable: true
                    type: string
                  moves:
                    default: 0
                    description: How often the service has changed clusters, so that confirming one move confirms no later one.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  uid:
                    default: ""
                    description: The UID of its kube-system Namespace.
                    type: string
                type: object
              departed:
                description: Set on the record of what a service left behind when it moved to another cluster.
                type: boolean
              dependsOn:
                description: As `stage/service`. A removed service outlasts those that depend on it.
                items:
                  type: string
                type: array
              project:
                type: string
              service:
                default: ""
                description: Empty for the stage's own objects.
                type: string
              stage:
                type: string
              version:
                description: The version that Git asks for.
                type: string
            required:
            - project
            - stage
            type: object
          status:
            nullable: true
            properties:
              actions:
                additionalProperties:
                  type: string
                description: Each action, and the keyed hash of the inputs that it last succeeded with.
                type: object
              commit:
                description: That version's commit.
                type: string
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              earlierInputs:
                description: The same for some that came before, newest first. After a rewind, going back to one of them is a downgrade.
                items:
                  type: string
                type: array
              failedHook:
                description: The UID of the hook object whose failure was reported, which the next attempt replaces.
                type: string
              head:
                description: The branch head when it was applied.
                type: string
              health:
                default: Unknown
                description: From best to worst.
                enum:
                - Healthy
                - Suspended
                - Unknown
                - Progressing
                - Missing
                - Degraded
                type: string
              holds:
                items:
                  description: Something that could lose data, and waits for `towpath confirm`.
                  properties:
                    id:
                      type: string
                    reason:
                      type: string
                    steps:
                      description: A hash of each thing that it would destroy. A confirmation covers these and nothing else.
                      items:
                        type: string
                      type: array
                  required:
                  - id
                  - reason
                  - steps
                  type: object
                type: array
              inputs:
                description: A keyed hash of the files and values last applied in full.
                type: string
              inventory:
                items:
                  properties:
                    apiVersion:
                      type: string
                    kind:
                      type: string
                    name:
                      type: string
                    adopted:
                      description: Whether it was there before Towpath.
                      type: boolean
                    generated:
                      description: Whether it is a Secret with a value that a chart generated, which Git could not bring back.
                      type: boolean
                    live:
                      description: A keyed hash of the live fields that Towpath owns.
                      type: string
                    namespace:
                      type: string
                    role:
                      description: |-
                        Object: kept equal to Git. Hook: made by an action. Ceded: declared here, and owned elsewhere.
                        Leftover: no longer declared, and not yet deleted.
                      enum:
                      - Object
                      - Hook
                      - Ceded
                      - Leftover
                      type: string
                    sent:
                      description: A keyed hash of the object as rendered.
                      type: string
                    spent:
                      description: Whether that Job has succeeded, so that its absence is no drift.
                      type: boolean
                    timeToLive:
                      description: "For a Job: the `ttlSecondsAfterFinished` that it gets once it has succeeded."
                      format: int64
                      nullable: true
                      type: integer
                    uid:
                      description: Absent until an apply has succeeded, as are the two hashes.
                      type: string
                  required:
                  - apiVersion
                  - kind
                  - name
                  type: object
                type: array
              massPrune:
                description: Some steps of a mass prune that stood when this service added objects, which must not make it look small.
                items:
                  type: string
                type: array
              message:
                description: Why anything is not well.
                type: string
              renderKey:
                description: A keyed hash of everything that the applied render depends on. Absent while the inventory is incomplete.
                type: string
              sync:
                default: Syncing
                enum:
                - Synced
                - Syncing
                - Waiting
                - Held
                - Drifted
                - Suspended
                - Unreachable
                - Failed
                type: string
              upgraded:
                description: Whether a chart is past its install.
                type: boolean
              version:
                description: The version last applied in full.
                type: string
            type: object
        required:
        - spec
        title: StagedService
        type: object
    served: true
    storage: true
