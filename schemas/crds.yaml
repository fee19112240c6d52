---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: stagedservices.towpath.dev
  annotations:
    towpath.dev/revision: "2"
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
              compressed:
                description: The whole status, where it is too large to be stored as it is. The fields beside this one are then a summary.
                nullable: true
                properties:
                  continuedIn:
                    description: The names of the ConfigMaps that hold the rest, in order.
                    items:
                      type: string
                    type: array
                  text:
                    description: The start of the text, which is usually all of it.
                    type: string
                required:
                - text
                type: object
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
                      default: []
                      description: A hash of each thing that it would destroy. A confirmation covers these and nothing else.
                      items:
                        type: string
                      type: array
                  required:
                  - id
                  - reason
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
                    keptForClaims:
                      description: "For a generated Secret that has left Git: the volume claims of its namespace whose data it may unlock."
                      items:
                        type: string
                      type: array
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
              narrowRenderKey:
                description: The same hash, with only those of the cluster's APIs that the chart asks about. Absent if it asks about none.
                type: string
              notes:
                description: "What people should know whatever the health is: why an object stays that Git no longer has, or that a tag has moved."
                items:
                  type: string
                type: array
              renderKey:
                description: A keyed hash of everything that the applied render depends on. Absent while the inventory is incomplete.
                type: string
              replaces:
                description: |-
                  The services, as `stage/service`, that were being removed when this one was added. They keep their objects until
                  this one has been applied. `*` stands for every removed service of the stage.
                items:
                  type: string
                type: array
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
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: terraformstates.towpath.dev
  annotations:
    towpath.dev/revision: "2"
spec:
  group: towpath.dev
  names:
    kind: TerraformState
    categories:
    - towpath
    plural: terraformstates
    shortNames:
    - tts
    singular: terraformstate
  scope: Namespaced
  versions:
  - name: v1alpha1
    additionalPrinterColumns:
    - name: Status
      jsonPath: ".status.status"
      type: string
    - name: Resources
      jsonPath: ".status.resources"
      type: integer
    - name: Age
      jsonPath: ".metadata.creationTimestamp"
      type: date
    - name: Message
      jsonPath: ".status.conditions[0].message"
      type: string
    schema:
      openAPIV3Schema:
        description: A Terraform module that is applied while this object exists, and destroyed when it is deleted.
        properties:
          spec:
            description: Every Secret named here is in the object's namespace.
            properties:
              driftInterval:
                description: How often to look for drift, and repair it. By default 1h, and 0 for never.
                nullable: true
                type: string
              environmentSecrets:
                description: Secrets whose keys become environment variables, such as a cloud's credentials.
                items:
                  type: string
                type: array
              packedModule:
                description: Written by Towpath, in place of a repository, for a module that is in the config repository.
                nullable: true
                properties:
                  digest:
                    description: Of all that they hold, so that no run starts from half of a change.
                    type: string
                  secrets:
                    description: The parts of its archive, the first with its values.
                    items:
                      type: string
                    type: array
                required:
                - digest
                - secrets
                type: object
              serviceAccountName:
                description: The runner Pod's service account, in the namespace towpath-terraform.
                nullable: true
                type: string
              terraformModuleGitBranch:
                description: Its branch, tag or commit. By default, its default branch.
                nullable: true
                type: string
              terraformModuleGitRepository:
                description: The Git repository to fetch the module from.
                nullable: true
                type: string
              terraformModuleGitSecret:
                description: A Secret with `username` and `password`, or with `ssh-privatekey`, for that repository.
                nullable: true
                type: string
              terraformModulePath:
                description: The module's folder there. By default, the root.
                nullable: true
                type: string
              terraformVariablesSecrets:
                description: Secrets whose keys are variables. A key that ends in `.tfvars` or `.tfvars.json` is a file of them.
                items:
                  type: string
                type: array
              timeout:
                description: How long one run may take. By default 2h.
                nullable: true
                type: string
            type: object
          status:
            nullable: true
            properties:
              commit:
                description: The commit that the module was last applied from.
                nullable: true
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
              errors:
                description: Terraform's own diagnostics, or why it could not run.
                items:
                  type: string
                type: array
              hold:
                description: A saved plan that would destroy something, and waits for `towpath confirm`.
                nullable: true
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
                type: object
              lineage:
                description: Of the state, while it has resources. Nothing runs on a state with another.
                nullable: true
                type: string
              lock:
                description: The lock that keeps runs from starting, which `towpath unlock` releases.
                nullable: true
                properties:
                  id:
                    type: string
                  orphaned:
                    description: Whether a runner of Towpath's was killed just before, so that nobody holds it any more.
                    type: boolean
                required:
                - id
                - orphaned
                type: object
              observedGeneration:
                format: int64
                type: integer
              outputs:
                additionalProperties:
                  type: string
                description: Those that are not sensitive. A list or a map is JSON.
                type: object
              outputsRevision:
                description: Changes whenever an output does.
                format: uint64
                minimum: 0.0
                nullable: true
                type: integer
              outputsSecret:
                description: The Secret with all outputs.
                nullable: true
                type: string
              plan:
                description: What that plan does.
                items:
                  type: string
                type: array
              resources:
                format: uint64
                minimum: 0.0
                type: integer
              stateSecret:
                description: The namespace and name of the Secret that holds the state, unless the module names a backend.
                nullable: true
                type: string
              status:
                enum:
                - APPLYING
                - COMPLETED
                - FAILED
                - DESTROYING
                type: string
            type: object
        required:
        - spec
        title: TerraformState
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterclasses.towpath.dev
  annotations:
    towpath.dev/revision: "2"
