apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stoker
resources: [stoker.yaml]
images:
  - {name: stoker, newName: stoker} # your own build; see docs/install.md
