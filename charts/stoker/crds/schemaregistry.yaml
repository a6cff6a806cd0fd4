# Written by `make generate`. Change the source, not this file.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: schemaregistries.stoker.dev
spec:
  group: stoker.dev
  names:
    kind: SchemaRegistry
    plural: schemaregistries
    singular: schemaregistry
    shortNames:
    - sreg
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
    - name: Versions
      type: integer
      jsonPath: .status.versions
    - name: Warm
      type: integer
      jsonPath: .status.warmPods
    - name: Pods
      type: integer
      jsonPath: .status.pods
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: Schemas and prefixes for the registry, and the pods to warm with them.
        type: object
        required:
        - spec
        properties:
          spec:
            description: What to register, and the pods to warm with it.
            properties:
              compatibility:
                description: How each version must relate to the one before it.
                enum:
                - backward
                - forward
                - full
                - none
                type: string
                default: backward
              schemas:
                default: []
                description: One entry for each version.
                items:
                  description: One version of a JSON Schema, regex or grammar.
                  properties:
                    name:
                      description: Up to 64 letters, digits, _, . and -.
                      maxLength: 64
                      pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$
                      type: string
                    version:
                      description: A version never changes. Add a higher one.
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    text:
                      type: string
                      description: JSON or YAML, as a string so that nothing sorts its properties; or
                        a regex or grammar.
                    configMap:
                      description: Where the text is, instead.
                      properties:
                        name:
                          description: A ConfigMap in this namespace.
                          minLength: 1
                          type: string
                        key:
                          description: The key in its data.
                          type: string
                      required:
                      - name
                      - key
                      type: object
                    deprecated:
                      default: false
                      description: It is still served by its number, but is not warmed.
                      type: boolean
                    kind:
                      default: json
                      description: What the text is.
                      enum:
                      - json
                      - regex
                      - ebnf
                      type: string
                  required:
                  - name
                  - version
                  type: object
                  x-kubernetes-validations:
                  - message: give either text or configMap
                    rule: has(self.text) != has(self.configMap)
                maxItems: 2000
                type: array
                x-kubernetes-list-map-keys:
                - name
                - version
                x-kubernetes-list-type: map
              prefixes:
                default: []
                description: Most valuable first. The text holds messages, and may hold tools and a model.
                items:
                  description: One version of a prefix or a schema.
                  properties:
                    name:
                      description: Up to 64 letters, digits, _, . and -.
                      maxLength: 64
                      pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$
                      type: string
                    version:
                      description: A version never changes. Add a higher one.
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    text:
                      type: string
                      description: JSON or YAML, as a string so that nothing sorts its properties; or
                        a regex or grammar.
                    configMap:
                      description: Where the text is, instead.
                      properties:
                        name:
                          description: A ConfigMap in this namespace.
                          minLength: 1
                          type: string
                        key:
                          description: The key in its data.
                          type: string
                      required:
                      - name
                      - key
                      type: object
                    deprecated:
                      default: false
                      description: It is still served by its number, but is not warmed.
                      type: boolean
                  required:
                  - name
                  - version
                  type: object
                  x-kubernetes-validations:
                  - message: give either text or configMap
                    rule: has(self.text) != has(self.configMap)
                maxItems: 2000
                type: array
                x-kubernetes-list-map-keys:
                - name
                - version
                x-kubernetes-list-type: map
              warming:
                description: The budget for each pod. Where several resources select one, the largest
                  holds.
                properties:
                  seconds:
                    default: 120
                    description: From the engine being up. Then the gate opens, however far warming has
                      come.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  cachePercent:
                    default: 80
                    description: The share of a replica's cache that prefixes may fill.
                    maximum: 95
                    minimum: 0
                    type: integer
                type: object
                default:
                  seconds: 120
                  cachePercent: 80
              selector:
                description: The SGLang pods to warm, in this namespace.
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    default: {}
                    description: Labels that a pod must have.
                    type: object
                  matchExpressions:
                    default: []
                    description: Further conditions on its labels.
                    items:
                      description: One condition on a pod's label.
                      properties:
                        key:
                          description: The label.
                          type: string
                        operator:
                          description: As in any label selector.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          default: []
                          description: For In and NotIn.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                type: object
                x-kubernetes-validations:
                - message: name at least one label
                  rule: size(self.matchLabels) + size(self.matchExpressions) > 0
              port:
                default: 30000
                description: Their port.
                maximum: 65535
                minimum: 1
                type: integer
            required:
            - selector
            type: object
          status:
            description: What the operator has made of the spec.
            properties:
              observedGeneration:
                default: -1
                description: The generation of the spec that this describes.
                type: integer
              conditions:
                default: []
                description: Ready once the operator has acted on the spec; Degraded while there are problems.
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
                description: What was refused or could not be warmed.
                items:
                  type: string
                type: array
              versions:
                default: 0
                description: How many declared versions are in the registry.
                type: integer
              pods:
                default: 0
                description: How many pods are selected.
                type: integer
              warmPods:
                default: 0
                description: How many of them have been through warming.
                type: integer
              digests:
                additionalProperties:
                  type: string
                default: {}
                description: What each version was stored as. It tells drift in Redis from an edit here.
                type: object
            type: object
            default:
              observedGeneration: -1