spec:
  group: towpath.dev
  names:
    kind: ClusterClass
    categories:
    - towpath
    plural: clusterclasses
    shortNames:
    - tclass
    singular: clusterclass
  scope: Namespaced
  versions:
  - name: v1alpha1
    additionalPrinterColumns:
    - name: Available
      jsonPath: ".status.available"
      type: integer
    - name: Assigned
      jsonPath: ".status.assigned"
      type: integer
    - name: Existing
      jsonPath: ".status.existing"
      type: integer
    - name: Maximum
      jsonPath: ".spec.maximum"
      type: integer
    - name: Age
      jsonPath: ".metadata.creationTimestamp"
      type: date
    - name: Message
      jsonPath: ".status.conditions[0].message"
      type: string
    schema:
      openAPIV3Schema:
        description: A pool of environments made from one Terraform module. Claims select it by its labels.
        properties:
          spec:
            description: Every Secret named here is in the object's namespace.
            properties:
              allowedNamespaces:
                description: The namespaces whose claims it serves beside its own, or `*`.
                items:
                  type: string
                type: array
              driftInterval:
                description: How often to look for drift, and repair it. By default 1h, and 0 for never.
                nullable: true
                type: string
              environmentSecrets:
                description: Secrets whose keys become environment variables, such as a cloud's credentials.
                items:
                  type: string
                type: array
              maximum:
                description: How many may exist, counting those being made or destroyed.
                format: uint32
                minimum: 0.0
                type: integer
              minimumAvailable:
                description: How many to keep unassigned.
                format: uint32
                minimum: 0.0
                type: integer
              packedModule:
                description: Written by Towpath, in place of a repository, for a module that is in the config repository.
                nullable: true
                properties:
                  digest:
                    description: Of all that they hold, so that no run starts from half of a change.
                    type: string
                  secrets:
                    description: The parts of its archive, the first with its values.
                    items:
                      type: string
                    type: array
                required:
                - digest
                - secrets
                type: object
              schedule:
                description: Other minimums for certain times. The first that holds counts.
                items:
                  properties:
                    from:
                      description: Daily (`08:00`), weekly (`Mon 08:00`) or once (`2026-12-24 18:00`).
                      type: string
                    minimumAvailable:
                      format: uint32
                      minimum: 0.0
                      type: integer
                    timeZone:
                      description: An IANA name, such as `Europe/Berlin` or `UTC`.
                      type: string
                    until:
                      description: In the same form.
                      type: string
                  required:
                  - from
                  - minimumAvailable
                  - timeZone
                  - until
                  type: object
                type: array
              serviceAccountName:
                description: The runner Pod's service account, in the namespace towpath-terraform.
                nullable: true
                type: string
              terraformModuleGitBranch:
                description: Its branch, tag or commit. By default, its default branch.
                nullable: true
                type: string
              terraformModuleGitRepository:
                description: The Git repository to fetch the module from.
                nullable: true
                type: string
              terraformModuleGitSecret:
                description: A Secret with `username` and `password`, or with `ssh-privatekey`, for that repository.
                nullable: true
                type: string
              terraformModulePath:
                description: The module's folder there. By default, the root.
                nullable: true
                type: string
              terraformVariablesSecrets:
                description: Secrets whose keys are variables. A key that ends in `.tfvars` or `.tfvars.json` is a file of them.
                items:
                  type: string
                type: array
              timeout:
                description: How long one run may take. By default 2h.
                nullable: true
                type: string
            required:
            - maximum
            type: object
          status:
            nullable: true
            properties:
              assigned:
                format: uint32
                minimum: 0.0
                type: integer
              available:
                description: Ready, and unassigned.
                format: uint32
                minimum: 0.0
                type: integer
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
              existing:
                description: Counting those being made or destroyed.
                format: uint32
                minimum: 0.0
                type: integer
              failures:
                description: Of the members that have failed since one last succeeded.
                nullable: true
                properties:
                  count:
                    format: uint32
                    minimum: 0.0
                    type: integer
                  error:
                    type: string
                  retryAt:
                    description: No member is made before this time.
                    type: string
                type: object
              minimumAvailable:
                description: The minimum that holds now.
                format: uint32
                minimum: 0.0
                type: integer
              observedGeneration:
                format: int64
                type: integer
              revision:
                description: A keyed hash of the module and its variables.
                nullable: true
                type: string
              waiting:
                description: The claims that wait for it.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: ClusterClass
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterclaims.towpath.dev
  annotations:
    towpath.dev/revision: "2"
