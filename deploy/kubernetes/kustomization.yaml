apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - daemon.yaml
  - router.yaml
  - autoscaler.yaml
  - network-policy.yaml
# No image is published. Build them from deploy/containers, and name your registry here.
images:
  - {name: lockstep, newName: registry.example/lockstep, newTag: cuda}
  - {name: lockstep-router, newName: registry.example/lockstep, newTag: router}
