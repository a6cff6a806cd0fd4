# Written by `make generate`. Change the source, not this file.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modeladapters.stoker.dev
spec:
  group: stoker.dev
  names:
    kind: ModelAdapter
    plural: modeladapters
    singular: modeladapter
    shortNames:
    - lora
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Degraded
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].status
    - name: Model
      type: string
      jsonPath: .spec.model
    - name: Replicas
      type: integer
      jsonPath: .status.replicas
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A LoRA adapter, which is kept loaded on enough engines for its traffic.
        type: object
        required:
        - spec
        properties:
          spec:
            description: A LoRA adapter to keep loaded. Clients call it by the resource's name.
            properties:
              model:
                description: The served name of its base model.
                maxLength: 1024
                minLength: 1
                type: string
              source:
                description: A Hub id, a folder in the engines' containers, or s3://BUCKET/FOLDER. It
                  never changes.
                maxLength: 1024
                pattern: ^([A-Za-z0-9][A-Za-z0-9_.-]*/[A-Za-z0-9_.-]+|/[ -~]+|s3://[a-z0-9.-]+/[ -~]+)$
                type: string
                x-kubernetes-validations:
                - message: other weights need another ModelAdapter
                  rule: self == oldSelf
              minReplicas:
                default: 1
                description: Copies that it keeps without any traffic, once every adapter has one.
                maximum: 4096
                minimum: 1
                type: integer
              maxReplicas:
                default: 4096
                description: Copies that it never exceeds, however many slots are free.
                maximum: 4096
                minimum: 1
                type: integer
            required:
            - model
            - source
            type: object
            x-kubernetes-validations:
            - message: minReplicas is above maxReplicas
              rule: self.minReplicas <= self.maxReplicas
          status:
            description: Where the adapter is loaded.
            properties:
              observedGeneration:
                default: -1
                description: The generation of the spec that this describes.
                type: integer
              conditions:
                default: []
                description: Ready while an engine has it loaded; Degraded while there are problems.
                items:
                  description: A standard Kubernetes condition.
                  properties:
                    type:
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              problems:
                default: []
                description: What engines refused, in their words, or what is lacking.
                items:
                  type: string
                type: array
              replicas:
                default: 0
                description: How many engines have it loaded.
                type: integer
              pods:
                default: []
                description: The first 100 of them.
                items:
                  type: string
                type: array
            type: object
            default:
              observedGeneration: -1