spec:
  group: towpath.dev
  names:
    kind: ClusterClaim
    categories:
    - towpath
    plural: clusterclaims
    shortNames:
    - tclaim
    singular: clusterclaim
  scope: Namespaced
  versions:
  - name: v1alpha1
    additionalPrinterColumns:
    - name: State
      jsonPath: ".status.conditions[0].reason"
      type: string
    - name: Member
      jsonPath: ".status.terraformState.name"
      type: string
    - name: Age
      jsonPath: ".metadata.creationTimestamp"
      type: date
    - name: Message
      jsonPath: ".status.conditions[0].message"
      type: string
    schema:
      openAPIV3Schema:
        description: One environment taken from a pool. Deleting the claim destroys it.
        properties:
          spec:
            properties:
              clusterLabels:
                description: Chooses among the classes by their labels.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
              lifetime:
                description: Deletes the claim this long after it was bound or, while it waits, made. By default it stays.
                nullable: true
                type: string
              secret:
                description: The Secret to make, in the claim's namespace, with all outputs.
                maxLength: 253
                minLength: 1
                type: string
            required:
            - secret
            type: object
            x-kubernetes-validations:
            - fieldPath: ".secret"
              message: field is immutable
              rule: has(self.secret) == has(oldSelf.secret) && (!has(self.secret) || self.secret == oldSelf.secret)
            - fieldPath: ".clusterLabels"
              message: field is immutable
              rule: has(self.clusterLabels) == has(oldSelf.clusterLabels) && (!has(self.clusterLabels) || self.clusterLabels == oldSelf.clusterLabels)
          status:
            nullable: true
            properties:
              boundAt:
                nullable: true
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
              observedGeneration:
                format: int64
                type: integer
              outputsRevision:
                description: The one that its Secret is from.
                format: uint64
                minimum: 0.0
                nullable: true
                type: integer
              position:
                description: Orders the claims that were made in the same second.
                format: uint64
                minimum: 0.0
                nullable: true
                type: integer
              terraformState:
                description: The member that it was given.
                nullable: true
                properties:
                  apiVersion:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                  namespace:
                    type: string
                  uid:
                    type: string
                type: object
            type: object
        required:
        - spec
        title: ClusterClaim
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workflowruns.towpath.dev
  annotations:
    towpath.dev/revision: "2"
