# One team's schemas and prefixes. kubectl apply -f it in Stoker's namespace.
apiVersion: stoker.dev/v1alpha1
kind: SchemaRegistry
metadata:
  name: billing
spec:
  selector:
    matchLabels:
      stoker.dev/engine-of: stoker
  schemas:
    - name: invoice
      version: 1
      text: |
        type: object
        properties:
          vendor: {type: string, maxLength: 80}
          total: {type: number}
        required: [vendor, total]
        additionalProperties: false
    - name: invoice-number
      version: 1
      kind: regex
      configMap: {name: billing, key: number.regex}
  prefixes:
    - name: billing-clerk
      version: 1
      text: |
        messages:
          - role: system
            content: You read invoices. Copy amounts exactly, and never guess a missing one.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: billing
data:
  number.regex: INV-[0-9]{6}