spec:
  group: towpath.dev
  names:
    kind: WorkflowRun
    categories:
    - towpath
    plural: workflowruns
    shortNames:
    - twr
    singular: workflowrun
  scope: Namespaced
  versions:
  - name: v1alpha1
    additionalPrinterColumns:
    - name: Phase
      jsonPath: ".status.phase"
      type: string
    - name: Age
      jsonPath: ".metadata.creationTimestamp"
      type: date
    - name: Message
      jsonPath: ".status.message"
      type: string
    schema:
      openAPIV3Schema:
        description: One run of a set of steps. Deleting it cancels them.
        properties:
          spec:
            properties:
              claim:
                description: Takes an environment from a pool with these labels, for as long as it runs.
                nullable: true
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
              env:
                additionalProperties:
                  type: string
                description: Variables for every step.
                type: object
              executor:
                description: By default, the server's.
                enum:
                - pods
                - tekton
                - null
                nullable: true
                type: string
              files:
                description: "Written by Towpath: the files that the steps can read."
                nullable: true
                properties:
                  digest:
                    description: Of all that they hold, so that no run starts from half of a change.
                    type: string
                  secrets:
                    description: The parts of its archive, the first with its values.
                    items:
                      type: string
                    type: array
                required:
                - digest
                - secrets
                type: object
              onRequest:
                description: It runs only when its annotation `towpath.dev/start` gets a new value.
                nullable: true
                type: boolean
              serviceAccountName:
                description: The steps' service account. With none, they get no token.
                nullable: true
                type: string
              steps:
                items:
                  properties:
                    name:
                      description: Up to 24 lower-case letters, digits and hyphens.
                      type: string
                    args:
                      items:
                        type: string
                      type: array
                    command:
                      description: Replaces the image's entry point.
                      items:
                        type: string
                      type: array
                    dependsOn:
                      description: The steps that must succeed first. If no step has this, they run one after another.
                      items:
                        type: string
                      nullable: true
                      type: array
                    env:
                      additionalProperties:
                        type: string
                      type: object
                    image:
                      description: By default, Towpath's runner, which has a shell, Helm and kubectl.
                      nullable: true
                      type: string
                    resources:
                      properties:
                        limits:
                          additionalProperties:
                            type: string
                          type: object
                        requests:
                          additionalProperties:
                            type: string
                          type: object
                      type: object
                    retries:
                      description: How many more attempts it gets, up to 10.
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    runAsUser:
                      description: With any but 0, the Pod meets the `restricted` security standard.
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    script:
                      description: In place of a command. With no `#!` line, `sh -e` runs it.
                      nullable: true
                      type: string
                    secrets:
                      description: Secrets of the namespace that it runs in, as variables. Their values are masked in the logs.
                      items:
                        properties:
                          name:
                            type: string
                          env:
                            description: The variable for that key. By default, the key itself.
                            nullable: true
                            type: string
                          key:
                            description: By default, all.
                            nullable: true
                            type: string
                        type: object
                      type: array
                    timeout:
                      description: For each attempt, with the wait for a node and the image.
                      nullable: true
                      type: string
                  type: object
                type: array
              target:
                description: Only for a run in towpath-system. By default, the steps run in the run's own namespace.
                nullable: true
                properties:
                  asAdmin:
                    description: Gives the steps an account of their own, with the role `admin` in that namespace, while they run.
                    nullable: true
                    type: boolean
                  kubeconfigSecret:
                    description: By default, the cluster that holds the run.
                    nullable: true
                    type: string
                  namespace:
                    type: string
                type: object
              timeout:
                description: How long all steps may take together. By default, 30m.
                nullable: true
                type: string
              workflowHash:
                description: Of the workflow that it was made from.
                nullable: true
                type: string
            type: object
          status:
            nullable: true
            properties:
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
              executor:
                enum:
                - pods
                - tekton
                - null
                nullable: true
                type: string
              finishedAt:
                format: date-time
                nullable: true
                type: string
              message:
                description: What it waits for, or why it failed.
                type: string
              observedGeneration:
                format: int64
                type: integer
              outcome:
                description: The phase that it will end in, once that is known.
                enum:
                - Pending
                - Running
                - Succeeded
                - Failed
                - Cancelled
                - Skipped
                - null
                nullable: true
                type: string
              phase:
                description: It ends only once the logs are archived, and all that was made is deleted.
                enum:
                - Pending
                - Running
                - Succeeded
                - Failed
                - Cancelled
                - Skipped
                type: string
              pipelineRun:
                nullable: true
                type: string
              prefix:
                description: Starts the name of all that is made for it, and is their label `towpath.dev/workflow-run`.
                type: string
              request:
                description: The value of `towpath.dev/start` that this is about.
                nullable: true
                type: string
              startedAt:
                format: date-time
                nullable: true
                type: string
              steps:
                items:
                  properties:
                    name:
                      type: string
                    attempts:
                      items:
                        properties:
                          artifacts:
                            description: Where its artifacts are, as a .tar.gz.
                            nullable: true
                            type: string
                          exitCode:
                            format: int64
                            nullable: true
                            type: integer
                          finishedAt:
                            format: date-time
                            nullable: true
                            type: string
                          log:
                            description: Where its log is archived.
                            nullable: true
                            type: string
                          message:
                            description: What it waits for, or why it failed.
                            type: string
                          outputs:
                            additionalProperties:
                              type: string
                            type: object
                          phase:
                            enum:
                            - Pending
                            - Running
                            - Succeeded
                            - Failed
                            - Cancelled
                            - Skipped
                            type: string
                          pod:
                            type: string
                          startedAt:
                            format: date-time
                            nullable: true
                            type: string
                        type: object
                      type: array
                    phase:
                      enum:
                      - Pending
                      - Running
                      - Succeeded
                      - Failed
                      - Cancelled
                      - Skipped
                      type: string
                  type: object
                type: array
              target:
                properties:
                  asAdmin:
                    description: Gives the steps an account of their own, with the role `admin` in that namespace, while they run.
                    nullable: true
                    type: boolean
                  kubeconfigSecret:
                    description: By default, the cluster that holds the run.
                    nullable: true
                    type: string
                  namespace:
                    type: string
                type: object
              trouble:
                description: What keeps the controller from going on, while that lasts.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: WorkflowRun
        type: object
    served: true
    storage: true
    subresources:
      status: {}
